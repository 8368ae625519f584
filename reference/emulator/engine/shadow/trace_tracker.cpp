// Adds a node to the value graph for each value that is computed, loaded from global memory or stored there.
#include <algorithm>
#include <numeric>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/engine/shadow/operands.h"
#include "reference/emulator/engine/shadow/tag_tracker.h"
#include "reference/emulator/engine/shadow/unrounded_rows.h"
#include "reference/emulator/engine/shadow/value_graph.h"
#include "reference/emulator/engine/shadow/value_trace.h"
#include "reference/error.h"

namespace lanecheck::emulator::engine {
namespace {

using RecordKind = NodeRecord::Kind;

// Sets kCutFlag in the parents that do not affect the result.
LANECHECK_SIMD void cut_parents(FloatOperation operation, std::span<const Row<float>> values,
                                std::span<Row<Tag>> parents) {
  const auto cut_lanes = [&](size_t index, auto is_cut) {
    for (int lane = 0; lane < kLaneCount; ++lane) parents[index][lane] |= is_cut(lane) ? kCutFlag : 0;
  };
  if (is_product(operation)) {
    for (size_t index = 0; index < values.size() / 2 * 2; ++index)
      cut_lanes(index, [&](int lane) { return values[index ^ 1][lane] == 0; });
  } else if (operation == FloatOperation::minimum || operation == FloatOperation::maximum) {
    const float sign = operation == FloatOperation::maximum ? 1 : -1;
    for (size_t index = 0; index < values.size(); ++index) {
      for (const Row<float>& other : values)
        cut_lanes(index, [&](int lane) { return sign * other[lane] > sign * values[index][lane]; });
    }
  } else if (operation == FloatOperation::exp2) {
    constexpr float kUnderflowExponent = -150;
    cut_lanes(0, [&](int lane) { return values[0][lane] < kUnderflowExponent; });
  }
}

class TraceTracker final : public TagTracker {
 public:
  TraceTracker(ValueTrace& trace, ValueGraph& graph, GroupExecutor& executor)
      : TagTracker(trace, executor), graph_(graph), max_group_count_(trace.max_block_count) {
    stamps_accesses_ = true;
  }
  ~TraceTracker() override { graph_.add_chunk(std::move(chunk_)); }

 private:
  // The sampled groups are evenly spaced, and include the first and the last.
  Tag get_unfollowed_tag() const override {
    const Index3 grid = executor_.context.get_launch().config.grid;
    const Index3 size = executor_.context.get_group_size();
    const Index3 block = executor_.context.get_index();
    const uint64_t count = count_elements(grid) / count_elements(size);
    if (count <= max_group_count_) return 0;
    const uint64_t index =
        (uint64_t{block.z} / size.z * (grid.y / size.y) + block.y / size.y) * (grid.x / size.x) +
        block.x / size.x;
    return index * (max_group_count_ - 1) % (count - 1) < max_group_count_ - 1 ? 0 : kUnknownNode;
  }

  // Returns the first node, or kUnknownNode if the graph is full. The caller then appends the record's words.
  Tag add_record(const Step& step, RecordKind kind, size_t node_count, size_t width,
                 size_t element_index = 0) {
    constexpr uint32_t kChunkNodeCount = 1 << 17;
    constexpr size_t kTypicalParentCount = 3;
    if (node_count > end_node_ - next_node_) {
      graph_.add_chunk(
          std::exchange(chunk_, {executor_.kernel.program, executor_.kernel.shadow_launch_index}));
      const auto count = std::max(static_cast<uint32_t>(node_count), kChunkNodeCount);
      end_node_ = next_node_ = graph_.allocate_nodes(count);
      if (next_node_ == kUnknownNode) return kUnknownNode;
      end_node_ += count;
      chunk_.words.reserve(count * kTypicalParentCount);
    }
    if (kind >= RecordKind::load) chunk_.warps.push_back(locate_warp(step));
    chunk_.records.push_back({next_node_, static_cast<uint32_t>(node_count),
                              static_cast<uint32_t>(chunk_.words.size()), static_cast<uint32_t>(width),
                              step.instruction.index, static_cast<uint32_t>(chunk_.warps.size() - 1), kind,
                              static_cast<uint8_t>(element_index)});
    return std::exchange(next_node_, next_node_ + node_count);
  }

