#include "golden/inputs/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "reference/numerics/convert.h"
#include "reference/numerics/rows.h"
#include "reference/numerics/store_overflow.h"

namespace lanecheck {
namespace {

using RandomSamples = std::array<uint16_t, sizeof(Random::Block) / 2>;
constexpr int64_t kDrawsPerBlock = std::tuple_size_v<RandomSamples>;

// 65,536 sums of twelve uniform integers, symmetric about zero.
const std::vector<float>& get_normal_table() {
  static const std::vector<float> table = [] {
    const Random random(0, "normal");
    std::vector<float> values;
    for (int i = 0; i <= INT16_MAX; ++i) {
      const auto draws = std::bit_cast<RandomSamples>(random.generate_block(i));
      int sum = -6 * UINT16_MAX;
      for (int j = 0; j < 12; ++j) sum += draws[j];
      values.push_back(static_cast<float>(sum) * 0x1p-16F);
      values.push_back(-values.back());
    }
    return values;
  }();
  return table;
}

// Calls fill(first, count) on pieces of the resident elements, each inside one aligned chunk, in parallel.
constexpr int64_t kChunkElements = 4096;

template <class Fill>
void for_each_chunk(const Tensor& tensor, Fill fill) {
  for (const Range& range : tensor.get_resident_ranges()) {
#pragma omp parallel for schedule(static) if (range.size() > 64 * kChunkElements)
    for (int64_t start = range.begin / kChunkElements * kChunkElements; start < range.end;
         start += kChunkElements) {
      const int64_t first = std::max(start, range.begin);
      fill(first, std::min(start + kChunkElements, range.end) - first);
    }
  }
}

// Sets each element to the entry of `table` that its draw selects. Both have elements of Code's size.
template <class Code>
void fill_from_table(const Tensor& tensor, const Random& random, const Tensor& table) {
  const Code* entries = table.get_data<Code>();
  for_each_chunk(tensor, [&](int64_t first, int64_t count) {
    std::array<Code, kChunkElements> codes;
    for (int64_t block = first / kDrawsPerBlock; block * kDrawsPerBlock < first + count; ++block) {
      const auto draws = std::bit_cast<RandomSamples>(random.generate_block(block));
      Code* destination = &codes[block * kDrawsPerBlock % kChunkElements];
#pragma GCC unroll 16
      for (int i = 0; i < kDrawsPerBlock; ++i) destination[i] = entries[draws[i]];
    }
    std::copy_n(&codes[first % kChunkElements], count, tensor.get_data<Code>() + first);
  });
}

}  // namespace

void fill_normal(const Tensor& tensor, const Random& random, float deviation, float mean) {
  std::vector<float> values = get_normal_table();
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] * deviation + mean;
  const Tensor table(tensor.get_dtype(), {std::ssize(values)});
  narrow_row(table.get_dtype(), values.data(), table.get_address(0), table.size(),
             get_store_overflow(table.get_dtype()));
  switch (tensor.get_element_size()) {
    case 1:
      return fill_from_table<uint8_t>(tensor, random, table);
    case 2:
      return fill_from_table<uint16_t>(tensor, random, table);
    default:
      return fill_from_table<uint32_t>(tensor, random, table);
  }
}

Tensor make_normal_tensor(const Random& random, DType dtype, Shape shape, float deviation, float mean) {
  Tensor tensor(dtype, std::move(shape));
  fill_normal(tensor, random, deviation, mean);
  return tensor;
}

void fill_random_bits(const Tensor& tensor, const Random& random) {
  constexpr int64_t kBlockBytes = sizeof(Random::Block);
  for_each_chunk(tensor, [&](int64_t first, int64_t count) {
    for (int64_t transferred_bytes = 0, bytes = count * tensor.get_element_size(); transferred_bytes < bytes;
         transferred_bytes += kBlockBytes) {
      const Random::Block block =
          random.generate_block(first * tensor.get_element_size() + transferred_bytes);
      std::memcpy(tensor.get_address(first) + transferred_bytes, block.data(),
                  std::min(kBlockBytes, bytes - transferred_bytes));
    }
  });
}

