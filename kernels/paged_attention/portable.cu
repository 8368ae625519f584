// Attention by scalar FMA in a fixed order. A block serves up to four query heads of one token. For each
// leaf, a thread first scores one position and then sums four channels of V. Lanes communicate only through
// shared memory, so the wave size does not matter.
#include <algorithm>

#include "kernels/paged_attention/launchers.h"
#include "kernels/paged_attention/softmax.h"

namespace lanecheck::kernels::attention {
namespace {

constexpr int kThreadCount = kLeaf;
constexpr int kHeadsPerBlock = 4;
constexpr int kChannels = 4;
static_assert(kThreadCount * kChannels == kMaxHeadDim);

// A row's length determines its chunks. They are summed separately, then added in order.
constexpr int kMaxChunks = 32;
constexpr int kMinChunkLeaves = 4;

struct Chunks {
  int leaves_per_chunk;
  int count;

  __device__ __forceinline__ explicit Chunks(const Span& visible)
      : leaves_per_chunk(max(ceil_div(visible.count_leaves(), kMaxChunks), kMinChunkLeaves)),
        count(ceil_div(visible.count_leaves(), leaves_per_chunk)) {}
};

// The chunks' partials, (tokens, chunks, q_heads). Without them, a block adds up its own chunks.
struct Splits {
  float* partials;
  int chunks;

