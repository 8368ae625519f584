// Slices the value graph backwards from one element.
#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "reference/emulator/engine/shadow/operands.h"
#include "reference/emulator/engine/shadow/value_graph.h"
#include "reference/emulator/engine/shadow/value_trace.h"
#include "reference/parallel.h"

namespace lanecheck::emulator::engine {
namespace {

using Node = ValueGraph::Node;

struct ParentEdge {
  Tag parent;
  bool is_cut;
  bool is_matrix_factor = false;
  Tag zero_factor = 0;  // The other factor, if it is why the edge is cut.
  bool reads_bf16 = false;
};

// Empty for an instruction that is not floating-point arithmetic.
std::optional<FloatOperation> find_operation(const Node& node) {
  const DataFlow& flow = node.get_instruction().flow;
  if (node.is_access()) return std::nullopt;
  if (flow.kind == FlowKind::matrix) return FloatOperation::dot;
  if (flow.kind == FlowKind::float_atomic_add) return FloatOperation::add;
  if (flow.kind == FlowKind::narrow) return flow.narrow->operation;
  return flow.kind == FlowKind::f32 ? std::optional(flow.operation) : std::nullopt;
}

// Of a node that has an operation.
DType get_result_type(const Node& node) {
  const DataFlow& flow = node.get_instruction().flow;
  if (flow.kind == FlowKind::matrix) return flow.matrix->accumulator_type;
  if (flow.kind == FlowKind::float_atomic_add) return flow.atomic_type;
  return flow.kind == FlowKind::narrow ? flow.narrow->elements[node.record.element_index].result.type
                                       : DType::f32;
}

SourceLine get_node_line(const Node& node) {
  return get_source_line(*node.chunk.program, node.record.instruction_index);
}

void list_parents(const Node& node, std::vector<ParentEdge>& edges) {
  const uint32_t* words = node.get_words();
  const DataFlow& flow = node.get_instruction().flow;
  edges.clear();
  if (node.is_access()) {
    edges.push_back({words[node.index], false});
  } else if (node.record.kind == NodeRecord::Kind::matrix) {
    const MatrixOperation& operation = *flow.matrix;
    const uint32_t* a = words + size_t{node.index} / operation.n * operation.k;
    const uint32_t* b = words + operation.a.size() + size_t{node.index} % operation.n * operation.k;
    for (int i = 0; i < operation.k; ++i) {
      for (const auto& [factor, other] : {std::pair(a[i], b[i]), std::pair(b[i], a[i])})
        edges.push_back({factor & ~kCutFlag, other >= kCutFlag, true, other & ~kCutFlag,
                         operation.a_type == DType::bf16});
    }
    edges.push_back({words[operation.a.size() + operation.b.size() + node.index], false});
  } else {
    const bool has_factors = find_operation(node).transform(is_product).value_or(false);
    for (size_t row = 0; row < node.record.width; ++row) {
      const uint32_t word = words[row * kLaneCount + node.index];
      const bool has_other_factor = has_factors && (row ^ 1) < node.record.width;
      edges.push_back(
          {word & ~kCutFlag, word >= kCutFlag, false,
           has_other_factor ? words[(row ^ 1) * kLaneCount + node.index] & ~kCutFlag : 0,
           flow.kind == FlowKind::narrow &&
               flow.narrow->elements[node.record.element_index].sources[row].type == DType::bf16});
    }
  }
  std::erase_if(edges, [](const ParentEdge& edge) { return !is_tag(edge.parent); });
}

// The lines that define an access's control sources and guard. Control flow is ignored: a row's definitions
// are those that precede its use, and any later instruction that updates it, as a loop's increment does.
std::vector<SourceLine> list_index_lines(const Program& program, const Instruction& access) {
  std::set<uint32_t> live_rows;
  const auto add_sources = [&](const Instruction& instruction, uint64_t source_mask) {
    for (const auto& [index, source] : std::views::enumerate(instruction.sources)) {
      if ((source_mask >> std::min<int64_t>(index, 63) & 1) != 0) live_rows.insert(source.offset);
    }
    if (instruction.guard.bits != 0) live_rows.insert(instruction.guard.offset);
  };
  std::vector<SourceLine> lines;
  const auto add_line = [&](const Instruction& instruction) {
    SourceLine line = get_source_line(program, instruction.index);
    if (line.line != 0 && !std::ranges::contains(lines, line)) lines.push_back(std::move(line));
  };
  std::set<uint32_t> used_rows;
  add_sources(access, access.flow.control_sources);
  for (const Instruction& instruction :
       std::span(program.instructions).first(access.index) | std::views::reverse) {
    bool is_definition = false;
    for (const Register destination : instruction.destinations) {
      if (!live_rows.contains(destination.offset)) continue;
      is_definition = true;
      used_rows.insert(destination.offset);
      if (instruction.guard.bits == 0) live_rows.erase(destination.offset);
    }
    if (!is_definition) continue;
    add_line(instruction);
    add_sources(instruction, UINT64_MAX);
  }
  for (const Instruction& instruction : std::span(program.instructions).subspan(access.index + 1)) {
    for (const Register destination : instruction.destinations) {
      if (used_rows.erase(destination.offset) != 0 && std::ranges::contains(instruction.sources, destination))
        add_line(instruction);
    }
  }
  return lines;
}

class Slicer {
 public:
  explicit Slicer(const ValueGraph& graph) : graph_(graph) {}

