#pragma once

#include "reference/ops/paged_attention/spec.h"

namespace lanecheck::test {

// A tiled attention kernel in the manner of FlashAttention, with the choices that real ones make.
// The head size must be a multiple of 16.
struct SimulatedKernel {
  int64_t split_count = 1;  // contiguous, with partial results in the activation type
  bool is_backward = false;
  bool matrix_unit = true;  // otherwise sequential FMA
  bool sums_rounded_weights = false;
  bool power_of_two_maximum = false;
  bool dequantizes_first = false;  // through the activation type, which per-channel scales need
  bool truncates_output = false;   // to bf16
  bool truncates_weights = false;
  std::optional<DType> weight_type{};

  // Every output of the call, in the form that a model gives.
  Tensors compute_outputs(const Call& call) const;
};

}  // namespace lanecheck::test
