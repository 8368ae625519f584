#include <cstring>

#include "reference/numerics/float_mode.h"
#include "reference/ops/common/rotary_model.h"
#include "reference/ops/common/store_model.h"
#include "reference/ops/rope_cache/spec.h"

namespace lanecheck {

Tensors run_rope_cache_model(const RopeCache& rope, const Recipe& recipe) {
  const bool rounds_each_op = recipe.name == "each_op";
  Tensors results = rope.allocate_outputs();
  const auto find_result = [&](const char* name) {
    return results.contains(name) ? results.at(name) : Tensor();
  };
  const Tensor q_out = find_result("q_out");
  const Tensor k_out = find_result("k_out");
  const Tensor key_cache = find_result("key_cache");
  const Tensor value_cache = find_result("value_cache");

#pragma omp parallel if (rope.q.size() + rope.k.size() > kMinParallelElements)
  {
    const FloatModeScope float_mode;
    RotaryModel rotary(rope.rotary);
    std::vector<float> row(std::max(rope.q.size(), rope.k.size()) / rope.token_count);

    const auto rotate_token = [&](const Tensor& input, const Tensor& output, int64_t token) {
      const int64_t width = input.get_dim(1) * rope.head_dim;
      widen_row(rope.activation, input.get_address(token * width), row.data(), width);
      if (rounds_each_op) {
        rotary.rotate_rounding_products(row.data(), input.get_dim(1), rope.head_dim, rope.activation);
      } else {
        rotary.rotate_fused(row.data(), input.get_dim(1), rope.head_dim);
      }
      narrow_row(rope.activation, row.data(), output.get_address(token * width), width);
    };
    const auto append_token = [&](const Tensor& input, int64_t token, const std::vector<float>& scales,
                                  const Tensor& cache) {
      const int64_t width = rope.k.get_dim(1) * rope.head_dim;
      const int64_t index = rope.writes.row_of_token[token] * width;
      if (rope.cache_type == rope.activation) {
        std::memcpy(cache.get_address(index), input.get_address(token * width),
                    width * input.get_element_size());
        return;
      }
      widen_row(rope.activation, input.get_address(token * width), row.data(), width);
      for (int64_t head = 0; head < rope.k.get_dim(1); ++head) {
        store_row(&row[head * rope.head_dim], rope.head_dim, rope.activation, scales[head], cache,
                  index + head * rope.head_dim);
      }
    };

#pragma omp for schedule(static)
    for (int64_t token = 0; token < rope.token_count; ++token) {
      if (rope.rotary.pair_count > 0) rotary.load_position(rope.positions[token]);
      if (q_out) rotate_token(rope.q, q_out, token);
      if (k_out) rotate_token(rope.k, k_out, token);
      if (key_cache && rope.writes.row_of_token[token] >= 0) {
        append_token(k_out ? k_out : rope.k, token, rope.k_scales, key_cache);
        append_token(rope.v, token, rope.v_scales, value_cache);
      }
    }
  }
  return results;
}

}  // namespace lanecheck
