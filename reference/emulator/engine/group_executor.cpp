#include "reference/emulator/engine/group_executor.h"

#include <xxhash.h>

#include <algorithm>
#include <ranges>

#include "reference/emulator/engine/convergence.h"
#include "reference/emulator/engine/shadow/tag_tracker.h"
#include "reference/error.h"
#include "reference/parallel.h"

namespace lanecheck::emulator::engine {
namespace {

using enum LaneGroup::State;

// The control transfers after which a warp yields, so that a loop cannot starve the threads it waits for.
constexpr int kTimeSlice = 2048;
constexpr uint64_t kRoundsBeforeStallSearch = 16;
// A wait loop that counts its iterations never repeats its state.
constexpr uint64_t kPollsBeforeCoResidency = 1 << 17;
constexpr size_t kMaxThreadMemoryBytes = size_t{4} << 30;
constexpr size_t kScratchBytes = 64 << 10;

void fill_row(Warp& warp, Register row, uint64_t value) {
  if (row.bits == 64) {
    warp.get_row<uint64_t>(row).fill(value);
  } else {
    warp.get_row(row).fill(static_cast<uint32_t>(value));
  }
}

uint64_t read_parameter(std::span<const std::byte> arguments, const ConstantRow& constant) {
  uint64_t value = 0;
  std::memcpy(&value, &arguments[constant.value], constant.row.bits / 8);
  const uint32_t unused_bits = 64 - constant.row.bits;
  return constant.is_signed ? static_cast<int64_t>(value << unused_bits) >> unused_bits : value;
}

// Removes the lanes at the lowest runnable instruction. Running those first reconverges structured code.
std::optional<LaneGroup> take_next_group(std::vector<LaneGroup>& groups, uint32_t& merge_index) {
  LaneGroup next{UINT32_MAX, 0};
  for (const LaneGroup& group : groups) {
    if (group.state == runnable)
      next.next_instruction = std::min(next.next_instruction, group.next_instruction);
  }
  merge_index = UINT32_MAX;
  if (next.next_instruction == UINT32_MAX) return std::nullopt;
  std::erase_if(groups, [&](const LaneGroup& group) {
    if (group.next_instruction > next.next_instruction)
      merge_index = std::min(merge_index, group.next_instruction);
    if (group.next_instruction != next.next_instruction) return false;
    next.lanes |= group.lanes;
    return true;
  });
  return next;
}

bool is_polling(const Warp& warp) { return std::ranges::contains(warp.groups, yielded, &LaneGroup::state); }

uint64_t add_to_hash(uint64_t hash, std::span<const std::byte> bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash);
}

// Where some lanes of a warp that cannot finish are.
std::pair<const Instruction&, WarpMask> find_position(const Warp& warp) {
  if (warp.awaited_barrier != nullptr) return {*warp.awaited_barrier, warp.live_lanes};
  const auto polling_group = std::ranges::find(warp.groups, yielded, &LaneGroup::state);
  const LaneGroup& group = polling_group != warp.groups.end() ? *polling_group : warp.groups.front();
  const bool is_after_poll = group.state == yielded && group.next_instruction > 0;
  return {warp.executor.program.instructions[group.next_instruction - is_after_poll], group.lanes};
}

}  // namespace

GroupExecutor::GroupExecutor(const CompiledKernel& compiled_kernel, BlockContext& block_context)
    : kernel(compiled_kernel),
      program(*kernel.program),
      context(block_context),
      origins(kernel.origins),
      local_bytes_per_warp_(program.local_bytes * context.get_wave_size()) {
  create_blocks();
  const int warps_per_block = context.get_waves_per_block();
  const size_t register_bytes = count_register_bytes();
  // The odd cache line keeps the warps' rows in different cache sets.
  const size_t warp_bytes = register_bytes + local_bytes_per_warp_ + 64;
  const size_t total_bytes = warp_bytes * warps_per_block * blocks.size() + 64;
  require(total_bytes <= kMaxThreadMemoryBytes,
          "the resident threads of kernel {} need {} bytes of registers and local memory; the limit is {}",
          program.name, total_bytes, kMaxThreadMemoryBytes);
  thread_memory_.reset(std::calloc(total_bytes, 1));
  if (!thread_memory_)
    throw EnvironmentError(fmt::format("cannot allocate {} bytes for the kernel's registers", total_bytes));
  auto* memory = static_cast<std::byte*>(thread_memory_.get());
  memory += -reinterpret_cast<uintptr_t>(memory) % 64;
  for (Block& block : blocks) {
    for (int index = 0; index < warps_per_block; ++index, memory += warp_bytes) {
      Warp& warp = warps_.emplace_back(*this, block, static_cast<int>(warps_.size()), index);
      warp.registers = memory;
      warp.local_memory = memory + register_bytes;
      initialize_constants(warp);
      initialize_special_rows(warp, /*varies_by_block=*/false);
    }
  }
  if (kernel.tracks_addresses) address_tracker_ = program.create_address_tracker(warps_.size());
  if (kernel.options.shadow != nullptr) tag_tracker = kernel.options.shadow->create_tracker(*this);
}

