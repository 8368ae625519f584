// Schedules the warps of the blocks that run together.
#pragma once

#include <deque>
#include <memory>

#include "reference/emulator/core/block_context.h"
#include "reference/emulator/engine/block.h"
#include "reference/emulator/engine/compiled_kernel.h"

namespace lanecheck::emulator::engine {

class GroupExecutor final : public BlockExecutor {
 public:
  GroupExecutor(const CompiledKernel& compiled_kernel, BlockContext& block_context);
  ~GroupExecutor() override;

  void run_block() override;
  std::byte* get_host_pointer(AddressSpace space, Address address) override;

  // For a change that another warp may be waiting for.
  void record_progress() { ++progress_count_; }
  // Takes effect once the handler, which declares changes_control_flow, returns.
  void stop_launch();
  // Memory for an invalid access, filled with `poison`. It does not move.
  std::byte* get_scratch_memory(size_t bytes, std::byte poison);
  int count_live_warps() const;
  // Of one warp.
  size_t count_register_bytes() const;
  // Runs the handler, and moves tags if the launch has a Shadow.
  void execute_instruction(Warp& warp, const Instruction& instruction, WarpMask lanes);

  const CompiledKernel& kernel;
  const Program& program;
  BlockContext& context;
  std::vector<Block> blocks;
  std::vector<const MappedTensor*> origins;  // Those of the kernel, unless the AddressTracker corrects them.
  AsyncId last_async_id = 0;
  uint64_t lane_instruction_count = 0;
  std::unique_ptr<TagTracker> tag_tracker;  // Null unless the launch has a Shadow.

 private:
  // The state of a search for rounds that change nothing.
  struct StallDetector {
    uint64_t progress_count = 0;
    uint64_t round_count = 0;
    uint64_t state_hash = 0;
  };

  bool follows_tags() const;
  void create_blocks();
  void initialize_constants(Warp& warp) const;
  void initialize_special_rows(Warp& warp, bool varies_by_block) const;
  void reset_blocks();
  void run_rounds();
  bool run_warp(Warp& warp);
  template <bool IsTracked>
  LANECHECK_SIMD void run_lanes(Warp& warp, LaneGroup group, uint32_t merge_index);
  bool is_stalled(StallDetector& detector) const;
  void resolve_stall();
  void check_timeout();

  std::vector<Cluster> clusters_;
  std::deque<Warp> warps_;
  // Registers and local memory. calloc leaves the pages that are never used unmapped.
  std::unique_ptr<void, decltype(&std::free)> thread_memory_{nullptr, std::free};
  std::unique_ptr<AddressTracker> address_tracker_;
  std::vector<std::byte> scratch_memory_;
  uint64_t progress_count_ = 0;
  size_t local_bytes_per_warp_;
  bool is_stopped_ = false;
};

}  // namespace lanecheck::emulator::engine