  __device__ __forceinline__ float* get(const Params& p, int token, int chunk, int head) const {
    return partials +
           ((int64_t{token} * chunks + chunk) * p.count_q_heads() + head) * count_partial_floats(p.head_dim);
  }
};

struct SharedMemory {
  float query[kHeadsPerBlock][kMaxHeadDim];
  float logits[kHeadsPerBlock][kLeaf];
  float weights[kHeadsPerBlock][kLeaf];
  int slots[kLeaf];
};

template <lc_dtype T, int W>
__device__ __forceinline__ Floats<W> load_codes(const PagedCache& cache, int64_t index) {
  if (!cache.is_quantized()) return widen<T, W>(Packed<W>::load(cache.data + 2 * index));
  const Words<W> codes = Words<W>::load(cache.data + index);
  Floats<W> x;
#pragma unroll
  for (int i = 0; i < W; i += 2) {
    const float2 pair = cache.dtype == LC_INT8
                            ? make_float2(codes.template get<int8_t>(i), codes.template get<int8_t>(i + 1))
                            : device::unpack_fp8x2(cache.dtype, codes.template get<uint16_t>(i / 2));
    x[i] = pair.x;
    x[i + 1] = pair.y;
  }
  return x;
}

// The query heads that a block serves.
struct HeadGroup {
  int kv_head;
  int first;
  int count;
};

// Eight sums, by channel modulo 8, are added by halving.
template <lc_dtype T>
__device__ __forceinline__ void compute_dot_products(const Params& p, const HeadGroup& heads,
                                                     const SharedMemory& shared, int slot,
                                                     float (&dots)[kHeadsPerBlock]) {
  const int64_t row = p.keys.get_offset(slot, heads.kv_head);
  float sums[kHeadsPerBlock][8] = {};
  for (int channel = 0; channel < p.head_dim; channel += 8) {
    const Floats<8> key = load_codes<T, 8>(p.keys, row + channel);
#pragma unroll
    for (int h = 0; h < kHeadsPerBlock; ++h) {
      if (h >= heads.count) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[h][i] = fmaf(shared.query[h][channel + i], key[i], sums[h][i]);
    }
  }
#pragma unroll
  for (int h = 0; h < kHeadsPerBlock; ++h) {
    const float (&s)[8] = sums[h];
    dots[h] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
  }
}

// `slot` holds this thread's position, and is negative if that is masked.
template <lc_dtype T>
__device__ __forceinline__ void accumulate_leaf(const Params& params, const HeadGroup& heads,
                                                SharedMemory& shared, int slot,
                                                Partial<kChannels> (&partial)[kHeadsPerBlock]) {
  float logits[kHeadsPerBlock] = {kMasked, kMasked, kMasked, kMasked};
  if (slot >= 0) {
    const Params& p = device::reread_first_parameter(params);
    compute_dot_products<T>(p, heads, shared, slot, logits);
    const float key_scale = p.key_scales.channel_stride != 0 ? 1.0F : p.key_scales.get(heads.kv_head, 0);
    Logits<PortableFunctions>(p, key_scale).convert_dots(logits);
  }
#pragma unroll
  for (int h = 0; h < kHeadsPerBlock; ++h) shared.logits[h][threadIdx.x] = logits[h];
  __syncthreads();

  shared.slots[threadIdx.x] = slot;
#pragma unroll
  for (int h = 0; h < kHeadsPerBlock; ++h) {
    if (h >= heads.count) continue;
    float maximum_value = partial[h].maximum;
#pragma unroll 4
    for (int j = 0; j < kLeaf; ++j)
      maximum_value = shared.logits[h][j] > maximum_value ? shared.logits[h][j] : maximum_value;
    partial[h].raise_maximum(floorf(maximum_value));
    shared.weights[h][threadIdx.x] = PortableFunctions::exp2(logits[h] - partial[h].maximum);
  }
  __syncthreads();

  const Params& p = device::reread_first_parameter(params);
  const int channel = threadIdx.x * kChannels;
  if (channel >= p.head_dim) return;
  for (int j = 0; j < kLeaf; ++j) {
    if (shared.slots[j] < 0) continue;
    const Floats<kChannels> value =
        load_codes<T, kChannels>(p.values, p.values.get_offset(shared.slots[j], heads.kv_head) + channel);
#pragma unroll
    for (int h = 0; h < kHeadsPerBlock; ++h) {
      if (h >= heads.count) continue;
      const float weight = shared.weights[h][j];
      partial[h].weight += weight;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) partial[h].sum[i] = fmaf(weight, value[i], partial[h].sum[i]);
    }
  }
}

// The grid is (tokens, groups of heads, splits).
template <lc_dtype T>
__global__ void __launch_bounds__(kThreadCount)
    portable(const __grid_constant__ Params p, const Splits splits) {
  SharedMemory& shared = *reinterpret_cast<SharedMemory*>(device::dynamic_shared());
  const int token = blockIdx.x;
  const int groups = ceil_div(p.group, kHeadsPerBlock);
  const int kv_head = blockIdx.y / groups;
  const int in_group = blockIdx.y % groups * kHeadsPerBlock;
  const HeadGroup heads{kv_head, device::opaque(kv_head * p.group + in_group),
                        min(kHeadsPerBlock, p.group - in_group)};
  const int channel = threadIdx.x * kChannels;
  const bool has_channels = channel < p.head_dim;

  for (int h = 0; has_channels && h < heads.count; ++h) {
    const Floats<kChannels> q =
        widen<T, kChannels>(Packed<kChannels>::load(p.query.get_row(token, heads.first + h) + channel));
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      shared.query[h][channel + i] =
          p.key_scales.channel_stride != 0 ? q[i] * p.key_scales.get(kv_head, channel + i) : q[i];
  }
  __syncthreads();

  const Sequence sequence = p.paging.find_sequence(token);
  const Span visible = p.paging.get_visible_span(sequence, token);
  const Chunks chunks({device::opaque(visible.begin), device::opaque(visible.end)});
  Partial<kChannels> total[kHeadsPerBlock];
  for (int chunk = blockIdx.z; chunk < chunks.count; chunk += gridDim.z) {
    Partial<kChannels> partial[kHeadsPerBlock];
    const int end = min((chunk + 1) * chunks.leaves_per_chunk, visible.count_leaves());
    for (int leaf = chunk * chunks.leaves_per_chunk; leaf < end; ++leaf) {
      const int position = (visible.get_first_leaf() + leaf) * kLeaf + threadIdx.x;
      const Paging& paging = device::reread_first_parameter(p).paging;
      const int slot = visible.contains(position) ? paging.get_slot(sequence.index, position) : kUnmapped;
      accumulate_leaf<T>(p, heads, shared, slot, partial);
    }
#pragma unroll
    for (int h = 0; h < kHeadsPerBlock; ++h) {
      total[h].add(partial[h]);
      if (splits.partials == nullptr || h >= heads.count || !has_channels) continue;
      float* stored = splits.get(p, token, chunk, heads.first + h);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) stored[channel + i] = partial[h].sum[i];
      if (channel == 0) {
        stored[p.head_dim] = partial[h].maximum;
        stored[p.head_dim + 1] = partial[h].weight;
      }
    }
  }
  if (splits.partials != nullptr || !has_channels) return;
#pragma unroll
  for (int h = 0; h < kHeadsPerBlock; ++h) {
    if (h >= heads.count) continue;
    const Params& reread = device::reread_first_parameter(p);
    OutputChannels<T>(reread, token, heads.first + h, heads.kv_head, channel).store(reread, total[h]);
  }
}

