// Prints the results of runtime calls, valid and invalid. A GPU and the substitute runtime must print the
// same.
#include <cuda_runtime.h>

#include <cstdio>

#define PRINT_STATUS(call) printf("%s: %s\n", #call, cudaGetErrorName(call))

__constant__ int factors[4] = {1, 2, 3, 4};
__device__ int launch_count;
__managed__ int managed_total = 5;

struct Operands {
  char increment;
  int* values;
};

__global__ void scale_values(short count, Operands operands) {
  extern __shared__ int staged[];
  if (threadIdx.x == 0) ++launch_count, managed_total += count;
  if (threadIdx.x < count) {
    staged[threadIdx.x] = operands.values[threadIdx.x];
    operands.values[threadIdx.x] = staged[threadIdx.x] * factors[threadIdx.x % 4] + operands.increment;
  }
}

__global__ void do_nothing() {}

void increment_counter(void* counter) { ++*static_cast<int*>(counter); }

void print_values(const int* device_values) {
  int values[8];
  cudaMemcpy(values, device_values, sizeof values, cudaMemcpyDefault);
  for (int value : values) printf("%d ", value);
  printf("\n");
}

void test_memory(int* values) {
  int host_values[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  PRINT_STATUS(cudaMemset(values, 1, 32));
  PRINT_STATUS(cudaMemcpy2D(values, 16, host_values, 8, 8, 2, cudaMemcpyHostToDevice));
  print_values(values);
  PRINT_STATUS(cudaMemset2D(values, 16, 0, 4, 2));
  print_values(values);
  PRINT_STATUS(cudaMemcpy2D(values, 4, host_values, 8, 8, 2, cudaMemcpyHostToDevice));
  PRINT_STATUS(cudaMemcpy(values, host_values, 32, cudaMemcpyKind(9)));
  PRINT_STATUS(cudaMemcpy(values, host_values, 32, cudaMemcpyHostToDevice));
  PRINT_STATUS(cudaFree(nullptr));
  void* pointer = values;
  PRINT_STATUS(cudaMalloc(&pointer, 0));
  printf("null: %d\n", pointer == nullptr);
  PRINT_STATUS(cudaMalloc(&pointer, size_t{1} << 50));
  PRINT_STATUS(cudaPeekAtLastError());
  PRINT_STATUS(cudaGetLastError());
  PRINT_STATUS(cudaGetLastError());

  void *pinned, *managed;
  PRINT_STATUS(cudaMallocHost(&pinned, 64));
  PRINT_STATUS(cudaMallocManaged(&managed, 64));
  for (void* address : {static_cast<void*>(values + 1), pinned, managed, static_cast<void*>(host_values)}) {
    cudaPointerAttributes attributes;
    cudaPointerGetAttributes(&attributes, address);
    printf("type %d, on device %d, on host %d\n", attributes.type, attributes.devicePointer == address,
           attributes.hostPointer == address);
  }
  PRINT_STATUS(cudaFreeHost(pinned));
  PRINT_STATUS(cudaFree(managed));
}

void test_symbols() {
  int host_values[2] = {10, 20};
  size_t bytes = 0;
  PRINT_STATUS(cudaGetSymbolSize(&bytes, factors));
  PRINT_STATUS(cudaMemcpyToSymbol(factors, host_values, 8, 8));
  PRINT_STATUS(cudaMemcpyToSymbol(factors, host_values, 8, 12));
  PRINT_STATUS(cudaMemcpyFromSymbol(host_values, factors, 8, 4));
  PRINT_STATUS(cudaGetSymbolSize(&bytes, static_cast<const void*>(host_values)));
  printf("%zu bytes: %d %d\n", bytes, host_values[0], host_values[1]);
  cudaGetLastError();
}

void test_launches(int* values) {
  scale_values<<<1, 32, 128>>>(8, {1, values});
  PRINT_STATUS(cudaGetLastError());
  print_values(values);
  do_nothing<<<0, 32>>>();
  PRINT_STATUS(cudaGetLastError());
  do_nothing<<<1, 1025>>>();
  PRINT_STATUS(cudaGetLastError());
  do_nothing<<<dim3(1, 65536), 1>>>();
  PRINT_STATUS(cudaGetLastError());
  scale_values<<<1, 32, 60000>>>(8, {1, values});
  PRINT_STATUS(cudaGetLastError());
  PRINT_STATUS(cudaFuncSetAttribute(scale_values, cudaFuncAttributeMaxDynamicSharedMemorySize, 300000));
  PRINT_STATUS(cudaFuncSetAttribute(scale_values, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
  short count = 4;
  Operands operands{2, values};
  void* arguments[] = {&count, &operands};
  PRINT_STATUS(cudaLaunchKernel(reinterpret_cast<const void*>(scale_values), 1, 32, arguments, 60000));
  print_values(values);
  cudaFuncAttributes attributes;
  PRINT_STATUS(cudaFuncGetAttributes(&attributes, scale_values));
  printf("shared %zu, dynamic %d\n", attributes.sharedSizeBytes, attributes.maxDynamicSharedSizeBytes);
  int block_count = 0;
  PRINT_STATUS(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&block_count, scale_values, 128, 50000));
  printf("%d blocks\n", block_count);
  PRINT_STATUS(cudaSetDevice(99));
  cudaGetLastError();
}

void test_streams_and_graphs(int* values) {
  cudaStream_t stream, other_stream;
  cudaEvent_t start, stop;
  float milliseconds = -1;
  cudaStreamCreate(&stream);
  cudaStreamCreateWithFlags(&other_stream, cudaStreamNonBlocking);
  cudaEventCreate(&start);
  cudaEventCreate(&stop);
  PRINT_STATUS(cudaEventElapsedTime(&milliseconds, start, stop));
  cudaEventRecord(start, stream);
  PRINT_STATUS(cudaMemsetAsync(values, 0, 32, stream));
  int call_count = 0;
  PRINT_STATUS(cudaLaunchHostFunc(stream, increment_counter, &call_count));
  cudaEventRecord(stop, stream);
  cudaEventSynchronize(stop);
  PRINT_STATUS(cudaEventElapsedTime(&milliseconds, start, stop));
  PRINT_STATUS(cudaStreamQuery(stream));
  printf("%d host calls\n", call_count);

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaStreamCaptureStatus status;
  PRINT_STATUS(cudaStreamEndCapture(stream, &graph));
  PRINT_STATUS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  scale_values<<<1, 32, 128, stream>>>(8, {1, values});
  cudaEventRecord(start, stream);
  cudaStreamWaitEvent(other_stream, start);
  cudaStreamIsCapturing(other_stream, &status);
  cudaMemcpyAsync(values, values + 6, 8, cudaMemcpyDeviceToDevice, other_stream);
  cudaEventRecord(stop, other_stream);
  cudaStreamWaitEvent(stream, stop);
  PRINT_STATUS(cudaStreamEndCapture(stream, &graph));
  size_t node_count = 0;
  cudaGraphGetNodes(graph, nullptr, &node_count);
  printf("capture status %d, %zu nodes\n", status, node_count);
  print_values(values);
  PRINT_STATUS(cudaGraphInstantiate(&executable, graph));
  PRINT_STATUS(cudaGraphDestroy(graph));
  for (int iteration = 0; iteration < 2; ++iteration) cudaGraphLaunch(executable, stream);
  PRINT_STATUS(cudaStreamSynchronize(stream));
  print_values(values);
  PRINT_STATUS(cudaGraphExecDestroy(executable));

  // Synchronisation invalidates a capture.
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  PRINT_STATUS(cudaStreamSynchronize(stream));
  PRINT_STATUS(cudaMemsetAsync(values, 0, 32, stream));
  PRINT_STATUS(cudaStreamEndCapture(stream, &graph));
  PRINT_STATUS(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal));
  PRINT_STATUS(cudaStreamDestroy(stream));
}

int main() {
  int* values;
  PRINT_STATUS(cudaMalloc(&values, 32));
  test_memory(values);
  test_symbols();
  test_launches(values);
  test_streams_and_graphs(values);
  int count = 0;
  cudaMemcpyFromSymbol(&count, launch_count, sizeof count);
  printf("%d launches, total %d\n", count, managed_total);
  PRINT_STATUS(cudaFree(values));
}
