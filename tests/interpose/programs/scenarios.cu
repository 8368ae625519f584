// Usage: scenarios NAME. Each scenario is a correct or a faulty use of a GPU. Tests find a fault's line by
// the comment that ends it.
#undef NDEBUG

#include <cuda.h>
#include <cuda_runtime.h>

#include <cassert>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr int kCount = 64;

__constant__ float rotation[2];
__device__ int rotation_count;

// ptxas fuses one of the products into the sum.
__global__ void rotate_pairs(const float* input, float* output, int count) {
  const int index = threadIdx.x;
  const float value = input[index];                              // rotation load
  const float partner = __shfl_xor_sync(0xffffffff, value, 16);  // rotation shuffle
  if (index == 0) ++rotation_count;
  if (index < count) output[index] = value * rotation[0] - partner * rotation[1];  // rotation store
}

__global__ void reverse_without_barrier(float* values) {
  __shared__ float staged[kCount];
  staged[threadIdx.x] = values[threadIdx.x];
  values[threadIdx.x] = staged[kCount - 1 - threadIdx.x];  // unsynchronised load
}

struct GatherArguments {
  int row_count;
  const float* const* rows;
  float* output;
};

__global__ void gather_rows(GatherArguments arguments) {
  for (int row = 0; row < arguments.row_count; ++row)
    arguments.output[row * kCount + threadIdx.x] = arguments.rows[row][threadIdx.x];
}

__global__ void print_and_assert(int value) {
  printf("value %d\n", value);
  assert(value > 0);  // assertion
}

// Copies a box of 4 rows of 4 floats that starts at column 4 of row 1.
__global__ void load_box(const __grid_constant__ CUtensorMap map, float* output) {
  __shared__ alignas(128) float box[16];
  __shared__ uint64_t barrier;
  asm volatile(
      "{ .reg .pred done;\n"
      "mbarrier.init.shared.b64 [%2], 1;\n"
      "fence.proxy.async;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%2], 64;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {4, 1}], "
      "[%2];\n"
      "retry: mbarrier.try_wait.parity.shared.b64 done, [%2], 0;\n"
      "@!done bra retry; }" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(box))),
      "l"(&map), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&barrier)))
      : "memory");
  for (int index = 0; index < 16; ++index) output[index] = box[index];
}

float* allocate_floats(size_t count) {
  float* values = nullptr;
  cudaMalloc(&values, count * sizeof(float));
  return values;
}

void upload_inputs(float* destination) {
  float values[kCount];
  for (int index = 0; index < kCount; ++index) values[index] = 1.0f / static_cast<float>(index + 3);
  cudaMemcpy(destination, values, sizeof values, cudaMemcpyHostToDevice);
}

void print_digest(const float* values, int count) {
  uint32_t words[2 * kCount]{};
  const cudaError_t error = cudaMemcpy(words, values, count * sizeof(float), cudaMemcpyDeviceToHost);
  uint32_t digest = 0;
  for (int index = 0; index < count; ++index) digest = digest * 31 + words[index];
  printf("%s %08x\n", cudaGetErrorName(error), digest);
}

void run_rotation(const float* input, int output_count) {
  const float cosine_and_sine[2] = {0.6f, 0.8f};
  cudaMemcpyToSymbol(rotation, cosine_and_sine, sizeof cosine_and_sine);
  float* output = allocate_floats(output_count);
  for (int repetition = 0; repetition < 2; ++repetition) rotate_pairs<<<1, kCount>>>(input, output, kCount);
  print_digest(output, output_count);
}

// Two rows of a large pool, through a table of pointers.
void run_gather() {
  constexpr size_t kPoolCount = 16 << 20;
  float* pool = allocate_floats(kPoolCount);
  float* const rows[2] = {pool + kPoolCount - kCount, pool + 5000};
  for (float* row : rows) upload_inputs(row);
  float** table = nullptr;
  cudaMalloc(&table, sizeof rows);
  cudaMemcpy(table, rows, sizeof rows, cudaMemcpyHostToDevice);
  float* output = allocate_floats(2 * kCount);
  gather_rows<<<1, kCount>>>({2, table, output});
  print_digest(output, 2 * kCount);
}

void run_tensor_map(float* input) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  const cuuint64_t sizes[2] = {8, 8};
  const cuuint64_t row_bytes = 32;
  const cuuint32_t box[2] = {4, 4};
  const cuuint32_t steps[2] = {1, 1};
  CUtensorMap map;
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, input, sizes, &row_bytes, box, steps, {}, {}, {}, {});
  float* output = allocate_floats(16);
  load_box<<<1, 1>>>(map, output);
  print_digest(output, 16);
}

int main(int argc, char** argv) {
  const auto is_scenario = [&](const char* name) { return argc > 1 && std::strcmp(argv[1], name) == 0; };
  float* input = allocate_floats(kCount);
  if (!is_scenario("uninitialised")) upload_inputs(input);

  if (is_scenario("no_launch")) return 0;
  if (is_scenario("use_after_free")) {
    const float* freed = allocate_floats(1 << 20);
    cudaFree(const_cast<float*>(freed));
    run_rotation(freed + 4096, kCount);
  } else if (is_scenario("overrun")) {
    run_rotation(input, kCount - 1);
  } else if (is_scenario("copy_overrun")) {
    print_digest(input + 1, kCount);
  } else if (is_scenario("race")) {
    reverse_without_barrier<<<1, kCount>>>(input);
  } else if (is_scenario("assertion")) {
    print_and_assert<<<1, 1>>>(0);
    print_digest(input, 1);
  } else if (is_scenario("unimplemented")) {
    cudaIpcMemHandle_t handle;
    cudaIpcGetMemHandle(&handle, input);
  } else if (is_scenario("gather")) {
    run_gather();
  } else if (is_scenario("tensor_map")) {
    run_tensor_map(input);
  } else if (is_scenario("properties")) {
    cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, 0);
    printf("sm%d%d, %d multiprocessors, %zu bytes\n", properties.major, properties.minor,
           properties.multiProcessorCount, properties.sharedMemPerBlockOptin);
  } else {
    run_rotation(input, kCount);
  }
  fflush(stdout);
  if (is_scenario("abort")) std::abort();
  return is_scenario("status_7") ? 7 : 0;
}
