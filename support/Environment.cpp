#include "support/Environment.h"

#include "support/Errors.h"
#include "support/StringUtils.h"

#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace attnc {

std::string_view getEnvironmentString(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool getEnvironmentFlag(const char* name) {
  const std::string value = toLowerCase(getEnvironmentString(name));
  return !value.empty() && value != "0" && value != "false" && value != "no" && value != "off";
}

std::optional<int64_t> getEnvironmentInteger(const char* name, int64_t minValue, int64_t maxValue) {
  const std::string_view text = getEnvironmentString(name);
  if (text.empty()) return std::nullopt;
  int64_t value = 0;
  const auto [parseEnd, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || parseEnd != text.end() || value < minValue || value > maxValue)
    fail<InputError>(name, " is \"", excerpt(text), "\", but must be a whole number from ",
                     minValue, " to ", maxValue);
  return value;
}

std::filesystem::path getEnvironmentDirectory(const char* overrideVariable, const char* xdgVariable,
                                              const char* homeRelativeDefault, const char* name) {
  using Path = std::filesystem::path;
  if (const Path overridePath = getEnvironmentString(overrideVariable); !overridePath.empty())
    return overridePath;
  if (const Path base = getEnvironmentString(xdgVariable); base.is_absolute()) return base / name;
  const Path home = getEnvironmentString("HOME");
  return home.empty() ? home : home / homeRelativeDefault / name;
}

void warn(std::string_view message) {
  std::fputs(concat("attnc: ", message, "\n").c_str(), stderr);
}

void logEvent(std::string_view message) {
  if (getEnvironmentFlag("ATTNC_LOG")) warn(message);
}

} // namespace attnc
