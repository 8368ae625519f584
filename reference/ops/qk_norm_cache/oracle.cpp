#include "reference/ops/common/norm_oracle.h"
#include "reference/ops/common/rotary_oracle.h"
#include "reference/ops/qk_norm_cache/spec.h"
#include "reference/parallel.h"

namespace lanecheck {

Assessment run_qk_norm_cache_oracle(const QkNormCache& norm, const Tensors& observed) {
  const Narrowing activation(norm.qkv.get_dtype(), norm.parameters.bf16_rounding, norm);
  const auto offset = static_cast<double>(norm.parameters.weight_offset);
  Bounds bounds = norm.allocate_bounds();

  for (const QkNormCache::Part& part : norm.parts) {
    if (part.output.empty()) continue;
    const HeadReader read_head = [&](int64_t token, int64_t head) {
      std::vector<Interval> values = read_exact_row(
          norm.qkv, token * norm.qkv.get_dim(1) + (part.first_head + head) * norm.head_dim, norm.head_dim);
      if (part.weight) {
        apply_rms_norm(values, part.weight, offset, norm.parameters.eps, activation);
        apply_rotation(values, norm.rotary, norm.positions[token], activation);
      }
      return values;
    };
    if (part.output == "key_cache" || part.output == "value_cache") {
      bound_kv_write(norm, norm, norm.parameters,
                     part.output == "key_cache" ? CacheRole::key : CacheRole::value, activation, read_head,
                     observed, bounds);
      continue;
    }

    const Output& output = norm.find_output(part.output);
    const int64_t width = output.written.get_shape()[1];
    Bound* output_bounds = bounds.at(part.output).data();
    const auto bound_token = [&](int64_t token) {
      const int64_t row = part.get_row(token);
      for (int64_t head = 0; row >= 0 && head < part.head_count; ++head) {
        Bound* stored = output_bounds + row * width + part.column + head * norm.head_dim;
        for (const Interval& value : read_head(token, head)) {
          *stored++ = is_fp8(output.dtype)
                          ? make_quantized_bound(value, activation, Interval::make_exact(1), output.dtype)
                          : value.make_store_bound(activation);
        }
      }
    };
    run_in_parallel(norm.token_count, bound_token, norm.qkv.size() > kMinParallelElements);
  }
  return {std::move(bounds)};
}

}  // namespace lanecheck