Tensor make_coordinate_tensor(DType dtype, Shape shape, int tag) {
  constexpr int64_t kPeriod = 3571;  // prime, so that it divides no stride
  Tensor tensor(dtype, std::move(shape));
  const uint32_t min_bits = narrow_bits(dtype, 0x1p-6F);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const int64_t label = (i + tag * (kPeriod / 3)) % kPeriod;
    tensor.set_bits(i, (min_bits + label / 2) | (label % 2) << 15);
  }
  return tensor;
}

void insert_special_values(const Tensor& tensor, Random& random, int mean_spacing) {
  const DType dtype = tensor.get_dtype();
  const std::array<float, 18> magnitudes{0,
                                         0,
                                         widen_bits(dtype, 1),
                                         0x1p-18F,
                                         0x1p-12F,
                                         0x1p-11F,
                                         224,
                                         240,
                                         248,
                                         256,
                                         448,
                                         464,
                                         480,
                                         1000,
                                         61440,
                                         static_cast<float>(get_max_finite(dtype)),
                                         INFINITY,
                                         NAN};
  for (int64_t i = random.draw_below(mean_spacing); i < tensor.size();
       i += 1 + random.draw_below(2 * mean_spacing - 1)) {
    const int64_t selection = random.draw_below(2 * std::ssize(magnitudes));
    tensor.set_bits(
        i, narrow_bits(dtype, selection % 2 == 0 ? magnitudes[selection / 2] : -magnitudes[selection / 2]));
  }
}

void fill_fp8_edges(const Tensor& tensor, Random& random, DType fp8, float scale) {
  constexpr int64_t kEdgesPerCode = 4;  // the code, the next midpoint, and the two neighbours of that
  std::vector<float> values;
  for (uint32_t code = 0; code <= UINT8_MAX; ++code) {
    if (const float value = widen_bits(fp8, code); std::isfinite(value)) values.push_back(value);
  }
  const int64_t edge_count = kEdgesPerCode * std::ssize(values);
  const int64_t used_count = std::min(edge_count, tensor.size());
  std::vector<uint32_t> edges;
  edges.reserve(used_count);
  for (const int64_t index : random.draw_sample(edge_count, used_count)) {
    const float value = values[index / kEdgesPerCode];
    const float midpoint = value + std::copysign(static_cast<float>(get_ulp(fp8, value)) / 2, value);
    const uint32_t tie = narrow_bits(tensor.get_dtype(), midpoint * scale);
    const std::array code_edges{narrow_bits(tensor.get_dtype(), value * scale), tie - 1, tie, tie + 1};
    edges.push_back(code_edges[index % kEdgesPerCode]);
  }
  random.skip_draws(edge_count - used_count);  // so that later draws do not depend on the tensor's size
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_bits(i, edges[i % used_count]);
}

void fill_with_nan(const Tensor& tensor, Range elements) {
  const uint32_t nan = narrow_bits(tensor.get_dtype(), NAN);
  for (int64_t i = elements.begin; i < elements.end; ++i) tensor.set_bits(i, nan);
}

Tensor make_random_scales(Random random, Shape shape, float mean) {
  std::vector<float> scales(count_elements(shape));
  for (float& scale : scales) scale = mean * (static_cast<float>(512 + random.draw_below(1024)) / 1024);
  return Tensor::make_from_floats(DType::f32, std::move(shape), scales);
}

Angles make_random_angles(Random random, int64_t row_count, int64_t pair_count) {
  Angles angles{std::vector<float>(row_count * pair_count, 1), std::vector<float>(row_count * pair_count, 0)};
  for (int64_t i = pair_count; i < row_count * pair_count; ++i) {
    // The tangent of the half angle gives a point on the circle with no call to libm.
    const int64_t draw = random.draw_below(1 << 24);
    const double tangent = static_cast<double>(draw >> 1) * 0x1p-22 - 1;
    angles.cos[i] =
        static_cast<float>((draw % 2 == 0 ? 1 : -1) * (1 - tangent * tangent) / (1 + tangent * tangent));
    angles.sin[i] = static_cast<float>(2 * tangent / (1 + tangent * tangent));
  }
  return angles;
}

}  // namespace lanecheck
