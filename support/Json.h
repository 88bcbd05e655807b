#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string_view>

namespace attnc {

using Json = nlohmann::ordered_json;

/// Parses a user-provided JSON object, named `description` in error messages. Allows a byte order
/// mark and comments. Throws InputError for invalid syntax, a duplicate key, or excessive nesting
/// depth or key count.
Json parseJsonObject(std::string_view text, std::string_view description);

/// Returns the integer value of a number such as 128, 128.0 or 1.28e2, or nullopt if `value` is not
/// an integer in the range of int64_t.
std::optional<int64_t> getIntegerValue(const Json& value);

} // namespace attnc
