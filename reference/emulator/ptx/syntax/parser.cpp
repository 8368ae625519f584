// A recursive-descent parser for PTX.
#include <algorithm>
#include <bit>
#include <charconv>
#include <ranges>
#include <unordered_map>

#include "reference/emulator/ptx/syntax/lexer.h"
#include "reference/emulator/ptx/syntax/syntax.h"
#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

using TokenKind = Token::Kind;

constexpr uint64_t kMaxVariableBytes = uint64_t{1} << 32;
constexpr size_t kMaxNestingDepth = 256;

// What declarations at module and function scope have in common.
class Parser {
 protected:
  Parser(std::string_view text, size_t offset, int line) : lexer_(text, offset, line) {}

  bool accept_directive(std::string_view name) { return lexer_.accept_token(TokenKind::directive, name); }

  void skip_statement() {
    while (!lexer_.accept_token(';')) {
      if (lexer_.is_next(TokenKind::end)) lexer_.throw_syntax_error("';'");
      lexer_.take_token();
    }
  }

  Operand parse_literal() {
    const bool is_negative = lexer_.accept_token('-');
    if (!lexer_.is_next(TokenKind::number)) lexer_.throw_syntax_error("a number");
    std::string_view digits = lexer_.peek_token().text;
    Operand literal{.kind = Operand::Kind::integer};
    const int prefix = digits.size() > 2 && digits[0] == '0' ? digits[1] | 0x20 : 0;
    std::from_chars_result result{};
    if (digits.contains('.')) {
      double value = 0;
      result = std::from_chars(digits.begin(), digits.end(), value);
      literal = {.kind = Operand::Kind::f64_bits, .value = std::bit_cast<uint64_t>(value)};
    } else {
      if (digits.ends_with('U')) digits.remove_suffix(1);
      if (prefix == 'f') literal.kind = Operand::Kind::f32_bits;
      if (prefix == 'd') literal.kind = Operand::Kind::f64_bits;
      const bool is_hexadecimal = prefix == 'x' || prefix == 'f' || prefix == 'd';
      const int base = is_hexadecimal ? 16 : prefix == 'b' ? 2 : digits[0] == '0' ? 8 : 10;
      if (base == 16 || base == 2) digits.remove_prefix(2);
      result = std::from_chars(digits.begin(), digits.end(), literal.value, base);
    }
    if (result.ec != std::errc{} || result.ptr != digits.end()) lexer_.throw_syntax_error("a valid number");
    lexer_.take_token();
    if (is_negative && literal.kind == Operand::Kind::integer) literal.value = -literal.value;
    if (is_negative && literal.kind == Operand::Kind::f32_bits) literal.value ^= uint64_t{1} << 31;
    if (is_negative && literal.kind == Operand::Kind::f64_bits) literal.value ^= uint64_t{1} << 63;
    return literal;
  }

  uint64_t parse_integer() { return parse_literal().value; }
  int parse_small_integer() { return static_cast<int>(std::min<uint64_t>(parse_integer(), INT32_MAX)); }

  // "+ 8", "+ -8", "- 8" and "+ 4 * 2", in any number.
  uint64_t parse_offset() {
    uint64_t offset = 0;
    while (lexer_.accept_token('+') || lexer_.is_next('-')) {
      uint64_t term = parse_integer();
      while (lexer_.accept_token('*')) term *= parse_integer();
      offset += term;
    }
    return offset;
  }

  std::optional<StateSpace> accept_state_space() {
    using enum StateSpace;
    for (const auto& [name, space] : {std::pair{"reg", registers},
                                      {"param", parameter},
                                      {"local", local},
                                      {"shared", shared},
                                      {"global", global},
                                      {"const", constant}}) {
      if (accept_directive(name)) return space;
    }
    return std::nullopt;
  }

  // What follows the state space and precedes the names.
  Symbol parse_attributes(StateSpace space) {
    Symbol symbol{.name = {}, .space = space, .alignment = 0};
    uint64_t element_count = 1;
    bool is_pointer = false;  // Then the alignment and state space are those of what it points to.
    while (lexer_.is_next(TokenKind::directive)) {
      if (accept_directive("align")) {
        const uint64_t alignment = parse_integer();
        if (!std::has_single_bit(alignment) || alignment > 1 << 16) lexer_.throw_syntax_error("an alignment");
        if (!is_pointer) symbol.alignment = alignment;
      } else if (accept_directive("ptr")) {
        is_pointer = true;
        accept_state_space();
      } else if (accept_directive("attribute")) {
        lexer_.expect_token('(');
        lexer_.expect_token(TokenKind::directive);
        lexer_.expect_token(')');
      } else if (space != StateSpace::registers && accept_directive("v2")) {
        element_count = 2;
      } else if (space != StateSpace::registers && accept_directive("v4")) {
        element_count = 4;
      } else if (const std::optional<Type> type = find_type(lexer_.peek_token().text)) {
        symbol.type = *type;
        lexer_.take_token();
      } else {
        lexer_.throw_syntax_error("a supported type");
      }
    }
    if (symbol.type.bits == 0) lexer_.throw_syntax_error("a type");
    symbol.bytes = element_count * ((symbol.type.bits + 7) / 8);
    if (symbol.alignment == 0) symbol.alignment = symbol.bytes;
    return symbol;
  }

