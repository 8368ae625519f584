// The special functions that only NVIDIA's GPUs have, and that no kernel here uses.
#pragma once

#include "kernels/device/device.h"

namespace lanecheck::kernels {

enum class NvidiaFunction { sqrt, lg2, sin, cos, tanh, ex2_f16, ex2_bf16, tanh_f16, tanh_bf16 };

#if defined(LANECHECK_EMULATOR)
#define LANECHECK_APPLY_TO_F32(opcode, model) x = model(x)
#define LANECHECK_APPLY_TO_CODE(opcode, model, Format) code = model(Format::kFormat, code)
#else
#define LANECHECK_APPLY_TO_F32(opcode, model) asm(opcode " %0, %0;" : "+f"(x))
#define LANECHECK_APPLY_TO_CODE(opcode, model, Format) asm(opcode " %0, %0;" : "+h"(code))
#endif

// Returns the result's bits, or 0 if the target lacks `function`. A 16-bit one takes the upper half of `x`.
__device__ inline uint32_t evaluate_nvidia_function(NvidiaFunction function, float x) {
  [[maybe_unused]] uint16_t code = __float_as_uint(x) >> 16;
  switch (function) {
#if !defined(__HIP__)
    case NvidiaFunction::sqrt:
      LANECHECK_APPLY_TO_F32("sqrt.approx.ftz.f32", approximate_sqrt);
      return __float_as_uint(x);
    case NvidiaFunction::lg2:
      LANECHECK_APPLY_TO_F32("lg2.approx.ftz.f32", approximate_lg2);
      return __float_as_uint(x);
    case NvidiaFunction::sin:
      LANECHECK_APPLY_TO_F32("sin.approx.ftz.f32", approximate_sin);
      return __float_as_uint(x);
    case NvidiaFunction::cos:
      LANECHECK_APPLY_TO_F32("cos.approx.ftz.f32", approximate_cos);
      return __float_as_uint(x);
    case NvidiaFunction::tanh:
      LANECHECK_APPLY_TO_F32("tanh.approx.f32", approximate_tanh);
      return __float_as_uint(x);
    case NvidiaFunction::ex2_f16:
      LANECHECK_APPLY_TO_CODE("ex2.approx.f16", approximate_ex2_code, F16);
      return code;
    case NvidiaFunction::tanh_f16:
      LANECHECK_APPLY_TO_CODE("tanh.approx.f16", approximate_tanh_code, F16);
      return code;
#endif
#if defined(LANECHECK_EMULATOR) || __CUDA_ARCH__ >= 900
    case NvidiaFunction::ex2_bf16:
      LANECHECK_APPLY_TO_CODE("ex2.approx.ftz.bf16", approximate_ex2_code, BF16);
      return code;
    case NvidiaFunction::tanh_bf16:
      LANECHECK_APPLY_TO_CODE("tanh.approx.bf16", approximate_tanh_code, BF16);
      return code;
#endif
    default:
      return 0;
  }
}

#undef LANECHECK_APPLY_TO_F32
#undef LANECHECK_APPLY_TO_CODE

}  // namespace lanecheck::kernels
