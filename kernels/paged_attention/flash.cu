// Tiled attention on the matrix unit, for steps of many tokens. A row is one query head of one token. A block
// takes consecutive rows of one sequence and KV head, 16 to a warp, and iterates over the leaves that are
// visible to any of them.
#include "kernels/paged_attention/flash_rows.h"

namespace lanecheck::kernels::attention {
namespace {

constexpr int kMinWarps = 4;
constexpr int kMaxWarps = 8;
constexpr int kFetchedRows = kLeaf / kMaxWarps;
constexpr int kFlagBytes = 16;

template <class Tile>
class FlashBlock {
 public:
  __device__ __forceinline__ FlashBlock(const Params& p, const Sequence& sequence, int kv_head, int first_row)
      : p_(p),
        sequence_(sequence),
        kv_head_(kv_head),
        first_row_(first_row),
        end_row_(min(first_row + count_warps() * kStep, sequence.new_tokens * p.group)),
        keys_{device::dynamic_shared(), p.keys.dtype == LC_INT8},
        values_{keys_.data + Tile::kLeafBytes, keys_.int8},
        queries_{values_.data + Tile::kLeafBytes} {}

  __device__ __forceinline__ void run() {
    int& has_nan = *reinterpret_cast<int*>(queries_.data + count_warps() * kStep * QueryTile::kRowBytes);
    if (threadIdx.x == 0) has_nan = 0;
    fetch_queries();
    __syncthreads();

    // A position that is masked for some of the block's tokens is loaded for all, and they multiply it by
    // zero. If that gives NaN, the block starts again with one token at a time.
    const int last = get_token(end_row_ - 1);
    Span tokens{get_token(first_row_), last + 1};
    while (tokens.begin <= last) {
      attend_tokens(tokens);
      if (tokens.end - tokens.begin > 1) {
        if (contains_nan(sums_, 0) || contains_nan(sums_, 1)) atomicExch(&has_nan, 1);
        __syncthreads();
        if (has_nan != 0) {
          tokens.end = tokens.begin + 1;
          continue;
        }
      }
      store(tokens);
      tokens = {tokens.end, tokens.end + 1};
      __syncthreads();
    }
  }

 private:
  static constexpr lc_dtype kType = Tile::kType;
  static constexpr int kDenominator = 2 * Tile::kStepCount;  // its fragment of the sums
  // Widening one-byte codes takes many instructions, which are slow to compile and to fetch.
  static constexpr int kUnrollFactor = Tile::kQuantized ? 1 : Tile::kStepCount;
  using QueryTile = attention::Tile<kType, 2, Tile::kWidth>;

  __device__ __forceinline__ static int count_warps() { return blockDim.x / kWarpSize; }
  __device__ __forceinline__ int get_warp_row() const { return first_row_ + get_warp_id() * kStep; }
  __device__ __forceinline__ int get_token(int row) const { return sequence_.first_token + row / p_.group; }
  __device__ __forceinline__ int get_head(int row) const { return kv_head_ * p_.group + row % p_.group; }

  __device__ __forceinline__ Span get_visible_union(const Span& tokens) const {
    return attention::get_visible_union(p_.paging, sequence_, tokens);
  }

  // Those of `tokens` that have one of `count` rows.
  __device__ __forceinline__ Span intersect_with_rows(const Span& tokens, int row, int count) const {
    if (row >= end_row_) return {0, 0};
    return {max(tokens.begin, get_token(row)), min(tokens.end, get_token(row + count - 1) + 1)};
  }

  __device__ __forceinline__ void fetch_queries() const {
    for (int i = get_lane_id(); i < kStep * QueryTile::kVectorsPerRow; i += kWarpSize) {
      const int index = i % QueryTile::kVectorsPerRow;
      const int row = get_warp_row() + i / QueryTile::kVectorsPerRow;
      const bool valid = row < end_row_ && index * 8 < p_.head_dim;
      const uint16_t* from =
          valid ? p_.query.get_row(get_token(row), get_head(row)) + index * 8 : p_.query.data;
      device::copy_async_16(queries_.get_vector(row - first_row_, index), from, valid);
    }
    device::copy_async_commit();
  }

  // Lane t loads the page of the leaf's part t.
  __device__ __forceinline__ int load_pages(int position, const Span& visible) const {
    const int part_position = position + get_quad_lane() * kStep;
    return visible.overlaps(part_position, kStep) ? p_.paging.get_page(sequence_.index, part_position)
                                                  : kUnmapped;
  }

