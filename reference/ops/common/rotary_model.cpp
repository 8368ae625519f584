#include "reference/ops/common/rotary_model.h"

#include "reference/numerics/rows.h"
#include "reference/ops/common/row_math.h"

namespace lanecheck {

RotaryModel::RotaryModel(const Rotary& rotary)
    : rotary_(rotary),
      cos_(rotary.pair_count * rotary.column_stride),
      sin_(rotary.pair_count * rotary.column_stride),
      halves_(2 * rotary.pair_count),
      products_(4 * rotary.pair_count) {}

void RotaryModel::load_position(int64_t position) {
  widen_row(rotary_.cos.get_dtype(), rotary_.cos.get_address(rotary_.get_cos_index(position, 0)), cos_.data(),
            std::ssize(cos_));
  widen_row(rotary_.sin.get_dtype(), rotary_.sin.get_address(rotary_.get_sin_index(position, 0)), sin_.data(),
            std::ssize(sin_));
  if (rotary_.column_stride == 1) return;
  for (int64_t i = 0; i < rotary_.pair_count; ++i) {
    cos_[i] = cos_[i * rotary_.column_stride];
    sin_[i] = sin_[i * rotary_.column_stride];
  }
}

// Calls `rotate_halves` for each head with two arrays: the first and the second channels of its pairs.
template <class RotatePairs>
void RotaryModel::for_each_split_head(float* heads, int64_t head_count, int64_t stride,
                                      RotatePairs rotate_halves) {
  const int64_t pair_count = rotary_.pair_count;
  for (float* head = heads; head != heads + head_count * stride; head += stride) {
    if (rotary_.pairing == Pairing::neox) {
      rotate_halves(head, head + pair_count);
      continue;
    }
    float* first = halves_.data();
    float* second = first + pair_count;
    for (int64_t i = 0; i < pair_count; ++i) {
      first[i] = head[2 * i];
      second[i] = head[2 * i + 1];
    }
    rotate_halves(first, second);
    for (int64_t i = 0; i < pair_count; ++i) {
      head[2 * i] = first[i];
      head[2 * i + 1] = second[i];
    }
  }
}

void RotaryModel::rotate_fused(float* heads, int64_t head_count, int64_t stride) {
  for_each_split_head(heads, head_count, stride, [&](float* a, float* b) {
    rotate_pairs(a, b, cos_.data(), sin_.data(), rotary_.pair_count);
  });
}

void RotaryModel::rotate_rounding_products(float* heads, int64_t head_count, int64_t stride,
                                           DType activation) {
  const int64_t pair_count = rotary_.pair_count;
  float* ac = products_.data();
  float* bs = ac + pair_count;
  float* bc = bs + pair_count;
  float* as = bc + pair_count;
  for_each_split_head(heads, head_count, stride, [&](float* a, float* b) {
    multiply_rows(a, cos_.data(), ac, pair_count);
    multiply_rows(b, sin_.data(), bs, pair_count);
    multiply_rows(b, cos_.data(), bc, pair_count);
    multiply_rows(a, sin_.data(), as, pair_count);
    round_row(activation, ac, 4 * pair_count);
    subtract_rows(ac, bs, a, pair_count);
    add_rows(bc, as, b, pair_count);
  });
}

}  // namespace lanecheck
