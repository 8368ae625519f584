#pragma once

#include "golden/inputs/random.h"
#include "reference/tensor/tensor.h"

// Input values. They use integers and correctly rounded operations only, so no libm, thread count or
// instruction set changes them.
namespace lanecheck {

// Close to normal. Quantised types saturate. Only the resident elements are filled.
void fill_normal(const Tensor& tensor, const Random& random, float deviation = 1, float mean = 0);
Tensor make_normal_tensor(const Random& random, DType dtype, Shape shape, float deviation = 1,
                          float mean = 0);

// Every code equally likely, NaN and infinity among them: the poison for memory that must stay untouched.
void fill_random_bits(const Tensor& tensor, const Random& random);

// Distinct moderate values for any 3,571 consecutive elements of a 16-bit tensor. `tag` shifts the sequence.
Tensor make_coordinate_tensor(DType dtype, Shape shape, int tag);

// Replaces about one element in `mean_spacing` by a zero, a subnormal, an extreme, an infinity, a NaN, or a
// value at some FP8 format's limit.
void insert_special_values(const Tensor& tensor, Random& random, int mean_spacing);

// Fills a 16-bit tensor with values whose quotients by `scale` are the codes of `fp8`, the midpoints between
// them, and the neighbours of those midpoints.
void fill_fp8_edges(const Tensor& tensor, Random& random, DType fp8, float scale);

void fill_with_nan(const Tensor& tensor, Range elements);

// f32 values that are uniform from 0.5 to 1.5 times `mean`.
Tensor make_random_scales(Random random, Shape shape, float mean);

// Cosines and sines of random angles, (rows, pairs) each. Row 0 is the identity.
struct Angles {
  std::vector<float> cos;
  std::vector<float> sin;
};
Angles make_random_angles(Random random, int64_t row_count, int64_t pair_count);

}  // namespace lanecheck
