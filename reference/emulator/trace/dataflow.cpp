#include "reference/emulator/trace/dataflow.h"

#include "reference/emulator/core/block_context.h"

namespace lanecheck::emulator {

void DataflowTrace::handle_block_begin(BlockContext& block) {
  first_block_ = blocks_.size();
  for (uint64_t rank = 0; rank < count_elements(block.get_group_size()); ++rank) {
    blocks_.push_back({block.get_launch().number, block.get_launch().location,
                       block.get_block_index(static_cast<int>(rank) * block.get_waves_per_block())});
  }
}

void DataflowTrace::handle_access(BlockContext& block, const MemoryAccess& access) {
  ++time_;
  const Address tag = access.space == AddressSpace::shared ? kSharedTag : 0;
  for_each_lane(access.lanes, [&](int lane) {
    append_event(block, access, access.get_performing_lane(lane), nullptr, access.addresses[lane] | tag,
                 access.bytes, access.kind);
  });
}

void DataflowTrace::handle_collective(BlockContext& block, const Collective& collective) {
  if (collective.source_lanes == nullptr) return;
  ++time_;
  const char* exchange = collective.kind == CollectiveKind::matrix_multiply ? "mma"
                         : collective.kind == CollectiveKind::matrix_load   ? "ldmatrix"
                         : collective.kind == CollectiveKind::shuffle       ? "shuffle"
                                                                            : "vote";
  for_each_lane(collective.lanes, [&](int lane) {
    append_event(block, collective, lane, exchange, 0, collective.source_lanes[lane], AccessKind::load);
  });
}

void DataflowTrace::append_event(const BlockContext& block, const WaveEvent& event, int lane,
                                 const char* exchange, Address address, uint64_t extent, AccessKind kind) {
  if (is_truncated()) return;
  events_.push_back({exchange, address, extent, event.location,
                     first_block_ + event.wave / block.get_waves_per_block(), time_,
                     static_cast<uint16_t>(block.get_thread(event.wave, lane)), kind});
}

}  // namespace lanecheck::emulator
