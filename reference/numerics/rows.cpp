#include "reference/numerics/rows.h"

#include <cstddef>

#include "reference/numerics/visit_type.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/numerics/rows.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> kVectorTag;
constexpr hn::CappedTag<float, 1> kScalarTag;
constexpr int64_t kLaneCount = hn::MaxLanes(kVectorTag);

template <class T>
void widen_typed_row(const std::byte* in, float* out, int64_t n) {
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kLaneCount <= n; i += kLaneCount) {
    hn::StoreU(load_widened<T>(kVectorTag, in + i * sizeof(T)), kVectorTag, out + i);
  }
  for (; i < n; ++i) hn::StoreU(load_widened<T>(kScalarTag, in + i * sizeof(T)), kScalarTag, out + i);
}

template <class T, Overflow Rule>
void narrow_typed_row(const float* in, std::byte* out, int64_t n) {
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kLaneCount <= n; i += kLaneCount) {
    store_narrowed<T>(kVectorTag, hn::LoadU(kVectorTag, in + i), out + i * sizeof(T), Rule);
  }
  for (; i < n; ++i) store_narrowed<T>(kScalarTag, hn::LoadU(kScalarTag, in + i), out + i * sizeof(T), Rule);
}

template <class T>
void round_typed_row(float* values, int64_t n) {
  int64_t i = 0;
  for (; i + kLaneCount <= n; i += kLaneCount) {
    hn::StoreU(round_lanes<T>(kVectorTag, hn::LoadU(kVectorTag, values + i)), kVectorTag, values + i);
  }
  for (; i < n; ++i)
    hn::StoreU(round_lanes<T>(kScalarTag, hn::LoadU(kScalarTag, values + i)), kScalarTag, values + i);
}

HWY_FLATTEN void widen_row_by_dtype(DType type, const std::byte* in, float* out, int64_t n) {
  visit_type(type, [=]<class T>(T) { widen_typed_row<T>(in, out, n); });
}

HWY_FLATTEN void narrow_row_by_dtype(DType type, const float* in, std::byte* out, int64_t n,
                                     Overflow overflow) {
  visit_type(type, [=]<class T>(T) {
    if (overflow == Overflow::ieee) {
      narrow_typed_row<T, Overflow::ieee>(in, out, n);
    } else {
      narrow_typed_row<T, Overflow::saturate>(in, out, n);
    }
  });
}

HWY_FLATTEN void round_row_by_dtype(DType type, float* values, int64_t n) {
  visit_type(type, [=]<class T>(T) { round_typed_row<T>(values, n); });
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(widen_row_by_dtype);
HWY_EXPORT(narrow_row_by_dtype);
HWY_EXPORT(round_row_by_dtype);

void widen_row(DType type, const void* in, float* out, int64_t n) {
  HWY_DYNAMIC_DISPATCH(widen_row_by_dtype)(type, static_cast<const std::byte*>(in), out, n);
}

void narrow_row(DType type, const float* in, void* out, int64_t n, Overflow overflow) {
  HWY_DYNAMIC_DISPATCH(narrow_row_by_dtype)(type, in, static_cast<std::byte*>(out), n, overflow);
}

void round_row(DType type, float* values, int64_t n) {
  HWY_DYNAMIC_DISPATCH(round_row_by_dtype)(type, values, n);
}

}  // namespace lanecheck
#endif
