// What a kernel that is compiled for the host calls. An invalid operation causes a finding and returns
// poison.
#pragma once

#include <cstdint>
#include <cstring>
#include <source_location>
#include <span>
#include <type_traits>

#include "reference/emulator/core/types.h"
#include "reference/numerics/dtype.h"

namespace lanecheck::emulator {

using CallSite = std::source_location;

// The alignment of each __shared__ variable of a traced kernel, so that most overruns reach only padding.
constexpr size_t kSharedArraySpacing = 1 << 16;

// Returns the number of threads whose predicate is true.
int sync_block(CallSite site, bool predicate = false);
void sync_wave(LaneMask mask, CallSite site);
LaneMask compute_ballot(LaneMask mask, bool predicate, CallSite site);
// The lanes that reach this call before any of the others can continue.
LaneMask get_active_lanes(CallSite site);

uint64_t shuffle_bits(ShuffleMode mode, LaneMask mask, uint64_t bits, unsigned operand, int width,
                      CallSite site);

template <class T>
T shuffle_value(ShuffleMode mode, LaneMask mask, T value, unsigned operand, int width, CallSite site) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(mode, mask, bits, operand, width, site);
  std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

void execute_fence(FenceScope scope);
// Precedes the untraced load and store of an atomic update.
void begin_atomic(const volatile void* address, size_t bytes);
// Starts tracing the calling lane's accesses.
void begin_tracing();

// d += a * b, with the fragments of PTX's mma.m16n8k16. `type` is f16 or bf16.
void multiply_m16n8k16(DType type, std::span<float, 4> d, std::span<const uint32_t, 4> a,
                       std::span<const uint32_t, 2> b, CallSite site);

// PTX's ldmatrix: one 8 x 8 matrix of 16-bit elements per fragment. Lane 8m + r supplies row r of matrix m.
void load_matrices(std::span<uint32_t> fragments, const void* shared_row, bool is_transposed, CallSite site);

// PTX's cp.async of 16 bytes. The destination contains poison until this lane waits for the copy. If
// `reads_source` is false, it copies zeros.
void start_async_copy(void* shared, const void* global, bool reads_source, CallSite site);
void commit_async_copies();
// Completes this lane's committed groups, except for the newest `pending_group_count`.
void wait_for_async_copies(int pending_group_count);

// PTX's mbarrier in shared memory. A phase completes after `arrival_count` arrivals.
void initialize_mbarrier(const uint64_t* mbarrier, int arrival_count, CallSite site);
void arrive_at_mbarrier(const uint64_t* mbarrier, CallSite site);
// Returns when the incomplete phase does not have this parity.
void wait_for_mbarrier(const uint64_t* mbarrier, uint32_t parity, CallSite site);

}  // namespace lanecheck::emulator
