// Exercises control flow, memory and synchronisation, and prints a digest of each kernel's output. A GPU's
// output is in tests/data/h100/machine.txt, and the emulator must print the same.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cassert>
#include <cstdint>
#include <cstdio>
#include <vector>

namespace groups = cooperative_groups;

namespace {

constexpr int kBlockCount = 4;
constexpr int kThreadCount = 128;
constexpr int kWordCount = kBlockCount * kThreadCount;
constexpr unsigned kAllLanes = ~0U;

__constant__ uint32_t constant_table[8] = {3, 1, 4, 1, 5, 9, 2, 6};
__device__ uint32_t device_table[4] = {2, 7, 1, 8};
__device__ uint32_t* table_pointer = &device_table[1];

__host__ __device__ uint32_t mix_bits(uint32_t state, uint32_t value) {
  state = (state ^ value) * 0x9e3779b1U;
  return state ^ state >> 15;
}

__device__ unsigned get_thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void shuffle_lanes(const uint32_t* input, uint32_t* output) {
  const uint32_t value = input[get_thread_index()];
  uint32_t state = 0;
  for (uint32_t round = 0; round < 64; ++round) {
    // Any bits are valid in both operands.
    const uint32_t lane = mix_bits(value, round);
    const uint32_t control = mix_bits(round % 2 == 0 ? round : value, 1);
    uint32_t results[8];
#define LANECHECK_SHUFFLE(mode, index)                                                                \
  asm volatile("{ .reg .pred p; shfl.sync." mode ".b32 %0|p, %2, %3, %4, -1; selp.u32 %1, 1, 0, p; }" \
               : "=r"(results[index]), "=r"(results[(index) + 4])                                     \
               : "r"(value), "r"(lane), "r"(control))
    LANECHECK_SHUFFLE("up", 0);
    LANECHECK_SHUFFLE("down", 1);
    LANECHECK_SHUFFLE("bfly", 2);
    LANECHECK_SHUFFLE("idx", 3);
    for (const uint32_t result : results) state = mix_bits(state, result);
  }
  output[get_thread_index()] = state;
}

__global__ void vote_in_partitions(const uint32_t* input, uint32_t* output) {
  const uint32_t value = input[get_thread_index()];
  const unsigned mask = __match_any_sync(kAllLanes, value % 5);
  int are_equal = 0;
  uint32_t state = __match_all_sync(mask, uint64_t{value % 10} << 32, &are_equal);
  const auto signed_value = static_cast<int>(value);
  const uint32_t results[] = {mask,
                              static_cast<uint32_t>(are_equal),
                              __ballot_sync(mask, value & 8),
                              static_cast<uint32_t>(__all_sync(mask, value & 24)),
                              static_cast<uint32_t>(__any_sync(mask, value % 7 == 0)),
                              static_cast<uint32_t>(__uni_sync(mask, value & 48)),
                              __reduce_add_sync(mask, value),
                              __reduce_min_sync(mask, value),
                              __reduce_max_sync(mask, value),
                              static_cast<uint32_t>(__reduce_min_sync(mask, signed_value)),
                              static_cast<uint32_t>(__reduce_max_sync(mask, signed_value)),
                              __reduce_and_sync(mask, value),
                              __reduce_or_sync(mask, value),
                              __reduce_xor_sync(mask, value)};
  for (const uint32_t result : results) state = mix_bits(state, result);
  uint32_t leader = 0;
  asm volatile("{ .reg .pred p; elect.sync %0|p, -1; @p add.u32 %0, %0, 100; }" : "=r"(leader));
  output[get_thread_index()] = mix_bits(state, leader);
}

struct Triple {
  uint32_t word;
  int16_t half;
  double real;
};

__device__ __noinline__ Triple transform_triple(Triple triple, uint32_t* counter) {
  if (triple.word % 3 == 0)
    return {triple.word / 3, static_cast<int16_t>(triple.half - 9), triple.real * 0.5};
  ++*counter;
  return {triple.word * 5 + 1, static_cast<int16_t>(triple.half * 3), triple.real + triple.half};
}

// An interpreter whose program is the random input, so every lane takes its own path.
__global__ void follow_random_paths(const uint32_t* input, uint32_t* output) {
  __shared__ uint32_t shared_words[kThreadCount];
  uint32_t state = input[get_thread_index()];
  uint32_t local_words[16];
  for (uint32_t index = 0; index < 16; ++index) local_words[index] = index * state;
  shared_words[threadIdx.x] = output[get_thread_index()] = 0;
  Triple triple{state, -7, 1.0};
  for (uint32_t step = 0; step < 24 + input[threadIdx.x] % 8; ++step) {
    uint32_t* const pointers[] = {&local_words[state % 16], &shared_words[threadIdx.x],
                                  &output[get_thread_index()]};
    uint32_t* const pointer = pointers[(state >> 8) % 3];
    switch (state >> 29) {
      case 0:
        for (uint32_t count = state % 5; count > 0; --count) state = mix_bits(state, count);
        break;
      case 1:
        triple = transform_triple(triple, pointer);
        break;
      case 2:
        state += constant_table[state % 8] + table_pointer[state % 3];
        break;
      case 3:
        *pointer += __isShared(pointer) + 2 * __isLocal(pointer) + 4 * __isGlobal(pointer);
        break;
      case 4:
        state += reinterpret_cast<const int8_t*>(input)[state % 2048] +
                 reinterpret_cast<const int16_t*>(input)[state % 1024];
        continue;
      case 5:
        if (state % 16 == 0) return;
        [[fallthrough]];
      default:
        state ^= local_words[step % 16];
    }
    state = mix_bits(state, *pointer + triple.word + triple.half + __double2hiint(triple.real));
  }
  output[get_thread_index()] = state;
}

// Each thread has its own addresses, so the results do not depend on the schedule.
__device__ uint32_t apply_atomics(uint32_t* word, uint32_t value) {
  uint32_t state = 0;
  const auto record_value = [&](uint32_t result) { state = mix_bits(state, result); };
  constexpr uint32_t kEdges[] = {0,          0x80000000, 0x00000003, 0x80400001, 0x00800000, 0x7f800000,
                                 0xff800000, 0x7fc12345, 0x7c00fc00, 0x80000001, 0x7e017fff};
  for (uint32_t round = 0; round < 44; ++round) {
    value = mix_bits(value, round);
    const uint32_t operand = value % 2 == 0 ? kEdges[(value >> 8) % 11] : value;
    const auto reset_word = [&] {
      record_value(atomicExch(word, round % 4 == 0 ? mix_bits(value, 0) : kEdges[round % 11]));
    };
    reset_word();
    record_value(atomicAdd(word, operand));
    record_value(atomicMin(reinterpret_cast<int*>(word), static_cast<int>(operand)));
    record_value(atomicMax(word, operand));
    record_value(atomicXor(word, value));
    record_value(atomicInc(word, operand));
    record_value(atomicDec(word, value));
    record_value(atomicOr(word, operand));
    record_value(atomicAnd(word, value));
    record_value(atomicCAS(word, operand & value, 5));
    reset_word();
    atomicAdd(reinterpret_cast<float*>(word), __uint_as_float(operand));
    reset_word();
    atomicAdd(reinterpret_cast<__half2*>(word), *reinterpret_cast<const __half2*>(&operand));
    reset_word();
    atomicAdd(reinterpret_cast<__nv_bfloat162*>(word), *reinterpret_cast<const __nv_bfloat162*>(&operand));
  }
  return mix_bits(state, *word);
}

__global__ void apply_global_atomics(const uint32_t* input, uint32_t* output) {
  output[get_thread_index()] = 0;
  output[get_thread_index()] = apply_atomics(&output[get_thread_index()], input[get_thread_index()]);
}

__global__ void apply_shared_atomics(const uint32_t* input, uint32_t* output) {
  __shared__ uint32_t words[kThreadCount];
  words[threadIdx.x] = 0;
  output[get_thread_index()] = apply_atomics(&words[threadIdx.x], input[get_thread_index()]);
}

__global__ void reduce_at_barriers(const uint32_t* input, uint32_t* output) {
  const uint32_t value = input[get_thread_index()];
  output[get_thread_index()] = __syncthreads_count(value & 4) * 4 + __syncthreads_and(value > 1 << 24) * 2 +
                               __syncthreads_or(value < 1 << 24);
}

// Warp 0 copies into two stages, and the others consume them.
__global__ void pipeline_copies(const uint32_t* input, uint32_t* output) {
  __shared__ uint4 stages[2][32];
  __shared__ uint64_t barriers[4];
  const auto get_barrier = [](uint32_t index) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(&barriers[index]));
  };
  const auto wait_for_phase = [&](uint32_t index, uint32_t parity) {
    asm volatile(
        "{ .reg .pred p; wait: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra wait; }" ::"r"(
            get_barrier(index)),
        "r"(parity)
        : "memory");
  };
  if (threadIdx.x < 4)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(get_barrier(threadIdx.x)),
                 "r"(threadIdx.x < 2 ? 32 : kThreadCount - 32)
                 : "memory");
  __syncthreads();
  uint32_t state = 0;
  for (uint32_t step = 0; step < 8; ++step) {
    const uint32_t stage = step % 2;
    if (threadIdx.x < 32) {
      wait_for_phase(2 + stage, (step / 2 + 1) % 2);
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.mbarrier.arrive.noinc.shared.b64 [%3];" ::
              "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&stages[stage][threadIdx.x]))),
          "l"(input + step * 32 + threadIdx.x * 4), "r"((threadIdx.x + step) % 5 * 4), "r"(get_barrier(stage))
          : "memory");
    } else {
      wait_for_phase(stage, step / 2 % 2);
      const uint4 words = stages[stage][(threadIdx.x * 7 + step) % 32];
      state = mix_bits(state, words.x + 3 * words.y + 5 * words.z + 7 * words.w);
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(get_barrier(2 + stage)) : "memory");
    }
  }
  output[get_thread_index()] = state;
}

