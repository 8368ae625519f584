#include "reference/ops/paged_attention/prologue_model.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "reference/numerics/rows.h"
#include "reference/ops/common/rotary_model.h"
#include "reference/ops/common/row_math.h"

namespace lanecheck {
namespace {

// Applies the prologue to one head at a time.
class HeadModel {
 public:
  explicit HeadModel(const Attention& attention)
      : attention_(attention),
        head_dim_(attention.head_dim),
        rotary_(attention.rotary),
        head_(std::max(head_dim_, attention.value_dim)),
        gain_(head_dim_),
        squares_(std::bit_ceil<uint64_t>(std::max<int64_t>(head_dim_, 32))) {}

  void load_position(int64_t position) {
    if (has_rotation()) rotary_.load_position(position);
  }

  // Gives the head's bits after norm and rotation.
  void transform_head(const std::byte* input, const Tensor& norm_weight, std::byte* output) {
    const DType type = attention_.activation;
    if (!norm_weight && !has_rotation()) {
      std::memcpy(output, input, head_dim_ * get_element_bytes(type));
      return;
    }
    widen_row(type, input, head_.data(), head_dim_);
    if (norm_weight) normalize_head(norm_weight);
    if (has_rotation())
      rotary_.rotate_rounding_products(&head_[attention_.rotary_offset], 1, head_dim_, type);
    narrow_row(type, head_.data(), output, head_dim_);
  }

  void store_head(const std::byte* input, const KvCache& kv_cache, const Sequence& sequence, int64_t kv_head,
                  std::byte* codes) {
    const DType type = kv_cache.cache.get_dtype();
    const int64_t width = kv_cache.layout.head_dim;
    if (type == attention_.activation) {
      std::memcpy(codes, input, width * get_element_bytes(type));
      return;
    }
    widen_row(attention_.activation, input, head_.data(), width);
    for (int64_t channel = 0; channel < width; ++channel) {
      const float scale = kv_cache.scales.get_scale(sequence, kv_head, channel);
      float& y = head_[channel];
      y = scale == 0 ? 0 : y * (1 / scale);
      if (std::isnan(y) && is_fp8(type)) y = INFINITY;
    }
    narrow_row(type, head_.data(), codes, width, Overflow::saturate);
  }

 private:
  bool has_rotation() const { return attention_.rotary.pair_count > 0; }

  void normalize_head(const Tensor& weight) {
    std::ranges::fill(squares_, 0.0F);
    multiply_rows(head_.data(), head_.data(), squares_.data(), head_dim_);
    for (int64_t half = std::ssize(squares_) / 2; half > 0; half /= 2)
      add_rows(squares_.data(), &squares_[half], squares_.data(), half);
    const float factor = 1 / std::sqrt(squares_[0] / static_cast<float>(head_dim_) + attention_.norm_epsilon);
    widen_row(weight.get_dtype(), weight.get_address(0), gain_.data(), head_dim_);
    scale_row(head_.data(), factor, gain_.data(), head_dim_);
    round_row(attention_.activation, head_.data(), head_dim_);
  }

  const Attention& attention_;
  int64_t head_dim_;
  RotaryModel rotary_;
  std::vector<float> head_;
  std::vector<float> gain_;
  std::vector<float> squares_;
};

const std::byte* get_head_address(const HeadRows& rows, int64_t token, int64_t head) {
  return rows.tensor.get_address(rows.get_flat_index(token, head));
}

}  // namespace

PrologueResult run_prologue(const Attention& attention) {
  const Tensor query(attention.activation,
                     {attention.token_count, attention.q_head_count, attention.head_dim});
  const auto allocate_rows = [&](const KvCache& kv_cache) {
    return Tensor(kv_cache.cache.get_dtype(),
                  {attention.writes.count_rows(), attention.kv_head_count * kv_cache.layout.head_dim});
  };
  const Tensor keys = allocate_rows(attention.keys);
  const Tensor values = attention.is_latent ? keys : allocate_rows(attention.values);

  HeadModel model(attention);
  std::vector<std::byte> key(attention.head_dim * get_element_bytes(attention.activation));
  for (const Sequence& sequence : attention.sequences) {
    for (int64_t token = sequence.first_token; token < sequence.first_token + sequence.new_token_count;
         ++token) {
      model.load_position(sequence.get_position(token));
      for (int64_t head = 0; head < attention.q_head_count; ++head) {
        model.transform_head(get_head_address(attention.query, token, head), attention.q_norm_weight,
                             query.get_address((token * attention.q_head_count + head) * attention.head_dim));
      }
      if (!attention.appends_rows() || attention.writes.row_of_token[token] < 0) continue;
      for (int64_t head = 0; head < attention.kv_head_count; ++head) {
        const int64_t index = attention.writes.row_of_token[token] * attention.kv_head_count + head;
        model.transform_head(get_head_address(attention.keys.new_rows, token, head), attention.k_norm_weight,
                             key.data());
        model.store_head(key.data(), attention.keys, sequence, head,
                         keys.get_address(index * attention.head_dim));
        if (attention.is_latent) continue;
        model.store_head(get_head_address(attention.values.new_rows, token, head), attention.values, sequence,
                         head, values.get_address(index * attention.value_dim));
      }
    }
  }
  return {query, {attention, attention.keys, keys}, {attention, attention.values, values}};
}

}  // namespace lanecheck
