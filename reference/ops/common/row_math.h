#pragma once

#include <cstdint>

// Correctly rounded f32 arithmetic on rows, vectorised, with the same bits on every instruction set.
// A result may overwrite an operand.
namespace lanecheck {

void add_rows(const float* a, const float* b, float* sum, int64_t count);
void subtract_rows(const float* a, const float* b, float* difference, int64_t count);
void multiply_rows(const float* a, const float* b, float* product, int64_t count);
void divide_row(float* x, float divisor, int64_t count);

// x becomes (x·factor)·gain.
void scale_row(float* x, float factor, const float* gain, int64_t count);

// (a, b) becomes (fma(a, c, −(b·s)), fma(b, c, a·s)).
void rotate_pairs(float* a, float* b, const float* c, const float* s, int64_t count);

// The squares of each four adjacent values are added in order, by fma; those sums are added by a butterfly
// from the largest distance down.
float sum_128_squares(const float* x);

// Ignores NaN.
float find_max_magnitude(const float* x, int64_t count);

}  // namespace lanecheck
