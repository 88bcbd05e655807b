//     program    = { name "=" expression ";" } expression [ ";" ]
//     expression = binary [ "?" expression ":" expression ]
//     binary     = unary { operator unary }, by the precedence levels of kOperators
//     unary      = ( "-" | "+" | "!" | "~" ) unary | "not" binary | primary [ "**" unary ]
//     primary    = number | "(" expression ")" | name "(" list ")" | name { "[" list "]" }
#include "ir/expression/Parser.h"

#include "ir/expression/CanonicalForm.h"
#include "ir/expression/Lexer.h"
#include "ir/expression/Upgrade.h"
#include "support/Errors.h"
#include "support/SpellingSuggestion.h"

#include <array>
#include <charconv>
#include <cmath>
#include <numbers>

namespace attnc {
namespace {

using namespace parsing;

enum Precedence {
  kOr,
  kAnd,
  kBitOr,
  kBitXor,
  kBitAnd,
  kComparison,
  kShift,
  kAdditive,
  kMultiplicative
};

struct Operator {
  std::string_view symbol;
  Precedence precedence;
  Op op;
};

constexpr auto kOperators = std::to_array<Operator>({
    {"||", kOr, Op::Or},
    {"or", kOr, Op::Or},
    {"&&", kAnd, Op::And},
    {"and", kAnd, Op::And},
    {"|", kBitOr, Op::Or},
    {"^", kBitXor, Op::Xor},
    {"&", kBitAnd, Op::And},
    {"==", kComparison, Op::Equal},
    {"!=", kComparison, Op::NotEqual},
    {"<", kComparison, Op::Less},
    {"<=", kComparison, Op::LessEqual},
    {">", kComparison, Op::Less},
    {">=", kComparison, Op::LessEqual},
    {"<<", kShift, Op::ShiftLeft},
    {">>", kShift, Op::ShiftRight},
    {"+", kAdditive, Op::Add},
    {"-", kAdditive, Op::Subtract},
    {"*", kMultiplicative, Op::Multiply},
    {"/", kMultiplicative, Op::Divide},
    {"//", kMultiplicative, Op::Divide},
    {"%", kMultiplicative, Op::Remainder},
});

/// Whether floor division and true division may differ.
bool isAmbiguousQuotient(const TypedValue& quotient) {
  if (quotient->type != Type::IntValue || quotient->hasUnknownType) return false;
  const TypedValue &x = quotient->operands[0], &y = quotient->operands[1];
  return x->op != Op::Constant || y->op != Op::Constant || y->integer == 0 ||
         x->integer % y->integer != 0;
}

TypedValue applyBinaryOperator(const Operator& binaryOp, const TypedValue& x, const TypedValue& y) {
  if (binaryOp.precedence <= kAnd)
    return buildBitwiseOp(binaryOp.op, {convertToCondition(x), convertToCondition(y)});
  if (binaryOp.precedence <= kBitAnd) return buildBitwiseOp(binaryOp.op, {x, y});
  if (binaryOp.precedence == kComparison)
    return binaryOp.symbol[0] == '>' ? compare(binaryOp.op, y, x) : compare(binaryOp.op, x, y);
  if (binaryOp.precedence == kShift)
    return buildArithmeticOp(binaryOp.op, {convertToInteger(x, "what is shifted"),
                                           convertToInteger(y, "a shift's count")});
  return binaryOp.symbol == "//" ? floor(x / y) : buildArithmeticOp(binaryOp.op, {x, y});
}

using SymbolTable = std::map<std::string_view, TypedValue>;

SymbolTable makeBuiltinSymbols() {
  const auto makeIndex = [](Op op) { return TypedValue(op, Type::IntValue); };
  return {{"s", {Op::Score, Type::Real}},    {"b", makeIndex(Op::Batch)},
          {"h", makeIndex(Op::Head)},        {"i", makeIndex(Op::Query)},
          {"j", makeIndex(Op::Key)},         {"diag", makeIndex(Op::Diagonal)},
          {"q_len", makeIndex(Op::Queries)}, {"kv_len", makeIndex(Op::Keys)},
          {"inf", double{INFINITY}},         {"nan", double{NAN}},
          {"pi", std::numbers::pi},          {"true", convert(1, Type::Bool)},
          {"false", convert(0, Type::Bool)}};
}

bool isKeyword(std::string_view name) { return name == "and" || name == "or" || name == "not"; }

/// The tensors that both expressions have referenced so far.
struct CapturedTensors {
  const std::optional<TensorTypes>& types;
  std::vector<std::string_view> names{};
  std::vector<size_t> ranks{};
};

/// A `/` whose operands may both be integers, as iterators into the source text.
struct Division {
  std::string_view::iterator begin, slash, end;
};

class Parser {
public:
  /// If `divisions` is not null, each integer `/` is appended to it and is never an error.
  Parser(std::string_view key, std::string_view text, CapturedTensors& tensors,
         std::vector<Division>* divisions = nullptr)
      : lexer_(key, text), tensors_(tensors), divisions_(divisions) {}

