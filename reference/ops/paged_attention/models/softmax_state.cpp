#include "reference/ops/paged_attention/models/softmax_state.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "reference/numerics/minifloat.h"
#include "reference/ops/common/row_math.h"
#include "reference/ops/paged_attention/models/polynomial_exp2.h"

namespace lanecheck {
namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;

// `integer_part` must be an integer below 128.
float compute_exact_exp2(float integer_part) {
  if (!(integer_part >= kF32Format.get_min_exponent())) return 0;
  return std::bit_cast<float>((static_cast<int32_t>(integer_part) + kF32Format.bias)
                              << kF32Format.fraction_bits);
}

float compute_tanh(const Transcendentals& functions, float x) {
  if (std::abs(x) < 0.25F) {
    const float square = x * x;
    float series = 0;
    for (const float coefficient : {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3})
      series = std::fma(series, square, coefficient);
    return std::fma(series * square, x, x);
  }
  const float decay = functions.exp2(-2 * kLog2E * std::abs(x));
  return std::copysign((1 - decay) * functions.reciprocal(1 + decay), x);
}

}  // namespace

void scale_and_cap_logits(const Attention& attention, float key_scale, const Transcendentals& functions,
                          std::span<float> dots) {
  const float scale = attention.scale * key_scale;
  if (attention.softcap > 0) {
    for (float& x : dots)
      x = compute_tanh(functions, x * (scale / attention.softcap)) * (attention.softcap * kLog2E);
  } else {
    const float factor = scale * kLog2E;
#pragma omp simd
    for (size_t i = 0; i < dots.size(); ++i) dots[i] *= factor;
  }
}

SoftmaxState::SoftmaxState(int64_t row_count, int64_t channel_count)
    : channel_count_(channel_count),
      exponents_(row_count, std::numeric_limits<float>::lowest()),
      denominators_(row_count),
      numerators_(row_count * channel_count) {}

void SoftmaxState::rescale_sums(int64_t row, float exponent) {
  const float factor = compute_exact_exp2(exponents_[row] - exponent);
  exponents_[row] = exponent;
  if (factor == 1) return;
  denominators_[row] *= factor;
  float* numerators = get_numerators(row);
#pragma omp simd
  for (int64_t channel = 0; channel < channel_count_; ++channel) numerators[channel] *= factor;
}

void SoftmaxState::subtract_running_max(int64_t row, std::span<float, kLeafPositions> logits) {
  // Independent maxima, so that the loop vectorises. They ignore NaN.
  std::array<float, 4> maxima{};
  maxima.fill(exponents_[row]);
  for (size_t first = 0; first < logits.size(); first += maxima.size()) {
    for (size_t i = 0; i < maxima.size(); ++i) maxima[i] = std::max(maxima[i], logits[first + i]);
  }
  const float exponent = std::floor(std::ranges::max(maxima));
  rescale_sums(row, exponent);
  for (float& logit : logits) logit -= exponent;
}

void SoftmaxState::merge_state(SoftmaxState other) {
  for (int64_t row = 0; row < std::ssize(exponents_); ++row) {
    const float common_exponent = std::max(exponents_[row], other.exponents_[row]);
    rescale_sums(row, common_exponent);
    other.rescale_sums(row, common_exponent);
    denominators_[row] += other.denominators_[row];
  }
  add_rows(numerators_.data(), other.numerators_.data(), numerators_.data(), std::ssize(numerators_));
}

void SoftmaxState::store_output(const Attention& attention, const Sequence& sequence, Range tokens,
                                int64_t kv_head, ModelOutput& output) {
  const int64_t group_size = attention.get_group_size();
  std::vector<float> value_scales(channel_count_);
  for (int64_t channel = 0; channel < channel_count_; ++channel)
    value_scales[channel] = attention.values.scales.get_scale(sequence, kv_head, channel);
  for (int64_t row = 0; row < tokens.size() * group_size; ++row) {
    const int64_t head = kv_head * group_size + row % group_size;
    float rescale_factor = 1;
    float denominator = denominators_[row];
    if (!attention.sinks.empty()) {
      const float sink = attention.sinks[head] * kLog2E;
      const float common_exponent = std::max(exponents_[row], std::floor(sink));
      rescale_factor = compute_exact_exp2(exponents_[row] - common_exponent);
      denominator = denominator * rescale_factor + compute_polynomial_exp2(sink - common_exponent);
    }
    const float factor = denominator == 0 ? 0 : rescale_factor / denominator;
    scale_row(get_numerators(row), factor, value_scales.data(), channel_count_);
    output.store_row((tokens.begin + row / group_size) * attention.q_head_count + head, get_numerators(row));
  }
}

}  // namespace lanecheck
