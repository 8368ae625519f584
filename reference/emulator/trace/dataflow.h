// Records every load, store and exchange between lanes of a case, for slicing.
#pragma once

#include <deque>
#include <vector>

#include "reference/emulator/core/events.h"

namespace lanecheck::emulator {

class DataflowTrace final : public Observer {
 public:
  static constexpr size_t kMaxEventCount = 20'000'000;
  // Set in the addresses of shared memory, which keeps them distinct from global ones.
  static constexpr Address kSharedTag = Address{1} << 63;

  // One thread's part in an instruction.
  struct Event {
    const char* exchange;  // "shuffle", "vote", "mma" or "ldmatrix"; null for a memory access.
    Address address;
    uint64_t extent;  // The bytes of an access, or the mask of an exchange's source lanes.
    LocationId location;
    uint32_t block;  // An index into get_blocks().
    uint32_t time;   // The same for all lanes of one instruction.
    uint16_t thread;
    AccessKind kind;  // An exchange counts as a load.
  };

  struct Block {
    int launch_number;
    LocationId kernel;
    Index3 index;
  };

  const std::deque<Event>& get_events() const { return events_; }
  const std::vector<Block>& get_blocks() const { return blocks_; }
  bool is_truncated() const { return events_.size() == kMaxEventCount; }

 private:
  bool observes_accesses(AddressSpace /*space*/, bool /*is_writable*/) const override { return true; }
  void handle_block_begin(BlockContext& block) override;
  void handle_access(BlockContext& block, const MemoryAccess& access) override;
  void handle_collective(BlockContext& block, const Collective& collective) override;

  void append_event(const BlockContext& block, const WaveEvent& event, int lane, const char* exchange,
                    Address address, uint64_t extent, AccessKind kind);

  std::deque<Event> events_;
  std::vector<Block> blocks_;
  uint32_t first_block_ = 0;  // Of the current group.
  uint32_t time_ = 0;
};

}  // namespace lanecheck::emulator
