#include "reference/emulator/trace/lane_log.h"

#include <algorithm>

#include "reference/emulator/core/block_context.h"

namespace lanecheck::emulator {
namespace {

void append_unique(std::vector<int>& threads, int thread) {
  if (!std::ranges::contains(threads, thread)) threads.push_back(thread);
}

// A compiler splits one access into several and may interleave two, so any recent run can be extended.
void append_element(std::vector<ElementRun>& runs, const ElementRun& element) {
  constexpr size_t kRecentRunCount = 8;
  const std::vector<int64_t>& shape = element.tensor->shape;
  const bool starts_row = shape.empty() || element.first_index % shape.back() == 0;
  for (ElementRun& run : std::span(runs).last(std::min(runs.size(), kRecentRunCount))) {
    const int64_t offset = element.first_index - run.first_index;
    if (run.tensor != element.tensor || offset < 0 || offset > run.count) continue;
    if (offset == run.count && starts_row) continue;
    run.count = std::max(run.count, offset + 1);
    return;
  }
  runs.push_back(element);
}

}  // namespace

void LaneLog::handle_block_begin(BlockContext& block) {
  const Index3 index = block.get_index();
  is_block_logged_ = (index.x | index.y | index.z) == 0;
  if (!is_block_logged_) return;
  const Launch& launch = block.get_launch();
  launches_.push_back({launch.location, launch.config, std::vector<LoggedThread>(block.get_thread_count())});
  shared_writers_.clear();
}

void LaneLog::handle_access(BlockContext& block, const MemoryAccess& access) {
  if (!is_block_logged_ || access.wave >= block.get_waves_per_block()) return;
  for_each_lane(access.lanes, [&](int lane) {
    const int thread = block.get_thread(access.wave, access.get_performing_lane(lane));
    if (access.space == AddressSpace::shared) {
      log_shared_access(access, access.addresses[lane], thread);
    } else {
      log_global_access(block.get_launch().memory.get_tensors(), access, access.addresses[lane], thread);
    }
  });
}

void LaneLog::handle_collective(BlockContext& block, const Collective& collective) {
  if (!is_block_logged_ || collective.wave >= block.get_waves_per_block()) return;
  if (collective.kind != CollectiveKind::shuffle || collective.source_lanes == nullptr) return;
  for_each_lane(collective.lanes, [&](int lane) {
    append_unique(launches_.back().threads[block.get_thread(collective.wave, lane)].shuffle_sources,
                  block.get_thread(collective.wave, find_first_lane(collective.source_lanes[lane])));
  });
}

void LaneLog::log_shared_access(const MemoryAccess& access, Address address, int thread) {
  int writer = -1;  // Of the last byte that has one.
  for (Address next = address; next < address + access.bytes; ++next) {
    if (access.kind != AccessKind::load) {
      shared_writers_[next] = thread;
    } else if (const auto found = shared_writers_.find(next); found != shared_writers_.end()) {
      writer = found->second;
    }
  }
  if (writer >= 0 && writer != thread)
    append_unique(launches_.back().threads[thread].shared_memory_sources, writer);
}

void LaneLog::log_global_access(const TensorMap& tensors, const MemoryAccess& access, Address address,
                                int thread) {
  LoggedThread& log = launches_.back().threads[thread];
  const bool is_write = access.kind != AccessKind::load;
  for (Address next = address; next < address + access.bytes;) {
    const MappedTensor* tensor = tensors.find_by_address(next, is_write);
    if (tensor == nullptr) return;  // A __device__ variable.
    append_element(is_write ? log.stores : log.loads,
                   {tensor, tensor->get_element_index(next), 1, access.location});
    next += tensor->element_bytes - (next - tensor->address) % tensor->element_bytes;
  }
}

}  // namespace lanecheck::emulator
