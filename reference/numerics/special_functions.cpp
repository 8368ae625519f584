#include "reference/numerics/special_functions.h"

#include "reference/numerics/special_function_unit.h"

namespace lanecheck {

namespace {

using namespace special_function_unit;

// The two lowest bits of an offset are in no partial product that the squarer keeps.
using SquareTable = std::array<uint16_t, 1 << (kOffsetBits - 2)>;

[[gnu::noinline]] SquareTable tabulate_squares() {
  SquareTable squares;
  for (int32_t index = 0; index < std::ssize(squares); ++index)
    squares[index] = compute_truncated_square(index << 2);
  return squares;
}

// Faster for one value at a time, which matters for the attention models' ex2.
inline int32_t look_up_truncated_square(int32_t offset) {
  static const SquareTable squares = tabulate_squares();
  return squares[offset >> 2];
}

double keep_upper_word(double x) { return std::bit_cast<double>(std::bit_cast<uint64_t>(x) >> 32 << 32); }

// For a function with f(4x) = f(x) * 2^slope, which the unit evaluates as in f32 but with a wider exponent.
double evaluate_upper_word(float (*function)(float), int slope, double wide_input) {
  const double x = keep_upper_word(wide_input);
  if (std::fpclassify(x) == FP_SUBNORMAL) return std::copysign(kInfinity, x);
  const int exponent_pairs = std::isnormal(x) ? std::ilogb(x) >> 1 : 0;
  const double result = std::ldexp(double{function(static_cast<float>(std::ldexp(x, -2 * exponent_pairs)))},
                                   slope * exponent_pairs);
  if (std::isnan(result)) return keep_upper_word(std::bit_cast<double>(std::numeric_limits<int64_t>::max()));
  return std::fpclassify(result) == FP_SUBNORMAL ? std::copysign(0.0, result) : keep_upper_word(result);
}

}  // namespace

float approximate_ex2(float x) { return evaluate_ex2<look_up_truncated_square>(x); }
float approximate_rcp(float x) { return evaluate_rcp(x); }
float approximate_rsqrt(float x) { return evaluate_rsqrt(x); }

float approximate_sqrt(float x) {
  if (is_below_normal(x)) return std::copysign(0.0F, x);
  if (!(x > 0)) return kNan;
  if (x == kInfinity) return x;
  return pack_float(evaluate_quadratic(kSqrtSegments.data(), get_root_argument(x)) >> 17,
                    get_exponent(x) >> 1);
}

float approximate_lg2(float x) {
  if (is_below_normal(x)) return -kInfinity;
  if (!(x > 0)) return kNan;
  if (x == kInfinity) return x;
  if (x == 1) return 0;
  // With 36 fraction bits. The unit negates in one's complement.
  const int64_t fixed =
      (evaluate_quadratic(kLg2Segments.data(), get_fraction(x), 2) >> 2) + (int64_t{get_exponent(x)} << 36);
  return fixed < 0 ? truncate_to_f32(~fixed) * -0x1p-36F : truncate_to_f32(fixed) * 0x1p-36F;
}

float approximate_sin(float x) { return evaluate_sin(x); }
float approximate_cos(float x) { return evaluate_cos(x); }
float approximate_tanh(float x) { return evaluate_tanh(x); }

float approximate_ex2_with_subnormals(float x) { return evaluate_ex2_with_subnormals(x); }
float approximate_rsqrt_with_subnormals(float x) { return evaluate_rsqrt_with_subnormals(x); }

float approximate_sqrt_with_subnormals(float x) {
  if (!is_below_normal(x)) return approximate_sqrt(x);
  return x < 0 ? kNan : approximate_sqrt(x * kSubnormalScale) * 0x1p-12F;
}

float approximate_lg2_with_subnormals(float x) {
  if (!is_below_normal(x)) return approximate_lg2(x);
  return x < 0 ? kNan : approximate_lg2(x * kSubnormalScale) - 24;
}

uint32_t approximate_ex2_code(FloatFormat format, uint32_t code) {
  const float result = evaluate_ex2(widen_code(format, code));
  // Unlike a conversion toward zero, the unit overflows to infinity.
  if (get_exponent(result) > format.bias && !std::isnan(result)) return format.get_exponent_mask();
  return round_to_code(format, result, Overflow::ieee, Rounding::toward_zero);
}

uint32_t approximate_tanh_code(FloatFormat format, uint32_t code) {
  return round_to_code(format, approximate_tanh(widen_code(format, code)), Overflow::ieee,
                       Rounding::toward_zero);
}

double approximate_rcp_f64(double x) { return evaluate_upper_word(approximate_rcp, -2, x); }
double approximate_rsqrt_f64(double x) { return evaluate_upper_word(approximate_rsqrt, -1, x); }

}  // namespace lanecheck
