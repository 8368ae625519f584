// NVIDIA's matrix instructions and the copies that supply them, after the PTX ISA.
#include <array>
#include <bit>
#include <cstring>

#include "reference/emulator/checkers/operands.h"
#include "reference/emulator/matrix_fragments.h"
#include "reference/emulator/source/executor.h"

namespace lanecheck::emulator {
namespace {

[[gnu::noinline]] void report_missing_matrix_unit(const Lane& lane, const char* instruction, CallSite site) {
  report_unsupported_instruction(lane.executor->get_block(), lane.executor->make_event(lane, site),
                                 instruction, "sm80 or later");
}

bool check_matrix_unit(const Lane& lane, const char* instruction, CallSite site) {
  if (lane.executor->get_target().has_mma()) [[likely]]
    return true;
  report_missing_matrix_unit(lane, instruction, site);
  return false;
}

bool check_alignment(const Lane& lane, const void* pointer, const char* operand, CallSite site) {
  constexpr uint64_t kAlignment = 16;
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address % kAlignment == 0) [[likely]]
    return true;
  report_misaligned_operand(lane.executor->get_block(), lane.executor->make_event(lane, site), operand,
                            address, kAlignment);
  return false;
}

// "Matrix Fragments for mma.m16n8k16 with floating point type"

struct MmaOperands {
  std::span<float, 4> d;
  std::span<const uint32_t, 4> a;
  std::span<const uint32_t, 2> b;
  bool is_executed = false;
};

template <DType Type>
const LaneMask* execute_mma(Wave& wave, LaneMask lanes) {
  if (lanes != kFullWarp) return nullptr;
  Fragment a[4];
  Fragment b[2];
  Fragment c[4];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& operands = wave.lanes[lane].get_operands<MmaOperands>();
    for (int i = 0; i < 4; ++i) {
      a[i][lane] = operands.a[i];
      b[i / 2][lane] = operands.b[i / 2];
      c[i][lane] = std::bit_cast<uint32_t>(operands.d[i]);
    }
  }
  const std::array accumulators{c, c + 1, c + 2, c + 3};
  multiply_fragments(
      {wave.lanes->executor->get_target().get_matrix_unit(), MatrixInstruction::mma, Type, Type},
      {std::array{a, a + 1, a + 2, a + 3}, std::array{b, b + 1}, accumulators, accumulators});
  for (int lane = 0; lane < kWarpSize; ++lane) {
    auto& operands = wave.lanes[lane].get_operands<MmaOperands>();
    for (int i = 0; i < 4; ++i) operands.d[i] = std::bit_cast<float>(c[i][lane]);
    operands.is_executed = true;
  }
  return kMmaSourceLanes.data();
}

constexpr CollectiveInstruction kMmaF16{"mma.f16", CollectiveKind::matrix_multiply, execute_mma<DType::f16>};
constexpr CollectiveInstruction kMmaBf16{"mma.bf16", CollectiveKind::matrix_multiply,
                                         execute_mma<DType::bf16>};

// "Warp-level matrix load instruction: ldmatrix"

struct LdmatrixOperands {
  std::span<uint32_t> fragments;
  const void* row;
};

template <bool IsTransposed>
const LaneMask* execute_ldmatrix(Wave& wave, LaneMask lanes) {
  if (lanes != kFullWarp) return nullptr;
  const size_t matrix_count = wave.lanes[0].get_operands<LdmatrixOperands>().fragments.size();
  for (size_t m = 0; m < matrix_count; ++m) {
    Fragment matrix;
    for (size_t row = 0; row < kFragmentRowCount; ++row) {
      const Lane& lane = wave.lanes[kFragmentRowCount * m + row];
      const void* address = lane.get_operands<LdmatrixOperands>().row;
      if (check_alignment(lane, address, "ldmatrix row", lane.pending.site) &&
          lane.executor->check_access(lane, AccessKind::load, address, kFragmentRowBytes,
                                      lane.pending.site)) {
        std::memcpy(&matrix[row * kFragmentRowWords], address, kFragmentRowBytes);
      } else {
        std::memset(&matrix[row * kFragmentRowWords], kPoisonByte, kFragmentRowBytes);
      }
    }
    if (IsTransposed) transpose_fragment(matrix);
    for (int lane = 0; lane < kWarpSize; ++lane)
      wave.lanes[lane].get_operands<LdmatrixOperands>().fragments[m] = matrix[lane];
  }
  return get_ldmatrix_source_lanes(IsTransposed, matrix_count);
}

constexpr CollectiveInstruction kLdmatrix{"ldmatrix", CollectiveKind::matrix_load, execute_ldmatrix<false>};
constexpr CollectiveInstruction kLdmatrixTransposed{"ldmatrix.trans", CollectiveKind::matrix_load,
                                                    execute_ldmatrix<true>};

}  // namespace

[[gnu::flatten]] void multiply_m16n8k16(DType type, std::span<float, 4> d, std::span<const uint32_t, 4> a,
                                        std::span<const uint32_t, 2> b, CallSite site) {
  Lane& lane = *running_lane;
  MmaOperands operands{d, a, b};
  if (check_matrix_unit(lane, "mma.m16n8k16", site))
    lane.executor->wait_for_collective(lane, type == DType::f16 ? kMmaF16 : kMmaBf16, kAllLanes, &operands,
                                       site);
  if (!operands.is_executed) std::memset(d.data(), kPoisonByte, d.size_bytes());
}

[[gnu::flatten]] void load_matrices(std::span<uint32_t> fragments, const void* shared_row, bool is_transposed,
                                    CallSite site) {
  Lane& lane = *running_lane;
  std::memset(fragments.data(), kPoisonByte, fragments.size_bytes());
  LdmatrixOperands operands{fragments, shared_row};
  if (check_matrix_unit(lane, "ldmatrix", site))
    lane.executor->wait_for_collective(lane, is_transposed ? kLdmatrixTransposed : kLdmatrix, kAllLanes,
                                       &operands, site);
}

// "cp.async". The hardware may write at any time between issue and wait. Storing poison at the issue and the
// data at the wait exposes both a late read of the old data and an early read of the new.

void start_async_copy(void* shared, const void* global, bool reads_source, CallSite site) {
  Lane& lane = *running_lane;
  AsyncCopy copy{.destination = shared, .bytes = {}, .group = lane.committed_copy_groups, .site = site};
  const size_t bytes = copy.bytes.size();
  const bool is_valid =
      check_matrix_unit(lane, "cp.async", site) &&
      check_alignment(lane, shared, "cp.async destination", site) &&
      check_alignment(lane, global, "cp.async source", site) &&
      (!reads_source || lane.executor->check_access(lane, AccessKind::load, global, bytes, site));
  if (is_valid && reads_source) std::memcpy(copy.bytes.data(), global, bytes);
  if (!lane.executor->check_access(lane, AccessKind::store, shared, bytes, site)) return;
  std::memset(shared, kPoisonByte, bytes);
  if (is_valid) lane.pending_copies.push_back(copy);
}

void commit_async_copies() { ++running_lane->committed_copy_groups; }

void wait_for_async_copies(int pending_group_count) {
  Lane& lane = *running_lane;
  std::vector<AsyncCopy>& copies = lane.pending_copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < lane.committed_copy_groups - pending_group_count; ++copy) {
    if (lane.executor->check_access(lane, AccessKind::store, copy->destination, copy->bytes.size(),
                                    copy->site))
      std::memcpy(copy->destination, copy->bytes.data(), copy->bytes.size());
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace lanecheck::emulator
