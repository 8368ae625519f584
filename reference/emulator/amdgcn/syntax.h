// One machine instruction, as llvm-objdump prints it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/emulator/engine/instruction.h"

namespace lanecheck::emulator::amdgcn {

using namespace engine;

// The numbers of the named scalar registers. Each 64-bit one continues in the next number.
constexpr int kVcc = 106;
constexpr int kFirstTrapRegister = 108;  // ttmp0
constexpr int kM0 = 124;
constexpr int kExec = 126;
constexpr int kScalarRegisterCount = 128;
constexpr int kVectorRegisterCount = 256;
constexpr int kRegisterCount = kScalarRegisterCount + 2 * kVectorRegisterCount;

struct Operand {
  enum class Kind : uint8_t {
    vgpr,
    agpr,
    sgpr,
    integer,  // An inline constant, or a literal.
    real,     // An inline constant such as 0.5.
    none,     // "off" or "null"
    name,     // Anything else, such as "src_shared_base" or "hwreg(HW_REG_MODE, 4, 2)".
  };
  enum class Part : uint8_t { whole, low, high };  // v1, v1.l, v1.h

  Kind kind = Kind::name;
  int first_register = 0;
  int register_count = 0;
  Part part = Part::whole;
  bool is_absolute = false;
  bool is_negated = false;
  bool is_sign_extended = false;  // sext(v1)
  int64_t integer = 0;
  double real = 0;
  std::string name{};

  bool is_vector() const { return kind == Kind::vgpr || kind == Kind::agpr; }
  bool is_register() const { return is_vector() || kind == Kind::sgpr; }
  bool is_constant() const { return kind == Kind::integer || kind == Kind::real; }
  // Below kRegisterCount: the scalar registers, then the VGPRs, then the AGPRs.
  int get_register_id(int word = 0) const {
    return first_register + word + (is_vector() ? kScalarRegisterCount : 0) +
           (kind == Kind::agpr ? kVectorRegisterCount : 0);
  }
};

struct Modifier {
  std::string name;     // "op_sel", "clamp", "mul"
  std::string value{};  // "[0,1,0]", "", "2"
};

// The mnemonic has no suffix for the encoding (_e32, _e64, _dpp, _sdwa). The two operations of a dual issue
// are two statements under their ordinary mnemonics: v_dual_mul_f32 is v_mul_f32.
struct Statement : Opcode {
  enum class Encoding : uint8_t { plain, dpp, sdwa };

  // The destinations of a vector ALU instruction come first. Its implicit operands are explicit here: v_cmpx
  // has EXEC as its last destination, and v_cndmask and v_div_fmas have VCC as their last source.
  std::vector<Operand> operands{};
  size_t destination_count = 0;  // Of a scalar or vector ALU instruction.
  std::vector<Modifier> options{};
  Encoding encoding = Encoding::plain;
  bool is_issued_with_previous = false;  // The second operation of a dual issue.
  uint64_t address = 0;                  // In the code object.
  uint16_t immediate_field = 0;          // The low 16 bits of the encoding.

  const Modifier* find_option(std::string_view name) const;
};

// A decimal or hexadecimal integer.
std::optional<int64_t> parse_integer(std::string_view text);

// Parses the output of llvm-objdump -d. What it cannot decode becomes a statement with the mnemonic ".long".
std::vector<Statement> parse_listing(std::string_view listing, int wave_size);

}  // namespace lanecheck::emulator::amdgcn
