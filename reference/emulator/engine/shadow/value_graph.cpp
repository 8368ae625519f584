#include "reference/emulator/engine/shadow/value_graph.h"

#include <algorithm>

namespace lanecheck::emulator::engine {

Tag ValueGraph::allocate_nodes(uint32_t count) {
  constexpr uint64_t kMaxWordCount = (uint64_t{2} << 30) / sizeof(uint32_t);
  const std::scoped_lock lock(mutex_);
  if (word_count_ > kMaxWordCount || !is_tag(next_node_ + count)) return kUnknownNode;
  return std::exchange(next_node_, next_node_ + count);
}

void ValueGraph::add_chunk(NodeChunk chunk) {
  if (chunk.records.empty()) return;
  const Tag first_node = chunk.records.front().first_node;
  const std::scoped_lock lock(mutex_);
  word_count_ += chunk.words.size();
  chunks_.emplace(first_node, std::move(chunk));
}

std::optional<ValueGraph::Node> ValueGraph::find_node(Tag tag) const {
  const auto entry = chunks_.lower_bound(tag);
  if (entry == chunks_.end()) return std::nullopt;
  const NodeChunk& chunk = entry->second;
  const NodeRecord& record =
      *std::prev(std::ranges::upper_bound(chunk.records, tag, {}, &NodeRecord::first_node));
  if (tag - record.first_node >= record.node_count) return std::nullopt;
  return Node{chunk, record, tag - record.first_node};
}

}  // namespace lanecheck::emulator::engine
