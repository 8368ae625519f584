// Kernels with known resources and faults, for `lanecheck inspect`. ALTERED makes a second build of them.
#include "kernels/device/device.h"

#if defined(ALTERED)
constexpr float kFactor = 5;
__global__ void store_in_altered(float* x) { *x = 1; }
#else
constexpr float kFactor = 3;
__global__ void store_in_original(float* x) { *x = 1; }
#endif

__global__ void scale_elements(float* x) { x[threadIdx.x] *= kFactor; }

__device__ __noinline__ float scale_value(float x) { return x * kFactor; }
__global__ void call_function(float* x) { x[threadIdx.x] = scale_value(x[threadIdx.x]); }

__global__ void swap_through_shared(float* x) {
  __shared__ float tile[512];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncwarp();
  x[threadIdx.x] = tile[threadIdx.x ^ 1];
}

__global__ void index_local_array(float* x, int index) {
  volatile float local_array[100];
  local_array[index] = *x;
  *x = local_array[threadIdx.x];
}

// More values are live than 1,024 lanes have registers for.
__global__ void __launch_bounds__(1024) spill_registers(volatile float* x) {
  constexpr int kLiveCount = 200;
  float live[kLiveCount];
#pragma unroll
  for (int i = 0; i < kLiveCount; ++i) live[i] = x[threadIdx.x];
#pragma unroll
  for (int i = 0; i < kLiveCount; ++i) x[threadIdx.x] = live[i];
}

#if defined(__HIP__)
using Halves = _Float16 __attribute__((ext_vector_type(2)));

// Each hazard has two kernels: one that compiles to it, and one in which our flags and device layer avoid it.
__global__ void narrow_product(const float* x, _Float16* y) { *y = static_cast<_Float16>(x[0] * x[1]); }

__global__ void narrow_product_safely(const float* x, uint16_t* y) {
  *y = lanecheck::device::pack_f16x2(x[0] * x[1], 0);
}

__global__ void compute_dot(const Halves* x, float* y) { *y = __builtin_amdgcn_fdot2(x[0], x[1], *y, false); }

__global__ void compute_dot_safely(const Halves* x, float* y) {
  *y = fmaf(float{x[0].x}, float{x[1].x}, fmaf(float{x[0].y}, float{x[1].y}, *y));
}

__global__ void truncate_pair(const float* x, uint32_t* y) {
  *y = __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_pkrtz(x[0], x[1]));
}
#endif
