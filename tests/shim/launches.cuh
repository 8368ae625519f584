// The forms that a launch and shared memory take, in a header and in macros.
#pragma once

#include "expect.h"

extern __shared__ __align__(16) unsigned char outer_bytes[];

namespace forms {

template <class T, int N>
__global__ void test_template(const T* unused, T value) {
  extern __shared__ int grid[][2];
  __shared__ alignas(16) T fixed[N];
  grid[threadIdx.x][1] = value;
  fixed[threadIdx.x] = threadIdx.x;
  __syncthreads();
  EXPECT(reinterpret_cast<int*>(outer_bytes)[2 * (N - 1 - threadIdx.x) + 1] == value);
  EXPECT(fixed[N - 1 - threadIdx.x] == N - 1 - threadIdx.x && unused == nullptr);
  PRINT_KERNEL_NAME("templated");
}

template <class T>
__global__ void test_deduction(T value, float with_default = 2) {
  EXPECT(value * with_default == 6);
  PRINT_KERNEL_NAME("deduced");
}

__global__ void test_overload(int) { PRINT_KERNEL_NAME("overloaded int"); }
__global__ void test_overload(const char*) { PRINT_KERNEL_NAME("overloaded pointer"); }
__global__ void test_no_arguments() { PRINT_KERNEL_NAME("plain <<<1, 1>>>()"); }

}  // namespace forms

#define LAUNCH(kernel, ...) kernel<<<1, 1, 0, stream>>>(__VA_ARGS__)

inline void launch_forms(cudaStream_t stream) {
  // clang-format off
  ::forms::test_template<int, (8 > 4 ? 8 : 4)>
      <<<dim3(2), 16 >> 1,
         8 * sizeof(int2), static_cast<cudaStream_t>(stream)>>> (NULL, 5);  // NOLINT(modernize-use-nullptr): as users write it
  // clang-format on
  if (stream != reinterpret_cast<cudaStream_t>(8)) LAUNCH(forms::test_deduction, 3);
  LAUNCH(forms::test_overload, 1);
  void (*table[])() = {forms::test_no_arguments};
  if (table[0] != nullptr) (*table[0])<<<1, 1, 0, stream>>>();
  table[0]<<<1, 1, 0, stream>>>();
}