GroupExecutor::~GroupExecutor() = default;

size_t GroupExecutor::count_register_bytes() const {
  return program.register_bytes + kConvergenceScratchBytes;
}

bool GroupExecutor::follows_tags() const { return tag_tracker && tag_tracker->is_following(); }

void GroupExecutor::execute_instruction(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (follows_tags()) return tag_tracker->execute_instruction(warp, instruction, lanes);
  instruction.execute(warp, instruction, lanes);
}

void GroupExecutor::create_blocks() {
  const LaunchConfig& config = context.get_launch().config;
  const Index3 group_size = context.get_group_size();
  const Index3 cluster_size = config.cluster;
  blocks.resize(count_elements(group_size));
  clusters_.resize(blocks.size() / count_elements(cluster_size),
                   {std::vector<Block*>(count_elements(cluster_size))});
  for (auto [rank, block] : std::views::enumerate(blocks)) {
    const Index3 index = unflatten_index(group_size, rank);
    const size_t cluster_index =
        (size_t{index.z} / cluster_size.z * (group_size.y / cluster_size.y) + index.y / cluster_size.y) *
            (group_size.x / cluster_size.x) +
        index.x / cluster_size.x;
    block.group_rank = static_cast<int>(rank);
    block.cluster_rank = get_cluster_rank(config, index);
    block.cluster = &clusters_[cluster_index];
    block.cluster->blocks[block.cluster_rank] = &block;
    block.shared_memory.resize(program.dynamic_shared_offset + config.dynamic_shared_bytes);
  }
}

void GroupExecutor::initialize_constants(Warp& warp) const {
  for (const ConstantRow& constant : program.constants) {
    const auto& [row, kind, value, is_signed] = constant;
    switch (kind) {
      case ConstantRow::Kind::literal:
        fill_row(warp, row, value);
        break;
      case ConstantRow::Kind::shared_address:
        fill_row(warp, row, value + (Address{warp.block.cluster_rank} << kSharedRankShift));
        break;
      case ConstantRow::Kind::parameter:
        fill_row(warp, row, read_parameter(kernel.arguments, constant));
        break;
    }
  }
}

void GroupExecutor::initialize_special_rows(Warp& warp, bool varies_by_block) const {
  ThreadPosition position{
      context.get_launch().config, varies_by_block ? context.get_block_index(warp.index) : Index3{}, 0,
      program.info.static_shared_bytes, reinterpret_cast<Address>(kernel.grid_workspace.data())};
  for (const auto& [row, definition, first_lane] : program.special_rows) {
    if (definition->varies_by_block != varies_by_block) continue;
    if (varies_by_block) {
      fill_row(warp, row, definition->compute_value(position, definition->axis));
      continue;
    }
    for (int lane = 0; lane < kLaneCount; ++lane) {
      position.thread = warp.block_warp_index * context.get_wave_size() + first_lane + lane;
      warp.write_lane(row, lane, definition->compute_value(position, definition->axis));
    }
  }
}

