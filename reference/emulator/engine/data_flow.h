// What an instruction does with the values in its operands. The unrounded run and the value trace need
// nothing else from a front end.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::engine {

enum class FlowKind : uint8_t {
  // Every destination depends on every source, and unrounded values are lost. Always safe.
  opaque,
  // The same, and it rounds to a narrow format in a way that no NarrowOperation describes.
  opaque_rounding,
  // Each byte that it writes, to a register or memory, is a constant, a sign extension, or a byte of memory
  // or
  // of a source that is not a control source. The handler is run again on tags. It may then call any method
  // of Warp, but must not change other state.
  move,
  // A move that chooses between its sources by a condition.
  select,
  // Of sources 0 and 1. An exclusive or is a bitwise_or.
  bitwise_and,
  bitwise_or,
  // Its sources of 32 bits, other than control sources, are f32 values, in the order that `operation` needs.
  f32,
  narrow,
  matrix,
  // Adds the sources that are not control sources to consecutive elements of `atomic_type` in memory.
  float_atomic_add,
};

enum class FloatOperation : uint8_t {
  other,  // Only for FlowKind::f32.
  convert,
  add,  // Subtraction negates an operand.
  multiply,
  multiply_add,
  dot,  // a0 * b0 + a1 * b1 + ... + c, with sources in that order.
  minimum,
  maximum,
  reciprocal,
  square_root,
  reciprocal_square_root,
  exp2,
  log2,
  tanh,
  compare,  // The result is a whole row of 0 or 1.
};

// An element of each lane's 32 bits.
struct FloatOperand {
  uint8_t index;  // In the instruction's sources, or its destinations for a result.
  DType type;     // A floating-point type of 8 bits or more, or int32 for a source.
  uint8_t byte_offset = 0;
  bool is_absolute = false;
  bool is_negated = false;  // Applies last.
};

// Arithmetic or a conversion with a source or a result that is narrower than f32. A conversion to tf32 is one
// from f32 to f32. The handler still runs first, and so sets the destinations' other bits.
struct NarrowOperation {
  struct Element {
    FloatOperand result;
    std::vector<FloatOperand> sources;
  };

  FloatOperation operation;
  std::vector<Element> elements;
  Rounding rounding = Rounding::nearest_even;
  // Clamps of the result. Saturation to a format's finite range needs only `saturates`.
  float minimum = -std::numeric_limits<float>::infinity();
  float maximum = std::numeric_limits<float>::infinity();
  bool saturates = false;
  // For `compare`, the relations that give 1: less is 1, equal 2, greater 4 and unordered 8.
  uint32_t relations = 0;
  // Bytes of a destination that keep their value, as a mask of 4 bits.
  uint8_t preserved_bytes = 0;
};

// D = A * B + C in a floating-point type. Build one for each form, and share it between instructions.
struct MatrixOperation {
  struct Position {
    uint8_t index;  // In the instruction's sources, or its destinations for D.
    uint8_t lane;
    uint8_t byte_offset;
  };

  int m, n, k;
  DType a_type, b_type, accumulator_type;  // tf32 is f32.
  // Row-major: A is m by k, B is n by k, and C and D are m by n. `d` may list several copies of D.
  std::vector<Position> a{}, b{}, c{}, d{};
  bool is_product_negated = false;
  std::optional<uint8_t> c_condition{};  // A source whose lane 0 is 0 if C counts as zero.
};

struct DataFlow {
  FlowKind kind = FlowKind::opaque;
  FloatOperation operation = FloatOperation::other;  // For FlowKind::f32.
  DType atomic_type = DType::f32;
  // Masks of source indices. Control sources are addresses, conditions, selectors and counts.
  uint64_t control_sources = 0;
  // Control sources that count bits. A move is opaque unless they are multiples of 8.
  uint64_t bit_count_sources = 0;
  std::shared_ptr<const NarrowOperation> narrow{};
  std::shared_ptr<const MatrixOperation> matrix{};
};

inline DataFlow make_move_flow(uint64_t control_sources = 0, uint64_t bit_count_sources = 0) {
  return {.kind = FlowKind::move,
          .control_sources = control_sources | bit_count_sources,
          .bit_count_sources = bit_count_sources};
}

inline DataFlow make_f32_flow(FloatOperation operation = FloatOperation::other) {
  return {.kind = FlowKind::f32, .operation = operation};
}

inline DataFlow make_narrow_flow(NarrowOperation operation) {
  return {.kind = FlowKind::narrow, .narrow = std::make_shared<const NarrowOperation>(std::move(operation))};
}

}  // namespace lanecheck::emulator::engine