  TypedValue parseProgram(Type type) {
    while (lexer_.peek().kind == Token::Kind::Name && lexer_.peekSecond().text == "=")
      parseBinding();
    const Token first = lexer_.peek();
    const TypedValue result = parseExpression();
    const bool hasSemicolon = lexer_.accept(";");
    if (lexer_.peek().kind != Token::Kind::End)
      lexer_.rejectNext(hasSemicolon ? "the end" : "an operator");
    if (type == Type::Real && result->type == Type::Bool)
      lexer_.reject(first, "this is a bool, but a score is a number. To hide keys, use keep");
    return locateErrors(first, [&] {
      return type == Type::Bool ? convertToCondition(result) : convert(result, type);
    });
  }

private:
  /// Limits the recursion depth, to prevent a stack overflow.
  class DepthGuard {
  public:
    explicit DepthGuard(Parser& parser) : depth_(parser.depth_) {
      if (++depth_ > kMaxExpressionDepth)
        parser.lexer_.reject(
            parser.lexer_.peek(),
            concat("this is nested deeper than the limit of ", kMaxExpressionDepth));
    }
    DepthGuard(const DepthGuard&) = delete;
    DepthGuard& operator=(const DepthGuard&) = delete;
    ~DepthGuard() { --depth_; }

  private:
    int& depth_;
  };

  /// Reports a TermError from `build` at `token`.
  TypedValue locateErrors(const Token& token, auto build) const {
    try {
      return build();
    } catch (const ExpressionError& error) {
      lexer_.reject(error.token.empty() ? token : Token{.text = error.token}, error.what());
    }
  }

  /// Builds the operation at `token`, which counts towards the limits.
  TypedValue buildOperation(const Token& token, auto build) const {
    return locateErrors(token, [&] { return build().markSourceOperation(); });
  }

  void parseBinding() {
    const Token name = lexer_.consume();
    if (symbols_.contains(name.text) || isKeyword(name.text) ||
        (tensors_.types && tensors_.types->contains(name.text)))
      lexer_.reject(
          name, concat('"', excerpt(name.text), "\" already has a meaning. To compare, write =="));
    lexer_.consume();
    symbols_.emplace(name.text, parseExpression());
    lexer_.expect(";");
  }

  TypedValue parseExpression() {
    TypedValue predicate = parseBinary(kOr);
    const Token questionMark = lexer_.peek();
    if (!lexer_.accept("?")) return predicate;
    const DepthGuard depthGuard(*this);
    const TypedValue trueValue = parseExpression();
    lexer_.expect(":");
    const TypedValue falseValue = parseExpression();
    return buildOperation(questionMark, [&] { return select(predicate, trueValue, falseValue); });
  }

  TypedValue parseBinary(int minPrecedence) {
    bool isNegation = lexer_.peek().text == "!";
    bool isComparison = false;
    const std::string_view first = lexer_.peek().text;
    TypedValue left = parseUnary();
    while (true) {
      const Token token = lexer_.peek();
      const auto* binaryOp = std::ranges::find(kOperators, token.text, &Operator::symbol);
      if (binaryOp == kOperators.end() || binaryOp->precedence < minPrecedence) return left;
      if (binaryOp->precedence == kComparison && isComparison)
        lexer_.reject(token, "comparisons do not chain. Write a < b && b < c, or add parentheses");
      if (binaryOp->precedence == kComparison && isNegation)
        lexer_.reject(token, "the ! before this covers only its left side. Add parentheses");
      lexer_.consume();
      const TypedValue right = parseBinary(binaryOp->precedence + 1);
      left = buildOperation(token, [&] { return applyBinaryOperator(*binaryOp, left, right); });
      if (token.text == "/" && left->type == Type::IntValue && divisions_)
        divisions_->push_back({first.begin(), token.text.begin(), lexer_.peek().text.begin()});
      else if (token.text == "/" && isAmbiguousQuotient(left))
        left = left.withIntegerDivision(token.text);
      isComparison = binaryOp->precedence == kComparison;
      isNegation = false;
    }
  }

