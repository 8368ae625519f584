#include "reference/ops/paged_attention/oracle/stored_cache.h"

#include <cmath>

#include "reference/numerics/convert.h"
#include "reference/numerics/rows.h"
#include "reference/numerics/vector_clones.h"
#include "reference/parallel.h"

namespace lanecheck::attention_oracle {
namespace {

LANECHECK_VECTOR_CLONES void widen_to_f64(const float* input, double* output, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) output[i] = input[i];
}

DType get_appended_type(const Attention& attention, const KvCache& kv_cache) {
  const DType type = kv_cache.cache.get_dtype();
  return attention.narrowing.convert_to(type).keeps_f32() ? DType::f32 : type;
}

// The value that is assumed for an unobserved element.
float get_nominal_code(DType type, const Bound& bound) {
  const auto nearest = static_cast<float>(round_to(type, bound.value, Overflow::saturate));
  return nearest >= bound.low && nearest <= bound.high ? nearest : bound.low;
}

Tensor get_nominal_codes(const Attention& attention, const KvCache& kv_cache,
                         const std::vector<Bound>& bounds) {
  if (bounds.empty()) return {};
  const DType type = get_appended_type(attention, kv_cache);
  std::vector<float> codes;
  codes.reserve(bounds.size());
  for (const Bound& bound : bounds) codes.push_back(get_nominal_code(type, bound));
  return Tensor::make_from_floats(
      type, {attention.writes.count_rows(), attention.kv_head_count * kv_cache.layout.head_dim}, codes);
}

StoredCache::Uncertainty compute_uncertainty(const Attention& attention, const KvCache& kv_cache,
                                             const std::vector<Bound>& bounds) {
  const DType type = get_appended_type(attention, kv_cache);
  const int64_t head_dim = kv_cache.layout.head_dim;
  const Matrix zeros = Matrix::Zero(attention.writes.count_rows(), attention.kv_head_count * head_dim);
  StoredCache::Uncertainty uncertainty{zeros, zeros};
  const auto compute_head = [&](int64_t head) {
    std::vector<std::pair<double, int64_t>> by_magnitude;
    for (int64_t first = head * head_dim; first < zeros.size(); first += zeros.cols()) {
      for (int64_t i = first; i < first + head_dim; ++i) {
        const Bound& bound = bounds[i];
        if (!(bound.low < bound.high) || std::isnan(bound.value)) continue;
        const double code = get_nominal_code(type, bound);
        uncertainty.maximum(i) = std::max(bound.high - code, code - bound.low);
        by_magnitude.emplace_back(std::abs(bound.value), i);
      }
    }
    std::ranges::sort(by_magnitude);
    for (auto run = by_magnitude.begin(); run != by_magnitude.end();) {
      const auto end =
          std::find_if(run, by_magnitude.end(), [&](const auto& other) { return other.first != run->first; });
      const double factor = std::sqrt(static_cast<double>(end - run));
      for (; run != end; ++run)
        uncertainty.deviation(run->second) = factor * uncertainty.maximum(run->second);
    }
  };
  run_in_parallel(attention.kv_head_count, compute_head, attention.writes.count_rows() > 16);
  return uncertainty;
}

}  // namespace

StoredCache::StoredCache(const Attention& attention, CacheRole role, const std::vector<Bound>& bounds,
                         const Tensor* observed)
    : attention_(attention),
      kv_cache_(role == CacheRole::key ? attention.keys : attention.values),
      width_(role == CacheRole::key ? attention.head_dim : attention.value_dim),
      rows_(attention, kv_cache_,
            observed != nullptr ? *observed : get_nominal_codes(attention, kv_cache_, bounds)) {
  if (observed != nullptr || bounds.empty()) return;
  uncertainty_ = std::make_shared<const Uncertainty>(compute_uncertainty(attention, kv_cache_, bounds));
  for (int64_t row = 0; row < attention.writes.count_rows(); ++row) {
    if ((uncertainty_->maximum.row(row) > 0).any())
      unobserved_row_by_slot_[attention.writes.slots[row]] = row;
  }
}

void StoredCache::apply_scales(const Sequence& sequence, int64_t kv_head, int64_t slot, double* row) const {
  if (!attention_.is_quantized()) return;
  const Scales& scales = kv_cache_.scales;
  const double common = scales.get_scale(sequence, kv_head, 0, slot);
  for (int64_t channel = 0; channel < width_; ++channel)
    row[channel] *= scales.channel_stride != 0 ? scales.get_scale(sequence, kv_head, channel, slot) : common;
}

Matrix StoredCache::read_rows(const Sequence& sequence, int64_t kv_head, Range positions) const {
  Matrix values(positions.size(), width_);
  Eigen::ArrayXf row_values(kv_cache_.layout.head_dim);
  for (int64_t i = 0; i < positions.size(); ++i) {
    const int64_t slot = attention_.get_slot(sequence, positions.begin + i);
    rows_.read_row(slot, kv_head, row_values.data());
    widen_to_f64(row_values.data(), &values(i, 0), width_);
    if (slot >= 0) apply_scales(sequence, kv_head, slot, &values(i, 0));
    if (!rounds_values_ || attention_.narrowing.is_unrounded) continue;
    row_values.head(width_) = values.row(i).cast<float>();
    round_row(attention_.activation, row_values.data(), width_);
    widen_to_f64(row_values.data(), &values(i, 0), width_);
  }
  return values;
}

Matrix StoredCache::read_finite_rows(const Sequence& sequence, int64_t kv_head, Range positions) const {
  return zero_nonfinite_values(read_rows(sequence, kv_head, positions));
}

StoredCache::Uncertainty StoredCache::read_uncertainty(const Sequence& sequence, int64_t kv_head,
                                                       Range positions) const {
  const auto gather_rows = [&](Matrix Uncertainty::* member) {
    Matrix rows;
    for (int64_t i = 0; i < positions.size() && !unobserved_row_by_slot_.empty(); ++i) {
      const auto found = unobserved_row_by_slot_.find(attention_.get_slot(sequence, positions.begin + i));
      if (found == unobserved_row_by_slot_.end()) continue;
      if (rows.size() == 0) rows.setZero(positions.size(), width_);
      rows.row(i) =
          ((*uncertainty_).*member).row(found->second).segment(kv_head * kv_cache_.layout.head_dim, width_);
      apply_scales(sequence, kv_head, found->first, &rows(i, 0));
    }
    return zero_nonfinite_values(std::move(rows));
  };
  return {gather_rows(&Uncertainty::maximum), gather_rows(&Uncertainty::deviation)};
}

StoredCache StoredCache::make_rounded_view() const {
  StoredCache rounded = *this;
  rounded.rounds_values_ = true;
  return rounded;
}

}  // namespace lanecheck::attention_oracle
