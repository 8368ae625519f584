#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/numerics/simd_test.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/simd-inl.h"
#include "tests/numerics/support.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

int64_t get_running_target() { return HWY_TARGET; }

float compute_fused_mul_add(float a, float b, float c) {
  const hn::ScalableTag<float> df;
  return hn::GetLane(fused_mul_add(hn::Set(df, a), hn::Set(df, b), hn::Set(df, c)));
}

float saturate_to_bf16(float x) {
  const hn::ScalableTag<float> df;
  return hn::GetLane(round_lanes<BF16>(df, hn::Set(df, x), Overflow::saturate));
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {
namespace {

HWY_EXPORT(get_running_target);
HWY_EXPORT(compute_fused_mul_add);
HWY_EXPORT(saturate_to_bf16);

TEST_CASE("for_each_simd_target really switches targets") {
  int64_t visited_targets = 0;
  for_each_simd_target([&] { visited_targets |= HWY_DYNAMIC_DISPATCH(get_running_target)(); });
  CHECK(visited_targets == (hwy::SupportedTargets() & HWY_TARGETS));
}

TEST_CASE("fused_mul_add rounds once") {
  for_each_simd_target([] {
    CHECK(HWY_DYNAMIC_DISPATCH(compute_fused_mul_add)(1 + 0x1p-23F, 1 - 0x1p-23F, -1) == -0x1p-46F);
    // A sum in f64 would land on the tie, and then go down to even.
    CHECK(HWY_DYNAMIC_DISPATCH(compute_fused_mul_add)(1 + 0x1p-12F, 1 + 0x1p-12F, 0x1p-80F) ==
          1 + 0x1p-11F + 0x1p-23F);
  });
}

TEST_CASE("round_lanes can saturate") {
  for_each_simd_target([] { CHECK(HWY_DYNAMIC_DISPATCH(saturate_to_bf16)(-INFINITY) == -0x1.fep127F); });
}

}  // namespace
}  // namespace lanecheck
#endif
