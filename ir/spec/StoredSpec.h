// Specs that attnc itself stores: recorded spec files, and the `spec` of a torch op or an ONNX
// node.
//
// attnc 0.1.0 wrote them as compact JSON with no version, and `/` of two integers means `//` in
// them. Text in any other layout was written by a user or by `formatOpSpec`, and is read as usual.
#pragma once

#include <attnc/attnc.hpp>

namespace attnc {

/// The `spec` argument of an op. `parseOpSpec` reads it exactly as `Spec::parse` does.
ATTNC_API std::string formatOpSpec(const Spec& spec);

/// Throws InputError.
ATTNC_API Spec parseOpSpec(std::string_view json);

/// Reads the contents of a spec file, which ATTNC_RECORD_SPECS may have written. Throws InputError.
Spec parseSpecFile(std::string_view contents);

} // namespace attnc
