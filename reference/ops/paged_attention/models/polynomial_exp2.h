#pragma once

#include <span>

namespace lanecheck {

// Replaces each x below 127.5 by 2^x: the Taylor polynomial of degree 7 about the nearest integer, and 0
// below 2^-126. Vectorised.
void apply_polynomial_exp2(std::span<float> values);

inline float compute_polynomial_exp2(float x) {
  apply_polynomial_exp2({&x, 1});
  return x;
}

}  // namespace lanecheck
