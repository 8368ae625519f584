#include "reference/numerics/rounded_arithmetic.h"

#include <array>
#include <cfenv>

namespace lanecheck {
namespace {

// The volatile accesses keep the operation between the two changes of mode.
template <class Operation>
double evaluate_in_mode(Rounding rounding, Operation operation, double a, double b = 0, double c = 0) {
  if (rounding == Rounding::nearest_even) return operation(a, b, c);
  constexpr std::array kHostModes{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  const volatile double operands[] = {a, b, c};
  std::fesetround(kHostModes.at(static_cast<size_t>(rounding)));
  const volatile double result = operation(operands[0], operands[1], operands[2]);
  std::fesetround(FE_TONEAREST);
  return result;
}

}  // namespace

double multiply_f64(double a, double b, Rounding rounding) {
  return evaluate_in_mode(rounding, [](double x, double y, double) { return x * y; }, a, b);
}

double multiply_add_f64(double a, double b, double c, Rounding rounding) {
  return evaluate_in_mode(rounding, [](double x, double y, double z) { return std::fma(x, y, z); }, a, b, c);
}

double divide_f64(double a, double b, Rounding rounding) {
  return evaluate_in_mode(rounding, [](double x, double y, double) { return x / y; }, a, b);
}

double compute_sqrt_f64(double a, Rounding rounding) {
  return evaluate_in_mode(rounding, [](double x, double, double) { return std::sqrt(x); }, a);
}

}  // namespace lanecheck