// The grid is (tokens, q_heads).
template <lc_dtype T>
__global__ void __launch_bounds__(kThreadCount)
    portable_merge(const __grid_constant__ Params p, const Splits splits) {
  const int token = blockIdx.x;
  const int head = blockIdx.y;
  const int channel = threadIdx.x * kChannels;
  if (channel >= p.head_dim) return;
  const Chunks chunks(p.paging.get_visible_span(p.paging.find_sequence(token), token));
  Partial<kChannels> total;
  for (int chunk = 0; chunk < chunks.count; ++chunk)
    total.add(load_partial(splits.get(p, token, chunk, head), p.head_dim, channel));
  OutputChannels<T>(p, token, head, head / p.group, channel).store(p, total);
}

int count_head_groups(const Params& p) { return p.kv_heads * ceil_div(p.group, kHeadsPerBlock); }

int get_max_chunks(const Params& p) {
  return std::clamp(ceil_div(p.capacity, kMinChunkLeaves * kLeaf), 1, kMaxChunks);
}

int choose_split_count(const Params& p, const Resources& resources) {
  constexpr int kBlocksPerMultiprocessor = 16;
  if (resources.splits > 0) return std::min(resources.splits, kMaxChunks);
  const int ideal_count =
      resources.multiprocessors * kBlocksPerMultiprocessor / (p.token_count * count_head_groups(p));
  return std::clamp(ideal_count, 1, get_max_chunks(p));
}

std::string check_support(const Params& /*params*/, const Resources& resources) {
  if (resources.shared_bytes >= static_cast<int64_t>(sizeof(SharedMemory))) return {};
  return "it needs " + std::to_string(sizeof(SharedMemory)) + " bytes of shared memory";
}

int64_t get_workspace_bytes(const Params& p, const Resources& resources) {
  if (choose_split_count(p, resources) == 1) return 0;
  return int64_t{p.token_count} * get_max_chunks(p) * p.count_q_heads() * count_partial_floats(p.head_dim) *
         sizeof(float);
}

const char* launch(const Params& p, const Resources& resources, void* workspace, void* stream) {
  const int count = choose_split_count(p, resources);
  const Splits splits{count > 1 ? static_cast<float*>(workspace) : nullptr, get_max_chunks(p)};
  const bool f16 = p.dtype == LC_F16;
  device::launch(f16 ? portable<LC_F16> : portable<LC_BF16>,
                 {.grid = dim3(p.token_count, count_head_groups(p), count),
                  .block = dim3(kThreadCount),
                  .shared_bytes = sizeof(SharedMemory),
                  .stream = stream},
                 p, splits);
  if (count > 1) {
    device::launch(
        f16 ? portable_merge<LC_F16> : portable_merge<LC_BF16>,
        {.grid = dim3(p.token_count, p.count_q_heads()), .block = dim3(kThreadCount), .stream = stream}, p,
        splits);
  }
  return "portable";
}

}  // namespace

const Launcher& get_portable_launcher() {
  static const Launcher launcher{"portable", check_support, get_workspace_bytes, launch};
  return launcher;
}

}  // namespace lanecheck::kernels::attention