  TypedValue parseUnary() {
    const DepthGuard depthGuard(*this);
    const Token token = lexer_.peek();
    if (lexer_.accept("+")) return parseUnary();
    if (lexer_.accept("-")) return buildOperation(token, [&] { return -parseUnary(); });
    if (lexer_.accept("~"))
      return buildOperation(token, [&] { return buildBitwiseOp(Op::Not, {parseUnary()}); });
    if (lexer_.accept("!") || lexer_.accept("not"))
      return buildOperation(token, [&] {
        return buildBitwiseOp(
            Op::Not, {convertToCondition(token.text == "!" ? parseUnary() : parseBinary(kBitOr))});
      });
    TypedValue base = parsePrimary();
    const Token powerToken = lexer_.peek();
    return lexer_.accept("**")
               ? buildOperation(powerToken, [&] { return power(base, parseUnary()); })
               : base;
  }

  TypedValue parsePrimary() {
    const Token token = lexer_.peek();
    if (token.kind == Token::Kind::Number)
      return parseNumber(lexer_.consume()).markSourceOperation();
    if (lexer_.accept("(")) {
      TypedValue inner = parseExpression();
      lexer_.expect(")");
      return inner;
    }
    if (token.kind != Token::Kind::Name || isKeyword(token.text)) lexer_.rejectNext("a value");
    lexer_.consume();
    if (lexer_.peek().text == "(") return parseCall(token);
    const auto value = symbols_.find(token.text);
    if (value == symbols_.end()) return parseTensorAccess(token);
    if (lexer_.peek().text == "[")
      lexer_.reject(token,
                    concat('"', excerpt(token.text), "\" is no tensor, so it takes no index"));
    return value->second.markSourceOperation();
  }

  TypedValue parseNumber(const Token& token) const {
    const bool isHex = toLowerCase(token.text.substr(0, 2)) == "0x";
    const std::string_view digits = token.text.substr(isHex ? 2 : 0);
    const bool isFloat = !isHex && digits.find_first_of(".eE") != digits.npos;
    int64_t integerValue = 0;
    double floatValue = 0;
    const auto [parseEnd, error] =
        isFloat ? std::from_chars(digits.begin(), digits.end(), floatValue)
                : std::from_chars(digits.begin(), digits.end(), integerValue, isHex ? 16 : 10);
    if (parseEnd != digits.end() || error == std::errc::invalid_argument)
      lexer_.reject(token, concat('"', excerpt(token.text), "\" is not a number"));
    if (error != std::errc()) lexer_.reject(token, "this number does not fit in 64 bits");
    if (!isFloat && !isHex && integerValue != 0 && digits[0] == '0')
      lexer_.reject(token, "an integer may not start with 0, which C would read as octal");
    return isFloat ? TypedValue(floatValue)
                   : TypedValue(Op::Constant, Type::IntValue, {}, integerValue);
  }

  TypedValue parseCall(const Token& name) {
    const auto function =
        std::ranges::find(getBuiltinFunctions(), name.text, &BuiltinFunction::name);
    if (function == getBuiltinFunctions().end()) {
      std::vector<std::string_view> candidates;
      for (const BuiltinFunction& other : getBuiltinFunctions()) candidates.push_back(other.name);
      lexer_.reject(name, concat("unknown function \"", excerpt(name.text), "\"; the nearest is \"",
                                 nearest(name.text, candidates), "\". The functions are ",
                                 joined(candidates)));
    }
    lexer_.consume();
    std::vector<TypedValue> arguments;
    do arguments.push_back(parseExpression());
    while (lexer_.accept(","));
    lexer_.expect(")");
    const size_t expectedCount = function->argumentCount;
    if (arguments.size() < expectedCount ||
        (arguments.size() > expectedCount && !function->isVariadic))
      lexer_.reject(name, concat(name.text, " takes ", expectedCount,
                                 function->isVariadic ? " or more" : "",
                                 expectedCount == 1 ? " argument" : " arguments", ", but is given ",
                                 arguments.size()));
    return buildOperation(name, [&] { return function->apply(arguments); });
  }

