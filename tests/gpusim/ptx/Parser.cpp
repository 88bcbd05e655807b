#include "ptx/Syntax.h"
#include "support/Fault.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>

namespace gpusim {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }
bool isWordCharacter(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%';
}

/// Splits at every dot, so `ld.shared::cta.b32` is `ld`, `.shared::cta`, `.b32`.
class Lexer {
public:
  explicit Lexer(std::string_view text) : text(text) { next(); }

  std::string_view peek() const { return token; }
  int line() const { return tokenLine; }

  std::string_view next() {
    const std::string_view previous = token;
    skipBlanks();
    const size_t start = position;
    if (position < text.size()) skipToken();
    token = text.substr(start, position - start);
    return previous;
  }

private:
  bool at(std::string_view prefix) const { return text.substr(position).starts_with(prefix); }
  char current() const { return position < text.size() ? text[position] : '\0'; }
  void skipPast(std::string_view end) {
    const size_t stop = std::min(text.find(end, position), text.size() - end.size()) + end.size();
    tokenLine += std::count(text.begin() + position, text.begin() + stop, '\n');
    position = stop;
  }

  void skipBlanks() {
    while (true) {
      if (std::isspace(static_cast<unsigned char>(current())))
        tokenLine += text[position++] == '\n';
      else if (at("//"))
        skipPast("\n");
      else if (at("/*"))
        skipPast("*/");
      else
        return;
    }
  }

  void skipToken() {
    const char first = text[position++];
    if (first == '"') return skipPast("\"");
    if (isDigit(first)) {
      bool decimal = false;
      while (isWordCharacter(current()) || current() == '.' ||
             (decimal && std::tolower(text[position - 1]) == 'e' && (at("-") || at("+"))))
        decimal |= text[position++] == '.';
    } else if (first == '.' || isWordCharacter(first)) {
      while (isWordCharacter(current()) || at("::")) position += at("::") ? 2 : 1;
    }
  }

  std::string_view text;
  std::string_view token;
  size_t position = 0;
  int tokenLine = 1;
};

std::optional<Space> spaceNamed(std::string_view name) {
  if (name == ".reg") return Space::Register;
  if (name == ".global" || name == ".const") return Space::Global;
  if (name == ".shared") return Space::Shared;
  if (name == ".local") return Space::Local;
  if (name == ".param") return Space::Param;
  return std::nullopt;
}

/// One line of bounded length, for reports.
std::string summarise(std::string_view source) {
  std::string text;
  for (const char c : source) {
    if (!std::isspace(static_cast<unsigned char>(c)))
      text += c;
    else if (!text.ends_with(' '))
      text += ' ';
  }
  constexpr size_t head = 100, tail = 50;
  if (text.size() > head + tail + 10) text.replace(head, text.size() - head - tail, " ... ");
  return text;
}

class Parser {
public:
  explicit Parser(std::string_view text) : lexer(text) {}

  ModuleSyntax parseModule() {
    expect(".version");
    module.version = static_cast<int>(std::lround(std::strtod(word().c_str(), nullptr) * 10));
    expect(".target");
    const std::string target = word();
    if (!target.starts_with("sm_")) fail("a target such as sm_80");
    module.sm = static_cast<int>(std::strtol(target.c_str() + 3, nullptr, 10));
    module.archSpecific = !isDigit(target.back());
    while (accept(",")) word();
    while (!lexer.peek().empty()) parseTopLevel();
    return std::move(module);
  }

private:
  [[noreturn]] void fail(const std::string& wanted) const {
    throw Fault(Rule::Unsupported, format("PTX line %d", lexer.line()),
                "expected " + wanted + " but found '" + std::string(lexer.peek()) + "'");
  }
  bool accept(std::string_view token) {
    if (lexer.peek() != token) return false;
    lexer.next();
    return true;
  }
  void expect(std::string_view token) {
    if (!accept(token)) fail("'" + std::string(token) + "'");
  }
  bool atDirective() const { return lexer.peek().starts_with('.'); }
  std::string word() {
    if (lexer.peek().empty() || !isWordCharacter(lexer.peek()[0])) fail("a name or number");
    return std::string(lexer.next());
  }
  int64_t integer() {
    const Expr value = parseAtom();
    if (value.kind != Expr::Integer) fail("an integer");
    return value.value;
  }
  void skipThrough(std::string_view token) {
    while (!accept(token))
      if (lexer.next().empty()) fail("'" + std::string(token) + "'");
  }

