// AMD's matrix rules, division sequence and special functions. Expected values are derived from the rules in
// docs/numerics.md, or come from the host's IEEE arithmetic.
#include <doctest/doctest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "reference/numerics/amd_arithmetic.h"
#include "reference/numerics/amd_matrix_unit.h"
#include "reference/numerics/convert.h"
#include "tests/numerics/support.h"

namespace lanecheck {
namespace {

using enum AmdMatrixRule;
using Factors = std::vector<float>;

constexpr float kFloatInfinity = std::numeric_limits<float>::infinity();

// c plus the sum of `terms`, each as a product with 1.
float add_terms(AmdMatrixRule rule, DType type, const Factors& terms, float c,
                DType accumulator = DType::f32) {
  return compute_amd_dot_product({rule, type, type, accumulator}, terms, Factors(terms.size(), 1), c);
}

TEST_CASE("CDNA3 truncates products toward zero and floors the accumulator") {
  CHECK(add_terms(cdna3, DType::bf16, {1, -1, 0x1p-24F}, 0) == 0x1p-24F);
  CHECK(add_terms(cdna3, DType::bf16, {1, -1, -0x1p-25F}, 0) == 0);
  CHECK(add_terms(cdna3, DType::bf16, {1, -1}, 0x1p-40F) == 0);
  CHECK(add_terms(cdna3, DType::bf16, {1, -1}, -0x1p-40F) == -0x1p-24F);
  // The ninth product is in the second step, and the fifth with xf32.
  CHECK(add_terms(cdna3, DType::bf16, {1, -1, 0, 0, 0, 0, 0, 0, 0x1p-30F}, 0) == 0x1p-30F);
  CHECK(add_terms(cdna3, DType::bf16, {1, -1, 0, 0, 0x1p-30F}, 0) == 0);
  CHECK(add_terms(cdna3, DType::f32, {1, -1, 0, 0, 0x1p-30F}, 0) == 0x1p-30F);
  CHECK(add_terms(cdna3, DType::f32, {1 + 0x1p-10F + 0x1p-11F}, 0) == 1 + 0x1p-10F);
  // Bit 31 below the leading one breaks a tie, and bit 32 does not.
  CHECK(add_terms(cdna3, DType::bf16, {0x1p-24F, 0x1p-31F}, 1) == 1 + 0x1p-23F);
  CHECK(add_terms(cdna3, DType::bf16, {0x1p-24F, 0x1p-32F}, 1) == 1);
  const Factors large{0x1p64F, -0x1p64F};
  CHECK(
      std::isnan(compute_amd_dot_product({cdna3, DType::bf16, DType::bf16}, large, Factors(2, 0x1p64F), 0)));
}

TEST_CASE("CDNA3 sums even and odd FP8 products separately, and drops a small accumulator") {
  const AmdMatrixForm form{cdna3, DType::e5m2fnuz, DType::e5m2fnuz};
  const Factors b{0x1p10F, 0x1p-10F, 0x1p10F, 0, 0x1p-10F};
  CHECK(compute_amd_dot_product(form, Factors{1, -0x1p-10F, -1, 0, 0}, b, 0) == -0x1p-14F);
  CHECK(compute_amd_dot_product(form, Factors{1, 0, -1, 0, -0x1p-10F}, b, 0) == 0);
  CHECK(add_terms(cdna3, DType::e4m3fnuz, {1, -1}, -0x1p-25F) == -0x1p-24F);
  CHECK(add_terms(cdna3, DType::e4m3fnuz, {1, -1}, -0x1p-26F) == 0);
}

TEST_CASE("RDNA3 negates in one's complement and flushes f32 subnormals") {
  CHECK(add_terms(rdna3, DType::f16, {2, 2}, 1) == 5);
  CHECK(add_terms(rdna3, DType::f16, {2, -2}, 0) == -0x1p-23F);
  CHECK(add_terms(rdna3, DType::f16, {2, -2}, -0.0F) == 0x1p-23F);
  CHECK(add_terms(rdna3, DType::f16, {1, -0.0F}, 0) == 1 - 0x1p-24F);
  CHECK(get_bits(add_terms(rdna3, DType::bf16, {0x1p-127F, 0}, 0x1p-127F)) == 0);
}

TEST_CASE("RDNA4 floors products in pairs and keeps subnormals") {
  CHECK(add_terms(rdna4, DType::bf16, {1, -0x1p-40F}, -1) == -0x1p-24F);
  CHECK(add_terms(rdna4, DType::bf16, {1, 0x1p-25F, 0, 0x1p-25F}, -1) == 0);
  CHECK(add_terms(rdna4, DType::bf16, {1, 0, 0x1p-25F, 0x1p-25F}, -1) == 0x1p-24F);
  CHECK(add_terms(rdna4, DType::bf16, {1, -1}, -0x1p-40F) == 0);
  CHECK(add_terms(rdna4, DType::bf16, {0x1p-127F, 0}, 0x1p-149F) == 0x1p-127F + 0x1p-149F);
}

TEST_CASE("RDNA rounds an f16 accumulator to nearest and truncates a bf16 accumulator") {
  for (const AmdMatrixRule rule : {rdna3, rdna4}) {
    CHECK(add_terms(rule, DType::f16, {0x1p-11F, 0x1p-12F}, 1, DType::f16) == 1 + 0x1p-10F);
    CHECK(add_terms(rule, DType::bf16, {0x1p-8F, 0x1p-9F}, 1, DType::bf16) == 1);
    CHECK(add_terms(rule, DType::f16, {60000, 60000}, 0, DType::f16) == kFloatInfinity);
  }
}

TEST_CASE("the vectorised functions equal compute_amd_dot_product over the whole range") {
  struct Shape {
    AmdMatrixForm form;
    size_t width;
    size_t depth;
  };
  using enum DType;
  const std::vector<Shape> shapes{
      {{cdna3, f16, f16}, 16, 16},           {{cdna3, bf16, bf16}, 32, 8},
      {{cdna3, bf16, bf16}, 4, 4},           {{cdna3, f32, f32}, 16, 8},
      {{cdna3, e4m3fnuz, e5m2fnuz}, 16, 32}, {{rdna3, f16, f16}, 16, 16},
      {{rdna3, bf16, bf16}, 16, 16},         {{rdna4, f16, f16}, 16, 16},
      {{rdna4, bf16, bf16}, 16, 16},         {{rdna4, e5m2, e4m3fn}, 16, 16},
      {{fma_chain, f32, f32}, 32, 2},        {{single_rounding, bf16, bf16}, 16, 32}};
  std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
  // With exponents up to `range`, and a zero or a non-finite value now and then.
  const auto generate_values = [&](DType type, size_t count, int range, uint32_t special_period) {
    Factors values(count);
    for (float& value : values) {
      const double number = std::ldexp(std::normal_distribution<>()(generator),
                                       std::uniform_int_distribution(-range, range)(generator));
      value =
          static_cast<float>(round_to(type, generator() % 8 == 0 ? number * 0 : number, Overflow::saturate));
      if (generator() % special_period == 0)
        value = widen_bits(type, narrow_bits(type, value * kFloatInfinity));
    }
    return values;
  };
  for (const auto& [form, width, depth] : shapes) {
    for (const int range : {0, 3, 12, 28, 31, 70, 140}) {
      const uint32_t special_period = range % 2 == 0 ? UINT32_MAX : 200;
      Factors a = generate_values(form.a_type, width * depth, range, special_period);
      Factors b = generate_values(form.b_type, width * depth, range, special_period);
      Factors c = generate_values(f32, width * width, range * 5 / 2, special_period);
      // Padding: signed zeros in row 1 of a and in the last columns of b, beside powers of two in c.
      for (size_t i = 0; i < width * depth && range <= 3; ++i) {
        if (i / depth == 1) a[i] *= 0;
        if (i % width >= width / 2) b[i] *= 0;
        if (i % 3 == 0) c[i % c.size()] = std::copysign(4.0F, c[i % c.size()]);
      }
      Factors d = c;
      accumulate_amd_matrix(form, width, width, depth, a.data(), b.data(), d.data());
      size_t mismatch_count = 0;
      for (size_t i = 0; i < d.size(); ++i) {
        Factors column(depth);
        for (size_t k = 0; k < depth; ++k) column[k] = b[k * width + i % width];
        const float expected = compute_amd_dot_product(form, {&a[i / width * depth], depth}, column, c[i]);
        mismatch_count += get_bits(d[i]) != get_bits(expected) ? 1 : 0;
      }
      if (depth == 16 && form.rule != cdna3) {
        const size_t k = 4 / get_element_bytes(form.a_type);
        for (const DType accumulator : {f32, bf16}) {
          const AmdMatrixForm dot_form{form.rule, form.a_type, form.b_type, accumulator};
          d = c;
          accumulate_amd_dot_products(dot_form, k, a.data(), b.data(), d.data());
          for (size_t i = 0; i < kAmdDotLaneCount; ++i) {
            const float expected = compute_amd_dot_product(dot_form, {&a[i * k], k}, {&b[i * k], k}, c[i]);
            mismatch_count += get_bits(d[i]) != get_bits(expected) ? 1 : 0;
          }
        }
      }
      INFO("rule ", form.rule, ", ", get_name(form.a_type), ", exponent range ", range);
      CHECK(mismatch_count == 0);
    }
  }
}

// The sequence that LLVM emits for a correctly rounded f32 division, with an error in the reciprocal.
float run_division_sequence(float dividend, float divisor, int reciprocal_error_ulps) {
  using namespace amd_arithmetic;
  const float d = scale_division_operand(divisor, divisor, dividend);
  const float n = scale_division_operand(dividend, divisor, dividend);
  float reciprocal = flush_subnormal(1 / flush_subnormal(d));
  if (std::isnormal(reciprocal))
    reciprocal = std::bit_cast<float>(get_bits(reciprocal) + reciprocal_error_ulps);
  reciprocal = std::fma(std::fma(-d, reciprocal, 1.0F), reciprocal, reciprocal);
  float quotient = n * reciprocal;
  quotient = std::fma(std::fma(-d, quotient, n), reciprocal, quotient);
  const double sum =
      add_rounding_to_odd(double{std::fma(-d, quotient, n)} * reciprocal, quotient, Rounding::nearest_even);
  const double scale = is_quotient_scaled(divisor, dividend) ? get_quotient_scale(quotient) : 1;
  return fix_up_quotient(static_cast<float>(sum * scale), divisor, dividend);
}

TEST_CASE("the division sequence gives the IEEE quotient whatever the last bit of the reciprocal") {
  std::mt19937 generator(2);  // NOLINT(bugprone-random-generator-seed)
  size_t mismatch_count = 0;
  for (uint32_t fields = 0; fields < 1 << 16; ++fields) {
    for (const int error : {-1, 0, 0, 1}) {
      const auto generate_operand = [&](uint32_t field) {
        return std::bit_cast<float>(static_cast<uint32_t>(
            field << 23 | (generator() & (generator() % 4 == 0 ? 0x80000000 : 0x807fffff))));
      };
      const float dividend = generate_operand(fields >> 8);
      const float divisor = generate_operand(fields & 0xff);
      const float expected = dividend / divisor;
      const float actual = run_division_sequence(dividend, divisor, error);
      mismatch_count +=
          (std::isnan(expected) ? std::isnan(actual) : get_bits(actual) == get_bits(expected)) ? 0 : 1;
    }
  }
  CHECK(mismatch_count == 0);
}

TEST_CASE("AMD's exp2, sine and cosine are accurate beyond f32") {
  using namespace amd_arithmetic;
  for (int step = -15000; step < 13000; step += 7) {
    const double x = step / 100.0;
    REQUIRE(std::abs(compute_exp2(x) / std::exp2(x) - 1) < 0x1p-40);
    REQUIRE(std::abs(compute_sine_of_turns(x) - std::sin(2 * std::numbers::pi * x)) < 0x1p-40);
    REQUIRE(std::abs(compute_cosine_of_turns(x) - std::cos(2 * std::numbers::pi * x)) < 0x1p-40);
  }
  CHECK(compute_exp2(-3) == 0.125);
  CHECK(static_cast<float>(compute_exp2(-kFloatInfinity)) == 0);
  CHECK(static_cast<float>(compute_exp2(kFloatInfinity)) == kFloatInfinity);
  CHECK(compute_sine_of_turns(-2.5) == 0);
  CHECK(compute_cosine_of_turns(0x1p100) == 1);
  CHECK(std::isnan(compute_sine_of_turns(kFloatInfinity)));
}

}  // namespace
}  // namespace lanecheck
