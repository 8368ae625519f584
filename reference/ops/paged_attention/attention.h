#pragma once

#include <algorithm>
#include <optional>

#include "reference/numerics/matrix_unit.h"
#include "reference/ops/common/cache_layout.h"
#include "reference/ops/common/interval.h"
#include "reference/ops/common/rotary.h"
#include "reference/ops/common/validation.h"

namespace lanecheck {

struct Sequence {
  int64_t index;        // in the batch
  int64_t first_token;  // its first row of the query
  int64_t new_token_count;
  int64_t length;              // after the call
  std::vector<int64_t> pages;  // the blocks that hold `length` tokens; -1 where unmapped

  // The position of a query token. It is negative, with no visible key, if `seq_lens` or `kv_indptr` gives
  // the sequence fewer keys than queries.
  int64_t get_position(int64_t token) const { return length - new_token_count + token - first_token; }
};

// Dequantisation factors.
struct Scales {
  enum class Granularity { none, tensor, channel, head, token };

  Granularity granularity = Granularity::none;
  Tensor values = Tensor::make_from_floats(DType::f32, {1}, {1});
  // Strides into `values`; zero for an axis along which the factor is constant.
  int64_t sequence_stride = 0;
  int64_t block_stride = 0;
  int64_t row_stride = 0;  // within a block
  int64_t head_stride = 0;
  int64_t channel_stride = 0;
  int64_t block_size = 1;
  int64_t group_size = 1;  // adjacent channels that share a scale, if channel_stride is not 0

  // The slot matters only under Granularity::token.
  float get_scale(const Sequence& sequence, int64_t kv_head, int64_t channel, int64_t slot = 0) const {
    const int64_t token = granularity == Granularity::token
                              ? slot / block_size * block_stride + slot % block_size * row_stride
                              : 0;
    const int64_t group = group_size == 1 ? channel : channel / group_size;
    return values.get_data<float>()[sequence.index * sequence_stride + token + kv_head * head_stride +
                                    group * channel_stride];
  }
};

// (tokens, heads, D) values, which may be some columns of a packed tensor.
struct HeadRows {
  Tensor tensor;
  int64_t first_column = 0;
  int64_t width = 0;
  int64_t head_dim = 0;

  int64_t get_flat_index(int64_t token, int64_t head) const {
    return token * width + first_column + head * head_dim;
  }
};

// The keys or the values.
struct KvCache {
  Tensor cache;  // before the call; read it through CacheRows
  CacheLayout layout{};
  Scales scales;
  HeadRows new_rows;  // no tensor if the cache already holds the new tokens
};

// An additive bias or a mask, with an entry for each query and key of a sequence.
struct LogitTable {
  enum class Kind { bias, mask, packed_mask };  // a mask hides a key by 0; a packed one has a bit per entry

  struct Window {
    int64_t first_entry;
    int64_t row_stride;
    Range positions;  // the keys that have entries
  };

  Kind kind;
  Tensor entries;
  int64_t head_stride = 0;
  std::vector<Window> windows{};  // by sequence
};

// The intermediate results of a logit that a call declares as rounded to the activation type. Each level
// includes the preceding ones.
enum class QkRounding { none, scaled_query, logits, products };

// A valid call of paged_attention, normalised from any of the accepted conventions.
struct Attention {
  DType activation = DType::f16;  // of the output
  int64_t token_count = 0;
  int64_t q_head_count = 0;
  int64_t kv_head_count = 0;
  int64_t head_dim = 0;    // of queries and keys
  int64_t value_dim = 0;   // of values and the output
  int64_t block_size = 0;  // of Sequence::pages; 1 if they list slots
  int64_t capacity = 0;    // the tokens that a row of the block table can map
  std::vector<Sequence> sequences;

  HeadRows query;
  Scales query_scales;  // of FP8 queries
  KvCache keys;
  KvCache values;
  bool is_latent = false;  // `values` repeats `keys`, and a value is the first value_dim channels of its row
  SlotWrites writes;       // where each new token is appended, if it is

  Tensor q_norm_weight;  // both absent without QK-norm
  Tensor k_norm_weight;
  float norm_epsilon = 0;
  Rotary rotary;  // no pairs without rotation
  int64_t rotary_offset = 0;

  float scale = 0;
  float softcap = 0;   // 0 for none
  int64_t window = 0;  // counts the query's own position; 0 for none
  bool is_causal = true;
  std::vector<float> sinks;  // one per query head, or none
  Tensor alibi_slopes;       // (H) or (B, H), or absent
  std::vector<LogitTable> logit_tables;
  int64_t sm_count = 0;
  MatrixUnit matrix_unit = MatrixUnit::sm90;

  std::optional<double> lse_base;  // if the call has the output `lse`
  DType probability_type = DType::f16;
  Narrowing narrowing = DType::f16;      // to the activation type, as declared
  std::optional<DType> query_cast_type;  // the FP8 type to which the kernel converts a 16-bit query
  QkRounding qk_rounding = QkRounding::none;

  int64_t get_group_size() const { return q_head_count / kv_head_count; }
  bool appends_rows() const { return static_cast<bool>(keys.new_rows.tensor); }
  bool is_quantized() const { return keys.scales.granularity != Scales::Granularity::none; }
  bool has_declared_arithmetic() const {
    return narrowing.may_truncate || probability_type != activation || query_cast_type ||
           qk_rounding != QkRounding::none;
  }

  bool has_logit_bias() const { return alibi_slopes || !logit_tables.empty(); }
  double get_alibi_slope(const Sequence& sequence, int64_t head) const;
  // The term that is added to a logit after the scale and the soft cap. It is −∞ if a mask hides the key.
  double get_logit_bias(const Sequence& sequence, int64_t token, int64_t head, int64_t position) const;

  // -1 in an unmapped block.
  int64_t get_slot(const Sequence& sequence, int64_t position) const {
    const int64_t block = sequence.pages[position / block_size];
    return block < 0 ? -1 : block * block_size + position % block_size;
  }

  // The positions that are visible to a query token, including unmapped ones.
  Range get_visible_range(const Sequence& sequence, int64_t token) const {
    const int64_t position_end = sequence.get_position(token) + 1;
    return {window > 0 ? std::max<int64_t>(position_end - window, 0) : 0,
            is_causal ? std::max<int64_t>(position_end, 0) : sequence.length};
  }

  // The positions that are visible to any query token of the sequence.
  Range get_visible_range(const Sequence& sequence) const {
    if (sequence.new_token_count == 0) return {0, 0};
    return {get_visible_range(sequence, sequence.first_token).begin, sequence.length};
  }
};

}  // namespace lanecheck
