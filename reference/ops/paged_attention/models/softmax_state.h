#pragma once

#include <span>

#include "reference/ops/paged_attention/attention.h"
#include "reference/ops/paged_attention/model_output.h"

// The scalar steps that the built-in recipes share. Logits are in units of log 2, and each operation rounds
// to f32.
namespace lanecheck {

inline constexpr int64_t kLeafPositions = 64;

// 2^x and 1/x, as a recipe evaluates them.
struct Transcendentals {
  float (*exp2)(float);
  float (*reciprocal)(float);
};

// Replaces dot products by logits.
void scale_and_cap_logits(const Attention& attention, float key_scale, const Transcendentals& functions,
                          std::span<float> dots);

// The sums over some positions, for each row of a QueryGroup, in units of 2^exponent.
class SoftmaxState {
 public:
  SoftmaxState(int64_t row_count, int64_t channel_count);

  float* get_numerators(int64_t row) { return &numerators_[row * channel_count_]; }
  float* get_denominators() { return denominators_.data(); }

  // Raises a row's exponent to the floor of the maximum logit, if that is larger, and subtracts the exponent
  // from each logit.
  void subtract_running_max(int64_t row, std::span<float, kLeafPositions> logits);

  void merge_state(SoftmaxState other);

  // Adds the sinks, divides, applies V's scales and stores the group's heads of `tokens`.
  void store_output(const Attention& attention, const Sequence& sequence, Range tokens, int64_t kv_head,
                    ModelOutput& output);

 private:
  void rescale_sums(int64_t row, float exponent);

  int64_t channel_count_;
  std::vector<float> exponents_;
  std::vector<float> denominators_;
  std::vector<float> numerators_;
};

}  // namespace lanecheck
