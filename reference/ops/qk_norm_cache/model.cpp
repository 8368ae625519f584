#include <cmath>

#include "reference/numerics/convert.h"
#include "reference/numerics/float_mode.h"
#include "reference/numerics/special_functions.h"
#include "reference/ops/common/rotary_model.h"
#include "reference/ops/common/store_model.h"
#include "reference/ops/qk_norm_cache/spec.h"

namespace lanecheck {
namespace {

constexpr int64_t kHeadDim = 128;

std::vector<float> compute_gains(const Tensor& weight, float offset) {
  std::vector<float> gains(weight.size());
  if (weight) widen_row(weight.get_dtype(), weight.get_address(0), gains.data(), weight.size());
  // With no offset there is no sum, which would turn a weight of −0 into +0.
  for (float& gain : gains) gain = offset == 0 ? gain : offset + gain;
  return gains;
}

// The factors come first, so that the divisions and roots of different heads overlap.
void normalize_heads(float* heads, int64_t count, const float* gains, float eps, bool is_approximate,
                     float* factors) {
  for (int64_t head = 0; head < count; ++head)
    factors[head] = sum_128_squares(heads + head * kHeadDim) / kHeadDim + eps;
  for (int64_t head = 0; head < count; ++head)
    factors[head] = is_approximate ? approximate_rsqrt(factors[head]) : 1 / std::sqrt(factors[head]);
  for (int64_t head = 0; head < count; ++head)
    scale_row(heads + head * kHeadDim, factors[head], gains, kHeadDim);
}

void store_with_scale(float* head, DType activation, const Tensor& cache, int64_t index, float& scale) {
  const float amax = find_max_magnitude(head, kHeadDim);
  scale = amax == 0 ? 1 : amax / static_cast<float>(get_max_finite(cache.get_dtype()));
  store_row(head, kHeadDim, activation, scale, cache, index);
}

}  // namespace

Tensors run_qk_norm_cache_model(const QkNormCache& norm, const Recipe& recipe) {
  constexpr int64_t kBatchHeadCount = 16;  // heads that stay in the L1 cache from one step to the next
  const DType activation = norm.qkv.get_dtype();
  const auto eps = static_cast<float>(norm.parameters.eps);
  Tensors results = norm.allocate_outputs();

  struct PartTask {
    const QkNormCache::Part& part;
    std::vector<float> gains;
    Tensor output;
    float* scales;
  };
  std::vector<PartTask> tasks;
  for (const QkNormCache::Part& part : norm.parts) {
    if (part.output.empty()) continue;
    tasks.push_back({part, compute_gains(part.weight, static_cast<float>(norm.parameters.weight_offset)),
                     results.at(part.output),
                     part.scales.empty() ? nullptr : results.at(part.scales).get_data<float>()});
  }

#pragma omp parallel if (norm.qkv.size() > kMinParallelElements)
  {
    const FloatModeScope float_mode;
    RotaryModel rotary(norm.rotary);
    alignas(64) float values[kBatchHeadCount * kHeadDim];
    float factors[kBatchHeadCount];

    const auto run_batch = [&](const PartTask& task, int64_t token, int64_t first) {
      const QkNormCache::Part& part = task.part;
      const int64_t count = std::min(kBatchHeadCount, part.head_count - first);
      widen_row(activation,
                norm.qkv.get_address(token * norm.qkv.get_dim(1) + (part.first_head + first) * kHeadDim),
                values, count * kHeadDim);
      if (part.weight) {
        normalize_heads(values, count, task.gains.data(), eps, recipe.uses_special_functions, factors);
        rotary.rotate_fused(values, count, kHeadDim);
      }
      const int64_t row = part.get_row(token);
      const int64_t index = row * task.output.get_dim(1) + part.column + first * kHeadDim;
      if (task.scales == nullptr)
        return store_row(values, count * kHeadDim, activation, 1, task.output, index);
      for (int64_t head = 0; head < count; ++head) {
        store_with_scale(values + head * kHeadDim, activation, task.output, index + head * kHeadDim,
                         task.scales[row * part.head_count + first + head]);
      }
    };

#pragma omp for schedule(static)
    for (int64_t token = 0; token < norm.token_count; ++token) {
      rotary.load_position(norm.positions[token]);
      for (const PartTask& task : tasks) {
        if (task.part.get_row(token) < 0) continue;
        for (int64_t first = 0; first < task.part.head_count; first += kBatchHeadCount)
          run_batch(task, token, first);
      }
    }
  }
  return results;
}

}  // namespace lanecheck