void GroupExecutor::reset_blocks() {
  for (Cluster& cluster : clusters_) cluster.arrived_warp_count = 0;
  for (Block& block : blocks) {
    block.live_warp_count = context.get_waves_per_block();
    for (NamedBarrier& barrier : block.barriers) {
      if (barrier.arrived_warp_count != 0) barrier = {};
    }
  }
  for (Warp& warp : warps_) {
    warp.live_lanes =
        program.has_uniform_control_flow ? kFullMask : static_cast<WarpMask>(warp.launched_lanes);
    warp.groups.assign(1, {0, warp.live_lanes});
    warp.awaited_barrier = nullptr;
    warp.awaited_cluster_phase.reset();
    for (Warp::AsyncState& state : warp.async_states) state.operations.clear();
    // No block may see the values of the one before it, which depend on the number of host threads.
    for (const Register row : program.undefined_rows) fill_row(warp, row, 0);
    std::memset(warp.local_memory, kPoisonByte, local_bytes_per_warp_);
    initialize_special_rows(warp, /*varies_by_block=*/true);
  }
  if (address_tracker_) address_tracker_->reset_rows();
  if (tag_tracker) tag_tracker->begin_group();
  last_async_id = 0;
  lane_instruction_count = 0;
  is_stopped_ = false;
}

void GroupExecutor::run_block() {
  reset_blocks();
  run_rounds();
  if (kernel.options.lane_instruction_count != nullptr)
    *kernel.options.lane_instruction_count += lane_instruction_count;
}

void GroupExecutor::run_rounds() {
  StallDetector detector;
  uint64_t poll_count = 0;
  BlockSchedule& schedule = context.get_schedule();
  for (uint64_t round = 0; count_live_warps() > 0 && !is_stopped_ && !context.is_aborted(); ++round) {
    if (round % 16 == 0) check_timeout();
    bool has_run = false;
    for (const Block& block : blocks) {
      for (const int index : schedule.wave_order) {
        Warp& warp = warps_[static_cast<size_t>(block.group_rank) * context.get_waves_per_block() + index];
        has_run = run_warp(warp) || has_run;
      }
    }
    if (is_stopped_ || count_live_warps() == 0) return;
    if (!has_run || is_stalled(detector)) {
      resolve_stall();
      detector = {};
    } else if (program.has_strong_accesses && std::ranges::any_of(warps_, is_polling) &&
               ++poll_count == kPollsBeforeCoResidency && context.get_launch().settings.poison == nullptr &&
               context.request_co_residency()) {
      return;
    }
    if (detector.round_count == 0) schedule.reorder();
  }
}

// Returns false if no lane could run.
bool GroupExecutor::run_warp(Warp& warp) {
  for (LaneGroup& group : warp.groups) {
    if (group.state == yielded) group.state = runnable;
  }
  bool has_run = false;
  for (int transfer_count = 1;
       warp.awaited_barrier == nullptr && !is_stopped_ && transfer_count <= (kLaneCount + 1) * kTimeSlice;
       ++transfer_count) {
    uint32_t merge_index = 0;
    if (const std::optional<LaneGroup> group = take_next_group(warp.groups, merge_index)) {
      if (transfer_count % kTimeSlice == 0) {
        warp.move_lanes(group->lanes, group->next_instruction, yielded);
      } else if (address_tracker_ || follows_tags()) [[unlikely]] {
        run_lanes<true>(warp, *group, merge_index);
      } else {
        run_lanes<false>(warp, *group, merge_index);
      }
    } else if (warp.groups.empty() || !execute_converged_lanes(warp, /*is_forced=*/false)) {
      break;
    }
    has_run = true;
  }
  return has_run;
}

template <bool IsTracked>
LANECHECK_SIMD void GroupExecutor::run_lanes(Warp& warp, LaneGroup group, uint32_t merge_index) {
  const Instruction* const instructions = program.instructions.data();
  const WarpMask active_lanes = warp.running_lanes = group.lanes;
  const bool is_converged = active_lanes == warp.live_lanes;
  uint32_t index = group.next_instruction;
  while (index != merge_index) {
    const Instruction& instruction = instructions[index++];
    WarpMask lanes = active_lanes;
    if (instruction.guard.bits != 0) {
      lanes &= warp.read_guard(instruction.guard) ^ instruction.guard_inversion;
      if (lanes == 0) continue;
    }
    if (instruction.convergence != Convergence::none && !(is_converged && lanes == active_lanes) &&
        find_ready_lanes(warp, instruction, lanes, lanes) != lanes) {
      warp.move_lanes(lanes, instruction.index, converging);
      break;
    }
    if constexpr (IsTracked) {
      if (address_tracker_) address_tracker_->track_instruction(warp, instruction, lanes);
      execute_instruction(warp, instruction, lanes);
    } else {
      instruction.execute(warp, instruction, lanes);
    }
    if (instruction.changes_control_flow) break;
  }
  const uint64_t executed_count =
      instructions[index - 1].ordinal - instructions[group.next_instruction].ordinal + 1;
  lane_instruction_count +=
      executed_count * std::popcount(program.has_uniform_control_flow ? warp.launched_lanes : active_lanes);
  warp.move_lanes(warp.running_lanes, index, runnable);
}

