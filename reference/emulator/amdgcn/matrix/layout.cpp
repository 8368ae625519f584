#include "reference/emulator/amdgcn/matrix/layout.h"

#include <algorithm>

namespace lanecheck::emulator::amdgcn {
namespace {

// An element's lane, and its index among that lane's elements.
struct Slot {
  int lane;
  int item;
};

// `vector_index` is a row of A or a column of B. Runs of consecutive k alternate between groups of lanes.
Slot locate_factor(const MatrixShape& shape, DType type, int block, int vector_index, int k) {
  if (shape.family == MatrixFamily::rdna3_wmma) return {vector_index + 16 * block, k};
  const int bits = get_traits(type).bit_width;
  const bool is_mfma = shape.family == MatrixFamily::mfma;
  const int group_count = (is_mfma ? 64 : 32) / (shape.width * shape.block_count);
  const int run_length = std::min(shape.depth / group_count, (is_mfma ? 128 : 64) / bits);
  const int run = k / run_length;
  return {vector_index + shape.width * (block + shape.block_count * (run % group_count)),
          run / group_count * run_length + k % run_length};
}

Slot locate_accumulator(const MatrixShape& shape, int block, int row, int column) {
  if (shape.family == MatrixFamily::rdna3_wmma) {
    const int items_per_register = 32 / get_traits(shape.accumulator_type).bit_width;
    return {column + 16 * block, row * items_per_register + (shape.uses_high_halves ? 1 : 0)};
  }
  if (shape.family == MatrixFamily::rdna4_wmma) return {column + 16 * (row / 8), row % 8};
  // Runs of four rows, of one block after another, alternate between groups of lanes.
  const int run = (block * shape.width + row) / 4;
  const int group_count = 64 / shape.width;
  return {column + shape.width * (run % group_count), run / group_count * 4 + row % 4};
}

int select_a_lane(const MatrixShape& shape, int lane) {
  const int lane_count = 64 >> shape.a_broadcast_size;
  return lane % lane_count + lane_count * shape.a_broadcast_block;
}

int select_b_lane(const MatrixShape& shape, int lane) {
  const int pattern = shape.b_lane_pattern;
  if (pattern >= 4) return lane % 16 + 16 * (pattern - 4);
  return std::array{lane, lane % 32, lane % 32 + 32, (lane + 16) % 64}.at(pattern);
}

}  // namespace

MatrixLayout::MatrixLayout(const MatrixShape& shape)
    : half_count(shape.family == MatrixFamily::mfma ? 2 : 1),
      block_count(shape.family == MatrixFamily::rdna3_wmma ? 2 : shape.block_count),
      row_count(shape.family == MatrixFamily::rdna3_wmma ? shape.width / 2 : shape.width),
      a{get_traits(shape.a_type).bit_width},
      b{get_traits(shape.b_type).bit_width},
      c{get_traits(shape.accumulator_type).bit_width},
      d{c.element_bits} {
  const auto append_slot = [&](OperandLayout& operand, Slot slot) {
    const int items_per_register = 32 / operand.element_bits;
    const int register_index = slot.item / items_per_register;
    const int word = register_index * half_count * 32 + slot.lane;
    operand.indices.push_back(
        static_cast<uint16_t>(word * items_per_register + slot.item % items_per_register));
    operand.register_count = std::max(operand.register_count, register_index + 1);
  };
  for (int block = 0; block < block_count; ++block) {
    for (int row = 0; row < row_count; ++row) {
      const int a_row = shape.family == MatrixFamily::rdna3_wmma ? 2 * row + block : row;
      for (int k = 0; k < shape.depth; ++k) {
        const Slot slot = locate_factor(shape, shape.a_type, block, a_row, k);
        append_slot(a, {select_a_lane(shape, slot.lane), slot.item});
      }
      for (int column = 0; column < shape.width; ++column) {
        const Slot slot = locate_accumulator(shape, block, row, column);
        append_slot(c, {slot.lane, shape.is_c_constant ? 0 : slot.item});
        append_slot(d, slot);
      }
    }
    for (int k = 0; k < shape.depth; ++k) {
      for (int column = 0; column < shape.width; ++column) {
        const Slot slot = locate_factor(shape, shape.b_type, block, column, k);
        append_slot(b, {select_b_lane(shape, slot.lane), slot.item});
      }
    }
  }
}

}  // namespace lanecheck::emulator::amdgcn