  /// Debug information and hints, which change no result.
  bool skipAnnotation() {
    if (accept(".pragma")) {
      skipThrough(";");
    } else if (accept(".section")) {
      skipThrough("}");
    } else if (lexer.peek() == ".loc" || lexer.peek() == ".file") {
      for (const int line = lexer.line(); lexer.line() == line && !lexer.peek().empty();)
        lexer.next();
    } else {
      return false;
    }
    return true;
  }

  void parseTopLevel() {
    if (skipAnnotation() || accept(".visible") || accept(".weak") || accept(".common")) return;
    if (accept(".address_size")) return expect("64");
    const bool isExtern = accept(".extern");
    if (accept(".entry")) return parseFunction(true);
    if (accept(".func")) return parseFunction(false);
    parseDeclaration(module.variables, isExtern);
  }

  Variable parseVariableType() {
    Variable variable;
    const std::optional<Space> space = spaceNamed(lexer.peek());
    if (!space) fail("a declaration");
    variable.space = *space;
    lexer.next();
    bool describesPointee = false;
    while (atDirective()) {
      if (accept(".align")) {
        const int64_t alignment = integer();
        if (!describesPointee) variable.alignment = alignment;
      } else if (accept(".ptr")) {
        describesPointee = true;
        if (spaceNamed(lexer.peek())) lexer.next();
      } else if (const std::optional<Type> type = typeNamed(lexer.peek().substr(1))) {
        variable.type = *type;
        lexer.next();
      } else {
        fail("a type");
      }
    }
    variable.alignment = std::max<uint32_t>(variable.alignment, variable.type.bytes);
    return variable;
  }

  Variable parseDeclarator(Variable variable) {
    variable.name = word();
    variable.bytes = variable.type.bytes;
    if (accept("<")) {
      variable.range = integer();
      expect(">");
    }
    while (accept("[")) {
      variable.bytes *= lexer.peek() == "]" ? 0 : integer();
      expect("]");
    }
    if (accept("=")) {
      Expr value = parseOperand();
      variable.initialiser = value.kind == Expr::List ? value.items : std::vector{value};
      variable.bytes = std::max(variable.bytes, variable.initialiser.size() * variable.type.bytes);
    }
    return variable;
  }

  void parseDeclaration(std::unordered_map<std::string, Variable>& into, bool isExtern) {
    Variable common = parseVariableType();
    common.isExtern = isExtern;
    do {
      const Variable variable = parseDeclarator(common);
      into[variable.range ? variable.name + "<>" : variable.name] = variable;
    } while (accept(","));
    expect(";");
  }

  std::vector<Variable> parseParameters() {
    std::vector<Variable> parameters;
    if (!accept("(") || accept(")")) return parameters;
    do parameters.push_back(parseDeclarator(parseVariableType()));
    while (accept(","));
    expect(")");
    return parameters;
  }

  std::array<uint32_t, 3> parseExtents() {
    std::array<uint32_t, 3> extents{1, 1, 1};
    for (uint32_t& extent : extents) {
      extent = integer();
      if (!accept(",")) break;
    }
    return extents;
  }

  void parseBounds(LaunchBounds& bounds) {
    while (atDirective()) {
      if (skipAnnotation() || accept(".noreturn")) continue;
      if (accept(".minnctapersm")) {
        bounds.minBlocksPerSm = integer();
      } else if (accept(".maxnreg")) {
        bounds.maxRegisters = integer();
      } else {
        const bool exact = accept(".reqntid");
        if (!exact && !accept(".maxntid")) fail("a launch bound (clusters are not simulated)");
        const auto extents = parseExtents();
        bounds.maxThreads = extents[0] * extents[1] * extents[2];
        if (exact) bounds.requiredThreads = extents;
      }
    }
  }

