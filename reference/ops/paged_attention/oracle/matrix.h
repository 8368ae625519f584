#pragma once

#include <Eigen/Core>
#include <optional>

namespace lanecheck::attention_oracle {

// Operators act on each element; the matrix products have names.
using Matrix = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using MatrixView = Eigen::Ref<const Matrix>;
using FloatMatrix = Eigen::Array<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Of a matrix product. One in f32 takes half the time, and is repeated in f64 if anything in it overflows or
// underflows, so each term always has a small relative error.
enum class ProductPrecision { f64, f32 };

// A factor of matrix products. A product runs in f32 only if both factors allow it.
class Factor {
 public:
  // A matrix must outlive its factor. An expression is evaluated.
  template <class Derived>
  Factor(const Eigen::DenseBase<Derived>& values, ProductPrecision precision = ProductPrecision::f64)
      : f64_(values.derived()) {
    if (precision == ProductPrecision::f32) convert_to_f32();
  }
  Factor(const Factor&) = delete;

  const MatrixView& get_f64() const { return f64_; }
  const std::optional<FloatMatrix>& get_f32() const { return f32_; }

 private:
  void convert_to_f32();

  MatrixView f64_;
  std::optional<FloatMatrix> f32_;
};

Matrix multiply_matrices(const Factor& a, const Factor& b);
Matrix multiply_by_transpose(const Factor& a, const Factor& b);
void multiply_by_transpose(const Factor& a, const Factor& b, Eigen::Ref<Matrix> result);
// sum += a·b
void add_product(const Factor& a, const Factor& b, Eigen::Ref<Matrix> sum);

bool has_nonfinite_values(const Matrix& x);
// With zero in place of each NaN and infinity.
Matrix zero_nonfinite_values(Matrix x);

}  // namespace lanecheck::attention_oracle
