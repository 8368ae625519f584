#pragma once

#include <complex>

#include "harness/diagnosis/hypothesis_tester.h"
#include "reference/ops/common/rotary.h"

// Faults in rotating heads. A rotated element is own·cos ± partner·sin, and each hypothesis gives those
// terms.
namespace lanecheck::diagnosis {

using Angle = std::complex<double>;  // cosine and sine

// Which channels form the pairs.
struct PairLayout {
  Pairing pairing;
  int64_t pair_count;
  int64_t first_channel = 0;

  bool is_rotated(int64_t c) const { return c >= first_channel && c < first_channel + 2 * pair_count; }
  bool is_first_in_pair(int64_t c) const { return get_partner(c) > c; }
  int64_t get_pair(int64_t c) const {
    return pairing == Pairing::neox ? (c - first_channel) % pair_count : (c - first_channel) / 2;
  }
  int64_t get_partner(int64_t c) const {
    if (pairing != Pairing::neox) return c ^ 1;
    return c - first_channel < pair_count ? c + pair_count : c - pair_count;
  }
};

// A head that has wrong elements.
struct Head {
  const FailingSlice* slice;
  int64_t first_index;
  int64_t token;
  int64_t position;
  std::vector<float> inputs;  // of the rotation, in the output's units

  double get_actual(int64_t channel) const { return slice->actual.get_value(first_index + channel); }
};

// NaN if the hypothesis leaves the element undefined.
struct Terms {
  double own;
  double partner = 0;
};
using HeadModel = std::function<Terms(const Head& head, int64_t channel)>;

// Tests models on the wrong heads, so a fault need not reach every head.
struct RotationTester {
  RotationTester(HypothesisTester& hypothesis_tester, const Rotary& table,
                 const std::vector<int64_t>& positions, DType activation_type);

  // NaN outside the table.
  Angle read_angle(int64_t cos_index, int64_t sin_index) const;
  Angle get_angle(int64_t position, int64_t pair) const {
    return read_angle(rotary.get_cos_index(position, pair), rotary.get_sin_index(position, pair));
  }
  Terms get_correct_terms(const Head& head, int64_t channel) const;
  std::optional<MatchResult> evaluate_model(Hypothesis hypothesis, const HeadModel& model) const;
  void test_model(const Hypothesis& hypothesis, const HeadModel& model) {
    selector.add_candidate(hypothesis, evaluate_model(hypothesis, model));
  }

  HypothesisTester& tester;
  const Rotary& rotary;
  PairLayout layout;
  int64_t head_dim;
  DType activation;
  std::vector<Head> heads;
  ModelSelector selector;

 private:
  std::map<const FailingSlice*, std::vector<int64_t>> head_indices_;  // by segment; -1 for a correct head
};

// The partner, sign, table entry and angle of each channel.
void test_rotation(RotationTester& rotation);
// The sum of squares, the divisor and the gain of the norm in qk_norm_cache.
void test_norm(RotationTester& rotation);

}  // namespace lanecheck::diagnosis
