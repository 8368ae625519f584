// Floating-point arithmetic and conversions under the wave's mode. The usual modes get a vectorised handler,
// and everything else one scalar handler that computes in f64.
#pragma once

#include <optional>

#include "reference/emulator/amdgcn/vector/lowering.h"
#include "reference/numerics/rounded_arithmetic.h"

namespace lanecheck::emulator::amdgcn {

// An integer result is truncated and saturated, and NaN gives 0.
enum class NumberType : uint8_t { f16, f16x2, bf16, f32, f64, i16, u16, i32, u32 };

OperandType get_operand_type(NumberType type);

// Its result is correctly rounded if the type is f64. Otherwise it is exact, or rounded to odd.
using ElementFunction = double (*)(double a, double b, double c, Rounding rounding);

// Either may be null. They serve the operation's own rounding, or else nearest even.
struct NumberHandlers {
  Handler plain = nullptr;
  Handler flushing = nullptr;  // It flushes f32 subnormals, in sources and in the result.
};

struct NumberOperation {
  NumberType result_type;
  std::vector<NumberType> source_types;
  FloatOperation operation;
  ElementFunction function;
  NumberHandlers handlers{};
  std::optional<Rounding> rounding{};  // If it ignores the mode's.
  bool always_flushes = false;
  bool negates_second_source = false;

  // Lowers a statement whose operands are the operation's, in their order.
  void operator()(Decoder& decoder) const;
  // Takes clamp, mul and div if `is_final`.
  void emit_operation(Decoder& decoder, Register destination, const std::vector<Register>& sources,
                      bool is_final = true) const;
  Register emit_intermediate(Decoder& decoder, const std::vector<Register>& sources) const;
};

// Between any two types.
NumberOperation make_conversion(NumberType to, NumberType from);

template <class T>
T flush_if_f32(T value) {
  if constexpr (std::is_same_v<T, float>) value = flush_subnormal(value);
  return value;
}

template <class Function, class Result, class... Parameters>
Handler vectorise_flushing(Result (* /*signature*/)(Parameters...)) {
  return vectorise([](Parameters... values) { return flush_if_f32(Function{}(flush_if_f32(values)...)); });
}

// `Function` is as for vectorise.
template <class Function>
NumberHandlers vectorise_f32(Function function) {
  return {vectorise(function), vectorise_flushing<Function>(+function)};
}

template <class Function, class... Parameters>
Handler vectorise_halves(float (* /*signature*/)(Parameters...)) {
  return vectorise([](std::conditional_t<true, F16Pair, Parameters>... pairs) {
    return F16Pair{Function{}(pairs.low...), Function{}(pairs.high...)};
  });
}

// Applies a function of floats to both halves of its registers, so it serves f16 and f16x2.
template <class Function>
NumberHandlers vectorise_f16(Function function) {
  return {vectorise_halves<Function>(+function)};
}

}  // namespace lanecheck::emulator::amdgcn
