// Small kernels that each violate one memory rule, or nearly do. The variable KERNEL names the one to run,
// on the tensors of rope_cache. A test finds the line that a finding must name by its comment.
#include <cstdlib>
#include <map>

#include "kernels/common/call.h"
#include "kernels/device/device.h"

namespace {

using namespace lanecheck;

struct Memory {
  const char* q;
  int64_t q_bytes;  // If it is dense.
  int64_t q_row_bytes;
  char* out;
  int64_t out_bytes;
  const char* cache;
  int64_t cache_bytes;
  int* words;  // The workspace.
  const int* host;
};

struct OddSized {
  char bytes[23];
};

__device__ int device_counter;

__device__ int get_thread() { return threadIdx.x; }
__device__ bool is_first_thread() { return threadIdx.x + blockIdx.x == 0; }

// The last element lies Overrun bytes past the end.
template <class T, int Overrun>
__global__ void load_at_end(Memory memory) {
  if (is_first_thread())
    *(T*)memory.words = *(const T*)(memory.q + memory.q_bytes + Overrun - sizeof(T));  // load_at_end
}

template <class T, int Overrun>
__global__ void store_at_end(Memory memory) {
  if (is_first_thread())
    *(T*)(memory.out + memory.out_bytes + Overrun - sizeof(T)) = *(const T*)memory.q;  // store_at_end
}

template <class T>
__global__ void load_misaligned(Memory memory) {
  if (is_first_thread()) *(T*)memory.words = *(const T*)(memory.q + sizeof(T) / 2);  // misaligned
}

template <int Overrun>
__global__ void call_memory_functions(Memory memory) {
  if (!is_first_thread()) return;
  memcpy(memory.words, memory.q + memory.q_bytes + Overrun - 40, 40);       // memcpy
  memmove(memory.out + memory.out_bytes + Overrun - 40, memory.words, 40);  // memmove
  memset(memory.out - Overrun, 0, 40);                                      // memset
}

__device__ OddSized double_bytes(OddSized value) {
  for (char& byte : value.bytes) byte *= 2;
  return value;
}

__global__ void store_returned_struct(Memory memory) {
  if (is_first_thread())
    *(OddSized*)(memory.out + memory.out_bytes) =
        double_bytes(double_bytes(*(const OddSized*)memory.q));  // through_a_call
}

__global__ void load_from_gap(Memory memory) {
  if (is_first_thread()) memory.out[0] = memory.q[memory.q_row_bytes];  // gap
}

__global__ void load_from_unused_page(Memory memory) {
  if (is_first_thread()) memory.out[0] = memory.cache[memory.cache_bytes / 3];  // unused_page
}

__global__ void store_wild_pointer(Memory memory) {
  memory.out[(int64_t{1} << 45) + get_thread()] = 1;  // wild
}

__global__ void load_host_pointer(Memory memory) {
  if (is_first_thread()) memory.words[0] = *memory.host;  // host_pointer
}

__global__ void store_to_input(Memory memory) {
  if (is_first_thread()) *const_cast<char*>(memory.q) = 1;  // store_to_input
}

enum class Sync { none, shuffle, wave, block };
enum class FenceKind { none, block, device };

template <Sync Method, int Distance>
__global__ void swap_through_shared(Memory memory) {
  __shared__ int tile[64];
  tile[get_thread()] = -1;
  __syncthreads();
  tile[get_thread()] = get_thread();  // swap_store
  if (Method == Sync::shuffle) __shfl_xor_sync(0xffffffff, 0, Distance);
  if (Method == Sync::wave) __syncwarp();
  if (Method == Sync::block) __syncthreads();
  memory.words[blockIdx.x * 64 + get_thread()] = tile[get_thread() ^ Distance];  // swap_load
}

// Every lane reads, and the writer synchronises only with its own wave afterwards.
__global__ void overwrite_after_reads(Memory memory) {
  __shared__ int value;
  if (get_thread() == 0) value = 1;
  __syncthreads();
  memory.words[blockIdx.x * 64 + get_thread()] = value;
  __syncwarp();
  if (get_thread() == 0) value = 2;
}

__global__ void store_from_all_blocks(Memory memory) {
  memory.words[get_thread()] = blockIdx.x;  // blocks_overlap
}

__global__ void store_same_value(Memory memory) { memory.words[0] = 7; }

__global__ void update_lane_word(Memory memory) {
  volatile int* lane_word = memory.words + blockIdx.x * 64 + get_thread();
  *lane_word = 1;
  *lane_word = *lane_word + 1;
}

// The block that counts last reads what the others stored.
template <FenceKind Fence>
__global__ void sum_in_last_block(Memory memory) {
  __shared__ bool last;
  memory.words[blockIdx.x * 64 + get_thread()] = get_thread();
  __syncthreads();
  if (get_thread() == 0) {
    if (Fence == FenceKind::device) __threadfence();
    if (Fence == FenceKind::block) __threadfence_block();
    last = atomicAdd(&device_counter, 1) % gridDim.x == gridDim.x - 1;
  }
  __syncthreads();
  if (last)
    memory.words[256 + get_thread()] = memory.words[get_thread()] + memory.words[64 + get_thread()] +
                                       memory.words[128 + get_thread()];  // last_block
}

__global__ void load_after_atomic(Memory memory) {
  atomicAdd(memory.words, 1);
  if (is_first_thread()) memory.words[1] = memory.words[0];
}

// Whichever thread comes first clears the sum, so every atomic runs after the store.
template <bool Barrier>
__global__ void clear_then_add(Memory memory) {
  __shared__ int sum;
  __shared__ int arrivals;
  if (get_thread() == 0) arrivals = 0;
  __syncthreads();
  if (atomicAdd(&arrivals, 1) == 0) sum = 0;
  if (Barrier) __syncthreads();
  atomicAdd(&sum, 1);
  __syncthreads();
  memory.words[blockIdx.x * 64 + get_thread()] = sum;
}

__global__ void read_uninitialised(Memory memory) {
  __shared__ int partial[64];
  if (blockIdx.x != 1 || get_thread() != 5) partial[get_thread()] = get_thread();
  __syncthreads();
  memory.words[blockIdx.x * 64 + get_thread()] = partial[get_thread() ^ 1];  // uninitialised
}

__global__ void overrun_static_shared(Memory memory) {
  __shared__ int before[64];
  __shared__ int after[64];
  after[get_thread()] = 0;
  before[get_thread() + 1] = 1;  // static_overrun
  __syncthreads();
  memory.words[blockIdx.x * 64 + get_thread()] = before[get_thread() % 63 + 1] + after[get_thread()];
}

__global__ void overrun_dynamic_shared(Memory) {
  reinterpret_cast<int*>(device::dynamic_shared())[get_thread() + 1] = 1;  // dynamic_overrun
}

__global__ void exceed_shared_limit(Memory memory) {
  __shared__ int large[20000];
  large[get_thread()] = 1;  // too_much_shared
  __syncthreads();
  memory.words[blockIdx.x * 64 + get_thread()] = large[0];
}

template <bool Barrier>
__global__ void copy_asynchronously(Memory memory) {
  auto* tile = reinterpret_cast<uint4*>(device::dynamic_shared());
  if (get_thread() < 16) device::copy_async_16(tile + get_thread(), memory.q + 16 * get_thread(), true);
  device::copy_async_commit();
  __syncthreads();
  device::copy_async_wait<0>();
  if (Barrier) __syncthreads();
  uint32_t fragments[2];
  device::ldmatrix_x2(fragments, tile + get_thread() % 16);
  memory.words[blockIdx.x * 64 + get_thread()] = fragments[0];
}

using Kernel = void (*)(Memory);

template <class T>
void add_width(std::map<std::string, Kernel>& kernels) {
  const std::string width = std::to_string(sizeof(T));
  constexpr int kMinOverrun = alignof(T);
  kernels.insert({{"load_inside_" + width, load_at_end<T, 0>},
                  {"load_beyond_" + width, load_at_end<T, kMinOverrun>},
                  {"store_inside_" + width, store_at_end<T, 0>},
                  {"store_beyond_" + width, store_at_end<T, kMinOverrun>},
                  {"misaligned_" + width, load_misaligned<T>}});
}

Kernel find_kernel(const std::string& name) {
  std::map<std::string, Kernel> kernels{
      {"library_inside", call_memory_functions<0>},
      {"library_beyond", call_memory_functions<1>},
      {"through_a_call", store_returned_struct},
      {"gap", load_from_gap},
      {"unused_page", load_from_unused_page},
      {"wild", store_wild_pointer},
      {"host_pointer", load_host_pointer},
      {"store_to_input", store_to_input},
      {"no_barrier", swap_through_shared<Sync::none, 1>},
      {"shuffle_as_barrier", swap_through_shared<Sync::shuffle, 1>},
      {"syncwarp_within_wave", swap_through_shared<Sync::wave, 1>},
      {"syncwarp_32_apart", swap_through_shared<Sync::wave, 32>},
      {"syncthreads", swap_through_shared<Sync::block, 32>},
      {"overwrite_after_reads", overwrite_after_reads},
      {"blocks_overlap", store_from_all_blocks},
      {"same_value", store_same_value},
      {"same_lane", update_lane_word},
      {"atomic_without_fence", sum_in_last_block<FenceKind::none>},
      {"atomic_with_block_fence", sum_in_last_block<FenceKind::block>},
      {"atomic_with_fence", sum_in_last_block<FenceKind::device>},
      {"atomic_then_load", load_after_atomic},
      {"clear_then_add", clear_then_add<false>},
      {"clear_barrier_add", clear_then_add<true>},
      {"uninitialised", read_uninitialised},
      {"static_overrun", overrun_static_shared},
      {"dynamic_overrun", overrun_dynamic_shared},
      {"too_much_shared", exceed_shared_limit},
      {"copy_without_barrier", copy_asynchronously<false>},
      {"copy_with_barrier", copy_asynchronously<true>},
  };
  add_width<uint8_t>(kernels);
  add_width<uint16_t>(kernels);
  add_width<uint32_t>(kernels);
  add_width<uint2>(kernels);
  add_width<uint4>(kernels);
  add_width<OddSized>(kernels);
  return kernels.at(name);
}

lc_status plan_call(const lc_call* /*call*/, lc_answer* answer) {
  answer->workspace_bytes = 4096;
  return LC_OK;
}

lc_status launch_kernel(const lc_call* call, lc_answer* /*answer*/) {
  static const std::vector<int> host(1);
  const kernels::Arguments arguments(*call);
  const auto get_dense_bytes = [](const lc_tensor& tensor) {
    return 2 * tensor.shape[0] * tensor.strides[0];
  };
  const lc_tensor& q = arguments.get_input("q");
  const lc_tensor& out = arguments.get_output("q_out");
  const lc_tensor& cache = arguments.get_input("key_cache");
  device::launch(find_kernel(std::getenv("KERNEL")), {.grid = 3, .block = 64, .shared_bytes = 256},
                 Memory{static_cast<char*>(q.data), get_dense_bytes(q), 2 * q.shape[2],
                        static_cast<char*>(out.data), get_dense_bytes(out), static_cast<char*>(cache.data),
                        get_dense_bytes(cache), static_cast<int*>(call->workspace), host.data()});
  return LC_OK;
}

}  // namespace

const lc_plugin* lanecheck_plugin() {
  static const lc_plugin plugin{LC_VERSION, "emu", plan_call, launch_kernel};
  return &plugin;
}
