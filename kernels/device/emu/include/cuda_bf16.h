#pragma once

#include <cuda_fp16.h>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
using __nv_bfloat16 = lanecheck::device::Half<lanecheck::BF16>;
using __nv_bfloat162 = lanecheck::device::Half2<lanecheck::BF16>;
using __nv_bfloat16_raw = lanecheck::device::RawHalf<lanecheck::BF16>;
using __nv_bfloat162_raw = lanecheck::device::RawHalf2<lanecheck::BF16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

LANECHECK_HALF_INTRINSICS(lanecheck::BF16, __nv_bfloat16, __nv_bfloat162, bfloat16)
// NOLINTEND(bugprone-reserved-identifier)
