// Computes narrow arithmetic and matrix products from the values of tags.
#include <algorithm>
#include <cmath>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/engine/lane_functions.h"
#include "reference/emulator/engine/shadow/operands.h"
#include "reference/emulator/engine/shadow/tag_tracker.h"
#include "reference/emulator/engine/shadow/unrounded_rows.h"
#include "reference/numerics/convert.h"

namespace lanecheck::emulator::engine {
namespace {

LANECHECK_SIMD [[gnu::flatten]] Row<float> compute_operation(const NarrowOperation& operation,
                                                             std::span<const Row<float>> sources) {
  Row<float> results = sources[0];
  const auto update_results = [&](auto function) {
    for (int lane = 0; lane < kLaneCount; ++lane) results[lane] = function(results[lane], lane);
  };
  const auto apply_function = [&](float (*function)(float)) {
    for (float& value : results) value = function(value);
  };
  switch (operation.operation) {
    case FloatOperation::other:
    case FloatOperation::convert:
      break;
    case FloatOperation::add:
      update_results([&](float a, int lane) { return a + sources[1][lane]; });
      break;
    case FloatOperation::multiply:
      update_results([&](float a, int lane) { return a * sources[1][lane]; });
      break;
    case FloatOperation::multiply_add:
    case FloatOperation::dot:
      results = sources.back();
      for (size_t i = 0; i + 1 < sources.size(); i += 2)
        update_results(
            [&](float c, int lane) { return std::fma(sources[i][lane], sources[i + 1][lane], c); });
      break;
    case FloatOperation::minimum:
    case FloatOperation::maximum:
      for (const Row<float>& source : sources.subspan(1)) {
        const auto select = operation.operation == FloatOperation::minimum ? std::fminf : std::fmaxf;
        update_results([&](float a, int lane) { return select(a, source[lane]); });
      }
      break;
    case FloatOperation::reciprocal:
      apply_function([](float x) { return 1 / x; });
      break;
    case FloatOperation::square_root:
      apply_function(std::sqrtf);
      break;
    case FloatOperation::reciprocal_square_root:
      apply_function([](float x) { return 1 / std::sqrt(x); });
      break;
    case FloatOperation::exp2:
      apply_function(std::exp2f);
      break;
    case FloatOperation::log2:
      apply_function(std::log2f);
      break;
    case FloatOperation::tanh:
      apply_function(std::tanhf);
      break;
    case FloatOperation::compare:
      update_results([&](float a, int lane) {
        return std::bit_cast<float>(compare_values(a, sources[1][lane], operation.relations));
      });
      break;
  }
  return results;
}

// c += a * b, all row-major. m and n are multiples of 4 and 8. Each sum starts from zero, so that a long
// chain of instructions rounds c once for each.
LANECHECK_SIMD void accumulate_product(size_t m, size_t n, size_t k, const float* a, const float* b,
                                       float* c) {
  constexpr size_t kTileSize = 8;
  constexpr size_t kTileRowCount = 4;
  using TileRow = float __attribute__((vector_size(kTileSize * sizeof(float)), aligned(sizeof(float))));
  for (size_t first_row = 0; first_row < m; first_row += kTileRowCount) {
    for (size_t column = 0; column < n; column += kTileSize) {
      TileRow sums[kTileRowCount]{};
      for (size_t i = 0; i < k; ++i) {
#pragma GCC unroll 4
        for (size_t row = 0; row < kTileRowCount; ++row)
          sums[row] += a[(first_row + row) * k + i] * *reinterpret_cast<const TileRow*>(&b[i * n + column]);
      }
#pragma GCC unroll 4
      for (size_t row = 0; row < kTileRowCount; ++row)
        *reinterpret_cast<TileRow*>(&c[(first_row + row) * n + column]) += sums[row];
    }
  }
}

class UnroundedTracker final : public TagTracker {
 public:
  UnroundedTracker(UnroundedRun& run, GroupExecutor& executor)
      : TagTracker(run, executor), run_(run), sites_(executor.program.instructions.size()) {
    for (uint32_t index = 0; !run.rounded_lines.empty() && index < sites_.size(); ++index)
      sites_[index].is_rounded = run.rounded_lines.contains(get_source_line(executor.program, index));
  }

  ~UnroundedTracker() override {
    const std::scoped_lock lock(run_.mutex);
    for (uint32_t index = 0; index < sites_.size(); ++index) {
      const Site& site = sites_[index];
      if (site.loss_count != 0) run_.losses[get_source_line(executor_.program, index)] += site.loss_count;
      if (site.counts.inexact_count == 0) continue;
      run_.roundings[{get_source_line(executor_.program, index), site.type, site.rounding}].add_counts(
          site.counts);
    }
  }

 private:
  struct Site {
    RoundingCounts counts;
    uint64_t loss_count = 0;
    DType type = DType::f32;
    Rounding rounding = Rounding::nearest_even;
    bool is_rounded = false;
  };

  void count_losses(const Step& step, WarpMask lanes) {
    sites_[step.instruction.index].loss_count += std::popcount(lanes & step.lanes);
  }

