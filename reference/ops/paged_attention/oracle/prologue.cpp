#include "reference/ops/paged_attention/oracle/prologue.h"

#include <cmath>
#include <tuple>

#include "reference/numerics/convert.h"
#include "reference/ops/common/norm_oracle.h"
#include "reference/ops/common/rotary_oracle.h"
#include "reference/parallel.h"

namespace lanecheck::attention_oracle {
namespace {

std::vector<Interval> transform_head(const Attention& attention, const HeadRows& rows,
                                     const Tensor& norm_weight, const Sequence& sequence, int64_t token,
                                     int64_t head) {
  std::vector<Interval> x = read_exact_row(rows.tensor, rows.get_flat_index(token, head), attention.head_dim);
  if (norm_weight) apply_rms_norm(x, norm_weight, 0, attention.norm_epsilon, attention.narrowing);
  apply_rotation(std::span(x).subspan(attention.rotary_offset), attention.rotary,
                 sequence.get_position(token), attention.narrowing);
  return x;
}

Bound make_code_bound(const Interval& head_values, const Attention& attention, DType cache, float scale) {
  if (!attention.is_quantized()) return head_values.make_store_bound(attention.narrowing);
  if (scale == 0) return Interval::make_exact(0).make_store_bound(cache);
  Bound code = make_quantized_bound(head_values, attention.narrowing, Interval::make_exact(scale), cache);
  if (code.may_be_nan) {
    // ONNX Runtime's clamp turns NaN into FP8's largest value, and a conversion to INT8 turns it into 0.
    const auto number = static_cast<float>(is_fp8(cache) ? get_max_finite(cache) : 0);
    code.low = std::fmin(code.low, number);
    code.high = std::fmax(code.high, number);
  }
  return code;
}

}  // namespace

std::vector<Interval> prepare_query(const Attention& attention, const Sequence& sequence, int64_t token,
                                    int64_t head) {
  std::vector<Interval> query =
      transform_head(attention, attention.query, attention.q_norm_weight, sequence, token, head);
  for (Interval& x : query) {
    x = attention.query_scales.granularity == Scales::Granularity::none
            ? x.allow_rounding_to(attention.narrowing)
            : Interval::make_exact(
                  x.value * attention.query_scales.get_scale(sequence, head / attention.get_group_size(), 0));
    if (!attention.query_cast_type) continue;
    const Bound cast = x.make_store_bound(attention.narrowing.convert_to(*attention.query_cast_type));
    x = {attention.narrowing.is_unrounded ? std::clamp<double>(x.value, cast.low, cast.high)
                                          : round_to(*attention.query_cast_type, x.value, Overflow::saturate),
         cast.low, cast.high, cast.may_be_nan};
  }
  return query;
}

Matrix make_query_variants(const Attention& attention, const Sequence& sequence, int64_t token,
                           int64_t head) {
  const auto round_conditionally = [&](bool is_rounded, double x) {
    return is_rounded ? round_to(attention.activation, x) : x;
  };
  const Matrix query = Matrix::NullaryExpr(1, attention.head_dim, [&](int64_t, int64_t channel) {
    return attention.query.tensor.get_value(attention.query.get_flat_index(token, head) + channel);
  });

  // Bit 0 of a variant rounds before the weight, and bit 1 after it.
  Matrix normalized = query.replicate(attention.q_norm_weight ? 4 : 1, 1);
  const double factor = 1 / std::sqrt(query.square().mean() + attention.norm_epsilon);
  for (int64_t variant = 0; variant < normalized.rows() && attention.q_norm_weight; ++variant) {
    for (int64_t channel = 0; channel < attention.head_dim; ++channel) {
      double& x = normalized(variant, channel);
      x = round_conditionally((variant & 2) != 0, round_conditionally((variant & 1) != 0, x * factor) *
                                                      attention.q_norm_weight.get_value(channel));
    }
  }
  if (attention.rotary.pair_count == 0) return normalized;

  // Bit 0 of a rotation rounds the products with cos, and bit 1 those with sin. The last rounds nothing.
  constexpr int64_t kRotationCount = 5;
  Matrix variants = normalized.replicate(kRotationCount, 1);
  const bool is_neox = attention.rotary.pairing == Pairing::neox;
  const int64_t position = sequence.get_position(token);
  for (int64_t variant = 0; variant < variants.rows(); ++variant) {
    const int64_t rotation = variant / normalized.rows();
    for (int64_t pair = 0; pair < attention.rotary.pair_count; ++pair) {
      double& first = variants(variant, attention.rotary_offset + (is_neox ? pair : 2 * pair));
      double& second = variants(
          variant, attention.rotary_offset + (is_neox ? pair + attention.rotary.pair_count : 2 * pair + 1));
      const auto rotate_channel = [&](double x, double partner) {
        return round_conditionally(
                   (rotation & 1) != 0,
                   x * attention.rotary.cos.get_value(attention.rotary.get_cos_index(position, pair))) +
               round_conditionally(
                   (rotation & 2) != 0,
                   partner * attention.rotary.sin.get_value(attention.rotary.get_sin_index(position, pair)));
      };
      std::tie(first, second) = std::pair(rotate_channel(first, -second), rotate_channel(second, first));
    }
    for (double& x : variants.row(variant)) x = round_conditionally(rotation < kRotationCount - 1, x);
  }
  return variants;
}

std::vector<Bound> bound_appended_codes(const Attention& attention, CacheRole role) {
  if (!attention.appends_rows()) return {};
  const KvCache& kv_cache = role == CacheRole::key ? attention.keys : attention.values;
  const int64_t head_dim = kv_cache.layout.head_dim;
  std::vector<Bound> codes(attention.writes.count_rows() * attention.kv_head_count * head_dim);
  for (const Sequence& sequence : attention.sequences) {
    const auto bound_token = [&](int64_t index) {
      const int64_t token = sequence.first_token + index;
      const int64_t row = attention.writes.row_of_token[token];
      for (int64_t head = 0; row >= 0 && head < attention.kv_head_count; ++head) {
        const std::vector<Interval> head_values =
            role == CacheRole::key
                ? transform_head(attention, kv_cache.new_rows, attention.k_norm_weight, sequence, token, head)
                : read_exact_row(kv_cache.new_rows.tensor, kv_cache.new_rows.get_flat_index(token, head),
                                 head_dim);
        for (int64_t channel = 0; channel < head_dim; ++channel) {
          codes[(row * attention.kv_head_count + head) * head_dim + channel] =
              make_code_bound(head_values[channel], attention, kv_cache.cache.get_dtype(),
                              kv_cache.scales.get_scale(sequence, head, channel));
        }
      }
    };
    run_in_parallel(sequence.new_token_count, bound_token, sequence.new_token_count > 16);
  }
  return codes;
}

}  // namespace lanecheck::attention_oracle