__global__ __cluster_dims__(2, 1, 1) void exchange_in_cluster(const uint32_t* input, uint32_t* output) {
  __shared__ uint32_t words[kThreadCount];
  const groups::cluster_group cluster = groups::this_cluster();
  words[threadIdx.x] = input[get_thread_index()];
  cluster.sync();
  const uint32_t* other_words = cluster.map_shared_rank(words, static_cast<int>(1 - cluster.block_rank()));
  output[get_thread_index()] = other_words[(threadIdx.x + 1) % kThreadCount] +
                               groups::cluster_group::query_shared_rank(other_words) + 2 * __clusterIdx().x +
                               8 * __isShared(other_words);
  cluster.sync();
}

__global__ void synchronize_grid(const uint32_t* input, uint32_t* output) {
  output[get_thread_index()] = input[get_thread_index()];
  groups::this_grid().sync();
  const uint32_t value = output[(get_thread_index() + 200) % kWordCount];
  groups::this_grid().sync();
  output[get_thread_index()] = value;
}

__global__ void print_values(const uint32_t* input, uint32_t* output) {
  assert(input != output);
  output[get_thread_index()] = 0;
  if (get_thread_index() != 5) return;
  output[5] =
      printf("%5d|%-4x|%llu|%.3f|%e|%s|%c|%%\n", -12, input[0] % 256, 1ULL << 40, 2.5F, 1e-3, "text", 'z');
}

