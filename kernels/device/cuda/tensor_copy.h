// Tensor copies (TMA) of sm90, from global to shared memory.
#pragma once

#include <cuda.h>

#include <array>
#include <optional>

#include "kernels/device/cuda/mbarrier.h"

namespace lanecheck::device {

// The bytes in a row of a box. The copy permutes a row's 16-byte vectors by an XOR with its index modulo 8.
constexpr int kSwizzleBytes = 128;

struct TensorAxis {
  int64_t size;
  int64_t stride;  // in elements
  int box_size;
};

// A map of a 16-bit tensor of rank 4 with contiguous rows; `outer_axes` has the innermost first. A box reads
// zeros outside the tensor. Empty if the hardware cannot address the tensor.
inline std::optional<CUtensorMap> encode_tensor_map(void* data, int row_size,
                                                    const std::array<TensorAxis, 3>& outer_axes) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  constexpr int kElementBytes = sizeof(uint16_t);
  constexpr int64_t kMaxStride = (int64_t{1} << 40) / kElementBytes - 1;
  cuuint64_t sizes[4]{static_cast<cuuint64_t>(row_size)};
  cuuint64_t byte_strides[3];
  cuuint32_t box_sizes[4]{kSwizzleBytes / kElementBytes};
  for (size_t i = 0; i < outer_axes.size(); ++i) {
    const TensorAxis& axis = outer_axes[i];
    if (axis.size < 1 || axis.stride < 0 || axis.stride > kMaxStride) return std::nullopt;
    sizes[i + 1] = axis.size;
    byte_strides[i] = axis.stride * kElementBytes;
    box_sizes[i + 1] = axis.box_size;
  }
  constexpr cuuint32_t kElementSteps[4]{1, 1, 1, 1};
  CUtensorMap map;
  if (encode == nullptr ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, byte_strides, box_sizes, kElementSteps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return map;
}

// `map` must be a __grid_constant__ parameter. `barrier` counts the whole box's bytes.
__device__ __forceinline__ void copy_box_async(void* shared, const CUtensorMap& map, int4 origin,
                                               Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], [%6];" ::"r"(get_shared_address(shared)),
      "l"(&map), "r"(origin.x), "r"(origin.y), "r"(origin.z), "r"(origin.w), "r"(barrier.get_address())
      : "memory");
}

__device__ __forceinline__ void prefetch_box_to_l2(const CUtensorMap& map, int4 origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(origin.x), "r"(origin.y), "r"(origin.z), "r"(origin.w));
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Orders this thread's ordinary accesses to shared memory before later tensor copies and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace lanecheck::device
