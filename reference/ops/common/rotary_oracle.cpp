#include "reference/ops/common/rotary_oracle.h"

namespace lanecheck {

std::vector<Interval> read_exact_row(const Tensor& tensor, int64_t first_index, int64_t count) {
  std::vector<Interval> row(count);
  for (int64_t i = 0; i < count; ++i) row[i] = Interval::make_exact(tensor.get_value(first_index + i));
  return row;
}

void apply_rotation(std::span<Interval> head, const Rotary& rotary, int64_t position, Narrowing activation) {
  const auto multiply_rounded = [&](const Interval& x, const Interval& y) {
    return (x * y).round_to_f32().allow_rounding_to(activation);
  };
  const auto read_table = [&](const Tensor& table, int64_t index) {
    const double value = table.get_value(index);
    if (!rotary.table_errors) return Interval::make_exact(value);
    const double error = rotary.table_errors.get_value(index);
    return Interval{value, value - error, value + error, false}.allow_rounding_to(activation);
  };
  const bool is_neox = rotary.pairing == Pairing::neox;
  for (int64_t i = 0; i < rotary.pair_count; ++i) {
    Interval& first = head[is_neox ? i : 2 * i];
    Interval& second = head[is_neox ? i + rotary.pair_count : 2 * i + 1];
    const Interval old_first = first;
    const Interval old_second = second;
    const Interval cosine = read_table(rotary.cos, rotary.get_cos_index(position, i));
    const Interval sine = read_table(rotary.sin, rotary.get_sin_index(position, i));
    first = (multiply_rounded(old_first, cosine) - multiply_rounded(old_second, sine)).round_to_f32();
    second = (multiply_rounded(old_second, cosine) + multiply_rounded(old_first, sine)).round_to_f32();
  }
}

}  // namespace lanecheck
