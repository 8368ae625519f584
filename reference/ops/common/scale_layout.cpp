#include "reference/ops/common/scale_layout.h"

#include <cmath>

#include "reference/error.h"

namespace lanecheck {

std::optional<ScaleLayout> find_token_scale_layout(const Shape& shape, const CacheLayout& cache) {
  const int64_t slot_count = cache.count_slots();
  const int64_t head_count = cache.head_count;
  const int64_t block_size = cache.block_size;
  if (shape == Shape{head_count, slot_count}) return ScaleLayout{block_size, block_size, 1, slot_count};

  const int64_t group_count = count_elements(shape) / (slot_count * head_count);
  if (group_count == 0 || cache.head_dim % group_count != 0) return std::nullopt;
  const auto has_leading_axes = [&](Shape axes) {
    if (group_count == 1 && shape == axes) return true;
    axes.push_back(group_count);
    return shape == axes;
  };
  const int64_t block_stride = block_size * head_count * group_count;
  const bool is_head_major = has_leading_axes({cache.block_count, head_count, block_size});
  const bool is_token_major = has_leading_axes({cache.block_count, block_size, head_count}) ||
                              has_leading_axes({slot_count, head_count}) ||
                              shape == Shape{slot_count, head_count * group_count};
  if (is_token_major && (!is_head_major || cache.order == PageOrder::token_major))
    return ScaleLayout{block_size, block_stride, head_count * group_count, group_count, group_count};
  if (is_head_major)
    return ScaleLayout{block_size, block_stride, group_count, block_size * group_count, group_count};
  return std::nullopt;
}

std::optional<ScaleLayout> find_block_scale_layout(const Shape& shape, const CacheLayout& cache) {
  if (shape != Shape{cache.block_count, cache.head_count} || cache.block_size == 1) return std::nullopt;
  return ScaleLayout{cache.block_size, cache.head_count, 0, 1};
}

Tensor read_scale_tensor(ValidatedCall& call, const std::string& prefix) {
  const InputReader reader(call);
  const std::string name = prefix + "_scale";
  // An input keeps the type that an earlier validation gave it.
  const bool is_e8m0 = reader.has_input(name) && call.get_inputs().at(name).get_dtype() == DType::e8m0;
  if (!is_e8m0 &&
      reader.read_input(name, {DType::f32, DType::e4m3fn, DType::uint8}).get_dtype() == DType::uint8)
    call.set_input_dtype(name, reader.has_input(prefix + "_global_scale") ? DType::e4m3fn : DType::e8m0);
  const Tensor& scales = call.get_inputs().at(name);
  if (scales.get_dtype() != DType::f32) call.add_form("8_bit_scales");
  return scales;
}

float read_global_scale(ValidatedCall& call, const std::string& prefix) {
  const InputReader reader(call);
  const std::string name = prefix + "_global_scale";
  if (!reader.has_input(name)) return 1;
  require(call.get_inputs().at(prefix + "_scale").get_dtype() == DType::e4m3fn,
          "{} is given, but {}_scale is not E4M3", name, prefix);
  const Tensor tensor = reader.read_input(name, {DType::f32});
  require(tensor.size() == 1, "{} has shape {}; it must have one element", name,
          format_shape(tensor.get_shape()));
  const float scale = *tensor.get_data<float>();
  require(std::isnormal(scale) && scale > 0, "{} holds {}; a scale must be a positive normal number", name,
          scale);
  return scale;
}

}  // namespace lanecheck