  Dependencies slice_element(std::span<const Tag> tags, DType type, bool includes_cut_paths) {
    if (const std::optional<Node> store = graph_.find_node(tags.back()); store && store->is_access()) {
      result_.store_index = add_access(*store);
      result_.store_lane = static_cast<int32_t>(store->index / store->record.width);
    }
    if (type == DType::bf16) check_truncation(tags.back());
    for (const Tag tag : tags) {
      if (is_tag(tag)) visit_nodes(tag, -1);
    }
    find_accumulators();
    for (const auto& [program, index] : instructions_) lines_.insert(get_source_line(*program, index));
    result_.lines.assign_range(lines_);
    result_.truncated_lines.assign_range(truncated_lines_);
    // The cut that is nearest to an input is the one that names its mask.
    while (includes_cut_paths && !cuts_.empty()) {
      const Cut cut = cuts_.back();
      cuts_.pop_back();
      if (!indices_.contains(cut.edge.parent)) visit_nodes(cut.edge.parent, add_cut_line(cut));
    }
    return std::move(result_);
  }

 private:
  struct Cut {
    Node node;
    ParentEdge edge;
  };

  // A node that reaches the element. Its parents precede it in `vertices_`.
  struct Vertex {
    Node node;
    uint32_t first_parent;  // In `parent_indices_`.
  };

  // Depth first and without recursion, since a chain may have millions of nodes.
  void visit_nodes(Tag root, int32_t cut_index) {
    struct Frame {
      Tag tag;
      bool is_expanded;
    };
    std::vector<Frame> stack{{root, false}};
    while (!stack.empty()) {
      const auto [tag, is_expanded] = stack.back();
      stack.pop_back();
      if (!is_expanded && !indices_.try_emplace(tag, kNoVertex).second) continue;
      if (indices_.size() % (1 << 16) == 0) throw_if_cancelled();
      const std::optional<Node> node = graph_.find_node(tag);
      if (!node) {
        result_.is_complete = result_.is_complete && cut_index >= 0;
        continue;
      }
      list_parents(*node, edges_);
      if (is_expanded) {
        add_vertex(tag, *node);
        continue;
      }
      if (cut_index < 0) stack.push_back({tag, true});
      if (node->record.kind == NodeRecord::Kind::load && edges_.empty()) add_input(*node, cut_index);
      for (const ParentEdge& edge : edges_) {
        if (edge.is_cut) {
          cuts_.push_back({*node, edge});
        } else {
          stack.push_back({edge.parent, false});
        }
      }
    }
  }

  // `edges_` has the node's parents.
  void add_vertex(Tag tag, const Node& node) {
    indices_[tag] = static_cast<uint32_t>(vertices_.size());
    vertices_.push_back({node, static_cast<uint32_t>(parent_indices_.size())});
    instructions_.emplace(node.chunk.program.get(), node.record.instruction_index);
    for (const ParentEdge& edge : edges_) {
      if (edge.is_cut) continue;
      if (edge.reads_bf16) check_truncation(edge.parent);
      // A rounded factor starts a new sum.
      const uint32_t index = indices_.at(edge.parent);
      if (!edge.is_matrix_factor && index != kNoVertex) parent_indices_.push_back(index);
    }
  }

  // Skips loads and stores.
  std::optional<Node> find_producer(Tag tag) const {
    while (is_tag(tag)) {
      std::optional<Node> node = graph_.find_node(tag);
      if (!node || !node->is_access()) return node;
      tag = node->get_words()[node->index];
    }
    return std::nullopt;
  }

  void check_truncation(Tag bf16_value) {
    const std::optional<Node> producer = find_producer(bf16_value);
    if (!producer || get_result_type(*producer) != DType::f32) return;
    const std::optional<FloatOperation> operation = find_operation(*producer);
    if (operation && operation != FloatOperation::convert && operation != FloatOperation::minimum &&
        operation != FloatOperation::maximum)
      truncated_lines_.insert(get_node_line(*producer));
  }

