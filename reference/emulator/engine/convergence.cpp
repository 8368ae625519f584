#include "reference/emulator/engine/convergence.h"

#include <algorithm>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/engine/handlers.h"

namespace lanecheck::emulator::engine {
namespace {

const Instruction& get_instruction(const Warp& warp, const LaneGroup& group) {
  return warp.executor.program.instructions[group.next_instruction];
}

// Lanes on both sides of a branch may meet at instructions of the same form, unless these are .aligned.
bool can_converge(const Instruction& first, const Instruction& second) {
  if (&first == &second) return true;
  const bool allows_divergence =
      first.convergence == Convergence::member_mask || first.convergence == Convergence::whole_warp_unaligned;
  return allows_divergence && first.statement->mnemonic == second.statement->mnemonic &&
         first.statement->modifiers == second.statement->modifiers && first.execute == second.execute &&
         first.sources.size() == second.sources.size() &&
         first.destinations.size() == second.destinations.size() &&
         first.sources.size() + first.destinations.size() <= kMaxGatheredOperandCount;
}

void copy_lanes(Warp& warp, std::span<const Register> destinations, std::span<const Register> sources,
                WarpMask lanes) {
  for (size_t operand = 0; operand < sources.size(); ++operand) {
    const Instruction copy{.execute = execute_copy,
                           .destinations = destinations.subspan(operand, 1),
                           .sources = sources.subspan(operand, 1),
                           .flow = make_move_flow()};
    warp.executor.execute_instruction(warp, copy, lanes);
  }
}

void execute_gathered(Warp& warp, std::span<const LaneGroup> members, WarpMask lanes) {
  Instruction gathered = get_instruction(warp, members.front());
  std::vector<Register> rows(gathered.sources.begin(), gathered.sources.end());
  rows.append_range(gathered.destinations);
  for (uint32_t offset = warp.executor.program.register_bytes; Register& row : rows)
    row.offset = std::exchange(offset, offset + sizeof(Row<uint64_t>));
  gathered.sources = std::span(rows).first(gathered.sources.size());
  gathered.destinations = std::span(rows).last(gathered.destinations.size());
  for (const LaneGroup& group : members)
    copy_lanes(warp, gathered.sources, get_instruction(warp, group).sources, group.lanes);
  warp.executor.execute_instruction(warp, gathered, lanes);
  for (const LaneGroup& group : members)
    copy_lanes(warp, get_instruction(warp, group).destinations, gathered.destinations, group.lanes);
}

// The lanes that can execute `instruction` or its like now, by instruction.
std::vector<LaneGroup> find_members(const Warp& warp, const Instruction& instruction, bool is_forced) {
  std::vector<LaneGroup> members;
  WarpMask arrived_lanes = 0;
  for (const LaneGroup& group : warp.groups) {
    if (group.state != LaneGroup::State::converging ||
        !can_converge(instruction, get_instruction(warp, group)))
      continue;
    members.push_back(group);
    arrived_lanes |= group.lanes;
  }
  // A lane that must stay leaves those that wait for it incomplete too.
  for (WarpMask previous_lanes = 0; !is_forced && previous_lanes != arrived_lanes;) {
    previous_lanes = std::exchange(arrived_lanes, 0);
    for (LaneGroup& group : members) {
      group.lanes = find_ready_lanes(warp, get_instruction(warp, group), group.lanes, previous_lanes);
      arrived_lanes |= group.lanes;
    }
  }
  std::erase_if(members, [](const LaneGroup& group) { return group.lanes == 0; });
  return members;
}

}  // namespace

WarpMask find_ready_lanes(const Warp& warp, const Instruction& instruction, WarpMask lanes,
                          WarpMask arrived_lanes) {
  const WarpMask absent_lanes = warp.live_lanes & ~arrived_lanes;
  if (instruction.convergence != Convergence::member_mask) return absent_lanes == 0 ? lanes : 0;
  const Row<uint32_t>& member_masks = warp.get_row(instruction.sources.back());
  WarpMask ready_lanes = 0;
  for_each_lane(lanes,
                [&](int lane) { ready_lanes |= WarpMask{(member_masks[lane] & absent_lanes) == 0} << lane; });
  return ready_lanes;
}

bool execute_converged_lanes(Warp& warp, bool is_forced) {
  for (const LaneGroup& candidate : warp.groups) {
    if (candidate.state != LaneGroup::State::converging) continue;
    const std::vector<LaneGroup> members = find_members(warp, get_instruction(warp, candidate), is_forced);
    if (members.empty()) continue;
    WarpMask lanes = 0;
    for (const LaneGroup& group : members) lanes |= group.lanes;
    for (LaneGroup& group : warp.groups) group.lanes &= ~lanes;
    std::erase_if(warp.groups, [](const LaneGroup& group) { return group.lanes == 0; });

    warp.running_lanes = lanes;
    const Instruction& instruction = get_instruction(warp, members.front());
    if (members.size() == 1) {
      warp.executor.execute_instruction(warp, instruction, lanes);
    } else {
      execute_gathered(warp, members, lanes);
    }
    for (const LaneGroup& group : members)
      warp.move_lanes(group.lanes & warp.running_lanes, group.next_instruction + 1,
                      LaneGroup::State::runnable);
    return true;
  }
  return false;
}

}  // namespace lanecheck::emulator::engine