  TypedValue parseTensorAccess(const Token& name) {
    const Type type = getTensorType(name);
    std::vector<TypedValue> indices;
    while (lexer_.accept("[")) {
      do
        indices.push_back(locateErrors(
            Token(lexer_.peek()), [&] { return convertToInteger(parseExpression(), "an index"); }));
      while (lexer_.accept(","));
      lexer_.expect("]");
    }
    if (indices.size() > kMaxCapturedTensorRank)
      lexer_.reject(name, concat("this has ", indices.size(), " indices, but the limit is ",
                                 kMaxCapturedTensorRank));
    const size_t tensorIndex =
        std::ranges::find(tensors_.names, name.text) - tensors_.names.begin();
    if (tensorIndex == tensors_.names.size()) {
      tensors_.names.push_back(name.text);
      tensors_.ranks.push_back(indices.size());
    }
    if (tensors_.ranks[tensorIndex] != indices.size())
      lexer_.reject(name,
                    concat("the count of indices of ", excerpt(name.text), " is ", indices.size(),
                           " here, but ", tensors_.ranks[tensorIndex], " before"));
    return buildOperation(name, [&] {
      return TypedValue(Op::DataType, type, indices, tensorIndex, 0, !tensors_.types);
    });
  }

  Type getTensorType(const Token& name) const {
    if (!tensors_.types) return Type::IntValue;
    if (const auto found = tensors_.types->find(name.text); found != tensors_.types->end())
      return found->second;
    std::vector<std::string_view> candidates;
    for (const auto& [tensor, type] : *tensors_.types) candidates.push_back(tensor);
    const std::string tensors =
        candidates.empty() ? "none" : excerpt(joined(candidates), /*limit=*/200);
    if (lexer_.peek().text != "[")
      for (const auto& [value, typedValue] : symbols_) candidates.push_back(value);
    const std::string hint =
        candidates.empty()
            ? ""
            : concat("; the nearest is \"", excerpt(nearest(name.text, candidates)), '"');
    lexer_.reject(name, concat("unknown name \"", excerpt(name.text), '"', hint,
                               ". The names in tensors are: ", tensors));
  }

  Lexer lexer_;
  CapturedTensors& tensors_;
  std::vector<Division>* divisions_;
  SymbolTable symbols_ = makeBuiltinSymbols();
  int depth_ = 0;
};

std::optional<TypedValue> parse(std::string_view key, std::string_view text, Type type,
                                CapturedTensors& tensors) {
  if (text.empty()) return std::nullopt;
  if (text.size() > kMaxExpressionBytes)
    fail<InputError>(key, " has ", text.size(), " characters, but the limit is ",
                     kMaxExpressionBytes);
  return Parser(key, text, tensors).parseProgram(type);
}

} // namespace

Programs parseScoreAndKeep(std::string_view score, std::string_view keep,
                           const std::optional<TensorTypes>& tensors) {
  CapturedTensors capturedTensors{tensors};
  std::optional<TypedValue> scoreValue = parse("score", score, Type::Real, capturedTensors);
  std::optional<TypedValue> keepValue = parse("keep", keep, Type::Bool, capturedTensors);
  return canonicalizeExpressions(std::move(scoreValue), std::move(keepValue),
                                 capturedTensors.names);
}

std::string upgradeIntegerDivisions(std::string_view key, std::string_view text) {
  if (text.find('/') == text.npos || text.size() > kMaxExpressionBytes) return std::string(text);
  const std::optional<TensorTypes> unknownTypes;
  CapturedTensors tensors{unknownTypes};
  std::vector<Division> divisions;
  Parser(key, text, tensors, &divisions).parseProgram(key == "keep" ? Type::Bool : Type::Real);

  std::string upgraded;
  for (size_t offset = 0; offset <= text.size(); ++offset) {
    const auto countDivisions = [&](std::string_view::iterator Division::* boundary) {
      return std::ranges::count(divisions, text.begin() + offset, boundary);
    };
    upgraded.append(countDivisions(&Division::end), ')');
    for (auto count = countDivisions(&Division::begin); count > 0; --count) upgraded += " div(";
    upgraded += countDivisions(&Division::slash) ? "," : text.substr(offset, 1);
  }
  return upgraded;
}

bool isUnreservedName(std::string_view name) {
  static const SymbolTable& builtIn = *new SymbolTable(makeBuiltinSymbols());
  return isName(name) && !isKeyword(name) && !builtIn.contains(name);
}

} // namespace attnc
