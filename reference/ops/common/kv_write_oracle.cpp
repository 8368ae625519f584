#include <algorithm>
#include <cfloat>
#include <cmath>
#include <ranges>
#include <span>

#include "reference/numerics/convert.h"
#include "reference/ops/common/kv_write.h"
#include "reference/ops/operator_functions.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

Interval find_maximum(const Interval& a, const Interval& b) {
  return {std::fmax(a.value, b.value), std::fmax(a.low, b.low), std::fmax(a.high, b.high), false};
}

// NaN takes no part.
Interval bound_max_magnitude(std::span<const Interval> values, Narrowing activation) {
  Interval maximum = Interval::make_exact(0);
  for (const Interval& unrounded : values) {
    const Interval x = unrounded.allow_rounding_to(activation);
    maximum = find_maximum(maximum, {std::abs(x.value), x.may_be_nan ? 0 : std::fmax(x.low, -x.high),
                                     std::fmax(x.high, -x.low), false});
  }
  return maximum;
}

// Applies a monotonic function.
template <class Function>
Interval transform_interval(const Interval& x, Function function) {
  return {function(x.value), function(x.low), function(x.high), x.may_be_nan};
}

class KvWriteOracle {
 public:
  KvWriteOracle(const ValidatedCall& call, const KvWrite& write, const QuantizationParameters& parameters,
                CacheRole role, Narrowing activation, const Tensors& observed, Bounds& bounds)
      : write_(write),
        parameters_(parameters),
        activation_(activation),
        layout_(role == CacheRole::key ? write.kv_layout.key : write.kv_layout.value),
        provided_scales_(role == CacheRole::key ? write.k_scales : write.v_scales),
        computed_(role == CacheRole::key ? write.computed_k_scales : write.computed_v_scales) {
    const std::string cache_name = role == CacheRole::key ? "key_cache" : "value_cache";
    old_cache_ = call.get_inputs().at(cache_name);
    cache_bounds_ = bounds.at(cache_name);
    if (!write.computes_scales()) return;
    const std::string scale_name = role == CacheRole::key ? "k_scale" : "v_scale";
    old_scales_ = call.get_inputs().at(scale_name);
    scale_bounds_ = bounds.at(scale_name);
    if (observed.contains(scale_name)) observed_scales_ = observed.at(scale_name);
  }

  void bound_tokens(const HeadReader& read_head) const {
    const auto bound_token = [&](int64_t token) {
      const int64_t row = write_.writes.row_of_token[token];
      for (int64_t head = 0; row >= 0 && head < layout_.head_count; ++head)
        bound_head(row * layout_.head_count + head, read_head(token, head));
    };
    run_in_parallel(std::ssize(write_.writes.row_of_token), bound_token,
                    std::ssize(cache_bounds_) > kMinParallelElements);
  }

  // A block that already holds tokens keeps its scale, unless the new tokens need a larger one.
  void bound_blocks(const HeadReader& read_head) const {
    struct Row {
      int64_t index;  // in the footprint
      int64_t token;  // -1 for a row that the block already holds
      int64_t slot;
    };
    std::map<int64_t, std::vector<Row>> rows_by_block;
    for (const auto [token, row] : std::views::enumerate(write_.writes.row_of_token)) {
      if (row >= 0) rows_by_block[write_.writes.slots[row] / layout_.block_size].push_back({row, token, 0});
    }
    for (const auto [index, slot] : std::views::enumerate(write_.requantized_slots))
      rows_by_block[slot / layout_.block_size].push_back({write_.writes.count_rows() + index, -1, slot});

    run_in_parallel(std::ssize(scale_bounds_), [&](int64_t scale_index) {
      const int64_t block = write_.written_blocks[scale_index / layout_.head_count];
      const int64_t head = scale_index % layout_.head_count;
      const std::vector<Row>& rows = rows_by_block.at(block);
      const double old_scale =
          rows.back().token < 0 ? old_scales_.get_value(block * layout_.head_count + head) : 0;
      std::vector<std::vector<Interval>> heads;
      Interval magnitude = Interval::make_exact(0);
      for (const Row& row : rows) {
        heads.push_back(row.token < 0 ? read_old_head(row.slot, head, old_scale)
                                      : read_head(row.token, head));
        if (row.token >= 0)
          magnitude = find_maximum(magnitude, bound_max_magnitude(heads.back(), activation_));
      }
      const Interval scale = bound_scale(scale_index, magnitude, old_scale);
      for (const auto& [row, values] : std::views::zip(rows, heads))
        bound_codes((row.index * layout_.head_count + head) * layout_.head_dim, values, scale);
    });
  }

 private:
  std::vector<Interval> read_old_head(int64_t slot, int64_t head, double scale) const {
    std::vector<Interval> values(layout_.head_dim);
    for (int64_t channel = 0; channel < layout_.head_dim; ++channel)
      values[channel] =
          Interval::make_exact(scale * old_cache_.get_value(layout_.get_slot_offset(slot) +
                                                            layout_.get_channel_offset(head, channel)));
    return values;
  }