  void parseFunction(bool isKernel) {
    Function function;
    function.isKernel = isKernel;
    function.returns = parseParameters();
    function.name = word();
    function.parameters = parseParameters();
    parseBounds(function.bounds);
    if (accept(";")) return;
    expect("{");
    parseScope(function, -1);
    module.functions.push_back(std::move(function));
  }

  void parseScope(Function& function, int parent) {
    const int scope = static_cast<int>(function.scopes.size());
    function.scopes.emplace_back().parent = parent;
    while (!accept("}")) {
      if (skipAnnotation() || accept(";")) continue;
      if (accept("{"))
        parseScope(function, scope);
      else if (atDirective())
        parseDeclaration(function.scopes[scope].variables, false);
      else
        parseStatement(function, scope);
    }
  }

  void parseLabel(Function& function, int scope, const std::string& name) {
    if (!accept(".branchtargets")) {
      function.scopes[scope].labels[name] = static_cast<int>(function.statements.size());
      return;
    }
    do function.scopes[scope].branchTables[name].push_back(word());
    while (accept(","));
    expect(";");
  }

  void parseStatement(Function& function, int scope) {
    Statement statement;
    statement.line = lexer.line();
    statement.scope = scope;
    const char* start = lexer.peek().data();
    if (accept("@")) statement.guard = parseAtom();
    statement.opcode = word();
    if (accept(":")) return parseLabel(function, scope, statement.opcode);
    while (atDirective()) statement.modifiers.emplace_back(lexer.next().substr(1));
    statement.operands = parseOperands(";");
    statement.text = summarise({start, lastClose});
    function.statements.push_back(std::move(statement));
  }

  std::vector<Expr> parseOperands(std::string_view close) {
    std::vector<Expr> operands;
    if (lexer.peek() != close) {
      do operands.push_back(parseOperand());
      while (accept(","));
    }
    lastClose = lexer.peek().data();
    expect(close);
    return operands;
  }

  Expr parseOperand() {
    if (accept("{")) return {.kind = Expr::List, .items = parseOperands("}")};
    if (accept("(")) return {.kind = Expr::List, .items = parseOperands(")")};
    if (accept("[")) return {.kind = Expr::Address, .items = parseOperands("]")};
    Expr first = parseAtom();
    if (accept("|")) return {.kind = Expr::List, .items = {first, parseAtom()}};
    while (accept("+") || lexer.peek() == "-") first.value += integer();
    return first;
  }

  Expr parseAtom() {
    const bool inverted = accept("!");
    const bool negative = accept("-");
    std::string text = word();
    if (isDigit(text[0])) return parseNumber(text, negative);
    if (text == "generic" && accept("(")) return parseOperands(")").at(0);
    if (atDirective()) text += lexer.next(); // %tid.x
    return {.name = text, .negated = inverted};
  }

  static Expr parseNumber(const std::string& text, bool negative) {
    const int prefix = text.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : 0;
    const auto digits = [&](int skip, int base) {
      return std::strtoull(text.c_str() + skip, nullptr, base);
    };
    const auto number = [](Expr::Kind kind, uint64_t bits) {
      return Expr{.kind = kind, .value = static_cast<int64_t>(bits)};
    };
    const uint64_t sign = negative;
    if (prefix == 'f') return number(Expr::Single, digits(2, 16) ^ (sign << 31));
    if (prefix == 'd') return number(Expr::Double, digits(2, 16) ^ (sign << 63));
    if (text.find('.') != std::string::npos)
      return number(Expr::Double,
                    std::bit_cast<uint64_t>(std::strtod(text.c_str(), nullptr)) ^ (sign << 63));
    const uint64_t size = prefix == 'b' ? digits(2, 2) : digits(0, 0);
    return number(Expr::Integer, negative ? -size : size);
  }

  Lexer lexer;
  ModuleSyntax module;
  const char* lastClose = nullptr;
};

} // namespace

ModuleSyntax parsePtx(std::string_view text) { return Parser(text).parseModule(); }

} // namespace gpusim