  bool is_rounded_sum(const Node& node) const {
    const auto is_sum = [](const Node& candidate) {
      const std::optional<FloatOperation> operation = find_operation(candidate);
      return operation == FloatOperation::add || operation == FloatOperation::multiply_add ||
             operation == FloatOperation::dot;
    };
    const std::optional<FloatOperation> operation = find_operation(node);
    if (!operation || get_result_type(node) == DType::f32) return false;
    if (operation != FloatOperation::convert) return is_sum(node);
    const std::optional<Node> source = find_producer(node.get_words()[node.index]);
    return source && is_sum(*source) && get_result_type(*source) == DType::f32;
  }

  void find_accumulators() {
    std::map<SourceLine, std::vector<uint32_t>> roundings;
    for (const auto& [index, vertex] : std::views::enumerate(vertices_)) {
      if (is_rounded_sum(vertex.node)) roundings[get_node_line(vertex.node)].push_back(index);
    }
    for (const auto& [line, indices] : roundings) {
      std::vector<int> depths(vertices_.size());
      for (const uint32_t index : indices) depths[index] = 1;
      for (size_t index = 0; index < vertices_.size(); ++index) {
        const size_t end =
            index + 1 < vertices_.size() ? vertices_[index + 1].first_parent : parent_indices_.size();
        int parent_depth = 0;
        for (size_t i = vertices_[index].first_parent; i < end; ++i)
          parent_depth = std::max(parent_depth, depths[parent_indices_[i]]);
        depths[index] += parent_depth;
      }
      result_.accumulators.emplace_back(line, std::ranges::max(depths));
    }
  }

  // A zero factor, such as a masked probability, often comes from a select a few steps earlier.
  int32_t add_cut_line(const Cut& cut) {
    constexpr int kMaxDistance = 16;
    SourceLine line = get_node_line(cut.node);
    Tag tag = cut.edge.zero_factor;
    for (int distance = 0; distance < kMaxDistance; ++distance) {
      const std::optional<Node> node = find_producer(tag);
      if (!node || node->record.kind == NodeRecord::Kind::matrix) break;
      if (node->record.kind == NodeRecord::Kind::select) line = get_node_line(*node);
      list_parents(*node, edges_);
      if (node->record.kind == NodeRecord::Kind::select || edges_.empty()) break;
      tag = edges_.front().parent;
    }
    if (!std::ranges::contains(result_.cut_lines, line)) result_.cut_lines.push_back(line);
    return static_cast<int32_t>(std::ranges::find(result_.cut_lines, line) - result_.cut_lines.begin());
  }

  int32_t add_access(const Node& node) {
    const auto [entry, is_new] = access_indices_.try_emplace(&node.record, result_.accesses.size());
    if (!is_new) return entry->second;
    const Program& program = *node.chunk.program;
    const auto [lines, is_new_instruction] = index_lines_.try_emplace(&node.get_instruction());
    if (is_new_instruction) lines->second = list_index_lines(program, node.get_instruction());
    const TracedWarp& warp = node.chunk.warps[node.record.warp_index];
    result_.accesses.push_back({get_node_line(node), program.name, node.chunk.launch_index, warp.block,
                                warp.first_thread, warp.first_lane, lines->second});
    return entry->second;
  }

  void add_input(const Node& load, int32_t cut_index) {
    const size_t lane = load.index / load.record.width;
    Address address = 0;
    std::memcpy(&address, load.get_words() + load.record.node_count + 2 * lane, sizeof address);
    result_.inputs.push_back(
        {address + load.index % load.record.width, add_access(load), static_cast<int32_t>(lane), cut_index});
  }

  static constexpr uint32_t kNoVertex = UINT32_MAX;

  const ValueGraph& graph_;
  Dependencies result_;
  std::unordered_map<Tag, uint32_t> indices_;  // In `vertices_`, of each node that was visited.
  std::vector<Vertex> vertices_;
  std::vector<uint32_t> parent_indices_;
  std::vector<Cut> cuts_;
  std::vector<ParentEdge> edges_;
  std::set<std::pair<const Program*, uint32_t>> instructions_;
  std::set<SourceLine> lines_;
  std::set<SourceLine> truncated_lines_;
  std::unordered_map<const NodeRecord*, int32_t> access_indices_;
  std::unordered_map<const Instruction*, std::vector<SourceLine>> index_lines_;
};

}  // namespace

Dependencies ValueTrace::find_dependencies(const void* element, DType type, bool includes_cut_paths) {
  std::vector<Tag> tags(get_element_bytes(type));
  TagStore::Cursor(global_tags).read_tags(element, tags);
  return Slicer(*graph_).slice_element(std::span(tags).last(is_float(type) ? 1 : tags.size()), type,
                                       includes_cut_paths);
}

}  // namespace lanecheck::emulator::engine
