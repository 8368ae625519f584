#include "harness/verdict/compare.h"

#include <fmt/format.h>

#include <cstring>

namespace lanecheck {
namespace {

// Calls visit(index) for each element whose bits differ.
template <class Visit>
void for_each_difference(const Tensor& first, const Tensor& second, Visit visit) {
  constexpr int64_t kChunkSize = 256;
  for (const Range& range : second.get_resident_ranges()) {
    for (int64_t begin = range.begin; begin < range.end; begin += kChunkSize) {
      const int64_t end = std::min(begin + kChunkSize, range.end);
      if (std::memcmp(first.get_address(begin), second.get_address(begin),
                      count_storage_bytes(first.get_dtype(), end - begin)) == 0)
        continue;
      for (int64_t i = begin; i < end; ++i) {
        if (first.get_bits(i) != second.get_bits(i)) visit(i);
      }
    }
  }
}

}  // namespace

std::string format_element(const Tensor& tensor, int64_t index) {
  return fmt::format("{:.9g} (0x{:0{}x})", tensor.get_value(index), tensor.get_bits(index),
                     get_traits(tensor.get_dtype()).bit_width / 4);
}

Difference compare_written(const Output& output, const Tensor& actual, const Tensor& expected) {
  Difference difference{output.name, "written elements differ", 0, expected.size()};
  ErrorMapBuilder error_map(output.written.get_shape());
  for_each_difference(actual, expected, [&](int64_t i) {
    if (is_as_expected(actual, expected, i)) return;
    error_map.mark_error(i);
    if (++difference.count > static_cast<int64_t>(Difference::kMaxListedCount)) return;
    difference.examples.push_back({unravel_index(output.written.get_flat_index(i), output.shape),
                                   format_element(actual, i), format_element(expected, i)});
  });
  difference.map = error_map.build_map();
  return difference;
}

Difference compare_unwritten_elements(const std::string& name, const Tensor& after, const Tensor& before,
                                      const Output* output) {
  Difference difference{name, "elements changed that should be untouched", 0, before.size()};
  Tensor is_written;
  if (output != nullptr) {
    is_written = before.make_zeros_like(DType::uint8);
    for (const Footprint* footprint : {&output->written, &output->unspecified}) {
      difference.total_count -= footprint->size();
      footprint->for_each_run([&](int64_t, int64_t index, int64_t count) {
        std::memset(is_written.get_address(index), 1, count);
      });
    }
  }
  for_each_difference(after, before, [&](int64_t i) {
    if (is_written && is_written.get_data<uint8_t>()[i] != 0) return;
    if (++difference.count > static_cast<int64_t>(Difference::kMaxListedCount)) return;
    difference.examples.push_back(
        {unravel_index(i, before.get_shape()), format_element(after, i), format_element(before, i)});
  });
  return difference;
}

}  // namespace lanecheck