  TracedWarp locate_warp(const Step& step) const {
    const WaveEvent event = step.warp.make_event(step.instruction, 1);
    const int first_lane = std::countr_zero(event.lanes);
    return {executor_.context.get_block_index(event.wave),
            executor_.context.get_thread(event.wave, first_lane), first_lane};
  }

  static void number_nodes(Tag first_node, std::span<Tag> nodes) {
    if (first_node == kUnknownNode) return static_cast<void>(std::ranges::fill(nodes, kUnknownNode));
    std::ranges::iota(nodes, first_node);
  }

  // A node for each lane, with the parents in `parents_`.
  LANECHECK_SIMD Row<Tag> add_lane_nodes(const Step& step, RecordKind kind = RecordKind::compute,
                                         size_t element_index = 0) {
    const Tag first_node = add_record(step, kind, kLaneCount, parents_.size(), element_index);
    if (first_node != kUnknownNode) {
      for (const Row<Tag>& row : parents_) chunk_.words.append_range(row);
    }
    Row<Tag> nodes;
    number_nodes(first_node, nodes);
    return nodes;
  }

  void execute_and_tag(const Step& step) {
    step.execute_handler();
    const auto holds_value = [](Register row) { return row.bits > 1; };
    if (std::ranges::none_of(step.instruction.destinations, holds_value)) return;
    const Row<Tag> nodes = add_lane_nodes(step);
    for (const Register destination : step.instruction.destinations) {
      if (holds_value(destination)) step.planes.write_tags(destination, UINT64_MAX, nodes, step.lanes);
    }
  }

  void collect_all_parents(const Step& step) {
    parents_.clear();
    step.for_each_tagged_source([&](Register source) {
      for (uint32_t byte = 0; byte < count_lane_bytes(source); ++byte) {
        const Row<Tag> tags = step.planes.read_tags(source, byte);
        if (tags != Row<Tag>{} && (parents_.empty() || tags != parents_.back())) parents_.push_back(tags);
      }
    });
  }

  void execute_opaque(const Step& step) override {
    collect_all_parents(step);
    execute_and_tag(step);
  }

  static void mark_destinations_unknown(const Step& step) {
    Row<Tag> nodes;
    nodes.fill(kUnknownNode);
    for (const Register destination : step.instruction.destinations) {
      if (destination.bits > 1) step.planes.write_tags(destination, UINT64_MAX, nodes, step.lanes);
    }
  }

  void handle_opaque_access(const Step& step, const Access& access) override {
    if (access.kind != AccessKind::store) mark_destinations_unknown(step);
    if (access.kind == AccessKind::load) return;
    for_each_lane(access.lanes, [&](int lane) {
      get_cursor(access).fill_tags(access.pointers[lane], access.bytes, kUnknownNode);
    });
  }

  LANECHECK_SIMD void execute_f32(const Step& step) override {
    parents_.clear();
    values_.clear();
    for (size_t index = 0; index < step.instruction.sources.size(); ++index) {
      const Register source = step.instruction.sources[index];
      if (!step.is_data_source(index) || source.bits < 32) continue;
      parents_.push_back(step.planes.read_tags(source, count_lane_bytes(source) - 1));
      values_.push_back(std::bit_cast<Row<float>>(step.warp.get_row(source)));
    }
    cut_parents(step.instruction.flow.operation, values_, parents_);
    execute_and_tag(step);
  }

  LANECHECK_SIMD static Row<float> read_values(const Step& step, const FloatOperand& operand) {
    const TaggedRow row{read_codes(step.warp, step.instruction, operand), {}};
    Row<float> values;
    decode_tagged_row(operand.type, row, values);
    apply_sign_modifiers(operand, values);
    return values;
  }

