#include "reference/emulator/source/executor.h"

#include <algorithm>

#include "reference/emulator/source/fibers.h"

namespace lanecheck::emulator {
namespace {

DynamicSharedBuffer* get_thread_dynamic_shared() {
  // Never freed, since a kernel may call exit().
  thread_local auto* const buffer = new DynamicSharedBuffer;
  return buffer;
}

// Kernels that pass threadIdx by reference load from these.
Region find_builtin_variables() {
  const auto [first, last] = std::ranges::minmax(
      {std::bit_cast<uintptr_t>(&lanecheck_thread_index), std::bit_cast<uintptr_t>(&lanecheck_block_index),
       std::bit_cast<uintptr_t>(&lanecheck_block_size), std::bit_cast<uintptr_t>(&lanecheck_grid_size),
       std::bit_cast<uintptr_t>(&lanecheck_wave_size), std::bit_cast<uintptr_t>(&lanecheck_dynamic_shared)});
  return {first, last + sizeof(Index3) - first};
}

}  // namespace

thread_local constinit Lane* running_lane = nullptr;

extern "C" {
thread_local constinit Index3 lanecheck_thread_index{};
thread_local constinit Index3 lanecheck_block_index{};
thread_local constinit Index3 lanecheck_block_size{};
thread_local constinit Index3 lanecheck_grid_size{};
thread_local constinit int lanecheck_wave_size = 0;
thread_local constinit unsigned char* lanecheck_dynamic_shared = nullptr;
}

SourceExecutor::SourceExecutor(const SourceKernel& kernel, BlockContext& block)
    : kernel_(kernel),
      block_(block),
      target_(block.get_launch().target),
      lanes_(block.get_thread_count()),
      waves_((block.get_thread_count() + target_.wave_size - 1) / target_.wave_size),
      dynamic_shared_(kernel.supports_threads ? get_thread_dynamic_shared()
                                              : kernel.launch.fixed_dynamic_shared),
      builtin_variables_(find_builtin_variables()) {
  const LaunchConfig& config = kernel.launch.config;
  for (int thread = 0; thread < std::ssize(lanes_); ++thread) {
    Lane& lane = lanes_[thread];
    lane.executor = this;
    lane.wave = &waves_[thread / target_.wave_size];
    lane.thread_index = unflatten_index(config.block, thread);
    lane.thread = thread;
    lane.index = thread % target_.wave_size;
    if (lane.index != 0) continue;
    lane.wave->lanes = &lane;
    lane.wave->index = thread / target_.wave_size;
  }
  if (kernel.is_traced) {
    static_shared_ = {
        reinterpret_cast<uintptr_t>(kernel.launch.get_shared_anchor()) - kernel.library->anchor_offset,
        kernel.library->thread_local_bytes};
  }
  lanecheck_block_size = config.block;
  lanecheck_grid_size = config.grid;
  lanecheck_wave_size = target_.wave_size;
  lanecheck_dynamic_shared = dynamic_shared_->data;
}

void SourceExecutor::run_block() {
  lanecheck_block_index = block_.get_index();
  for (Wave& wave : waves_)
    wave.live_lanes = make_lane_mask(std::min<int>(target_.wave_size, lanes_.size() - wave.lanes->thread));
  for (Lane& lane : lanes_) {
    lane.pending_copies.clear();
    lane.committed_copy_groups = 0;
  }
  mbarriers_.clear();
  std::fill_n(dynamic_shared_->data, kernel_.launch.config.dynamic_shared_bytes, kPoisonByte);
  push_live_lanes();
  run_lanes(*this);
}

// A host pointer has no address space, so it follows from the range that the pointer lies in.
SourceExecutor::DeviceAddress SourceExecutor::translate_pointer(const volatile void* pointer) {
  const auto host_address = reinterpret_cast<uintptr_t>(pointer);
  const uintptr_t dynamic_offset = host_address - reinterpret_cast<uintptr_t>(dynamic_shared_);
  if (dynamic_offset < kernel_.launch.config.dynamic_shared_bytes + 2 * kDynamicSharedMarginBytes)
    return {AddressSpace::shared, dynamic_offset};
  // No padding follows the last __shared__ variable, so other memory may lie within the spacing after it.
  const uintptr_t static_offset = host_address - static_shared_.begin;
  if (static_offset < static_shared_.bytes + kSharedArraySpacing &&
      (static_offset < static_shared_.bytes || !block_.is_allocated(host_address))) {
    return {AddressSpace::shared, kStaticSharedBase + static_offset};
  }
  return {AddressSpace::global, host_address};
}

std::byte* SourceExecutor::get_host_pointer(AddressSpace space, Address address) {
  if (space == AddressSpace::global) return std::bit_cast<std::byte*>(address);
  if (address < kStaticSharedBase) return reinterpret_cast<std::byte*>(dynamic_shared_) + address;
  return std::bit_cast<std::byte*>(static_shared_.begin + address - kStaticSharedBase);
}

}  // namespace lanecheck::emulator
