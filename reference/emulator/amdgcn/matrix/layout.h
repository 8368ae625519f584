// Where MFMA and WMMA keep the elements of their matrices.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/numerics/dtype.h"

namespace lanecheck::emulator::amdgcn {

enum class MatrixFamily : uint8_t { mfma, rdna3_wmma, rdna4_wmma };

// Everything that determines an instruction's layout.
struct MatrixShape {
  MatrixFamily family;
  int width;  // M and N.
  int depth;
  int block_count;
  DType a_type;
  DType b_type;
  DType accumulator_type;
  // MFMA's cbsz, abid and blgp.
  int a_broadcast_size = 0;
  int a_broadcast_block = 0;
  int b_lane_pattern = 0;
  bool uses_high_halves = false;  // For a 16-bit accumulator on RDNA3.
  bool is_c_constant = false;     // Then C has one register.

  bool operator==(const MatrixShape&) const = default;
};

// An operand's rows are its registers in order, each with the low half of the wave first.
struct OperandLayout {
  int element_bits;
  int register_count = 0;
  // For each element, its index in the concatenation of the rows.
  std::vector<uint16_t> indices{};

  int count_row_elements() const { return 32 * 32 / element_bits; }
};

// Independent products of (row_count, depth) by (depth, width), each row-major. RDNA3 has two: each half of
// the wave computes every other row of D from its own copies of A and B.
struct MatrixLayout {
  explicit MatrixLayout(const MatrixShape& shape);

  int half_count;
  int block_count;
  int row_count;
  OperandLayout a;
  OperandLayout b;
  OperandLayout c;
  OperandLayout d;
};

}  // namespace lanecheck::emulator::amdgcn
