// The part of `lanecheck probe` that compares sm90's wgmma with its model.
#pragma once

#include <array>
#include <vector>

#include "harness/run/worker.h"

namespace lanecheck {

// f32 stands for tf32.
constexpr std::array kWgmmaProbeTypes{DType::f16, DType::bf16, DType::f32, DType::e4m3fn, DType::e5m2};
constexpr int kWgmmaProbeTileCount = 2048;

// Multiplies random tiles of 64 x 8 results on the GPU. Returns the indices of those that differ from the
// model.
std::vector<int> probe_wgmma(Worker& worker, DType type);

}  // namespace lanecheck
