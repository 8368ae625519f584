#pragma once

#include <atomic>

#include "reference/tensor/tensor.h"

namespace lanecheck {

// The output of an attention model, which may be compared with a kernel's as it is stored. Thread-safe.
class ModelOutput {
 public:
  // `tensor` is (tokens, q_heads, D). `observed` has as many elements, or is null.
  ModelOutput(Tensor tensor, const Tensor* observed) : tensor_(std::move(tensor)), observed_(observed) {}

  // Narrows the D values of one head of one token, at row token·q_heads + head.
  void store_row(int64_t row, const float* values);

  // Whether a stored element differs from the observed one. The model need not compute the other rows then.
  bool has_difference() const { return has_difference_; }

 private:
  Tensor tensor_;
  const Tensor* observed_;
  std::atomic<bool> has_difference_ = false;
};

}  // namespace lanecheck
