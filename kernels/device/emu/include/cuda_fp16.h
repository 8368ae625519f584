#pragma once

#include "kernels/device/emu/half.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
using __half = lanecheck::device::Half<lanecheck::F16>;
using __half2 = lanecheck::device::Half2<lanecheck::F16>;
using __half_raw = lanecheck::device::RawHalf<lanecheck::F16>;
using __half2_raw = lanecheck::device::RawHalf2<lanecheck::F16>;
using half = __half;
using half2 = __half2;

LANECHECK_HALF_INTRINSICS(lanecheck::F16, __half, __half2, half)
// NOLINTEND(bugprone-reserved-identifier)