  Symbol parse_declarator(Symbol symbol) {
    symbol.name = lexer_.expect_token(TokenKind::identifier);
    const uint64_t element_bytes = symbol.bytes;
    while (lexer_.accept_token('[')) {
      const uint64_t count = lexer_.is_next(']') ? 0 : parse_integer();
      require(count < kMaxVariableBytes && symbol.bytes * count < kMaxVariableBytes,
              "PTX line {}: {} is larger than 4 GiB", lexer_.peek_token().line, symbol.name);
      symbol.bytes *= count;
      lexer_.expect_token(']');
    }
    if (lexer_.accept_token('=')) {
      symbol.initializer = parse_initializer();
      if (symbol.bytes == 0) symbol.bytes = element_bytes * symbol.initializer.size();
    }
    return symbol;
  }

  Lexer lexer_;

 private:
  // Nested lists are flattened.
  std::vector<Operand> parse_initializer() {
    std::vector<Operand> values;
    size_t depth = 0;
    do {
      while (lexer_.accept_token('{')) ++depth;
      if (lexer_.is_next(TokenKind::identifier)) {
        const bool is_generic = lexer_.accept_token(TokenKind::identifier, "generic");
        if (is_generic) lexer_.expect_token('(');
        values.push_back({.name = std::string(lexer_.expect_token(TokenKind::identifier))});
        if (is_generic) lexer_.expect_token(')');
        values.back().value = parse_offset();
      } else {
        values.push_back(parse_literal());
      }
      while (depth > 0 && lexer_.accept_token('}')) --depth;
      if (depth > 0) lexer_.expect_token(',');
    } while (depth > 0);
    return values;
  }
};

class ModuleParser : Parser {
 public:
  explicit ModuleParser(ModuleSyntax& module) : Parser(module.text, 0, 1), module_(module) {}

  void parse_declarations() {
    if (!accept_directive("version")) lexer_.throw_syntax_error(".version");
    lexer_.expect_token(TokenKind::number);
    while (!lexer_.is_next(TokenKind::end)) parse_declaration();
  }

 private:
  void parse_declaration() {
    const size_t begin = lexer_.peek_token().offset;
    for (const char* linkage : {"visible", "extern", "weak", "common"}) accept_directive(linkage);
    if (accept_directive("entry")) return parse_function(begin, /*is_kernel=*/true);
    if (accept_directive("func")) return parse_function(begin, /*is_kernel=*/false);
    if (accept_directive("pragma") || accept_directive("alias")) return skip_statement();
    if (accept_directive("target")) {
      module_.target = lexer_.expect_token(TokenKind::identifier);
      while (lexer_.accept_token(',')) lexer_.expect_token(TokenKind::identifier);
    } else if (accept_directive("address_size")) {
      if (!lexer_.accept_token(TokenKind::number, "64")) lexer_.throw_syntax_error("an address size of 64");
    } else if (accept_directive("file")) {
      const int number = parse_small_integer();
      module_.files[number] = lexer_.expect_token(TokenKind::string);
      while (lexer_.accept_token(',')) parse_integer();
    } else if (accept_directive("section")) {
      lexer_.expect_token(TokenKind::directive);
      lexer_.skip_braces();
    } else if (const std::optional<StateSpace> space = accept_state_space()) {
      const Symbol attributes = parse_attributes(*space);
      do {
        Symbol variable = parse_declarator(attributes);
        module_.variables[variable.name] = variable;
      } while (lexer_.accept_token(','));
      lexer_.expect_token(';');
    } else {
      lexer_.throw_syntax_error("a supported declaration");
    }
  }

  size_t parse_parameters(Function& function) {
    if (!lexer_.accept_token('(')) return 0;
    size_t count = 0;
    for (; !lexer_.accept_token(')'); ++count) {
      if (count > 0) lexer_.expect_token(',');
      const std::optional<StateSpace> space = accept_state_space();
      if (!space || (space != StateSpace::parameter && space != StateSpace::registers))
        lexer_.throw_syntax_error("a parameter");
      function.symbols.push_back(parse_declarator(parse_attributes(*space)));
    }
    return count;
  }

