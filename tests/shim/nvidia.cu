// CUDA's syntax and intrinsics. Its output is the same on a GPU and in the emulator.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <stdlib.h>

#include "launches.cuh"

#if defined(__clang__) && defined(__CUDA__)
// NOLINTNEXTLINE(bugprone-reserved-identifier): clang-tidy's CUDA headers lack it.
__device__ float __tanhf(float x);
#endif

constexpr unsigned kFullMask = 0xffffffff;

__constant__ int kPrimes[] = {2, 3, 5};

__global__ void test_collectives(int* counters) {
  const int lane = threadIdx.x % 32;
  EXPECT(__all_sync(kFullMask, lane < 32) && !__all_sync(kFullMask, lane < 31));
  EXPECT(__any_sync(kFullMask, lane == 7) && !__any_sync(kFullMask, lane == 32));
  EXPECT(__reduce_add_sync(kFullMask, lane - 20) == 496 - 640);
  EXPECT(__reduce_max_sync(kFullMask, lane) == 31 && __reduce_min_sync(kFullMask, lane - 1) == -1);
  EXPECT(__syncthreads_count(lane < 3) == 6);
  EXPECT(__syncthreads_or(threadIdx.x == 63) && !__syncthreads_and(threadIdx.x != 63));
  EXPECT(__half2float(__shfl_xor_sync(kFullMask, __int2half_rn(lane), 1)) == (lane ^ 1));
  EXPECT(__shfl_down_sync(kFullMask, 0.5 * lane, 1) == 0.5 * min(lane + 1, 31));

  atomicAdd(counters, kPrimes[2]);
  atomicMax(counters + 1, lane);
  atomicOr(counters + 2, 1 << lane);
  atomicCAS(counters + 3, 0, 9);
  atomicInc(reinterpret_cast<unsigned*>(counters + 4), 9);
  __syncthreads();
  EXPECT(counters[0] == 320 && counters[1] == 31 && counters[2] == -1 && counters[3] == 9 &&
         counters[4] == 4);
  PRINT_KERNEL_NAME("collectives");
}

// `one` is a run-time 1.0, which prevents constant folding.
__global__ void test_conversions(float one) {
  EXPECT(__half_as_ushort(__float2half(65520 * one)) == 0x7c00);
  EXPECT(__half_as_ushort(__float2half_rz(65520 * one)) == 0x7bff);
  EXPECT(__bfloat16_as_ushort(__float2bfloat16(1.01171875f * one)) == 0x3f82);
  EXPECT(__bfloat16_as_ushort(__float2bfloat16_rz(1.01171875f * one)) == 0x3f81);
  // The product is a tie, which only the tiny addend breaks.
  const __nv_bfloat16 tiny = __float2bfloat16(0x1p-100f * one);
  EXPECT(__bfloat162float(__hfma(__float2bfloat16(1.5f), __float2bfloat16(1.0234375f), tiny)) == 1.5390625f);
  const __half2 pair = __floats2half2_rn(one, 2048);
  const float2 sum = __half22float2(__hadd2(pair, __lowhigh2highlow(pair)) * __float2half2_rn(2));
  EXPECT(sum.x == 4096 && sum.y == 4096 && __hlt(pair.x, pair.y) && pair.x < pair.y);

  EXPECT(__nv_fp8_e4m3(1000 * one).__x == 0x7e && float(__nv_fp8_e5m2(-5 * one)) == -5);
  EXPECT(__nv_cvt_float_to_fp8(1000 * one, __NV_NOSAT, __NV_E4M3) == 0x7f);
  EXPECT(__nv_cvt_float2_to_fp8x2(make_float2(one, -INFINITY), __NV_SATFINITE, __NV_E5M2) == 0xfb3c);
  EXPECT(__nv_cvt_halfraw2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3) == 0x7e38);
  EXPECT(__nv_fp8x2_e4m3(pair).__x == 0x7e38 && __nv_fp8x2_e4m3(make_double2(one, 1000)).__x == 0x7e38);
  EXPECT(__nv_cvt_fp8x2_to_halfraw2(0x7e38, __NV_E4M3).y == 0x5f00);
  // In C++20, nvcc 13.0 takes float4(x) for aggregate initialisation.
  EXPECT(__nv_fp8x4_e4m3(make_float4(one, 2, 3, 17)).operator float4().w == 16);
  EXPECT(__float2int_rn(2.5f * one) == 2 && __float2int_rn(1e20f * one) == INT32_MAX);
  EXPECT(!signbit(std::fmaxf(-0.0f * one, 0)) && !signbit(::fmaxf(0, -0.0f * one)));
  EXPECT(std::fminf(one, NAN) == 1 && ::fminf(NAN, one) == 1);
  EXPECT(alignof(uchar4) == 4 && alignof(double2) == 16 && sizeof(float3) == 12 && alignof(__half2) == 4);
  PRINT_KERNEL_NAME("conversions");
}

