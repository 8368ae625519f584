#pragma once

#include "reference/ops/paged_attention/oracle/stored_cache.h"

namespace lanecheck::attention_oracle {

// Keys are read this many at a time, from a multiple of it.
inline constexpr int64_t kTileSize = 64;

// Some new tokens of a sequence, with the query heads of one KV head. It has a row for each token and head,
// and a column for each position in `keys`. Rows past the last repeat from the first.
struct Block {
  const Attention& attention;
  const Sequence& sequence;
  int64_t kv_head;
  Range tokens;
  Range keys;  // contains every position that is visible to the tokens

  int64_t count_rows() const { return tokens.size() * attention.get_group_size(); }
  int64_t get_token(int64_t row) const {
    return tokens.begin + row % count_rows() / attention.get_group_size();
  }
  int64_t get_head(int64_t row) const {
    return kv_head * attention.get_group_size() + row % attention.get_group_size();
  }
  double get_sink(int64_t row) const;  // −∞ without one

  // For products that only size an error term, for which six digits suffice. With few rows, converting a tile
  // would cost more than f32 saves.
  ProductPrecision get_estimate_precision() const {
    constexpr int64_t kMinRowCount = 16;
    return count_rows() < kMinRowCount || attention.narrowing.is_unrounded ? ProductPrecision::f64
                                                                           : ProductPrecision::f32;
  }

  double get_bias(int64_t row, int64_t position) const {
    return attention.get_logit_bias(sequence, get_token(row), get_head(row), position);
  }

  // Calls visit(positions, first column).
  template <class Visit>
  void for_each_tile(Visit visit) const {
    for (int64_t begin = keys.begin; begin < keys.end; begin = (begin / kTileSize + 1) * kTileSize)
      visit(Range{begin, std::min((begin / kTileSize + 1) * kTileSize, keys.end)}, begin - keys.begin);
  }
};

struct Softmax {
  Matrix dots;     // q·k
  Matrix logits;   // −∞ where masked
  Matrix weights;  // with the sink's, a row's sum to 1
  Matrix result;   // the output's channels, then the natural logarithm of the denominator
};

// Applies the scale and the soft cap to q·k.
double compute_logit(const Attention& attention, double dot);

Matrix compute_dot_products(const Block& block, const Matrix& queries, const StoredCache& keys,
                            ProductPrecision precision);

// Sets the weights and the last column of the result, and zeroes the result's channels.
Softmax compute_softmax(const Block& block, Matrix dots);

// The definition of attention.
Softmax compute_attention(const Block& block, const Matrix& queries, const StoredCache& keys,
                          const StoredCache& values, ProductPrecision precision = ProductPrecision::f64);

}  // namespace lanecheck::attention_oracle
