#include "harness/verdict/error_map.h"

#include <algorithm>

namespace lanecheck {
namespace {

constexpr int64_t kMaxRowCount = 32;
constexpr int64_t kMaxColumnCount = 384;

int64_t divide_round_up(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}

}  // namespace

ErrorMapBuilder::ErrorMapBuilder(Shape shape)
    : shape_(std::move(shape)),
      cell_{std::max<int64_t>(divide_round_up(shape_[0], kMaxRowCount), 1),
            std::max<int64_t>(divide_round_up(shape_[1], kMaxColumnCount), 1)},
      grid_{divide_round_up(shape_[0], cell_[0]), divide_round_up(shape_[1], cell_[1])} {}

void ErrorMapBuilder::mark_error(int64_t index) {
  error_counts_.resize(grid_[0] * grid_[1]);
  ++error_counts_[index / shape_[1] / cell_[0] * grid_[1] + index % shape_[1] / cell_[1]];
}

std::optional<ErrorMap> ErrorMapBuilder::build_map() const {
  if (error_counts_.empty()) return std::nullopt;
  std::vector<std::string> rows(grid_[0], std::string(grid_[1], '0'));
  for (int64_t i = 0; i < std::ssize(error_counts_); ++i) {
    const int64_t row = i / grid_[1];
    const int64_t column = i % grid_[1];
    const int64_t element_count =
        std::min(cell_[0], shape_[0] - row * cell_[0]) * std::min(cell_[1], shape_[1] - column * cell_[1]);
    rows[row][column] = static_cast<char>('0' + divide_round_up(9 * error_counts_[i], element_count));
  }
  return ErrorMap{shape_, std::move(rows)};
}

}  // namespace lanecheck
