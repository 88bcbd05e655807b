#pragma once

#include "ir/dialects/Nv.h"

namespace attnc {

/// The C++ name of a scalar type.
llvm::StringRef getCudaTypeName(mlir::Type type);

/// Returns the source that precedes the kernels: helper functions, and one inline wrapper for each
/// PTX instruction under `root`.
std::string printPrelude(mlir::Operation* root);

} // namespace attnc
