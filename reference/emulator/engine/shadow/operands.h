// Finds the elements that a DataFlow describes.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "reference/emulator/engine/program.h"
#include "reference/emulator/engine/shadow/shadow.h"
#include "reference/emulator/engine/shadow/tag_planes.h"

namespace lanecheck::emulator::engine {

inline SourceLine get_source_line(const Program& program, uint32_t instruction_index) {
  const SourceLocation& location =
      program.locations[program.instruction_infos[instruction_index].location_index];
  return {location.path, location.line};
}

// Its sources start with pairs of factors.
constexpr bool is_product(FloatOperation operation) {
  return operation == FloatOperation::multiply || operation == FloatOperation::multiply_add ||
         operation == FloatOperation::dot;
}

inline uint32_t get_last_byte(const FloatOperand& operand) {
  return operand.byte_offset + get_element_bytes(operand.type) - 1;
}

inline uint32_t get_byte_mask(const FloatOperand& operand) {
  return make_byte_mask(operand.byte_offset, get_element_bytes(operand.type));
}

inline uint32_t get_written_bytes(const NarrowOperation& operation) {
  uint32_t byte_mask = 0;
  for (uint32_t byte = 0; byte < sizeof byte_mask; ++byte)
    byte_mask |= (operation.preserved_bytes >> byte & 1) != 0 ? 0 : make_byte_mask(byte, 1);
  return byte_mask;
}

[[gnu::always_inline]] inline Row<uint32_t> read_codes(const Warp& warp, const Instruction& instruction,
                                                       const FloatOperand& operand) {
  Row<uint32_t> codes = warp.get_row(instruction.sources[operand.index]);
  for (uint32_t& code : codes) code >>= 8 * operand.byte_offset;
  return codes;
}

[[gnu::always_inline]] inline void apply_sign_modifiers(const FloatOperand& operand, Row<float>& values) {
  const uint32_t kept_bits = operand.is_absolute ? INT32_MAX : UINT32_MAX;
  const uint32_t inverted_bits = uint32_t{operand.is_negated} << 31;
  for (float& value : values)
    value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) & kept_bits) ^ inverted_bits);
}

// Of a matrix instruction.
inline bool is_addend_used(const Warp& warp, const Instruction& instruction) {
  const std::optional<uint8_t> condition = instruction.flow.matrix->c_condition;
  return !condition || warp.read_lane(instruction.sources[*condition], 0) != 0;
}

// Converts between a matrix and the rows that hold one element for each lane.
template <class T>
class MatrixRows {
 public:
  using Positions = std::span<const MatrixOperation::Position>;

  // Calls read_row(FloatOperand) once for each row. `column_count` transposes a matrix with that many
  // columns.
  [[gnu::always_inline]] void gather_elements(Positions positions, DType type, auto read_row,
                                              std::span<T> elements, size_t column_count = 1) {
    const Layout& layout = get_layout(positions, type, column_count);
    for (size_t row = 0; row < layout.rows.size(); ++row) rows_[row] = read_row(layout.rows[row]);
    const T* const lanes = rows_.front().data();
    for (size_t i = 0; i < elements.size(); ++i) elements[i] = lanes[layout.indices[i]];
  }

  // Calls write_row(FloatOperand, Row<T>) once for each row. `positions` may cover `elements` several times.
  [[gnu::always_inline]] void scatter_elements(Positions positions, DType type, std::span<const T> elements,
                                               auto write_row) {
    const Layout& layout = get_layout(positions, type, 1);
    T* const lanes = rows_.front().data();
    for (size_t first = 0; first < positions.size(); first += elements.size()) {
      for (size_t i = 0; i < elements.size(); ++i) lanes[layout.indices[first + i]] = elements[i];
    }
    for (size_t row = 0; row < layout.rows.size(); ++row) write_row(layout.rows[row], rows_[row]);
  }

 private:
  struct Layout {
    std::vector<FloatOperand> rows;
    std::vector<uint16_t> indices;  // By element: its row times kLaneCount, plus its lane.
  };

  const Layout& get_layout(Positions positions, DType type, size_t column_count) {
    const auto [entry, is_new] = layouts_.try_emplace(positions.data());
    Layout& layout = entry->second;
    if (!is_new) return layout;
    std::map<std::pair<uint8_t, uint8_t>, size_t> row_indices;
    layout.indices.resize(positions.size());
    for (size_t i = 0; i < positions.size(); ++i) {
      const auto [index, lane, byte_offset] = positions[i];
      const auto [row, is_new_row] = row_indices.try_emplace({index, byte_offset}, layout.rows.size());
      if (is_new_row) layout.rows.push_back({index, type, byte_offset});
      layout.indices[i % column_count * (positions.size() / column_count) + i / column_count] =
          row->second * kLaneCount + lane;
    }
    rows_.resize(std::max(rows_.size(), layout.rows.size()));
    return layout;
  }

  std::map<const MatrixOperation::Position*, Layout> layouts_;
  std::vector<Row<T>> rows_;
};

}  // namespace lanecheck::emulator::engine