  __device__ __forceinline__ void fetch(const Tile& tile, const PagedCache& cache, int pages, int position,
                                        const Span& visible) const {
    for (int row = get_warp_id() * kFetchedRows; row < kLeaf; row += count_warps() * kFetchedRows) {
      tile.template fetch<kFetchedRows>(p_, cache, kv_head_, device::shuffle(pages, row / kStep, kWarpSize),
                                        position + row, visible, row);
    }
    device::copy_async_commit();
  }

  __device__ __forceinline__ void attend_tokens(const Span& tokens) {
    const Span visible = get_visible_union(tokens);
    const Span warp_visible = get_visible_union(intersect_with_rows(tokens, get_warp_row(), kStep));
    const Span row_visible[2] = {
        get_visible_union(intersect_with_rows(tokens, get_warp_row() + get_quad_id(), 1)),
        get_visible_union(intersect_with_rows(tokens, get_warp_row() + get_quad_id() + 8, 1))};
    const Logits<HardwareFunctions> to_logits(p_, p_.key_scales.get(kv_head_, 0));
    maxima_ = {};
#pragma unroll
    for (int i = 0; i < 4 * (kDenominator + 1); ++i) sums_[i / 4][i % 4] = 0;

    int position = visible.get_first_leaf() * kLeaf;
    int pages = load_pages(position, visible);
    fetch(keys_, p_.keys, pages, position, visible);
    for (; position < visible.end; position += kLeaf) {
      const int next_pages = load_pages(position + kLeaf, visible);
      const bool is_active = warp_visible.overlaps(position, kLeaf);
      device::copy_async_wait<0>();
      __syncthreads();
      fetch(values_, p_.values, pages, position, visible);
      LeafFragments logits = {};
      if (is_active) keys_.dispatch_format([&](const Tile& keys) { multiply_keys(keys, logits); });

      device::copy_async_wait<0>();
      __syncthreads();
      if (position + kLeaf < visible.end) fetch(keys_, p_.keys, next_pages, position + kLeaf, visible);
      if (is_active) {
        to_logits.convert_dots(reinterpret_cast<float (&)[8 * kPartsPerLeaf]>(logits));
        apply_mask(logits, row_visible, position, device::ballot(pages < 0));
        maxima_.update_maxima(logits);
        maxima_.rescale_sums(sums_);
        maxima_.exponentiate_logits(logits);
        uint32_t weights[kPartsPerLeaf][4];
        narrow_weights<kType>(logits, weights);
        values_.dispatch_format([&](const Tile& values) { accumulate_values(values, weights); });
      }
      pages = next_pages;
    }
    device::copy_async_wait<0>();
  }

  __device__ __forceinline__ void load_queries(uint32_t (&a)[4], int step) const {
    if constexpr (Tile::kQuantized) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto channels =
            Words<8>::load(queries_.get_vector(get_warp_id() * kStep + get_quad_id() + 8 * half,
                                               2 * step + get_quad_lane() / 2) +
                           get_quad_lane() % 2 * 8);
        a[half] = channels.word[0];
        a[half + 2] = channels.word[1];
      }
    } else {
      queries_.load(a, get_warp_id() * kStep, step);
    }
  }

  __device__ __forceinline__ void multiply_keys(const Tile& keys, LeafFragments& dots) const {
#pragma unroll kUnrollFactor
    for (int step = 0; step < Tile::kStepCount; ++step) {
      uint32_t queries[4];
      load_queries(queries, step);
#pragma unroll
      for (int part = 0; part < kPartsPerLeaf; ++part) {
        uint32_t b[4];
        keys.load(b, part * kStep, step);
        device::mma_m16n8k16<kType>(dots[2 * part], queries, {b[0], b[2]});
        device::mma_m16n8k16<kType>(dots[2 * part + 1], queries, {b[1], b[3]});
      }
    }
  }

  __device__ __forceinline__ void accumulate_values(const Tile& values,
                                                    uint32_t (&weights)[kPartsPerLeaf][4]) {
#pragma unroll kUnrollFactor
    for (int part = 0; part < kPartsPerLeaf; ++part) {
      constexpr uint32_t kOnes = kPairOfOnes<kType>;
      device::mma_m16n8k16<kType>(sums_[kDenominator], weights[0], {kOnes, kOnes});
#pragma unroll
      for (int step = 0; step < Tile::kStepCount; ++step) {
        uint32_t b[4];
        values.load_transposed(b, part * kStep, step);
        device::mma_m16n8k16<kType>(sums_[2 * step], weights[0], {b[0], b[2]});
        device::mma_m16n8k16<kType>(sums_[2 * step + 1], weights[0], {b[1], b[3]});
      }
      // Registers cannot be indexed by `part`.
#pragma unroll
      for (int i = 0; i < 4 * (kPartsPerLeaf - 1); ++i) weights[i / 4][i % 4] = weights[i / 4 + 1][i % 4];
    }
  }

