// The variant of `flash` for sm90 and 16-bit caches, with the same bits. A block stays resident and claims
// tiles of rows. Its producer warps start tensor copies, and its consumer warpgroups multiply with wgmma.
#include <algorithm>
#include <numeric>

#include "kernels/paged_attention/hopper/consumer.h"
#include "kernels/paged_attention/hopper/producer.h"

namespace lanecheck::kernels::attention {
namespace hopper {
namespace {

template <lc_dtype T, int Width>
__global__ void __launch_bounds__(Pipeline<Width>::kThreadCount, 1)
    flash(const __grid_constant__ Params p, const __grid_constant__ Launch launch) {
  // The producer's warpgroup gives up the registers that the consumers take.
  constexpr int kMaxConsumerCount = Pipeline<Width>::kMaxConsumerCount;
  constexpr int kProducerRegisterCount = kMaxConsumerCount == 2 ? 40 : 32;
  constexpr int kConsumerRegisterCount = kMaxConsumerCount == 2 ? 232 : kMaxConsumerCount == 3 ? 160 : 112;
  extern __shared__ __align__(1024) unsigned char pipeline_bytes[];
  auto& pipeline = *reinterpret_cast<Pipeline<Width>*>(pipeline_bytes);
  device::allow_next_launch();
  if (threadIdx.x == 0) {
    device::prefetch_tensor_map(launch.queries);
    device::prefetch_tensor_map(launch.keys);
    device::prefetch_tensor_map(launch.values);
  }
  pipeline.initialize(launch.consumer_count, kPairOfOnes<T>);
  device::wait_for_previous_launch();

  const int warp = broadcast_in_warp(get_warp_id());
  const int warpgroup = warp / kWarpgroupWarpCount;
  if (warpgroup == 0) {
    device::decrease_register_limit<kProducerRegisterCount>();
    Producer producer(p, launch, pipeline);
    if (warp == 0) producer.produce_items_and_keys();
    if (warp == 1) producer.produce_values();
  } else {
    device::increase_register_limit<kConsumerRegisterCount>();
    if (warpgroup <= launch.consumer_count) Consumer<T, Pipeline<Width>>(p, launch, pipeline).consume_items();
  }
}

// Unlike a memset, a kernel lets the launches before and after it overlap.
__global__ void reset_counter(int* counter) {
  device::allow_next_launch();
  device::wait_for_previous_launch();
  *counter = 0;
}

struct Instantiation {
  void (*kernel)(Params, Launch);
  int thread_count;
  int shared_bytes;
  int max_consumer_count;
};

Instantiation select_instantiation(const Params& p) {
  return dispatch_constant<LC_F16, LC_BF16>(p.dtype, [&](auto type) {
    return dispatch_constant<64, 128, 256>(get_tile_width(p), [&](auto width) {
      using Selected = Pipeline<decltype(width)::value>;
      return Instantiation{flash<decltype(type)::value, Selected::kWidth>, Selected::kThreadCount,
                           sizeof(Selected), Selected::kMaxConsumerCount};
    });
  });
}

// A tile has whole tokens.
int count_tile_tokens(const Params& p, int consumer_count) {
  return consumer_count * kWarpgroupRows / p.group;
}

// Larger tiles keep the matrix unit busier, if there are enough of them to balance the blocks.
int select_consumer_count(const Params& p, const Resources& resources, int max_count) {
  int count = max_count;
  while (count > 2 && count_tile_tokens(p, count - 1) > 0 &&
         count_row_tiles(p, count * kWarpgroupRows) < 2 * resources.multiprocessors) {
    --count;
  }
  return count;
}

// Empty if a tensor map cannot describe one of the tensors.
std::optional<Launch> make_launch(const Params& p, int consumer_count, void* workspace) {
  const int tile_tokens = count_tile_tokens(p, consumer_count);
  const int block_size = static_cast<int>(p.paging.block_size.get_value());
  const int box_rows = std::gcd(block_size, kLeaf);
  const auto encode_cache = [&](const PagedCache& cache) {
    return device::encode_tensor_map(cache.data, p.head_dim,
                                     {{{block_size, cache.token.stride, box_rows},
                                       {p.kv_heads, cache.head_stride, 1},
                                       {p.pages, cache.block_stride, 1}}});
  };
  const auto queries = device::encode_tensor_map(p.query.data, p.head_dim,
                                                 {{{p.group, p.query.head_stride, p.group},
                                                   {p.token_count, p.query.token_stride, tile_tokens},
                                                   {p.kv_heads, p.group * p.query.head_stride, 1}}});
  const auto keys = encode_cache(p.keys);
  const auto values = encode_cache(p.values);
  if (!queries || !keys || !values) return std::nullopt;
  return Launch{.queries = *queries,
                .keys = *keys,
                .values = *values,
                .group = Divisor(p.group),
                .consumer_count = consumer_count,
                .tile_tokens = tile_tokens,
                .tile_count = count_row_tiles(p, tile_tokens * p.group),
                .box_rows = box_rows,
                .claimed_tiles = static_cast<int*>(workspace)};
}

std::string check_support(const Params& p, const Resources& resources) {
  if (p.keys.dtype != p.dtype) return "it needs 16-bit caches";
  const auto [kernel, thread_count, shared_bytes, max_consumer_count] = select_instantiation(p);
  if (count_tile_tokens(p, max_consumer_count) == 0) return "a token's group of heads exceeds a tile";
  std::string error = check_tile_support(p, resources, kernel, thread_count, shared_bytes);
  if (error.empty() && !make_launch(p, max_consumer_count, nullptr))
    return "no tensor map has the call's strides";
  return error;
}

int64_t get_workspace_bytes(const Params& /*params*/, const Resources& /*resources*/) { return sizeof(int); }

const char* launch(const Params& p, const Resources& resources, void* workspace, void* stream) {
  const auto [kernel, thread_count, shared_bytes, max_consumer_count] = select_instantiation(p);
  const Launch arguments =
      make_launch(p, select_consumer_count(p, resources, max_consumer_count), workspace).value();
  device::launch(reset_counter,
                 {.grid = dim3(1), .block = dim3(1), .stream = stream, .overlap_previous = true},
                 arguments.claimed_tiles);
  device::launch(kernel,
                 {.grid = dim3(std::min(arguments.tile_count, resources.multiprocessors)),
                  .block = dim3(thread_count),
                  .shared_bytes = static_cast<size_t>(shared_bytes),
                  .stream = stream,
                  .overlap_previous = true},
                 p, arguments);
  return "flash";
}

}  // namespace
}  // namespace hopper

const Launcher& get_hopper_flash_launcher() {
  static const Launcher launcher{"mma_online", hopper::check_support, hopper::get_workspace_bytes,
                                 hopper::launch, "; its Hopper variant ran"};
  return launcher;
}

}  // namespace lanecheck::kernels::attention