  // `index` counts the heads of the footprint.
  void bound_head(int64_t index, std::span<const Interval> values) const {
    if (!write_.computes_scales())
      return bound_codes(index * layout_.head_dim, values,
                         Interval::make_exact(provided_scales_[index % layout_.head_count]));
    const int64_t group_count = computed_.layout.group_count;
    const int64_t group_size = layout_.head_dim / group_count;
    for (int64_t group = 0; group < group_count; ++group) {
      const auto group_values = values.subspan(group * group_size, group_size);
      const int64_t scale_index = index * group_count + group;
      bound_codes(scale_index * group_size, group_values,
                  bound_scale(scale_index, bound_max_magnitude(group_values, activation_), 0));
    }
  }

  bool has_power_of_two_scales() const {
    return parameters_.scale_rounding.starts_with("pow2") || old_scales_.get_dtype() == DType::e8m0;
  }

  // From the largest magnitude of the values that share it.
  Interval compute_scale(const Interval& magnitude) const {
    // ceil(log2(x)) in f32 is one too small while log2(x) rounds to an integer, for |log2(x)| up to 64.
    constexpr double kLogarithmUlps = 32;
    const bool is_floor = parameters_.scale_rounding == "pow2_floor";
    const double max_code = get_max_finite(write_.cache_type);
    const double divisor = (is_floor ? std::exp2(std::logb(max_code)) : max_code) * computed_.global_scale;
    const Interval scale =
        find_maximum(magnitude / Interval::make_exact(divisor), Interval::make_exact(parameters_.min_scale));
    if (!has_power_of_two_scales()) return scale.round_to_f32(computed_.global_scale == 1 ? 2 : 4);
    return transform_interval(scale.round_to_f32(kLogarithmUlps), [&](double x) {
      const double floor = std::exp2(std::logb(x));
      return is_floor || floor == x ? floor : 2 * floor;
    });
  }

  // Returns the factor by which the codes are dequantised.
  Interval bound_scale(int64_t index, const Interval& magnitude, double old_scale) const {
    const DType type = old_scales_.get_dtype();
    Interval scale = find_maximum(compute_scale(magnitude), Interval::make_exact(old_scale));
    // Zeros have no natural scale. It is 1 in the plain f32 form; the others' kernels disagree.
    const bool may_be_zero = magnitude.low == 0 && parameters_.min_scale == 0 && old_scale == 0;
    if (may_be_zero && type == DType::f32 && !has_power_of_two_scales() && magnitude.high == 0)
      scale = Interval::make_exact(1);
    if (may_be_zero) scale.high = std::fmax(scale.high, 1);

    Bound bound = scale.make_store_bound(activation_.convert_to(type));
    const double nominal = type == DType::f32 ? scale.value : round_to(type, scale.value, Overflow::saturate);
    const double stored = observed_scales_ ? observed_scales_.get_value(index) : nominal;
    // The values between two powers of two are not allowed.
    if (has_power_of_two_scales() && !may_be_zero && stored != bound.low && stored != bound.high)
      bound.low = bound.high = static_cast<float>(nominal);
    scale_bounds_[index] = bound;

    const Interval stored_scale =
        observed_scales_ ? Interval::make_exact(stored) : Interval{stored, bound.low, bound.high, false};
    if (computed_.global_scale == 1) return stored_scale;
    return (stored_scale * Interval::make_exact(computed_.global_scale)).round_to_f32();
  }

  void bound_codes(int64_t first_index, std::span<const Interval> values, Interval scale) const {
    const DType type = write_.cache_type;
    const bool allows_any_tie = parameters_.tie_rounding == "any";
    // An inexact divisor allows both neighbours of a tie.
    if (allows_any_tie) scale.high *= 1 + DBL_EPSILON;
    // An 8-bit scale may underflow, and the codes are then 0.
    const bool has_zero_scale = scale.high == 0 && old_scales_.get_dtype() == DType::e4m3fn;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      Bound& bound = cache_bounds_[first_index + i];
      if (!is_quantized(type) || has_zero_scale) {
        bound = has_zero_scale ? Interval::make_exact(0).make_store_bound(type)
                               : values[i].make_store_bound(activation_);
        continue;
      }
      bound = make_quantized_bound(values[i], activation_, scale, type);
      if (allows_any_tie) bound.systematic_error = bound.high - bound.low;
      if (!bound.may_be_nan || is_fp8(type)) continue;
      // INT8 and E2M1 have no NaN, and kernels differ in what they store for one.
      bound.high = static_cast<float>(get_max_finite(type));
      bound.low = -bound.high - 1;
    }
  }

  const KvWrite& write_;
  const QuantizationParameters& parameters_;
  Narrowing activation_;
  const CacheLayout& layout_;
  const std::vector<float>& provided_scales_;
  const ComputedScales& computed_;
  Tensor old_cache_;
  Tensor old_scales_;  // this and the next two are empty unless the scales are computed
  Tensor observed_scales_;
  std::span<Bound> scale_bounds_;
  std::span<Bound> cache_bounds_;
};

}  // namespace

void bound_kv_write(const ValidatedCall& call, const KvWrite& write, const QuantizationParameters& parameters,
                    CacheRole role, Narrowing activation, const HeadReader& read_head,
                    const Tensors& observed, Bounds& bounds) {
  const KvWriteOracle oracle(call, write, parameters, role, activation, observed, bounds);
  if (write.scaling == KvScaling::per_block) {
    oracle.bound_blocks(read_head);
  } else {
    oracle.bound_tokens(read_head);
  }
}

}  // namespace lanecheck
