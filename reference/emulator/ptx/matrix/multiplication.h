// The arithmetic that mma, wmma and wgmma share.
#pragma once

#include "reference/emulator/ptx/matrix/matrix.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::ptx {

struct MatrixShape {
  size_t m, n, k;

  bool operator==(const MatrixShape&) const = default;
};

// Takes a modifier such as "m16n8k16".
MatrixShape take_matrix_shape(Decoder& decoder);

// In the order of their names in take_matrix_type.
enum class MatrixType : uint8_t { f16, bf16, tf32, e4m3, e5m2, s8, u8, f64, f32, s32 };

// Takes the first remaining type.
MatrixType take_matrix_type(Decoder& decoder);
size_t get_element_bytes(MatrixType type);
// b64 for f64, else b32.
Type get_register_type(MatrixType type);
// Of each lane, for a matrix that the lanes hold without duplicates.
size_t count_registers(MatrixType type, size_t element_count);

struct Multiplication {
  MatrixType a_type, b_type, accumulator_type;
  bool saturates = false;
  MatrixForm form{};  // For floating-point types other than f64.

  // Takes .satfinite. Rejects types that do not go together, and records the evidence for the arithmetic.
  void decode_arithmetic(Decoder& decoder, MatrixInstruction instruction);
  // Not for f64. An integer multiplication may have 8 rows instead of 16, and then one fragment of A.
  void multiply_operands(const FragmentOperands& operands) const;
  // For an instruction whose sources start with the fragments of A, B and C. `is_negated` applies to the
  // product. If `has_condition`, the next source says whether to add C.
  DataFlow describe_flow(size_t a_count, size_t b_count, bool is_negated = false,
                         bool has_condition = false) const;
};

// d = a * b + c, on the registers of one mma instruction.
void emit_mma(Decoder& decoder, const Multiplication& multiplication, std::span<const Register> d,
              std::span<const Register> a, std::span<const Register> b, std::span<const Register> c,
              Rounding rounding);
// Takes .rn, .rz, .rm or .rp from an f64 instruction.
Rounding take_mma_rounding(Decoder& decoder, MatrixType type);

}  // namespace lanecheck::emulator::ptx