  LANECHECK_SIMD Row<float> read_operand(const Step& step, const FloatOperand& operand) {
    const TaggedRow row{
        read_codes(step.warp, step.instruction, operand),
        step.planes.read_tags(step.instruction.sources[operand.index], get_last_byte(operand))};
    Row<float> values;
    count_losses(step, decode_tagged_row(operand.type, row, values));
    apply_sign_modifiers(operand, values);
    return values;
  }

  // A tag needs a code that is nearest to it, whatever the instruction's rounding mode.
  LANECHECK_SIMD TaggedRow round_values(const Step& step, DType type, const Row<float>& values,
                                        Rounding rounding, WarpMask lanes) {
    Site& site = sites_[step.instruction.index];
    site.type = type;
    site.rounding = rounding;
    TaggedRow row = encode_tagged_row(type, values, site.is_rounded ? rounding : Rounding::nearest_even,
                                      lanes, site.counts);
    if (site.is_rounded) row.tags = {};
    return row;
  }

  LANECHECK_SIMD void write_result(const Step& step, const FloatOperand& result, const Row<float>& values,
                                   Rounding rounding, WarpMask lanes) {
    const Register destination = step.instruction.destinations[result.index];
    TaggedRow row = round_values(step, result.type, values, rounding, lanes);
    const uint32_t byte_mask = get_byte_mask(result);
    const Row<uint32_t>& words = step.warp.get_row(destination);
    for (int lane = 0; lane < kLaneCount; ++lane)
      row.codes[lane] = (words[lane] & ~byte_mask) | row.codes[lane] << 8 * result.byte_offset;
    step.warp.write_row(destination, row.codes, lanes);
    if (result.type == DType::f32) return step.planes.erase_tags(destination, lanes);
    step.planes.write_tags(destination, byte_mask, row.tags, lanes);
  }

  void execute_opaque(const Step& step) override {
    WarpMask lanes = step.instruction.flow.kind == FlowKind::opaque_rounding ? kFullMask : 0;
    step.for_each_tagged_source([&](Register source) { lanes |= step.planes.find_tagged_lanes(source); });
    count_losses(step, lanes);
    step.execute_handler();
    step.erase_destination_tags();
  }

  void handle_opaque_access(const Step& step, const Access& access) override {
    for_each_lane(access.lanes, [&](int lane) {
      if (access.kind != AccessKind::store &&
          get_cursor(access).has_tags(access.pointers[lane], access.bytes))
        ++sites_[step.instruction.index].loss_count;
      if (access.kind != AccessKind::load) get_cursor(access).erase_tags(access.pointers[lane], access.bytes);
    });
  }

  // The handler sees the tags' values in place of widened bf16 bits, which later instructions may still need.
  LANECHECK_SIMD void execute_f32(const Step& step) override {
    const Instruction& instruction = step.instruction;
    saved_rows_.clear();
    for (size_t index = 0; index < instruction.sources.size(); ++index) {
      const Register source = instruction.sources[index];
      if (!step.planes.may_have_tags(source) || !step.is_data_source(index) ||
          std::ranges::contains(saved_rows_, source, &SavedRow::row))
        continue;
      if (source.bits != 32) {
        count_losses(step, step.planes.find_tagged_lanes(source));
        continue;
      }
      saved_rows_.push_back({source, step.warp.get_row(source)});
      step.warp.get_row(source) =
          std::bit_cast<Row<uint32_t>>(read_operand(step, {static_cast<uint8_t>(index), DType::f32}));
    }
    step.execute_handler();
    for (const auto& [row, bits] : saved_rows_) {
      const bool is_written = std::ranges::contains(instruction.destinations, row.offset, &Register::offset);
      step.warp.write_row(row, bits, is_written ? ~step.lanes : kFullMask);
    }
    step.erase_destination_tags();
  }

  LANECHECK_SIMD void execute_narrow(const Step& step) override {
    const NarrowOperation& operation = *step.instruction.flow.narrow;
    const NarrowOperation::Element& first = operation.elements.front();
    const bool is_wide = operation.operation == FloatOperation::compare || first.result.type == DType::f32;
    const bool is_tf32 =
        is_wide && first.sources[0].type == DType::f32 && operation.operation == FloatOperation::convert;
    bool has_tags = false;
    step.for_each_tagged_source([&](Register /*source*/) { has_tags = true; });
    Site& site = sites_[step.instruction.index];
    if (is_tf32) site.counts.inexact_count += std::popcount(step.lanes);
    if (is_tf32 ? site.is_rounded : is_wide && !has_tags && operation.operation != FloatOperation::dot) {
      step.execute_handler();
      return step.erase_destination_tags();
    }

    results_.clear();
    for (const NarrowOperation::Element& element : operation.elements) {
      operands_.clear();
      for (const FloatOperand& source : element.sources) operands_.push_back(read_operand(step, source));
      Row<float>& values = results_.emplace_back(compute_operation(operation, operands_));
      if (operation.operation == FloatOperation::compare) continue;
      const float limit =
          operation.saturates ? static_cast<float>(get_max_finite(element.result.type)) : INFINITY;
      const float minimum = std::max(operation.minimum, -limit);
      const float maximum = std::min(operation.maximum, limit);
      for (float& value : values) value = value < minimum ? minimum : value > maximum ? maximum : value;
    }
    step.execute_handler();
    step.erase_destination_tags(get_written_bytes(operation));
    for (size_t index = 0; index < results_.size(); ++index) {
      FloatOperand result = operation.elements[index].result;
      if (operation.operation == FloatOperation::compare) result = {result.index, DType::f32};
      write_result(step, result, results_[index], is_tf32 ? Rounding::nearest_even : operation.rounding,
                   step.lanes);
    }
  }

