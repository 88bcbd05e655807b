#pragma once

#include <string>
#include <string_view>

namespace attnc::parsing {

struct Token {
  enum class Kind { End, Name, Number, Symbol };

  Kind kind = Kind::End;
  std::string_view text{}; ///< A substring of the source.
};

bool isName(std::string_view text);

/// Tokenizes one expression, and reports errors with source locations.
class Lexer {
public:
  /// `key` is the name of the expression in error messages.
  Lexer(std::string_view key, std::string_view source);

  const Token& peek() const { return next_; }
  Token peekSecond() const { return scanAfter(next_); }
  Token consume();
  /// Consumes the next token if it has this text.
  bool accept(std::string_view text);
  void expect(std::string_view text);

  /// These throw InputError.
  [[noreturn]] void reject(const Token& token, const std::string& errorMessage) const;
  [[noreturn]] void rejectNext(std::string_view expected) const;

private:
  Token scanAfter(const Token& previous) const;

  std::string_view key_;
  std::string_view source_;
  Token next_;
};

} // namespace attnc::parsing