// The conversions saturate, and round toward zero unless their name says otherwise.
template <class Half>
__device__ __noinline__ void check_integer_conversions(float one) {
  const Half above = 40960 * one, below = -40960 * one, infinity = INFINITY * one, nan = NAN * one;
  EXPECT(static_cast<signed char>(Half(128 * one)) == 127 && static_cast<signed char>(below) == -128);
  EXPECT(static_cast<unsigned char>(above) == 255 && static_cast<unsigned char>(below) == 0);
  EXPECT(static_cast<short>(above) == 32767 && static_cast<short>(below) == -32768);
  EXPECT(static_cast<unsigned short>(above) == 40960 && static_cast<unsigned short>(infinity) == 65535);
  EXPECT(static_cast<int>(infinity) == INT32_MAX && static_cast<int>(Half(-2.75f * one)) == -2);
  EXPECT(static_cast<unsigned>(infinity) == UINT32_MAX && static_cast<unsigned>(below) == 0);
  EXPECT(static_cast<long long>(infinity) == INT64_MAX && static_cast<unsigned long long>(below) == 0);
  EXPECT(static_cast<signed char>(nan) == 0 && static_cast<int>(nan) == 0 && static_cast<bool>(nan));
  EXPECT(static_cast<long long>(nan) == INT64_MIN && static_cast<unsigned long long>(nan) == 1ULL << 63);
  EXPECT(below < above && above != below && !(nan >= nan));
}

__global__ void test_integer_conversions(float one) {
  check_integer_conversions<__half>(one);
  check_integer_conversions<__nv_bfloat16>(one);
  const __half value = -2.5f * one;
  EXPECT(__half2int_rn(value) == -2 && __half2short_rd(value) == -3 && __half2ll_ru(value) == -2);
  EXPECT(__half2uint_rn(-value) == 2 && __half2ushort_ru(-value) == 3 && __half2uchar_rz(value) == 0);
  // A tie in bf16 that only the lowest bit breaks, which a conversion through double would lose.
  EXPECT(__bfloat162float(__ll2bfloat16_rn((257LL << 52) + static_cast<int>(one))) == 258 * 0x1p52f);
  PRINT_KERNEL_NAME("integer_conversions");
}

__device__ unsigned mix_hash(unsigned hash, float x) {
  return hash * 31 + (isnan(x) ? 1 : __float_as_uint(x));
}

__device__ unsigned hash_fast_math() {
  unsigned hash = 0;
  for (unsigned i = 0; i < 20000; ++i) {
    const float x = i % 2 == 0 ? __uint_as_float(i * 2654435761U) : i * 0x1p-10F;
    float sine = 0;
    float cosine = 0;
    __sincosf(-x, &sine, &cosine);
    const float results[] = {__exp10f(-x), __logf(x), __log2f(x), __log10f(x), __powf(x, -x), __sinf(x),
                             __cosf(x),    __tanf(x), __tanhf(x), sine,        cosine};
    for (const float result : results) hash = mix_hash(hash, result);
  }
  return hash;
}

__global__ void print_checksums() {
  unsigned hashes[5] = {};
  for (unsigned i = 0; i < 50000; ++i) {
    const float x = __uint_as_float(i * 2654435761U);
    const float y = __uint_as_float(i * 2246822519U);
    const float z = __uint_as_float(i * 3266489917U);
    hashes[0] = mix_hash(mix_hash(hashes[0], __expf(x)), __expf(i * -0.0025f));
    hashes[1] = mix_hash(hashes[1], rsqrtf(x));
    hashes[2] = mix_hash(hashes[2], __fdividef(x, y));
    hashes[3] = mix_hash(hashes[3], __hfma(__float2bfloat16(x), __float2bfloat16(y), __float2bfloat16(z)));
    const __half a = __ushort_as_half(__float_as_uint(x));
    const __half b = __ushort_as_half(__float_as_uint(y));
    hashes[4] = mix_hash(mix_hash(hashes[4], __hfma(a, b, __ushort_as_half(i))), __hadd(a, b));
  }
  EXPECT(hash_fast_math() == 0xa40e365a);  // As on an H200.
  printf("checksums __expf %08x rsqrtf %08x __fdividef %08x bf16 %08x f16 %08x\n", hashes[0], hashes[1],
         hashes[2], hashes[3], hashes[4]);
}

__global__ void use_large_shared() {
  outer_bytes[60000] = 1;
  PRINT_KERNEL_NAME("large_shared");
}

static lc_status launch_kernels(const lc_call* call, lc_answer* /*answer*/) {
  const auto stream = static_cast<cudaStream_t>(call->stream);
  launch_forms(stream);
  cudaMemsetAsync(call->workspace, 0, 64, stream);
  if (getenv("USE_DEFAULT_STREAM") != nullptr) {
    cudaMemsetAsync(call->workspace, 0, 64);
    test_conversions<<<1, 1>>>(1);
  }
  test_collectives<<<1, 64, 0, stream>>>(static_cast<int*>(call->workspace));
  test_conversions<<<1, 1, 0, stream>>>(1);
  test_integer_conversions<<<1, 1, 0, stream>>>(1);
  print_checksums<<<1, 1, 0, stream>>>();
  if (getenv("SKIP_OPT_IN") == nullptr)
    cudaFuncSetAttribute(use_large_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
  use_large_shared<<<1, 1, 65536, stream>>>();
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan_call, launch_kernels)
