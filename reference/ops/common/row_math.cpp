#include "reference/ops/common/row_math.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/ops/common/row_math.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

void add_vectors(const float* a, const float* b, float* out, int64_t count) {
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, out + i);
  });
}

void subtract_vectors(const float* a, const float* b, float* out, int64_t count) {
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Sub(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, out + i);
  });
}

void multiply_vectors(const float* a, const float* b, float* out, int64_t count) {
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(d, a + i), hn::LoadU(d, b + i)), d, out + i);
  });
}

void divide_vectors(float* x, float divisor, int64_t count) {
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Div(hn::LoadU(d, x + i), hn::Set(d, divisor)), d, x + i);
  });
}

void scale_vectors(float* x, float factor, const float* gain, int64_t count) {
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Mul(hn::LoadU(d, x + i), hn::Set(d, factor)), hn::LoadU(d, gain + i)), d, x + i);
  });
}

void rotate_vectors(float* first, float* second, const float* cos, const float* sin, int64_t count) {
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    const auto a = hn::LoadU(d, first + i);
    const auto b = hn::LoadU(d, second + i);
    const auto c = hn::LoadU(d, cos + i);
    const auto s = hn::LoadU(d, sin + i);
    hn::StoreU(fused_mul_add(a, c, hn::Neg(hn::Mul(b, s))), d, first + i);
    hn::StoreU(fused_mul_add(b, c, hn::Mul(a, s)), d, second + i);
  });
}

float sum_vector_squares(const float* x) {
  constexpr int kQuadCount = 32;
  float sums[kQuadCount];
  for_each_vector<float>(kQuadCount, [&](auto d, int64_t i) HWY_ATTR {
    hn::Vec<decltype(d)> a, b, c, e;
    hn::LoadInterleaved4(d, x + 4 * i, a, b, c, e);
    hn::StoreU(fused_mul_add(e, e, fused_mul_add(c, c, fused_mul_add(b, b, hn::Mul(a, a)))), d, sums + i);
  });
#pragma GCC unroll 5
  for (int distance = kQuadCount / 2; distance > 0; distance /= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < distance; ++i) sums[i] += sums[i + distance];
  }
  return sums[0];
}

float find_vector_maximum(const float* x, int64_t count) {
  float result = 0;
  for_each_vector<float>(count, [&](auto d, int64_t i) HWY_ATTR {
    const auto values = hn::LoadU(d, x + i);
    result = std::max(
        result, hn::GetLane(hn::MaxOfLanes(d, hn::IfThenElseZero(hn::Eq(values, values), hn::Abs(values)))));
  });
  return result;
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(add_vectors);
HWY_EXPORT(subtract_vectors);
HWY_EXPORT(multiply_vectors);
HWY_EXPORT(divide_vectors);
HWY_EXPORT(scale_vectors);
HWY_EXPORT(rotate_vectors);
HWY_EXPORT(sum_vector_squares);
HWY_EXPORT(find_vector_maximum);

void add_rows(const float* a, const float* b, float* sum, int64_t count) {
  HWY_DYNAMIC_DISPATCH(add_vectors)(a, b, sum, count);
}

void subtract_rows(const float* a, const float* b, float* difference, int64_t count) {
  HWY_DYNAMIC_DISPATCH(subtract_vectors)(a, b, difference, count);
}

void multiply_rows(const float* a, const float* b, float* product, int64_t count) {
  HWY_DYNAMIC_DISPATCH(multiply_vectors)(a, b, product, count);
}

void divide_row(float* x, float divisor, int64_t count) {
  HWY_DYNAMIC_DISPATCH(divide_vectors)(x, divisor, count);
}

void scale_row(float* x, float factor, const float* gain, int64_t count) {
  HWY_DYNAMIC_DISPATCH(scale_vectors)(x, factor, gain, count);
}

void rotate_pairs(float* a, float* b, const float* c, const float* s, int64_t count) {
  HWY_DYNAMIC_DISPATCH(rotate_vectors)(a, b, c, s, count);
}

float sum_128_squares(const float* x) { return HWY_DYNAMIC_DISPATCH(sum_vector_squares)(x); }

float find_max_magnitude(const float* x, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(find_vector_maximum)(x, count);
}

}  // namespace lanecheck
#endif