  __device__ __forceinline__ void store(const Span& tokens) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = get_warp_row() + get_quad_id() + 8 * half;
      if (row >= end_row_ || !tokens.contains(get_token(row))) continue;
      const float factor =
          compute_normalizer<kType>(p_, get_head(row), maxima_.maximum[half], sums_[kDenominator][2 * half]);
      uint16_t* out = p_.output.get_row(get_token(row), get_head(row));
#pragma unroll
      for (int i = 0; i < 2 * Tile::kStepCount; ++i) {
        // One-byte codes put adjacent channels in the two halves of a step, not in adjacent columns.
        const int channel = Tile::kQuantized ? Tile::get_channel(i / 2, 0, 2 * get_quad_lane() + i % 2)
                                             : Tile::get_channel(i / 2, i % 2, 2 * get_quad_lane());
        if (i * 8 >= p_.head_dim) continue;
        float low = (Tile::kQuantized ? sums_[i & ~1][2 * half + i % 2] : sums_[i][2 * half]) * factor;
        float high = (Tile::kQuantized ? sums_[i | 1][2 * half + i % 2] : sums_[i][2 * half + 1]) * factor;
        if constexpr (Tile::kQuantized) {
          low *= p_.value_scales.get(kv_head_, channel);
          high *= p_.value_scales.get(kv_head_, channel + 1);
        }
        *reinterpret_cast<uint32_t*>(out + channel) = narrow_pair<kType>(low, high);
      }
    }
  }

  const Params& p_;
  const Sequence sequence_;
  const int kv_head_;
  const int first_row_;
  const int end_row_;
  const Tile keys_;
  const Tile values_;
  const QueryTile queries_;
  RowMaxima maxima_;
  float sums_[kDenominator + 1][4];
};

template <class Tile>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) flash(const __grid_constant__ Params p) {
  device::wait_for_previous_launch();
  const int rows = blockDim.x / kWarpSize * kStep;
  // Later rows have more visible positions, so they are scheduled first.
  const auto [sequence, first_row] = find_row_tile(p, (gridDim.x - 1 - blockIdx.x) / p.kv_heads, rows);
  if (first_row < sequence.new_tokens * p.group)
    FlashBlock<Tile>(p, sequence, blockIdx.x % p.kv_heads, first_row).run();
}

auto select_kernel(const Params& p) {
  return dispatch_tile(p, [](auto tile) { return flash<decltype(tile)>; });
}

int get_shared_bytes(const Params& p, int warp_count) {
  return get_leaf_pair_bytes(p) + warp_count * kStep * get_tile_width(p) * 2 + kFlagBytes;
}

int count_blocks(const Params& p, int warp_count) { return count_row_tiles(p, warp_count * kStep); }

std::string check_support(const Params& p, const Resources& resources) {
  return check_tile_support(p, resources, select_kernel(p), kMinWarps * kWarpSize,
                            get_shared_bytes(p, kMinWarps));
}

int64_t get_workspace_bytes(const Params& /*params*/, const Resources& /*resources*/) { return 0; }

const char* launch(const Params& p, const Resources& resources, void* /*workspace*/, void* stream) {
  // Larger blocks halve the reads of the cache, if there are enough rows to fill them and the GPU.
  const bool use_large_blocks = p.token_count * p.group >= p.paging.batch * kMaxWarps * kStep &&
                                count_blocks(p, kMaxWarps) >= 2 * resources.multiprocessors &&
                                get_shared_bytes(p, kMaxWarps) <= resources.shared_bytes;
  const int warp_count = use_large_blocks ? kMaxWarps : kMinWarps;
  device::launch(select_kernel(p),
                 {.grid = dim3(count_blocks(p, warp_count)),
                  .block = dim3(warp_count * kWarpSize),
                  .shared_bytes = static_cast<size_t>(get_shared_bytes(p, warp_count)),
                  .stream = stream,
                  .overlap_previous = true},
                 p);
  return "flash";
}

}  // namespace

const Launcher& get_flash_launcher() {
  static const Launcher launcher{"mma_online", check_support, get_workspace_bytes, launch};
  return launcher;
}

}  // namespace lanecheck::kernels::attention
