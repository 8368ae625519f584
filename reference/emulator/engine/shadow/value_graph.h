// A record of which values each value was computed from. A tag is a node of this graph.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "reference/emulator/core/geometry.h"
#include "reference/emulator/engine/program.h"
#include "reference/emulator/engine/shadow/value_trace.h"

namespace lanecheck::emulator::engine {

// Set in a parent that a select, a maximum or a zero factor discards. In a matrix's factor, it marks a zero.
constexpr uint32_t kCutFlag = 1U << 31;

// The consecutive nodes that one instruction of one warp creates. Parents may be 0, for none.
struct NodeRecord {
  enum class Kind : uint8_t {
    compute,  // A node for each lane. Its words are `width` rows of parents.
    select,   // The same, for the lanes that discard a value in favour of a constant.
    matrix,   // A node for each element of D. Its words are the parents in A, B and C.
    load,     // A node for each of a lane's `width` bytes. Its words are a parent for each, then a row of
              // addresses.
    store,    // The same, without the addresses.
  };

  Tag first_node;
  uint32_t node_count;
  uint32_t word_offset;
  uint32_t width;
  uint32_t instruction_index;
  uint32_t warp_index;  // In the chunk's warps.
  Kind kind;
  uint8_t element_index = 0;  // In a NarrowOperation.
};

struct TracedWarp {
  Index3 block;
  int first_thread;
  int first_lane;
};

// The nodes of one range, which one thread of one launch creates.
struct NodeChunk {
  std::shared_ptr<const Program> program;
  int launch_index;
  std::vector<NodeRecord> records{};
  std::vector<uint32_t> words{};
  std::vector<TracedWarp> warps{};
};

class ValueGraph {
 public:
  // Returns the first node, or kUnknownNode if the graph is full. Thread-safe.
  Tag allocate_nodes(uint32_t count);
  void add_chunk(NodeChunk chunk);

  struct Node {
    const NodeChunk& chunk;
    const NodeRecord& record;
    uint32_t index;  // In the record.

    const Instruction& get_instruction() const {
      return chunk.program->instructions[record.instruction_index];
    }
    const uint32_t* get_words() const { return &chunk.words[record.word_offset]; }
    bool is_access() const { return record.kind >= NodeRecord::Kind::load; }
  };

  // Empty for kUnknownNode, and for bytes that only look like a tag.
  std::optional<Node> find_node(Tag tag) const;

 private:
  std::mutex mutex_;
  Tag next_node_ = kUnknownNode + 1;
  uint64_t word_count_ = 0;
  std::map<Tag, NodeChunk, std::greater<>> chunks_;
};

}  // namespace lanecheck::emulator::engine
