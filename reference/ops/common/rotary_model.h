#pragma once

#include "reference/ops/common/rotary.h"

namespace lanecheck {

// Rotates f32 heads. It has scratch buffers, so each thread needs its own instance.
class RotaryModel {
 public:
  explicit RotaryModel(const Rotary& rotary);

  void load_position(int64_t position);

  // fma(own, c, ±(partner·s)), for `head_count` heads that are `stride` apart.
  void rotate_fused(float* heads, int64_t head_count, int64_t stride);
  // Each product is computed in f32 and rounded to `activation`. The caller rounds the sum.
  void rotate_rounding_products(float* heads, int64_t head_count, int64_t stride, DType activation);

 private:
  template <class RotatePairs>
  void for_each_split_head(float* heads, int64_t head_count, int64_t stride, RotatePairs rotate_halves);

  const Rotary& rotary_;
  std::vector<float> cos_;
  std::vector<float> sin_;
  std::vector<float> halves_;
  std::vector<float> products_;
};

}  // namespace lanecheck
