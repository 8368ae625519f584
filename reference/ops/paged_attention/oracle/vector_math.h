#pragma once

#include <cstdint>
#include <span>

// The oracle's inner loops, under the host's best instruction set. Eigen has only the baseline's.
namespace lanecheck::attention_oracle {

template <class T>
struct StridedMatrix {
  T* data;
  int64_t row_count;
  int64_t column_count;
  int64_t row_stride;
};

struct ProductForm {
  bool transposes_b = false;
  bool accumulates = false;  // adds the product to the destination
};

// Each element is a chain of FMAs in order, so it has the same bits on every instruction set. The result is
// valid until the thread's next call.
StridedMatrix<const float> multiply_strided(StridedMatrix<const float> a, StridedMatrix<const float> b,
                                            ProductForm form);
StridedMatrix<const double> multiply_strided(StridedMatrix<const double> a, StridedMatrix<const double> b,
                                             ProductForm form);

void store_product(StridedMatrix<const float> product, ProductForm form, StridedMatrix<double> destination);
void store_product(StridedMatrix<const double> product, ProductForm form, StridedMatrix<double> destination);

// The largest of `values` and `initial`. Ignores NaN in `values`.
double find_maximum(std::span<const double> values, double initial);
// Writes e^(x − maximum) for each x, none of which may exceed `maximum`.
void exponentiate_differences(std::span<const double> values, double maximum, double* powers);
// Each x becomes e^x − 1, for x ≥ 0 or NaN. It is infinite above x = 700.
void apply_expm1(std::span<double> values);

}  // namespace lanecheck::attention_oracle
