#include "support/Json.h"

#include "support/Errors.h"
#include "support/StringUtils.h"

#include <cmath>
#include <set>

namespace attnc {

Json parseJsonObject(std::string_view text, std::string_view description) {
  constexpr int maxDepth = 16;
  constexpr int maxKeys = 20'000; // An ordered object takes quadratic time to fill.
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    fail<InputError>(description, " is UTF-16 text, but must be UTF-8");
  if (text.find('\0') != text.npos) // The parser would stop there, and ignore the rest.
    fail<InputError>(description, " holds a zero byte, but must be UTF-8 text");

  std::vector<std::set<std::string>> keysOfOpenObjects;
  int keyCount = 0;
  const auto validateEvent = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > maxDepth)
      fail<InputError>(description, " is nested deeper than the limit of ", maxDepth);
    if (event == Json::parse_event_t::object_start) keysOfOpenObjects.emplace_back();
    if (event == Json::parse_event_t::object_end) keysOfOpenObjects.pop_back();
    if (event == Json::parse_event_t::key && !keysOfOpenObjects.back().insert(parsed).second)
      fail<InputError>(description, " has the key ", excerpt(parsed.dump()), " twice");
    if (event == Json::parse_event_t::key || event == Json::parse_event_t::object_start)
      if (++keyCount > maxKeys)
        fail<InputError>(description, " has more keys than the limit of ", maxKeys);
    return true;
  };

  Json value;
  try {
    value = Json::parse(text, validateEvent, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what(); // Starts with a tag in brackets.
    fail<InputError>(description, " is not valid JSON: ",
                     excerpt(message.substr(message.find(']') + 2), /*limit=*/240));
  }
  if (!value.is_object())
    fail<InputError>(description, " is ", excerpt(value.dump()), ", but must be a JSON object");
  return value;
}

std::optional<int64_t> getIntegerValue(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const double number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) >= 0x1p63) return std::nullopt;
  return static_cast<int64_t>(number);
}

} // namespace attnc
