#include "reference/ops/paged_attention/oracle/matrix.h"

#include <bit>
#include <cfenv>
#include <limits>

#include "reference/numerics/vector_clones.h"
#include "reference/ops/paged_attention/oracle/vector_math.h"

namespace lanecheck::attention_oracle {
namespace {

// `compute` must do its arithmetic in functions that are not inlined, so that it stays between the two calls.
template <class Compute>
bool stays_in_range(Compute compute) {
  constexpr int kRangeExceptions = FE_OVERFLOW | FE_UNDERFLOW;
  if (std::fetestexcept(kRangeExceptions) != 0) std::feclearexcept(kRangeExceptions);
  compute();
  return std::fetestexcept(kRangeExceptions) == 0;
}

LANECHECK_VECTOR_CLONES void narrow_matrix(const MatrixView& wide, FloatMatrix& narrow) {
  const int64_t column_count = wide.cols();
  for (int64_t row = 0; row < wide.rows(); ++row) {
    const double* input = wide.data() + row * wide.outerStride();
    float* output = narrow.data() + row * column_count;
#pragma omp simd
    for (int64_t column = 0; column < column_count; ++column)
      output[column] = static_cast<float>(input[column]);
  }
}

template <class Values>
StridedMatrix<const typename Values::Scalar> make_strided(const Values& values) {
  return {values.data(), values.rows(), values.cols(), values.outerStride()};
}

void compute_product(const Factor& a, const Factor& b, ProductForm form, Eigen::Ref<Matrix>& result) {
  const StridedMatrix<double> destination{result.data(), result.rows(), result.cols(), result.outerStride()};
  const auto& a_f32 = a.get_f32();
  const auto& b_f32 = b.get_f32();
  if (a_f32 && b_f32) {
    StridedMatrix<const float> product{};
    if (stays_in_range([&] { product = multiply_strided(make_strided(*a_f32), make_strided(*b_f32), form); }))
      return store_product(product, form, destination);
  }
  store_product(multiply_strided(make_strided(a.get_f64()), make_strided(b.get_f64()), form), form,
                destination);
}

// In integers, which vectorise: adding 1 to the exponent field carries into the sign only if it is all ones.
LANECHECK_VECTOR_CLONES bool contains_nonfinite(const double* values, int64_t count) {
  constexpr auto kExponentMask = std::bit_cast<uint64_t>(std::numeric_limits<double>::infinity());
  constexpr auto kExponentUnit = std::bit_cast<uint64_t>(std::numeric_limits<double>::min());
  uint64_t carries = 0;
#pragma omp simd reduction(| : carries)
  for (int64_t i = 0; i < count; ++i)
    carries |= (std::bit_cast<uint64_t>(values[i]) & kExponentMask) + kExponentUnit;
  return carries >> 63 != 0;
}

}  // namespace

void Factor::convert_to_f32() {
  FloatMatrix narrow(f64_.rows(), f64_.cols());
  if (stays_in_range([&] { narrow_matrix(f64_, narrow); })) f32_ = std::move(narrow);
}

Matrix multiply_matrices(const Factor& a, const Factor& b) {
  Matrix result(a.get_f64().rows(), b.get_f64().cols());
  Eigen::Ref<Matrix> destination(result);
  compute_product(a, b, {}, destination);
  return result;
}

Matrix multiply_by_transpose(const Factor& a, const Factor& b) {
  Matrix result(a.get_f64().rows(), b.get_f64().rows());
  multiply_by_transpose(a, b, result);
  return result;
}

void multiply_by_transpose(const Factor& a, const Factor& b, Eigen::Ref<Matrix> result) {
  compute_product(a, b, {.transposes_b = true}, result);
}

void add_product(const Factor& a, const Factor& b, Eigen::Ref<Matrix> sum) {
  compute_product(a, b, {.accumulates = true}, sum);
}

bool has_nonfinite_values(const Matrix& x) { return contains_nonfinite(x.data(), x.size()); }

Matrix zero_nonfinite_values(Matrix x) {
  if (has_nonfinite_values(x)) x = x.isFinite().select(x, 0);
  return x;
}

}  // namespace lanecheck::attention_oracle
