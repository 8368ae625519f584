#include <doctest/doctest.h>

#include <cmath>
#include <random>

#include "reference/ops/paged_attention/oracle/matrix.h"
#include "reference/ops/paged_attention/oracle/multiplicities.h"
#include "reference/ops/paged_attention/oracle/vector_math.h"
#include "tests/numerics/support.h"

namespace lanecheck::attention_oracle {
namespace {

Matrix make_random_matrix(int64_t row_count, int64_t column_count, double deviation) {
  std::mt19937 engine(row_count * 1000 + column_count);
  std::normal_distribution<double> normal(0, deviation);
  return Matrix::NullaryExpr(row_count, column_count, [&] { return normal(engine); });
}

// The largest error of an element of `product`, relative to the sum of its terms' magnitudes.
double compute_product_error(const Matrix& a, const Matrix& b, const Matrix& product) {
  double max_error = 0;
  for (int64_t row = 0; row < a.rows(); ++row) {
    for (int64_t column = 0; column < b.cols(); ++column) {
      double sum = 0;
      double magnitude = 0;
      for (int64_t k = 0; k < a.cols(); ++k) {
        sum += a(row, k) * b(k, column);
        magnitude += std::abs(a(row, k) * b(k, column));
      }
      const double error = std::abs(product(row, column) - sum) / magnitude;
      if (!(error <= max_error)) max_error = std::isnan(error) ? INFINITY : error;
    }
  }
  return max_error;
}

TEST_CASE("the oracle's products keep their precision at any shape, and beyond the range of f32") {
  for_each_simd_target([&] {
    for (const auto [row_count, depth, column_count] : {std::array{1, 1, 1}, {11, 64, 129}, {17, 7, 40}}) {
      // With 1e-25 and 1e25, only the terms leave the range. With 1e-50, the factors do too.
      for (const double deviation : {1.0, 1e-25, 1e25, 1e-50}) {
        INFO(row_count, " x ", depth, " x ", column_count, ", deviation ", deviation);
        const Matrix a = make_random_matrix(row_count, depth, deviation);
        const Matrix b = make_random_matrix(depth, column_count, deviation);
        const Matrix b_transposed = b.transpose();
        for (const ProductPrecision precision : {ProductPrecision::f64, ProductPrecision::f32}) {
          const double limit = precision == ProductPrecision::f64 ? 1e-15 : 1e-6;
          Matrix product = multiply_matrices({a, precision}, {b, precision});
          CHECK(compute_product_error(a, b, product) < limit);
          CHECK((multiply_by_transpose({a, precision}, {b_transposed, precision}) == product).all());
          add_product({a, precision}, {b, precision}, product);
          CHECK(compute_product_error(a, b, product / 2) < limit);
        }
      }
    }
  });
}

TEST_CASE("the oracle's exponentials match the standard library's, special values included") {
  const std::vector<double> arguments{0, 1e-300, 1e-9, 0.3, 0.4, 1, 30, 699, 720, 800, 1e300, INFINITY, NAN};
  const auto check_close = [](double actual, double expected) {
    INFO(actual, " for ", expected);
    CHECK((std::isnan(expected)
               ? std::isnan(actual)
               : actual == expected || std::abs(actual - expected) < 1e-15 * expected + 1e-323));
  };
  for_each_simd_target([&] {
    std::vector<double> logits;
    logits.reserve(std::size(arguments));
    for (const double argument : arguments) logits.push_back(-argument);
    CHECK(find_maximum(logits, -1) == 0);
    CHECK(find_maximum(logits, 2) == 2);
    std::vector<double> powers(logits.size());
    exponentiate_differences(logits, 0, powers.data());
    std::vector<double> changes = arguments;
    apply_expm1(changes);
    for (size_t i = 0; i < arguments.size(); ++i) {
      check_close(powers[i], std::exp(-arguments[i]));
      check_close(changes[i], std::expm1(arguments[i]));
    }
  });
}

TEST_CASE(
    "multiplicities equal their definition, with ties, outliers and neighbours at exactly the distance") {
  constexpr double kNear = 0x1p-6;
  constexpr double kWide = 0x1p-2;
  const Eigen::ArrayXd normal = make_random_matrix(1, 500, 1).row(0);
  Eigen::ArrayXd with_outlier = normal;
  with_outlier[3] = 1e30;
  for (const Eigen::ArrayXd& coordinates :
       std::vector<Eigen::ArrayXd>{normal, with_outlier, (normal / kNear).round() * kNear, normal.round(),
                                   0 * normal, normal.head(1)}) {
    const Eigen::ArrayXd multiplicities = compute_multiplicities(coordinates, kNear, kWide);
    double max_error = 0;
    for (int64_t i = 0; i < coordinates.size(); ++i) {
      const auto near_count = static_cast<double>(((coordinates - coordinates[i]).abs() <= kNear).count());
      const auto wide_count = static_cast<double>(((coordinates - coordinates[i]).abs() <= kWide).count());
      const double expected =
          std::max(near_count - 2 * (wide_count - near_count) * kNear / (kWide - kNear), 1.0);
      max_error = std::max(max_error, std::abs(multiplicities[i] - expected));
    }
    CHECK(max_error < 1e-12);
  }
}

}  // namespace
}  // namespace lanecheck::attention_oracle
