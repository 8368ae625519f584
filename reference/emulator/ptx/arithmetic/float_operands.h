// How NVIDIA's instructions read floating-point operands and finish their results.
#pragma once

#include <array>

#include "reference/emulator/engine/lane_functions.h"
#include "reference/emulator/ptx/arithmetic/lanewise.h"
#include "reference/numerics/rounded_arithmetic.h"

namespace lanecheck::emulator::ptx::arithmetic {

inline constexpr float kCanonicalNan = std::bit_cast<float>(kF32Format.get_nan_code());

struct ResultMode {
  Rounding rounding = Rounding::nearest_even;
  bool flushes = false;    // .ftz
  bool saturates = false;  // .sat
  bool has_relu = false;
  Overflow overflow = Overflow::ieee;

  bool is_unclamped() const { return !saturates && !has_relu && overflow == Overflow::ieee; }
  bool is_nearest_unclamped() const { return rounding == Rounding::nearest_even && is_unclamped(); }
};

// A floating-point type at run time, for scalar handlers. They compute in f64.
struct FloatType {
  explicit FloatType(Type type);

  double read_element(uint64_t word, int index, bool flushes = false) const;
  // `value` must be exact, or rounded to odd.
  uint64_t encode_element(double value, const ResultMode& mode) const;

  bool is_f64;
  FloatFormat format;  // Unless is_f64.
  int element_count;
  int element_bits;
};

using ElementFunction = std::function<double(double a, double b, double c)>;

// Applies `function` to each element of up to three sources of `type`. An f64 NaN always lowers the evidence;
// see nan_check.h.
bool emit_float_function(Decoder& decoder, const Operands& operands, Type type, const ResultMode& mode,
                         ElementFunction function, bool checks_narrow_nan = false);

// Unlike the narrower formats, f64 keeps payloads: a NaN `result` becomes the first NaN of `operands`,
// quieted.
double propagate_f64_nan(double result, std::initializer_list<double> operands);

Type take_float_type(Decoder& decoder);
// Takes .rn, .rz, .rm or .rp.
std::optional<Rounding> take_rounding(Decoder& decoder);
// Takes .ftz, which does not apply to f64 and bf16.
bool take_flush(Decoder& decoder, Type type);

// The rest is for vectorised functions.

inline float canonicalise_nan(float value) { return std::isnan(value) ? kCanonicalNan : value; }

// f32 operands and results, with or without .ftz.
template <bool Flushes>
struct F32Access {
  static float read(float value) { return Flushes ? flush_subnormal(value) : value; }
  // For a result that is exact if it is subnormal.
  static float finish(float value) { return canonicalise_nan(read(value)); }
  static float finish(float value, float doubled) {
    return canonicalise_nan(Flushes ? flush_tiny_result(value, doubled) : value);
  }
};

template <class Function>
Handler visit_flush_mode(bool flushes, Function function) {
  return flushes ? function(F32Access<true>{}) : function(F32Access<false>{});
}

Handler get_f32_product_handler(bool flushes);

}  // namespace lanecheck::emulator::ptx::arithmetic