// Brent's cycle search, over the rounds in which a warp polled and none made progress.
bool GroupExecutor::is_stalled(StallDetector& detector) const {
  if (detector.progress_count != progress_count_) {
    detector = {progress_count_};
    return false;
  }
  if (std::ranges::none_of(warps_, is_polling)) return false;
  const uint64_t round = ++detector.round_count;
  // Hashing costs more than a round, so only the rounds after each power of two are compared with it.
  if (round < kRoundsBeforeStallSearch || round - std::bit_floor(round) >= kRoundsBeforeStallSearch)
    return false;
  uint64_t hash = 0;
  for (const Block& block : blocks) hash = add_to_hash(hash, block.shared_memory);
  for (const Warp& warp : warps_) {
    hash = add_to_hash(hash, {warp.registers, warp.local_memory + local_bytes_per_warp_});
    for (const LaneGroup& group : warp.groups) hash += uint64_t{group.next_instruction + 1} * group.lanes;
  }
  if (!std::has_single_bit(round)) return hash == detector.state_hash;
  detector.state_hash = hash;
  return false;
}

void GroupExecutor::resolve_stall() {
  const bool has_polling_warp = std::ranges::any_of(warps_, is_polling);

  if (program.has_strong_accesses && has_polling_warp && context.request_co_residency()) {
    is_stopped_ = true;
    return;
  }
  // The lane rules report the lanes that never arrive, unless those only wait for a warp that cannot run.
  for (Warp& warp : warps_) {
    if (kernel.is_checked && !is_polling(warp) && execute_converged_lanes(warp, /*is_forced=*/true)) return;
  }
  // The other warps only wait for those that poll.
  for (Warp& warp : warps_) {
    if (warp.live_lanes == 0 || is_polling(warp) != has_polling_warp) continue;
    const auto [instruction, lanes] = find_position(warp);
    warp.report_violation(instruction, FindingKind::deadlock, lanes,
                          fmt::format("deadlock: the thread waits at {}, and no thread can end the wait",
                                      instruction.statement->format_opcode()));
  }
  stop_launch();
}

void GroupExecutor::check_timeout() {
  throw_if_cancelled();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - kernel.start_time;
  if (elapsed.count() <= kernel.options.timeout_seconds) return;
  Warp& warp = *std::ranges::find_if(warps_, &Warp::live_lanes);
  const auto [instruction, lanes] = find_position(warp);
  warp.report_violation(instruction, FindingKind::timeout, lanes,
                        fmt::format("the launch timed out after {} s", kernel.options.timeout_seconds));
  stop_launch();
}

void GroupExecutor::stop_launch() {
  is_stopped_ = true;
  context.stop_launch();
}

int GroupExecutor::count_live_warps() const {
  int count = 0;
  for (const Block& block : blocks) count += block.live_warp_count;
  return count;
}

std::byte* GroupExecutor::get_host_pointer(AddressSpace space, Address address) {
  if (space == AddressSpace::shared)
    return &blocks[address >> kSharedRankShift].shared_memory[address & kSharedOffsetMask];
  const MappedTensor* tensor = context.get_launch().memory.get_tensors().find_by_address(address, true);
  return tensor != nullptr ? tensor->get_host_pointer(address) : std::bit_cast<std::byte*>(address);
}

std::byte* GroupExecutor::get_scratch_memory(size_t bytes, std::byte poison) {
  require(bytes <= kScratchBytes, "an access of {} bytes exceeds the limit of {}", bytes, kScratchBytes);
  scratch_memory_.resize(kScratchBytes);
  std::fill_n(scratch_memory_.begin(), bytes, poison);
  return scratch_memory_.data();
}

}  // namespace lanecheck::emulator::engine
