// A HIP program for tests/gpu_backends/test_amdgcn_backend.py. The first argument selects what it does.
#include <hip/hip_runtime.h>

#include <cstdio>
#include <numeric>
#include <string_view>
#include <vector>

constexpr int kRowLength = 32;
constexpr int kRowCount = 2;
constexpr int kValueCount = kRowLength * kRowCount;

__device__ int row_bias;

// It assumes that a wave is one row, which holds only for waves of 32.
extern "C" __global__ void sum_rows(const int* values, int* sums) {
  int sum = values[threadIdx.x];  // row load
  for (int distance = warpSize / 2; distance > 0; distance /= 2) sum += __shfl_xor(sum, distance);
  if (threadIdx.x % kRowLength == 0) sums[threadIdx.x / kRowLength] = sum + row_bias;
}

namespace {

void check_status(hipError_t error) {
  if (error != hipSuccess) std::printf("%s\n", hipGetErrorName(error));
}

void print_properties() {
  hipDeviceProp_t device{};
  check_status(hipGetDeviceProperties(&device, 0));
  int shared_bytes = 0;
  check_status(hipDeviceGetAttribute(&shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, 0));
  std::printf("%s %d.%d, waves of %d, %d bytes\n", device.gcnArchName, device.major, device.minor,
              device.warpSize, shared_bytes);
}

void launch_in_graph(const int* values, int* sums) {
  hipStream_t stream = nullptr;
  hipGraph_t graph = nullptr;
  hipGraphExec_t executable = nullptr;
  check_status(hipStreamCreate(&stream));
  check_status(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
  sum_rows<<<1, kValueCount, 0, stream>>>(values, sums);
  check_status(hipStreamEndCapture(stream, &graph));
  check_status(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
  // The graph has not run yet, so it sees this value.
  const int bias = 1000;
  check_status(hipMemcpyToSymbol(row_bias, &bias, sizeof bias));
  check_status(hipGraphLaunch(executable, stream));
}

void launch_from_file(const char* path, const int* values, int* sums) {
  hipModule_t module = nullptr;
  hipFunction_t function = nullptr;
  check_status(hipModuleLoad(&module, path));
  check_status(hipModuleGetFunction(&function, module, "missing"));
  check_status(hipModuleGetFunction(&function, module, "sum_rows"));
  const void* arguments[]{values, sums};
  size_t argument_bytes = sizeof arguments;
  void* extra[]{HIP_LAUNCH_PARAM_BUFFER_POINTER, static_cast<void*>(arguments), HIP_LAUNCH_PARAM_BUFFER_SIZE,
                &argument_bytes, HIP_LAUNCH_PARAM_END};
  check_status(hipModuleLaunchKernel(function, 1, 1, 1, kValueCount, 1, 1, 0, nullptr, nullptr, extra));
  check_status(hipModuleUnload(module));
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string_view scenario = argv[1];
  std::vector<int> host_values(scenario == "overrun" ? kValueCount - 1 : kValueCount);
  std::iota(host_values.begin(), host_values.end(), 0);
  const size_t value_bytes = host_values.size() * sizeof(int);
  int* values = nullptr;
  int* sums = nullptr;
  int host_sums[kRowCount]{};
  check_status(hipMalloc(&values, value_bytes));
  check_status(hipMalloc(&sums, sizeof host_sums));
  check_status(hipMemcpyHtoD(values, host_values.data(), value_bytes));

  if (scenario == "properties") print_properties();
  if (scenario == "long_fill") check_status(hipMemset(sums, 0, sizeof host_sums + 1));
  if (scenario == "unimplemented") check_status(hipIpcCloseMemHandle(values));
  if (scenario == "graph") {
    launch_in_graph(values, sums);
  } else if (scenario == "module") {
    launch_from_file(argv[2], values, sums);
  } else {
    sum_rows<<<1, kValueCount>>>(values, sums);
  }
  check_status(hipMemcpy(host_sums, sums, sizeof host_sums, hipMemcpyDeviceToHost));
  std::printf("%d %d\n", host_sums[0], host_sums[1]);
}
