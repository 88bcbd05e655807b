#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace attnc {

/// Returns the value of the variable `name`, or an empty string if it is unset.
std::string_view getEnvironmentString(const char* name);

/// False if the variable is unset, empty, or one of 0, false, no and off.
bool getEnvironmentFlag(const char* name);

/// Returns nullopt if the variable is unset or empty. Throws InputError unless it is an integer in
/// [`minValue`, `maxValue`].
std::optional<int64_t> getEnvironmentInteger(const char* name, int64_t minValue, int64_t maxValue);

/// Returns the first available of $overrideVariable, $xdgVariable/name (if absolute) and
/// $HOME/homeRelativeDefault/name, or else an empty path.
std::filesystem::path getEnvironmentDirectory(const char* overrideVariable, const char* xdgVariable,
                                              const char* homeRelativeDefault, const char* name);

/// Writes a line to standard error.
void warn(std::string_view message);

/// Like warn(), but only if ATTNC_LOG is enabled.
void logEvent(std::string_view message);

} // namespace attnc
