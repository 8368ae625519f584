// What the files of this directory offer to the rest of the front end.
#pragma once

#include "reference/emulator/engine/atomics.h"
#include "reference/emulator/engine/handlers.h"
#include "reference/emulator/engine/warp.h"
#include "reference/emulator/ptx/decoder.h"

namespace lanecheck::emulator::ptx {

// Completes `id` on the mbarrier at a shared address, and subtracts `bytes` from its transaction count.
void complete_transaction(Warp& warp, const Instruction& instruction, int lane, Address mbarrier,
                          uint32_t bytes, AsyncId id);

std::optional<AtomicOperation> take_atomic_operation(Decoder& decoder);
AtomicType make_atomic_type(Type type);

// Takes the modifiers for ordering and scope.
MemoryOrder take_memory_order(Decoder& decoder, MemoryOrder default_order);
// Takes cache modifiers and the operand of a cache policy at `policy_index`, none of which affects a result.
void take_cache_hints(Decoder& decoder, size_t policy_index);
// Takes "v2", "v4" or "v8".
size_t take_vector_size(Decoder& decoder);
// Describes the last instruction's access to the analyses.
void declare_access(Decoder& decoder, const AccessRequest& request, Register base);
// Whether a call is to a function that the CUDA driver supplies, and has been decoded.
bool decode_system_call(Decoder& decoder, std::string_view name, std::span<const Operand> results,
                        std::span<const Operand> arguments);

void add_atomic_opcodes(OpcodeTable& table);
void add_barrier_opcodes(OpcodeTable& table);
void add_collective_opcodes(OpcodeTable& table);
void add_control_opcodes(OpcodeTable& table);
void add_mbarrier_opcodes(OpcodeTable& table);
void add_memory_opcodes(OpcodeTable& table);

}  // namespace lanecheck::emulator::ptx
