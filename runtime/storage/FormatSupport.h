// Helpers that the readers of all format versions share.
#pragma once

#include "support/Json.h"

#include <string>

namespace attnc {

/// Looks up a lower-case `key`, ignoring the letter case in `object`. Returns null if it is absent.
const Json* findMember(const Json& object, std::string_view key);

/// Like `findMember`, but throws InputError if the key is absent.
const Json& getMember(const Json& object, std::string_view key);

/// Returns a short, printable form of `value` for an error message.
std::string formatJsonExcerpt(const Json& value);

std::string replaceAll(std::string text, std::string_view from, std::string_view to);

} // namespace attnc