  void parse_function(size_t begin, bool is_kernel) {
    Function function{.name = {}, .is_kernel = is_kernel, .text_begin = begin};
    if (!is_kernel) function.result_count = parse_parameters(function);
    function.name = lexer_.expect_token(TokenKind::identifier);
    function.parameter_count = parse_parameters(function);
    while (lexer_.is_next(TokenKind::directive)) {
      if (accept_directive("pragma")) {
        skip_statement();
        continue;
      }
      std::vector<uint64_t>& values = function.directives[std::string(lexer_.take_token().text)];
      while (lexer_.is_next(TokenKind::number)) {
        values.push_back(parse_integer());
        lexer_.accept_token(',');
      }
    }
    if (lexer_.accept_token(';')) {
      module_.functions.try_emplace(function.name, function);
      return;
    }
    function.body_begin = lexer_.peek_token().offset;
    function.body_line = lexer_.peek_token().line;
    function.text_end = lexer_.skip_braces();
    module_.functions[function.name] = function;
  }

  ModuleSyntax& module_;
};

class BodyParser : Parser {
 public:
  BodyParser(const ModuleSyntax& module, Function& function)
      : Parser(std::string_view(module.text).substr(0, function.text_end), function.body_begin,
               function.body_line),
        function_(function) {}

  void parse_body() {
    for (const auto& [index, symbol] : std::views::enumerate(function_.symbols))
      scopes_[0].symbols[symbol.name] = static_cast<int>(index);
    while (!lexer_.is_next(TokenKind::end)) parse_item();
    // Labels may follow their uses, so names are resolved last.
    for (auto [statement, scope] : std::views::zip(function_.statements, statement_scopes_)) {
      if (statement.guard) resolve_names(*statement.guard, scope);
      for (Operand& operand : statement.operands) resolve_names(operand, scope);
    }
    for (const auto& [symbol, scope] : target_lists_) {
      std::vector<Operand> targets = std::move(function_.symbols[symbol].branch_targets);
      for (Operand& target : targets) resolve_names(target, scope);
      function_.symbols[symbol].branch_targets = std::move(targets);
    }
  }

 private:
  // "%r<100>". Its registers become symbols when they are first used.
  struct RegisterRange {
    Symbol attributes;
    uint64_t count;
  };

  struct Scope {
    size_t parent = 0;
    size_t depth = 0;
    std::unordered_map<std::string, int> symbols{};
    std::vector<RegisterRange> ranges{};
  };

  int declare_symbol(Symbol symbol, size_t scope) {
    const int index = static_cast<int>(function_.symbols.size());
    scopes_[scope].symbols[symbol.name] = index;
    function_.symbols.push_back(std::move(symbol));
    return index;
  }

  int find_symbol(const std::string& name, size_t scope) {
    for (;; scope = scopes_[scope].parent) {
      const auto symbol = scopes_[scope].symbols.find(name);
      if (symbol != scopes_[scope].symbols.end()) return symbol->second;
      for (const auto& [attributes, count] : scopes_[scope].ranges) {
        if (!name.starts_with(attributes.name)) continue;
        uint64_t number = 0;
        const char* end = name.data() + name.size();
        const auto result = std::from_chars(name.data() + attributes.name.size(), end, number);
        if (result.ec != std::errc{} || result.ptr != end || number >= count) continue;
        Symbol instance = attributes;
        instance.name = name;
        return declare_symbol(std::move(instance), scope);
      }
      if (scope == 0) return Operand::kNoSymbol;
    }
  }

  void resolve_names(Operand& operand, size_t scope) {
    if (operand.kind == Operand::Kind::name) operand.symbol = find_symbol(operand.name, scope);
    for (Operand& element : operand.elements) resolve_names(element, scope);
  }

  void parse_item() {
    if (lexer_.accept_token('{')) {
      if (scopes_[scope_].depth == kMaxNestingDepth) lexer_.throw_syntax_error("fewer nested blocks");
      scopes_.push_back({scope_, scopes_[scope_].depth + 1});
      scope_ = scopes_.size() - 1;
    } else if (lexer_.accept_token('}')) {
      scope_ = scopes_[scope_].parent;
    } else if (accept_directive("loc")) {
      parse_location();
    } else if (accept_directive("pragma")) {
      skip_statement();
    } else if (const std::optional<StateSpace> space = accept_state_space()) {
      parse_variables(*space);
    } else if (!lexer_.accept_token(';')) {
      parse_statement();
    }
  }

  SourcePosition parse_position() {
    return {parse_small_integer(), parse_small_integer(), parse_small_integer()};
  }