using TestKernel = void (*)(const uint32_t* input, uint32_t* output);

void print_digest(const char* name, TestKernel kernel, uint32_t* input, uint32_t* output) {
  void* arguments[] = {&input, &output};
  const void* function = reinterpret_cast<const void*>(kernel);
  const cudaError_t launch_status =
      kernel == synchronize_grid ? cudaLaunchCooperativeKernel(function, kBlockCount, kThreadCount, arguments)
                                 : cudaLaunchKernel(function, kBlockCount, kThreadCount, arguments);
  std::vector<uint32_t> words(kWordCount);
  const cudaError_t copy_status = cudaMemcpy(words.data(), output, kWordCount * 4, cudaMemcpyDeviceToHost);
  uint32_t digest = 0;
  for (const uint32_t word : words) digest = mix_bits(digest, word);
  std::printf("%s: status %d %d, digest %08x\n", name, launch_status, copy_status, digest);
}

}  // namespace

int main() {
  std::vector<uint32_t> words(kWordCount);
  for (uint32_t index = 0; index < kWordCount; ++index) words[index] = mix_bits(mix_bits(1, index), 2);
  uint32_t* input = nullptr;
  uint32_t* output = nullptr;
  cudaMalloc(&input, kWordCount * 4);
  cudaMalloc(&output, kWordCount * 4);
  cudaMemcpy(input, words.data(), kWordCount * 4, cudaMemcpyHostToDevice);
#define LANECHECK_RUN(kernel) print_digest(#kernel, kernel, input, output)
  LANECHECK_RUN(shuffle_lanes);
  LANECHECK_RUN(vote_in_partitions);
  LANECHECK_RUN(follow_random_paths);
  LANECHECK_RUN(apply_global_atomics);
  LANECHECK_RUN(apply_shared_atomics);
  LANECHECK_RUN(reduce_at_barriers);
  LANECHECK_RUN(pipeline_copies);
  LANECHECK_RUN(exchange_in_cluster);
  LANECHECK_RUN(synchronize_grid);
  LANECHECK_RUN(print_values);
}
