// Split-KV decode on the matrix unit: its two kernels and their launch.
#include "kernels/paged_attention/xqa_configuration.h"
#include "kernels/paged_attention/xqa_scorer.h"

namespace lanecheck::kernels::attention {
namespace {

constexpr int kMergeRegisters = 56;

// Each quarter of a multiprocessor has 512 registers for each lane, and a quarter of each block's warps. Some
// blocks of xqa_merge should fit as well, so that they prepare while xqa runs. The kernels with more
// fragments need every register.
__host__ __device__ constexpr int get_max_registers(int row_bytes, int fragment_count) {
  if (fragment_count > (row_bytes > 256 ? 1 : 2)) return 255;
  const int thread_count =
      count_block_threads(fragment_count, get_max_stage_count(row_bytes, fragment_count));
  return (512 - kEarlyMergeBlocks * kMergeRegisters) / ceil_div(thread_count, 4 * kWarpSize) / 8 * 8;
}

// The grid is (KV heads and their columns, workers), so that neighbouring blocks read the same pages
// together.
template <class Tile, int FragmentCount>
__global__ void __maxnreg__(get_max_registers(Tile::kRowBytes, FragmentCount))
    xqa(const __grid_constant__ Params p, const __grid_constant__ XqaPlan plan) {
  const auto pipeline = Pipeline<Tile, FragmentCount>::make(p, plan);
  pipeline.initialize_barriers();
  constexpr int kScalesPerLine = device::kLineBytes / sizeof(float);
  if (const int channel = static_cast<int>(threadIdx.x) * kScalesPerLine;
      Tile::kQuantized && channel < p.head_dim) {
    p.key_scales.prefetch(pipeline.kv_head, 0);
    p.value_scales.prefetch(pipeline.kv_head, channel);
  }
  const int warp = broadcast_in_warp(get_warp_id());
  const bool is_scorer = warp >= pipeline.kAccumulatorCount;
  LeafCursor cursor(p, {p, plan, pipeline.header.scratch, pipeline.get_snapshot()});
  Scorer scorer(pipeline, cursor, is_scorer ? warp - pipeline.kAccumulatorCount : 0);
  // The first copies are two dependent loads away. So the first leaves are found while the previous kernel
  // ends, and found again only if that kernel has changed the lengths or their pages.
#pragma unroll 1
  for (bool is_speculative = true;; is_speculative = false) {
    cursor.restart();
    if (is_scorer) scorer.find_first_leaf();
    scorer.update_readers();  // in every warp, since ptxas otherwise spills
    if (is_speculative) {
      if (is_scorer) scorer.prefetch_first_leaf();
      device::wait_for_previous_launch();
      device::allow_next_launch();
    }
    const bool is_current = is_scorer ? scorer.copy_first_leaf() : cursor.is_current();
    if (!is_speculative || __syncthreads_and(is_current) != 0) break;
    device::copy_async_wait<0>();
  }
  if (is_scorer) {
    scorer.run();
  } else {
    Accumulator(pipeline, warp).run();
  }
}

template <lc_dtype T>
__global__ void __maxnreg__(kMergeRegisters)
    xqa_merge(const __grid_constant__ Params p, const __grid_constant__ XqaPlan plan, const Divisor head_dim,
              const Divisor q_heads) {
  __shared__ Merger::Scratch scratch;
  device::allow_next_launch();
  Merger(p, plan, scratch).run<T>(head_dim, q_heads);
  // The next kernel waits only for this one, which must therefore not end before xqa.
  if (blockIdx.x == 0 && blockIdx.y == 0) device::wait_for_previous_launch();
}

// Of a block, limited by the registers. Further columns go to neighbouring blocks, which share the pages
// through L2. To save compile time, 8-bit caches have only the smallest kernel.
constexpr int get_max_fragments(int width, bool is_quantized) {
  if (is_quantized) return 1;
  return width == 256 ? 3 : 4;
}

// The smallest that has at least `fragment_count` fragments.
XqaInstantiation select_instantiation(const Params& p, int fragment_count) {
  return dispatch_tile(p, [&]<class Tile>(Tile /*tile*/) {
    constexpr int kMaxCount = get_max_fragments(Tile::kWidth, Tile::kQuantized);
    return dispatch_constant<1, std::min(2, kMaxCount), kMaxCount>(fragment_count, [](auto count) {
      return XqaInstantiation{.kernel = xqa<Tile, count.value>,
                              .fragment_count = count.value,
                              .stage_bytes = Pipeline<Tile, count.value>::kStageBytes,
                              .level_bytes = Pipeline<Tile, count.value>::kLevelBytes,
                              .max_stage_count = get_max_stage_count(Tile::kRowBytes, count.value)};
    });
  });
}

// The columns are spread evenly over the fewest blocks.
XqaConfiguration configure_launch(const Params& p, const Resources& resources) {
  const int total = ceil_div(count_mean_tokens(p) * p.group, kFragmentColumns);
  const int block_count = ceil_div(total, get_max_fragments(get_tile_width(p), p.keys.dtype != p.dtype));
  const XqaInstantiation preferred = select_instantiation(p, ceil_div(total, block_count));
  return {p, resources,
          preferred.get_shared_bytes(1) <= resources.shared_bytes ? preferred : select_instantiation(p, 1)};
}

std::string check_support(const Params& p, const Resources& resources) {
  if (int64_t{p.token_count} * (p.capacity / kLeaf + 1) > INT32_MAX / 2)
    return "the number of leaves exceeds 2^30";
  const XqaInstantiation smallest = select_instantiation(p, 1);
  return check_tile_support(p, resources, smallest.kernel, count_block_threads(1, 1),
                            smallest.get_shared_bytes(1));
}

int64_t get_workspace_bytes(const Params& p, const Resources& resources) {
  const XqaPlan plan = configure_launch(p, resources).get_plan();
  return int64_t{sizeof(float)} * plan.worker_count.get_value() * XqaPlan::kSlotsPerWorker * plan.slot_floats;
}

const char* launch(const Params& p, const Resources& resources, void* workspace, void* stream) {
  const XqaConfiguration configuration = configure_launch(p, resources);
  const XqaInstantiation& instantiation = configuration.get_instantiation();
  XqaPlan plan = configuration.get_plan();
  plan.partials = static_cast<float*>(workspace);
  const uint32_t worker_count = plan.worker_count.get_value();
  device::launch(instantiation.kernel,
                 {.grid = dim3(p.kv_heads * plan.blocks_per_kv_head.get_value(), worker_count),
                  .block = dim3(count_block_threads(instantiation.fragment_count, plan.stage_count)),
                  .shared_bytes = static_cast<size_t>(instantiation.get_shared_bytes(
                      plan.stage_count, plan.shared_level_count, plan.snapshot_capacity)),
                  .stream = stream,
                  .overlap_previous = true},
                 p, plan);
  if (worker_count > 1) {
    device::launch(p.dtype == LC_F16 ? xqa_merge<LC_F16> : xqa_merge<LC_BF16>,
                   {.grid = dim3(configuration.choose_merge_blocks_per_cut(), worker_count - 1),
                    .block = dim3(Merger::kThreadCount),
                    .stream = stream,
                    .overlap_previous = true},
                   p, plan, Divisor(p.head_dim), Divisor(p.count_q_heads()));
  }
  return "xqa";
}

}  // namespace

const Launcher& get_xqa_launcher() {
  static const Launcher launcher{"mma_tree", check_support, get_workspace_bytes, launch};
  return launcher;
}

}  // namespace lanecheck::kernels::attention
