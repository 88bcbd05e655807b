#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace attnc {

template <typename... Parts> std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// Throws an `Error` whose message is concat(parts...). Not inlined, to keep formatting out of hot
/// paths.
template <typename Error, typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <typename Range>
std::string joined(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += concat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

inline std::string toLowerCase(std::string_view text) {
  std::string lower(text);
  for (char& character : lower)
    if (character >= 'A' && character <= 'Z') character += 'a' - 'A';
  return lower;
}

/// Sanitizes user input for a message: truncates it to `limit` bytes and replaces each byte that is
/// not printable ASCII with '?'.
inline std::string excerpt(std::string_view text, size_t limit = 60) {
  std::string sanitized(text.substr(0, limit));
  for (char& character : sanitized)
    if (character < ' ' || character > '~') character = '?';
  return text.size() > limit ? sanitized + "..." : sanitized;
}

} // namespace attnc
