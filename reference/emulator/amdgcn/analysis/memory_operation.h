// What a memory instruction does, from its mnemonic and the order of its operands.
#pragma once

#include "reference/emulator/amdgcn/syntax.h"
#include "reference/emulator/engine/atomics.h"

namespace lanecheck::emulator::amdgcn {

struct MemoryOperation {
  enum class Unit : uint8_t { scalar, global, flat, scratch, buffer, shared };

  Unit unit;
  AccessKind kind = AccessKind::load;
  int bytes = 4;  // Per lane and address.
  bool is_signed = false;
  Operand::Part part = Operand::Part::whole;  // Of the register, for the d16 forms.
  // For the forms with two addresses, the multiple of `bytes` that their offsets count in. Otherwise 0.
  int offset_scale = 0;
  bool loads_into_shared = false;
  int transposed_bits = 0;  // Of an element of ds_read_b64_tr_*.
  AtomicOperation atomic_operation{};
  AtomicType::Kind atomic_kind = AtomicType::Kind::unsigned_integer;

  // These point into the statement, and are null if it has no such operand.
  const Operand* destination = nullptr;
  const Operand* vector_address = nullptr;
  const Operand* scalar_address = nullptr;  // A base address or a buffer descriptor.
  const Operand* scalar_offset = nullptr;
  std::array<const Operand*, 2> data{};

  int count_words() const { return (bytes + 3) / 4; }
};

// Empty for any other instruction, and for a memory instruction that is not supported.
std::optional<MemoryOperation> describe_memory_operation(const Statement& statement);

}  // namespace lanecheck::emulator::amdgcn