  void parse_location() {
    positions_ = {parse_position()};
    while (lexer_.accept_token(',')) {
      if (lexer_.accept_token(TokenKind::identifier, "inlined_at")) {
        const SourcePosition caller = parse_position();
        const auto chain = inlining_chains_.try_emplace(caller, 1, caller).first;
        positions_.append_range(chain->second | std::views::take(kMaxNestingDepth - positions_.size()));
      } else {
        lexer_.expect_token(TokenKind::identifier);
        lexer_.take_token();
        parse_offset();
      }
    }
    inlining_chains_[positions_[0]] = positions_;
  }

  void parse_variables(StateSpace space) {
    const Symbol attributes = parse_attributes(space);
    do {
      Symbol symbol = parse_declarator(attributes);
      if (lexer_.accept_token('<')) {
        scopes_[scope_].ranges.push_back({std::move(symbol), parse_integer()});
        lexer_.expect_token('>');
      } else {
        declare_symbol(std::move(symbol), scope_);
      }
    } while (lexer_.accept_token(','));
    lexer_.expect_token(';');
  }

  void parse_label(std::string name) {
    if (accept_directive("callprototype") || accept_directive("calltargets")) return skip_statement();
    Symbol label{.name = std::move(name), .space = StateSpace::generic};
    if (accept_directive("branchtargets")) {
      label.branch_targets = parse_operands(';', 0);
      target_lists_.emplace_back(declare_symbol(std::move(label), scope_), scope_);
    } else {
      label.label_target = function_.statements.size();
      declare_symbol(std::move(label), scope_);
    }
  }

  void parse_statement() {
    Statement statement{};
    statement.positions = positions_;
    statement.ptx_line = lexer_.peek_token().line;
    statement.text_offset = lexer_.peek_token().offset;
    if (lexer_.accept_token('@')) statement.guard = parse_scalar();
    statement.mnemonic = lexer_.expect_token(TokenKind::identifier);
    if (!statement.guard && lexer_.accept_token(':')) return parse_label(std::move(statement.mnemonic));
    while (lexer_.is_next(TokenKind::directive)) statement.modifiers.emplace_back(lexer_.take_token().text);
    statement.operands = parse_operands(';', 0);
    function_.statements.push_back(std::move(statement));
    statement_scopes_.push_back(scope_);
  }

  std::vector<Operand> parse_operands(char terminator, int depth) {
    if (depth > 2) lexer_.throw_syntax_error("an operand");
    std::vector<Operand> operands;
    while (!lexer_.accept_token(terminator)) {
      if (!operands.empty()) lexer_.expect_token(',');
      operands.push_back(parse_operand(depth));
    }
    return operands;
  }

  Operand parse_operand(int depth) {
    using enum Operand::Kind;
    if (lexer_.accept_token('{')) return {.kind = vector, .elements = parse_operands('}', depth + 1)};
    if (lexer_.accept_token('(')) return {.kind = list, .elements = parse_operands(')', depth + 1)};
    if (lexer_.accept_token('[')) {
      Operand operand{.kind = address, .elements = parse_operands(']', depth + 1)};
      if (operand.elements.empty()) lexer_.throw_syntax_error("an address before this");
      if (operand.elements[0].kind == name) operand.value = std::exchange(operand.elements[0].value, 0);
      return operand;
    }
    Operand operand = parse_scalar();
    if (!lexer_.accept_token('|')) return operand;
    return {.kind = pair, .elements = {std::move(operand), parse_scalar()}};
  }

  Operand parse_scalar() {
    Operand operand{.is_negated = lexer_.accept_token('!')};
    if (!operand.is_negated && !lexer_.is_next(TokenKind::identifier)) {
      operand = parse_literal();
    } else {
      operand.name = lexer_.expect_token(TokenKind::identifier);
      if (operand.name == "_") operand.kind = Operand::Kind::sink;
      if (operand.name == "WARP_SZ") operand = {.kind = Operand::Kind::integer, .value = 32};
      if (lexer_.is_next(TokenKind::directive)) operand.name += fmt::format(".{}", lexer_.take_token().text);
    }
    operand.value += parse_offset();
    return operand;
  }

  Function& function_;
  std::vector<Scope> scopes_{Scope{}};
  size_t scope_ = 0;
  std::vector<size_t> statement_scopes_;
  std::vector<std::pair<int, size_t>> target_lists_;  // Symbol and scope.
  std::vector<SourcePosition> positions_;
  std::map<SourcePosition, std::vector<SourcePosition>> inlining_chains_;
};

}  // namespace

ModuleSyntax parse_module(std::string text) {
  ModuleSyntax module{std::move(text)};
  ModuleParser(module).parse_declarations();
  return module;
}

Function parse_function_body(const ModuleSyntax& module, Function declaration) {
  BodyParser(module, declaration).parse_body();
  return declaration;
}

}  // namespace lanecheck::emulator::ptx