  LANECHECK_SIMD void execute_narrow(const Step& step) override {
    const Instruction& instruction = step.instruction;
    const NarrowOperation& operation = *instruction.flow.narrow;
    const size_t result_count =
        operation.operation == FloatOperation::compare ? 0 : operation.elements.size();
    const bool may_cut =
        operation.operation != FloatOperation::convert && operation.operation != FloatOperation::add;
    results_.clear();
    for (size_t index = 0; index < result_count; ++index) {
      parents_.clear();
      values_.clear();
      for (const FloatOperand& source : operation.elements[index].sources) {
        parents_.push_back(step.planes.read_tags(instruction.sources[source.index], get_last_byte(source)));
        if (may_cut) values_.push_back(read_values(step, source));
      }
      cut_parents(operation.operation, values_, parents_);
      results_.push_back(add_lane_nodes(step, RecordKind::compute, index));
    }
    step.execute_handler();
    step.erase_destination_tags(get_written_bytes(operation));
    for (size_t index = 0; index < result_count; ++index) {
      const FloatOperand& result = operation.elements[index].result;
      step.planes.write_tags(instruction.destinations[result.index], get_byte_mask(result), results_[index],
                             step.lanes);
    }
  }

  LANECHECK_SIMD void append_matrix_parents(const Step& step,
                                            std::span<const MatrixOperation::Position> positions, DType type,
                                            bool marks_zeros) {
    const auto read_row = [&](const FloatOperand& operand) {
      Row<Tag> tags = step.planes.read_tags(step.instruction.sources[operand.index], get_last_byte(operand));
      if (!marks_zeros) return tags;
      const Row<float> values = read_values(step, operand);
      for (int lane = 0; lane < kLaneCount; ++lane) tags[lane] |= values[lane] == 0 ? kCutFlag : 0;
      return tags;
    };
    chunk_.words.resize(chunk_.words.size() + positions.size());
    matrix_rows_.gather_elements(positions, type, read_row, std::span(chunk_.words).last(positions.size()));
  }

  LANECHECK_SIMD void execute_matrix(const Step& step) override {
    const MatrixOperation& operation = *step.instruction.flow.matrix;
    nodes_.resize(operation.c.size());
    const Tag first_node = add_record(step, RecordKind::matrix, nodes_.size(), 0);
    if (first_node != kUnknownNode) {
      append_matrix_parents(step, operation.a, operation.a_type, true);
      append_matrix_parents(step, operation.b, operation.b_type, true);
      if (is_addend_used(step.warp, step.instruction)) {
        append_matrix_parents(step, operation.c, operation.accumulator_type, false);
      } else {
        chunk_.words.resize(chunk_.words.size() + nodes_.size());
      }
    }
    step.execute_handler();
    number_nodes(first_node, nodes_);
    matrix_rows_.scatter_elements(operation.d, operation.accumulator_type, nodes_,
                                  [&](const FloatOperand& result, const Row<Tag>& tags) {
                                    step.planes.write_tags(step.instruction.destinations[result.index],
                                                           get_byte_mask(result), tags, kFullMask);
                                  });
  }

  // A mask is a select between a value and a constant. The node records where the value was discarded.
  void execute_select(const Step& step) override {
    const Register destination = step.instruction.destinations[0];
    const uint32_t last_byte = std::max(count_lane_bytes(destination), 1U) - 1;
    parents_.clear();
    step.for_each_tagged_source(
        [&](Register source) { parents_.push_back(step.planes.read_tags(source, last_byte)); });
    execute_move(step);
    const Row<Tag> tags = step.planes.read_tags(destination, last_byte);
    WarpMask masked_lanes = 0;
    for (Row<Tag>& row : parents_) {
      for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
        masked_lanes |= WarpMask{tags[lane] == 0 && row[lane] != 0} << lane;
        row[lane] |= kCutFlag;
      }
    }
    masked_lanes &= step.lanes;
    if (masked_lanes != 0 && destination.bits > 1)
      step.planes.write_tags(destination, make_byte_mask(last_byte, 1),
                             add_lane_nodes(step, RecordKind::select), masked_lanes);
  }

