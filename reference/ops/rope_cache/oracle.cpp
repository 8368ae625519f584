#include <algorithm>

#include "reference/ops/common/rotary_oracle.h"
#include "reference/ops/rope_cache/spec.h"
#include "reference/parallel.h"

namespace lanecheck {

Assessment run_rope_cache_oracle(const RopeCache& rope, const Tensors& observed) {
  const Narrowing activation(rope.activation, rope.parameters.bf16_rounding, rope);
  Bounds bounds = rope.allocate_bounds();

  const auto make_head_reader = [&](const Tensor& input, bool is_rotated) -> HeadReader {
    return [&rope, &input, activation, is_rotated](int64_t token, int64_t head) {
      std::vector<Interval> values =
          read_exact_row(input, (token * input.get_dim(1) + head) * rope.head_dim, rope.head_dim);
      if (is_rotated) apply_rotation(values, rope.rotary, rope.positions[token], activation);
      return values;
    };
  };
  for (const auto& [name, input] : {std::pair{"q_out", &rope.q}, {"k_out", &rope.k}}) {
    if (!bounds.contains(name)) continue;
    Bound* rotated = bounds.at(name).data();
    const HeadReader read_head = make_head_reader(*input, /*is_rotated=*/true);
    const int64_t head_count = input->get_dim(1);
    const auto bound_row = [&](int64_t row) {
      std::ranges::transform(read_head(row / head_count, row % head_count), rotated + row * rope.head_dim,
                             [&](const Interval& value) { return value.make_store_bound(activation); });
    };
    run_in_parallel(rope.token_count * head_count, bound_row, input->size() > kMinParallelElements);
  }
  if (rope.v) {
    bound_kv_write(rope, rope, rope.parameters, CacheRole::key, activation,
                   make_head_reader(rope.k, rope.rotary.pair_count > 0), observed, bounds);
    bound_kv_write(rope, rope, rope.parameters, CacheRole::value, activation,
                   make_head_reader(rope.v, /*is_rotated=*/false), observed, bounds);
  }
  return {std::move(bounds)};
}

}  // namespace lanecheck
