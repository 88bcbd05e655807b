#pragma once

#include <string>
#include <string_view>

namespace attnc {

/// Rewrites an expression that attnc 0.1.0 stored, where `/` of two integers always means `//`.
/// The tensors' dtypes are not known yet, so each `/` that may have two integers becomes `div`. The
/// canonical text stays the same. `key` is "score" or "keep". Throws InputError.
std::string upgradeIntegerDivisions(std::string_view key, std::string_view text);

} // namespace attnc
