// Atomic updates. The core never lets two host threads update one address.
#pragma once

#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

enum class AtomicOperation {
  add,
  minimum,
  maximum,
  bit_and,
  bit_or,
  bit_xor,
  increment,
  decrement,
  exchange,
  compare_and_swap,
  subtract,
};

struct AtomicType {
  enum class Kind : uint8_t { unsigned_integer, signed_integer, f16, bf16, f32, f64 };

  Kind kind;
  int bits;  // Of one operand, which may be a pair of f16 or bf16.

  bool is_float() const { return kind >= Kind::f16; }
};

struct AtomicUpdate {
  AccessRequest request;
  AtomicOperation operation;
  AtomicType type;
  size_t element_count = 1;
  bool flushes_in_global_memory = true;  // f32 subnormals.
};

// The address is sources[0] plus `immediate`, and the details are an AtomicUpdate. The further sources are
// the elements, then the replacement of compare_and_swap. The destinations, if any, receive the previous
// values.
void execute_atomic(Warp& warp, const Instruction& instruction, WarpMask lanes);

// The value that an operation other than compare_and_swap stores. `flushes_subnormals` applies to f32.
uint64_t combine_atomic_values(AtomicOperation operation, AtomicType type, uint64_t current, uint64_t operand,
                               bool flushes_subnormals);

}  // namespace lanecheck::emulator::engine
