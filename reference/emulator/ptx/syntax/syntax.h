// The syntax tree of a PTX module.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/emulator/engine/instruction.h"

namespace lanecheck::emulator::ptx {

using namespace engine;

struct Type {
  enum class Kind : uint8_t { predicate, untyped, unsigned_integer, signed_integer, floating_point };

  std::string_view name;  // "f16x2"
  Kind kind;
  int bits;  // Of the whole operand, so 32 for f16x2. A predicate has 1.

  bool is_signed() const { return kind == Kind::signed_integer; }
  bool is_float() const { return kind == Kind::floating_point; }
  bool operator==(std::string_view other_name) const { return name == other_name; }
};

constexpr Type kPredicateType{"pred", Type::Kind::predicate, 1};

std::optional<Type> find_type(std::string_view name);
Type get_untyped(int bits);

struct Operand {
  enum class Kind : uint8_t {
    name,
    integer,
    f32_bits,
    f64_bits,
    sink,     // _
    vector,   // {a, b}
    list,     // (a, b), in a call
    pair,     // a|b
    address,  // [elements[0] + value], or [elements[0], elements[1]] for a tensor map and its coordinates
  };
  static constexpr int kNoSymbol = -1;

  Kind kind = Kind::name;
  bool is_negated = false;  // !p
  // An index into Function::symbols. kNoSymbol for special registers and the module's names.
  int symbol = kNoSymbol;
  std::string name{};
  uint64_t value = 0;  // A literal, or the offset added to a name or an address.
  std::vector<Operand> elements{};

  bool is_literal() const {
    return kind == Kind::integer || kind == Kind::f32_bits || kind == Kind::f64_bits;
  }
};

struct SourcePosition {
  int file = 0;  // A key of ModuleSyntax::files.
  int line = 0;  // 0 without line information.
  int column = 0;

  auto operator<=>(const SourcePosition&) const = default;
};

struct Statement : Opcode {
  std::vector<Operand> operands{};
  std::optional<Operand> guard{};
  std::vector<SourcePosition> positions{};  // The innermost first, then each call that it was inlined into.
  int ptx_line = 0;
  size_t text_offset = 0;
};

// A register, variable, parameter or label.
struct Symbol {
  std::string name;
  StateSpace space = StateSpace::registers;
  Type type{};
  uint64_t bytes = 0;  // 0 for an array without a size, which is dynamic shared memory.
  uint64_t alignment = 1;
  std::vector<Operand> initializer{};
  std::optional<size_t> label_target{};  // An index into Function::statements.
  std::vector<Operand> branch_targets{};
};

struct Function {
  std::string name;
  bool is_kernel = false;
  std::vector<Symbol> symbols{};  // Results first, then parameters, then what the body declares.
  size_t result_count = 0;
  size_t parameter_count = 0;
  std::map<std::string, std::vector<uint64_t>, std::less<>> directives{};  // "maxntid", "reqnctapercluster"

  // The body is parsed on first use, since a module may have hundreds of kernels.
  size_t text_begin = 0;
  size_t body_begin = 0;  // 0 for a declaration.
  size_t text_end = 0;
  int body_line = 0;
  std::vector<Statement> statements{};
};

struct ModuleSyntax {
  std::string text;
  std::string target{};  // "sm_90a"
  std::map<int, std::string> files{};
  std::map<std::string, Symbol, std::less<>> variables{};
  std::map<std::string, Function, std::less<>> functions{};
};

// Both throw InvalidInputError with the line of `text`. parse_module leaves the functions' bodies unparsed.
ModuleSyntax parse_module(std::string text);
Function parse_function_body(const ModuleSyntax& module, Function declaration);

}  // namespace lanecheck::emulator::ptx
