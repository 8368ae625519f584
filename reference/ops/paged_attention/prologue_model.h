#pragma once

#include "reference/ops/paged_attention/cache_rows.h"

// The steps of every recipe that precede the attention. Each operation is a correctly rounded one in f32,
// none is fused, and T(x) rounds to the activation type, so the bits are the same on every target. Per head
// of Q and of K:
//
// 1. QK-norm, if there are weights. With P the least power of two that is at least D and at least 32:
//      s[c] = x[c]·x[c] for c < D, and 0 up to P
//      for h = P/2, P/4, ..., 1:  s[c] = s[c] + s[c + h] for c < h
//      r = 1 / sqrt(s[0] / D + epsilon)
//      x[c] = T((x[c]·r)·w[c])
// 2. Rotation, if there are tables, by the row of the token's position. Each pair (a, b) becomes
//      (T(T(a·cos) − T(b·sin)), T(T(b·cos) + T(a·sin)))
//
// K and V are then appended. A cache of type T takes V's bits as they came, and K's too if neither step
// applies. For a quantised cache with the scale s, y = x·(1/s), and the code is
//      0 if s = 0
//      INT8: y rounded to nearest even and clamped to [−128, 127]; NaN gives 0
//      FP8:  max(min(y, largest), −largest) rounded to nearest even; NaN gives +largest
namespace lanecheck {

struct PrologueResult {
  Tensor query;  // (tokens, q_heads, D), of the activation type
  CacheRows keys;
  CacheRows values;
};

PrologueResult run_prologue(const Attention& attention);

}  // namespace lanecheck
