// Reports collectives and barriers that the wrong set of lanes executes.
#include "reference/emulator/checkers/checkers.h"
#include "reference/emulator/checkers/operands.h"
#include "reference/emulator/core/block_context.h"

namespace lanecheck::emulator {
namespace {

void check_arrivals(BlockContext& block, const Collective& collective) {
  const LaneMask absent_lanes = collective.member_mask & collective.live_lanes & ~collective.lanes;
  if (absent_lanes == 0 || collective.kind == CollectiveKind::active_mask) return;
  const FindingKind kind = collective.kind == CollectiveKind::shuffle ? FindingKind::shuffle_inactive_lane
                           : collective.kind == CollectiveKind::wave_barrier
                               ? FindingKind::divergent_barrier
                               : FindingKind::divergent_collective;
  block.report_violation(kind, select_lane(collective, find_first_lane(collective.lanes)), [&] {
    std::string message =
        fmt::format("{} with mask {:#x} waits for lane {}, which never arrives", collective.instruction,
                    collective.member_mask, find_first_lane(absent_lanes));
    if (const WaitPoint* other = collective.absent_lane) {
      message += fmt::format(": it is blocked at {}", other->instruction);
      if (other->member_mask != 0) message += fmt::format(" with mask {:#x}", other->member_mask);
      message += fmt::format(" ({})", block.format_location(other->location));
    }
    return message;
  });
}

const char* format_inactive_reason(const BlockContext& block, const Collective& shuffle, int source_lane) {
  if (block.get_thread(shuffle.wave, source_lane) >= block.get_thread_count())
    return "is beyond the end of the block";
  // AMD's machine code has no member masks, and its lanes exit together.
  const LaunchContext& launch = block.get_launch();
  if (launch.kernel->is_compiled && launch.target.vendor == Vendor::amd) return "is inactive";
  if (!is_lane_in_mask(shuffle.member_mask, source_lane)) return "is not in the mask";
  return is_lane_in_mask(shuffle.live_lanes, source_lane) ? "does not execute this shuffle" : "has exited";
}

void check_shuffle_sources(BlockContext& block, const Collective& shuffle) {
  for_each_lane(shuffle.lanes, [&](int lane) {
    const LaneMask inactive_sources = shuffle.source_lanes[lane] & ~shuffle.lanes;
    if (inactive_sources == 0) [[likely]]
      return;
    if (!block.record_undefined_value(shuffle.location)) return;
    block.report_violation(FindingKind::shuffle_inactive_lane, select_lane(shuffle, lane), [&] {
      const int source_lane = find_first_lane(inactive_sources);
      return fmt::format("shuffle reads lane {}, which {}", source_lane,
                         format_inactive_reason(block, shuffle, source_lane));
    });
  });
}

void check_full_warp(BlockContext& block, const Collective& collective) {
  if (collective.lanes == make_lane_mask(block.get_wave_size())) return;
  block.report_violation(
      FindingKind::divergent_collective, select_lane(collective, find_first_lane(collective.lanes)), [&] {
        return fmt::format("{} requires all {} lanes, but lane {} does not execute it",
                           collective.instruction, block.get_wave_size(), find_first_lane(~collective.lanes));
      });
}

class LaneRuleChecker final : public Observer {
  void handle_collective(BlockContext& block, const Collective& collective) override {
    if (const LaneMask omitted_lanes = collective.lanes & ~collective.member_mask) {
      block.report_violation(
          FindingKind::mask_omits_caller, {collective.wave, omitted_lanes, collective.location}, [&] {
            return fmt::format("mask {:#x} of {} omits the calling lane; the wave size is {}",
                               collective.member_mask, collective.instruction, block.get_wave_size());
          });
      return;
    }
    check_arrivals(block, collective);
    if (collective.kind == CollectiveKind::shuffle) check_shuffle_sources(block, collective);
    if (collective.kind == CollectiveKind::matrix_multiply || collective.kind == CollectiveKind::matrix_load)
      check_full_warp(block, collective);
  }

  void handle_barrier(BlockContext& block, std::span<const WaveEvent> arrivals) override {
    if (block.get_launch().kernel->is_compiled) return;
    const WaveEvent& first = arrivals.front();
    for (const WaveEvent& arrival : arrivals) {
      if (block.get_launch().locations.is_same_position(arrival.location, first.location)) continue;
      block.report_violation(FindingKind::divergent_barrier, arrival, [&] {
        return fmt::format("divergent __syncthreads: thread {} waits at {}",
                           block.get_thread(first.wave, find_first_lane(first.lanes)),
                           block.format_location(first.location));
      });
    }
  }
};

}  // namespace

std::unique_ptr<Observer> create_lane_rule_checker() { return std::make_unique<LaneRuleChecker>(); }

}  // namespace lanecheck::emulator
