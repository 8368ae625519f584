// HIP's syntax and intrinsics, and AMD's builtins.
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_fp8.h>
#include <hip/hip_runtime.h>

#include <type_traits>

#include "expect.h"

template <int Factor, class T>
__global__ void test_exchanges(T unused) {
  HIP_DYNAMIC_SHARED(int, tile)
  const int lane = __lane_id();
  EXPECT(lane == static_cast<int>(threadIdx.x) % warpSize && unused == 0);
  EXPECT(__shfl_xor(lane, warpSize / 2) == (lane ^ warpSize / 2));
  EXPECT(__builtin_amdgcn_ds_bpermute(4 * (lane + 1), Factor * lane) == Factor * ((lane + 1) % warpSize));
  if (lane % 2 == 1) {
    EXPECT(__popcll(__ballot(1)) == warpSize / 2);
    EXPECT(__builtin_amdgcn_readfirstlane(lane) == 1);
    EXPECT(__shfl(lane, 3) == 3);
  }
  EXPECT(__popcll(__ballot(1)) == warpSize && __all(1) && !__any(0));
  tile[threadIdx.x] = lane;
  __builtin_amdgcn_wave_barrier();
  EXPECT(tile[threadIdx.x ^ 1] == (lane ^ 1));
  PRINT_KERNEL_NAME("exchanges");
}

__global__ void test_fp8_builtins(float one, bool fnuz) {
  const int packed = __builtin_amdgcn_cvt_pk_fp8_f32(one, 1000, 0x1234, true);
  EXPECT(packed == static_cast<int>(fnuz ? 0x80401234 : 0x7f381234));
  EXPECT(__builtin_amdgcn_cvt_f32_fp8(packed, 2) == 1 &&
         __builtin_amdgcn_cvt_pk_f32_fp8(packed, true)[0] == 1);
  EXPECT(__builtin_amdgcn_cvt_pk_bf8_f32(one, -2, 0, false) == (fnuz ? 0xc440 : 0xc03c));
  PRINT_KERNEL_NAME("fp8_builtins");
}

__global__ void test_conversions(float one) {
  EXPECT(__builtin_amdgcn_fmed3f(NAN * one, 240, -240) == -240 &&
         __builtin_amdgcn_fmed3f(300 * one, 240, -240) == 240);
  EXPECT(__bfloat162float(__hip_bfloat16(257 * one)) == 256 &&
         __half2float(__float2half(2049 * one)) == 2048);
  // Unlike CUDA's, these neither saturate nor round to nearest.
  EXPECT(static_cast<signed char>(__half(128 * one)) != 127);
  EXPECT(static_cast<unsigned char>(__hip_bfloat16(256 * one)) != 255);
  EXPECT(__half2int_rn(__half(2.75f * one)) == 2);
  PRINT_KERNEL_NAME("conversions");
}

// HIP compiles only the dialect of the GPU, whereas one emulator build serves every target.
#if defined(LANECHECK_EMULATOR)
template <class Scalar>
constexpr bool kIsAvailable = true;
#else
template <class Scalar>
constexpr bool kIsAvailable = std::is_same_v<Scalar, __hip_fp8_e4m3> ? HIP_FP8_TYPE_OCP : HIP_FP8_TYPE_FNUZ;
#endif

// Prints the codes that each form gives for 1000, which is beyond the range of E4M3.
template <class Scalar, class Pair, class Quad>
__global__ void print_fp8_overflow(float large, __hip_fp8_interpretation_t format) {
  if constexpr (kIsAvailable<Scalar>) {
    const float2 floats = make_float2(large, large);
    const __half2 halves = __float22half2_rn(floats);
    const __hip_bfloat162 bfloats = __float22bfloat162_rn(floats);
    const double2 doubles = make_double2(large, large);
    const Scalar scalar(large);  // first conversion
    printf("scalar %x %x\n", scalar.__x, __hip_cvt_float_to_fp8(large, __HIP_SATFINITE, format));
    printf("pair %x %x %x %x %x %x\n", Pair(floats).__x, Pair(halves).__x, Pair(bfloats).__x,
           __hip_cvt_float2_to_fp8x2(floats, __HIP_SATFINITE, format),
           __hip_cvt_halfraw2_to_fp8x2(halves, __HIP_SATFINITE, format),
           __hip_cvt_bfloat16raw2_to_fp8x2(bfloats, __HIP_SATFINITE, format));
    printf("double_pair %x %x\n", Pair(doubles).__x,
           __hip_cvt_double2_to_fp8x2(doubles, __HIP_SATFINITE, format));
    printf("quad %x\n", Quad(make_float4(large, large, large, large)).__x);
  }
}

static lc_status launch_kernels(const lc_call* call, lc_answer* /*answer*/) {
  const auto stream = static_cast<hipStream_t>(call->stream);
  const char* dialect = getenv("FP8_DIALECT");
  if (dialect == nullptr) {
    hipLaunchKernelGGL(HIP_KERNEL_NAME(test_exchanges<3, int>), dim3(1), dim3(128), 128 * sizeof(int), stream,
                       0);
    test_fp8_builtins<<<1, 1, 0, stream>>>(1, call->device->e4m3 == LC_E4M3FNUZ);
    test_conversions<<<1, 1, 0, stream>>>(1);
  } else if (strcmp(dialect, "fnuz") == 0) {
    print_fp8_overflow<__hip_fp8_e4m3_fnuz, __hip_fp8x2_e4m3_fnuz, __hip_fp8x4_e4m3_fnuz>
        <<<1, 1, 0, stream>>>(1000, __HIP_E4M3_FNUZ);
  } else {
    print_fp8_overflow<__hip_fp8_e4m3, __hip_fp8x2_e4m3, __hip_fp8x4_e4m3>
        <<<1, 1, 0, stream>>>(1000, __HIP_E4M3);
  }
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan_call, launch_kernels)