  LANECHECK_SIMD void gather_matrix(const Step& step, std::span<const MatrixOperation::Position> positions,
                                    DType type, std::vector<float>& elements, size_t transposed_columns = 1) {
    elements.resize(positions.size());
    matrix_rows_.gather_elements(
        positions, type, [&](const FloatOperand& operand) { return read_operand(step, operand); }, elements,
        transposed_columns);
  }

  LANECHECK_SIMD void execute_matrix(const Step& step) override {
    const MatrixOperation& operation = *step.instruction.flow.matrix;
    Site& site = sites_[step.instruction.index];
    if (operation.a_type == DType::f32 && operation.accumulator_type == DType::f32)
      site.counts.inexact_count += operation.a.size() + operation.b.size();
    if (site.is_rounded) {
      step.execute_handler();
      return step.erase_destination_tags();
    }
    gather_matrix(step, operation.a, operation.a_type, a_);
    gather_matrix(step, operation.b, operation.b_type, b_, operation.k);
    if (operation.is_product_negated) std::ranges::transform(a_, a_.begin(), std::negate());
    if (is_addend_used(step.warp, step.instruction)) {
      gather_matrix(step, operation.c, operation.accumulator_type, sums_);
    } else {
      sums_.assign(operation.c.size(), 0);
    }
    accumulate_product(operation.m, operation.n, operation.k, a_.data(), b_.data(), sums_.data());
    matrix_rows_.scatter_elements(operation.d, operation.accumulator_type, sums_,
                                  [&](const FloatOperand& result, const Row<float>& values) {
                                    write_result(step, result, values, Rounding::nearest_even, kFullMask);
                                  });
  }

  // The handler's sums are replaced, a lane at a time, since several lanes may update one element.
  void execute_atomic(const Step& step) override {
    const DType type = step.instruction.flow.atomic_type;
    const uint32_t element_bytes = get_element_bytes(type);
    operands_.clear();
    for (size_t index = 0; index < step.instruction.sources.size(); ++index) {
      const uint32_t lane_bytes =
          step.is_data_source(index) ? count_lane_bytes(step.instruction.sources[index]) : 0;
      for (uint32_t offset = 0; offset < lane_bytes; offset += element_bytes)
        operands_.push_back(
            read_operand(step, {static_cast<uint8_t>(index), type, static_cast<uint8_t>(offset)}));
    }
    step.execute_handler();
    step.erase_destination_tags();
    if (type != DType::f32 && !step.instruction.destinations.empty()) count_losses(step, step.lanes);
    for (const Access& access : accesses_) {
      for_each_lane(access.lanes, [&](int lane) {
        std::memcpy(access.pointers[lane], &previous_bytes_[access.offset + size_t{access.bytes} * lane],
                    access.bytes);
      });
      for_each_lane(access.lanes, [&](int lane) {
        for (size_t index = 0; index < access.bytes / element_bytes; ++index)
          add_to_element(step, get_cursor(access), access.pointers[lane] + index * element_bytes,
                         operands_.at(index)[lane]);
      });
    }
  }

  void add_to_element(const Step& step, TagStore::Cursor& cursor, std::byte* memory, float addend) {
    const DType type = step.instruction.flow.atomic_type;
    std::array<Tag, sizeof(float)> tag_storage{};
    const auto tags = std::span(tag_storage).first(get_element_bytes(type));
    cursor.read_tags(memory, tags);
    TaggedRow row{{}, {tags.back()}};
    std::memcpy(row.codes.data(), memory, tags.size());
    Row<float> values;
    sites_[step.instruction.index].loss_count += decode_tagged_row(type, row, values) & 1;
    values[0] += addend;
    row = round_values(step, type, values, Rounding::nearest_even, 1);
    std::memcpy(memory, row.codes.data(), tags.size());
    std::ranges::fill(tags, row.tags[0]);
    cursor.write_tags(memory, tags);
  }

  struct SavedRow {
    Register row;
    Row<uint32_t> bits;
  };

  UnroundedRun& run_;
  std::vector<Site> sites_;  // By instruction.

  // Scratch space.
  std::vector<SavedRow> saved_rows_;
  std::vector<Row<float>> operands_;
  std::vector<Row<float>> results_;
  MatrixRows<float> matrix_rows_;
  std::vector<float> a_;
  std::vector<float> b_;
  std::vector<float> sums_;
};

}  // namespace

std::unique_ptr<TagTracker> UnroundedRun::create_tracker(GroupExecutor& executor) {
  return std::make_unique<UnroundedTracker>(*this, executor);
}

}  // namespace lanecheck::emulator::engine
