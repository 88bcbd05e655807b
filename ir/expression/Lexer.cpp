#include "ir/expression/Lexer.h"

#include "support/Errors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <array>
#include <utility>

namespace attnc::parsing {
namespace {

constexpr std::array<std::string_view, 10> kTwoCharacterSymbols{
    "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||"};
constexpr std::string_view kSymbols = "+-*/%<>=!&|^~?:;,()[]";

bool isDigit(char character) { return character >= '0' && character <= '9'; }

bool isNameCharacter(char character) {
  return isDigit(character) || character == '_' || (character >= 'a' && character <= 'z') ||
         (character >= 'A' && character <= 'Z');
}

/// Includes any trailing letters, so that "2x" is a single invalid number token.
size_t getNumberLength(std::string_view text) {
  const bool isHex = toLowerCase(text.substr(0, 2)) == "0x";
  size_t length = 1;
  for (; length < text.size(); ++length) {
    const char character = text[length], previous = text[length - 1];
    const bool isSign =
        !isHex && (character == '+' || character == '-') && (previous == 'e' || previous == 'E');
    if (!isNameCharacter(character) && character != '.' && !isSign) break;
  }
  return length;
}

} // namespace

bool isName(std::string_view text) {
  return !text.empty() && !isDigit(text[0]) && std::ranges::all_of(text, isNameCharacter);
}

Lexer::Lexer(std::string_view key, std::string_view source)
    : key_(key), source_(source), next_(scanAfter({.text = source.substr(0, 0)})) {}

Token Lexer::consume() { return std::exchange(next_, peekSecond()); }

bool Lexer::accept(std::string_view text) {
  if (next_.text != text) return false;
  consume();
  return true;
}

void Lexer::expect(std::string_view text) {
  if (!accept(text)) rejectNext(concat('"', text, '"'));
}

Token Lexer::scanAfter(const Token& previous) const {
  using enum Token::Kind;
  std::string_view remaining = source_.substr(previous.text.end() - source_.begin());
  remaining.remove_prefix(std::min(remaining.find_first_not_of(" \t\r\n"), remaining.size()));
  if (remaining.empty()) return {End, remaining};
  if (isDigit(remaining[0]) ||
      (remaining[0] == '.' && remaining.size() > 1 && isDigit(remaining[1])))
    return {Number, remaining.substr(0, getNumberLength(remaining))};
  if (isNameCharacter(remaining[0]))
    return {Name, {remaining.begin(), std::ranges::find_if_not(remaining, isNameCharacter)}};
  const Token symbol{
      Symbol, remaining.substr(
                  0, std::ranges::count(kTwoCharacterSymbols, remaining.substr(0, 2)) ? 2 : 1)};
  if (kSymbols.find(remaining[0]) != kSymbols.npos) return symbol;
  reject(symbol, remaining[0] >= ' ' && remaining[0] <= '~'
                     ? concat("the character ", remaining[0], " has no meaning here")
                     : "this character is not printable ASCII");
}

void Lexer::reject(const Token& token, const std::string& errorMessage) const {
  constexpr size_t kContextLength = 40;
  const size_t offset = token.text.begin() - source_.begin();
  const std::string_view prefix = source_.substr(0, offset);
  const size_t column = offset - (prefix.rfind('\n') + 1);
  const size_t caretOffset = std::min(column, kContextLength);
  std::string snippet(source_.substr(offset - caretOffset, caretOffset + kContextLength));
  snippet.erase(std::min(snippet.find_first_of("\r\n", caretOffset), snippet.size()));
  std::ranges::replace(snippet, '\t', ' ');
  const std::string line = source_.find('\n') == source_.npos
                               ? ""
                               : concat(", line ", std::ranges::count(prefix, '\n') + 1);
  fail<InputError>(key_, line, ", column ", column + 1, ": ", errorMessage, "\n  ",
                   excerpt(snippet, 2 * kContextLength), "\n  ", std::string(caretOffset, ' '),
                   '^');
}

void Lexer::rejectNext(std::string_view expected) const {
  reject(next_,
         concat("expected ", expected, ", but ",
                next_.kind == Token::Kind::End ? "the text ends"
                                               : concat("found \"", excerpt(next_.text), '"')));
}

} // namespace attnc::parsing
