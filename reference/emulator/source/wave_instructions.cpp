// Barriers, fences, votes and shuffles. Those that can suspend are flattened, which leaves one frame between
// the kernel and the context switch; see fibers.cpp.
#include <array>
#include <utility>

#include "reference/emulator/checkers/operands.h"
#include "reference/emulator/source/executor.h"

namespace lanecheck::emulator {
namespace {

constexpr uint64_t kPoisonBits = kPoisonByte * 0x0101010101010101ULL;

struct VoteOperands {
  bool predicate;
  LaneMask result = kAllLanes;
};

const LaneMask* execute_vote(Wave& wave, LaneMask lanes) {
  LaneMask result = 0;
  for_each_lane(lanes, [&](int lane) {
    result |= wave.lanes[lane].get_operands<VoteOperands>().predicate ? get_lane_bit(lane) : 0;
  });
  for_each_lane(lanes, [&](int lane) { wave.lanes[lane].get_operands<VoteOperands>().result = result; });
  return nullptr;
}

struct ShuffleOperands {
  uint64_t value;
  int source_lane;
  uint64_t result = kPoisonBits;
};

const LaneMask* execute_shuffle(Wave& wave, LaneMask lanes) {
  for_each_lane(lanes, [&](int lane) {
    auto& operands = wave.lanes[lane].get_operands<ShuffleOperands>();
    wave.shuffle_sources[lane] = get_lane_bit(operands.source_lane);
    if (is_lane_in_mask(lanes, operands.source_lane))
      operands.result = wave.lanes[operands.source_lane].get_operands<ShuffleOperands>().value;
  });
  return wave.shuffle_sources.data();
}

constexpr CollectiveInstruction kSyncWarp{"__syncwarp", CollectiveKind::wave_barrier,
                                          [](Wave&, LaneMask) -> const LaneMask* { return nullptr; }};
constexpr CollectiveInstruction kBallot{"__ballot_sync", CollectiveKind::vote, execute_vote};
constexpr CollectiveInstruction kActiveMask{"__activemask", CollectiveKind::active_mask, execute_vote};
// Indexed by ShuffleMode.
constexpr std::array<CollectiveInstruction, 4> kShuffles{{
    {"__shfl_sync", CollectiveKind::shuffle, execute_shuffle},
    {"__shfl_xor_sync", CollectiveKind::shuffle, execute_shuffle},
    {"__shfl_up_sync", CollectiveKind::shuffle, execute_shuffle},
    {"__shfl_down_sync", CollectiveKind::shuffle, execute_shuffle},
}};

[[gnu::noinline]] void report_shuffle_width(const Lane& lane, CallSite site, int width) {
  report_invalid_shuffle_width(lane.executor->get_block(), lane.executor->make_event(lane, site), width);
}

}  // namespace

[[gnu::flatten]] int sync_block(CallSite site, bool predicate) {
  return running_lane->executor->wait_for_barrier(*running_lane, site, predicate);
}

[[gnu::flatten]] void sync_wave(LaneMask mask, CallSite site) {
  running_lane->executor->wait_for_collective(*running_lane, kSyncWarp, mask, nullptr, site);
}

[[gnu::flatten]] LaneMask compute_ballot(LaneMask mask, bool predicate, CallSite site) {
  VoteOperands operands{predicate};
  running_lane->executor->wait_for_collective(*running_lane, kBallot, mask, &operands, site);
  return operands.result;
}

LaneMask get_active_lanes(CallSite site) {
  VoteOperands operands{.predicate = true};
  running_lane->executor->wait_for_collective(*running_lane, kActiveMask, kAllLanes, &operands, site);
  return operands.result;
}

[[gnu::flatten]] uint64_t shuffle_bits(ShuffleMode mode, LaneMask mask, uint64_t bits, unsigned operand,
                                       int width, CallSite site) {
  Lane& lane = *running_lane;
  const Target& target = lane.executor->get_target();
  ShuffleOperands operands{kPoisonBits, lane.index};
  if (is_valid_shuffle_width(width, target.wave_size)) [[likely]] {
    operands = {bits, get_shuffle_source(target.vendor, mode, lane.index, operand, width)};
  } else {
    report_shuffle_width(lane, site, width);
  }
  lane.executor->wait_for_collective(lane, kShuffles[std::to_underlying(mode)], mask, &operands, site);
  return operands.result;
}

void execute_fence(FenceScope scope) {
  SourceExecutor& executor = *running_lane->executor;
  executor.get_block().emit_fence(executor.make_event(*running_lane, __builtin_return_address(0)), scope);
}

}  // namespace lanecheck::emulator