  LANECHECK_SIMD void stamp_access(const Step& step, const Access& access, std::span<Tag> tags) override {
    const bool is_load = access.kind == AccessKind::load;
    const Tag first_node =
        add_record(step, is_load ? RecordKind::load : RecordKind::store, tags.size(), access.bytes);
    if (first_node != kUnknownNode) {
      chunk_.words.append_range(tags);
      if (is_load)
        chunk_.words.append_range(
            std::bit_cast<std::array<uint32_t, size_t{2} * kLaneCount>>(access.pointers));
    }
    number_nodes(first_node, tags);
  }

  // Each lane in turn loads, adds and stores, since several lanes may update one element.
  void execute_atomic(const Step& step) override {
    const uint32_t element_bytes = get_element_bytes(step.instruction.flow.atomic_type);
    results_.clear();
    for (size_t index = 0; index < step.instruction.sources.size(); ++index) {
      const Register source = step.instruction.sources[index];
      for (uint32_t end = element_bytes; step.is_data_source(index) && end <= count_lane_bytes(source);
           end += element_bytes)
        results_.push_back(step.planes.read_tags(source, end - 1));
    }
    step.execute_handler();
    for (const Access& access : accesses_) {
      for (WarpMask remaining_lanes = access.lanes; remaining_lanes != 0;) {
        Access distinct = access;
        distinct.lanes = take_distinct_lanes(access.pointers, remaining_lanes);
        add_to_elements(step, distinct, element_bytes);
      }
    }
    mark_destinations_unknown(step);
  }

  static WarpMask take_distinct_lanes(const Row<std::byte*>& pointers, WarpMask& remaining_lanes) {
    WarpMask lanes = 0;
    for_each_lane(remaining_lanes, [&](int lane) {
      bool is_distinct = true;
      for_each_lane(lanes,
                    [&](int other) { is_distinct = is_distinct && pointers[other] != pointers[lane]; });
      lanes |= WarpMask{is_distinct} << lane;
    });
    remaining_lanes &= ~lanes;
    return lanes;
  }

  // `results_` has the operands' tags.
  void add_to_elements(const Step& step, Access access, uint32_t element_bytes) {
    nodes_.assign(size_t{access.bytes} * kLaneCount, 0);
    const auto get_lane_tags = [&](int lane) {
      return std::span(nodes_).subspan(size_t{access.bytes} * lane, access.bytes);
    };
    for_each_lane(access.lanes, [&](int lane) {
      get_cursor(access).read_tags(access.pointers[lane], get_lane_tags(lane));
    });
    access.kind = AccessKind::load;
    if (access.is_global) stamp_access(step, access, nodes_);
    for (size_t index = 0; index < access.bytes / element_bytes; ++index) {
      parents_.assign(2, results_.at(index));
      for (int lane = 0; lane < kLaneCount; ++lane)
        parents_[0][lane] = get_lane_tags(lane)[(index + 1) * element_bytes - 1];
      const Row<Tag> sums = add_lane_nodes(step);
      for (int lane = 0; lane < kLaneCount; ++lane)
        std::ranges::fill(get_lane_tags(lane).subspan(index * element_bytes, element_bytes), sums[lane]);
    }
    access.kind = AccessKind::store;
    if (access.is_global) stamp_access(step, access, nodes_);
    for_each_lane(access.lanes, [&](int lane) {
      get_cursor(access).write_tags(access.pointers[lane], get_lane_tags(lane));
    });
  }

  ValueGraph& graph_;
  uint64_t max_group_count_;
  NodeChunk chunk_{};
  Tag next_node_ = 0;
  Tag end_node_ = 0;

  // Scratch space.
  std::vector<Row<Tag>> parents_;
  std::vector<Row<float>> values_;
  std::vector<Row<Tag>> results_;
  std::vector<Tag> nodes_;
  MatrixRows<Tag> matrix_rows_;
};

}  // namespace

ValueTrace::ValueTrace(uint64_t block_limit)
    : max_block_count(block_limit), graph_(std::make_unique<ValueGraph>()) {
  require(max_block_count >= 2, "max_block_count is {}; it must be at least 2", max_block_count);
}

ValueTrace::~ValueTrace() = default;

std::unique_ptr<TagTracker> ValueTrace::create_tracker(GroupExecutor& executor) {
  return std::make_unique<TraceTracker>(*this, *graph_, executor);
}

}  // namespace lanecheck::emulator::engine
