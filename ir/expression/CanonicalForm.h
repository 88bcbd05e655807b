#pragma once

#include "ir/expression/Parser.h"
#include "ir/expression/TypedValue.h"

namespace attnc::parsing {

/// Converts `score` and `keep` to canonical form. `names` maps the tensor indices in their nodes to
/// tensor names.
Programs canonicalizeExpressions(std::optional<TypedValue> score, std::optional<TypedValue> keep,
                                 const std::vector<std::string_view>& names);

} // namespace attnc::parsing
