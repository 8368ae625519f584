#include "reference/tensor/footprint.h"

#include <cstring>

namespace lanecheck {
namespace {

std::vector<Range> find_runs(const std::vector<int64_t>& columns) {
  std::vector<Range> runs;
  for (const int64_t column : columns) {
    if (runs.empty() || runs.back().end != column) runs.push_back({column, column});
    ++runs.back().end;
  }
  return runs;
}

void copy_elements(const Tensor& source, int64_t source_index, const Tensor& destination,
                   int64_t destination_index, int64_t count) {
  if (get_traits(source.get_dtype()).bit_width % 8 == 0) {
    std::memcpy(destination.get_address(destination_index), source.get_address(source_index),
                count * source.get_element_size());
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    destination.set_bits(destination_index + i, source.get_bits(source_index + i));
}

}  // namespace

Footprint::Footprint(std::vector<int64_t> row_offsets, const std::vector<int64_t>& columns)
    : Footprint(std::move(row_offsets), find_runs(columns)) {}

Footprint::Footprint(std::vector<int64_t> row_offsets, std::vector<Range> column_runs)
    : row_offsets_(std::move(row_offsets)), runs_(std::move(column_runs)) {
  for (const Range& run : runs_) column_count_ += run.size();
}

Footprint Footprint::make_full_footprint(const Shape& shape) {
  const int64_t width = count_elements({shape.begin() + 1, shape.end()});
  std::vector<int64_t> row_offsets(shape.front());
  for (int64_t row = 0; row < shape.front(); ++row) row_offsets[row] = row * width;
  return {std::move(row_offsets), std::vector<Range>{{0, width}}};
}

int64_t Footprint::get_flat_index(int64_t compact_index) const {
  int64_t column = compact_index % column_count_;
  auto run = runs_.begin();
  for (; column >= run->size(); ++run) column -= run->size();
  return row_offsets_.at(compact_index / column_count_) + run->begin + column;
}

Tensor Footprint::gather_elements(const Tensor& tensor) const {
  Tensor values(tensor.get_dtype(), get_shape());
  for_each_run([&](int64_t compact_offset, int64_t index, int64_t count) {
    copy_elements(tensor, index, values, compact_offset, count);
  });
  return values;
}

void Footprint::scatter_elements(const Tensor& values, const Tensor& tensor) const {
  for_each_run([&](int64_t compact_offset, int64_t index, int64_t count) {
    copy_elements(values, compact_offset, tensor, index, count);
  });
}

}  // namespace lanecheck
