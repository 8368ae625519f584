// A group of lanes takes a chunk of adjacent heads of one token, and loads each head while it computes the
// previous one. A lane holds two vectors of W channels, half the rotated width apart, so it has both channels
// of each of its pairs. The groups of a block take the same chunk of consecutive tokens, so every branch
// around a shuffle is uniform, at either wave size.
#include "kernels/common/cache_writer.h"
#include "kernels/common/rotary.h"
#include "kernels/qk_norm_cache/params.h"

namespace lanecheck::kernels::qk_norm {
namespace {

constexpr int kThreadCount = 64;
constexpr int kLineElements = device::kLineBytes / sizeof(uint16_t);
constexpr int kLeafChannels = 4;  // of the recipe's tree. R/2 is a multiple of this.

template <int W>
constexpr int kGroupSize = kHeadDim / (2 * W);

// A lane's two vectors of one head.
template <int W>
struct Row {
  Floats<W> vector[2];

  __device__ __forceinline__ float& operator[](int i) { return vector[i / W][i % W]; }
  __device__ __forceinline__ float operator[](int i) const { return vector[i / W][i % W]; }
};

template <lc_dtype T, int W>
__device__ __forceinline__ Row<W> widen_row(const Packed<W> (&vectors)[2]) {
  return {{widen<T, W>(vectors[0]), widen<T, W>(vectors[1])}};
}

template <bool Aligned, int W>
__device__ __forceinline__ Packed<W> load_channels(const uint16_t* source) {
  if constexpr (Aligned) {
    return Packed<W>::load(source);
  } else {
    Packed<W> values;
#pragma unroll
    for (int i = 0; i < W / 2; ++i) values.word[i] = source[2 * i] | uint32_t{source[2 * i + 1]} << 16;
    return values;
  }
}

template <bool Aligned, int W>
__device__ __forceinline__ void store_channels(uint16_t* destination, const Packed<W>& values) {
  if constexpr (Aligned) {
    values.store(destination);
  } else {
#pragma unroll
    for (int i = 0; i < W; ++i) destination[i] = values.template get<uint16_t>(i);
  }
}

// Adds the squares of a head in the order of the recipe's tree, whose first level adds leaves that are half a
// head apart. Lane l starts with vectors l and l + kGroupSize of the head, wherever they are held.
template <int W>
class SquareReduction {
 public:
  __device__ __forceinline__ SquareReduction(uint32_t rotated_lane_count, uint32_t lane)
      : is_lower_half_(lane < kLaneCount / 2) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const uint32_t vector = lane + n * kLaneCount;
      // The inverse of LaneChannels.
      const bool is_second_unrotated = vector >= kLaneCount + rotated_lane_count;
      is_second_[n] =
          is_second_unrotated || (vector >= rotated_lane_count && vector < 2 * rotated_lane_count);
      source_lane_[n] =
          is_second_unrotated || vector < rotated_lane_count ? lane : vector - rotated_lane_count;
    }
  }

  __device__ __forceinline__ float sum_squares(const Row<W>& x) const {
    float sums[kLeafCount];
#pragma unroll
    for (int leaf = 0; leaf < kLeafCount; ++leaf) {
      const float first = sum_leaf(x.vector[0], leaf);
      const float second = sum_leaf(x.vector[1], leaf);
      sums[leaf] = fetch_leaf(0, first, second) + fetch_leaf(1, first, second);
    }
    // Of two leaves in a vector, the lower half of the group reduces the even ones and the upper half the
    // odd.
    const float even = sums[0];
    const float odd = sums[kLeafCount - 1];
    float sum = (is_lower_half_ ? even : odd) +
                device::shuffle_xor(is_lower_half_ ? odd : even, kLaneCount / 2, kLaneCount);
#pragma unroll
    for (int distance = kLaneCount / 4; distance > 0; distance /= 2)
      sum += device::shuffle_xor(sum, distance, kLaneCount);
    if constexpr (kLeafCount == 2) sum += device::shuffle_xor(sum, kLaneCount / 2, kLaneCount);
    return sum;
  }

 private:
  static constexpr int kLaneCount = kGroupSize<W>;
  static constexpr int kLeafCount = W / kLeafChannels;

  __device__ __forceinline__ static float sum_leaf(const Floats<W>& vector, int leaf) {
    const float* x = vector.value + leaf * kLeafChannels;
    return fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0])));
  }

  __device__ __forceinline__ float fetch_leaf(int n, float first, float second) const {
    const float source_first = device::shuffle(first, source_lane_[n], kLaneCount);
    const float source_second = device::shuffle(second, source_lane_[n], kLaneCount);
    return is_second_[n] ? source_second : source_first;
  }

  bool is_lower_half_;
  bool is_second_[2];
  uint32_t source_lane_[2];
};

// One lane's gains and angles, for every head of its token and part.
template <lc_dtype T, bool Aligned, int W>
class Transform {
 public:
  __device__ __forceinline__ Transform(const Params& p, const Part& part, int32_t position, uint32_t lane,
                                       const LaneChannels& channels)
      : p_(p), reduction_(p.pair_count / W, lane), is_rotated_(channels.is_rotated) {
    gain_ = widen_row<T, W>({load_channels<Aligned, W>(part.weight + channels.first[0]),
                             load_channels<Aligned, W>(part.weight + channels.first[1])});
    // Adding −0 changes nothing, not even the sign of a zero.
    const float offset = p.offset_weights ? 1.0F : -0.0F;
#pragma unroll
    for (int i = 0; i < 2 * W; ++i) gain_[i] += offset;

    const uint16_t* angles = p.cos_sin + position * p.table_stride + (is_rotated_ ? lane * W : 0);
    angles_ = {widen<T, W>(load_channels<Aligned, W>(angles)),
               widen<T, W>(load_channels<Aligned, W>(angles + p.pair_count))};
  }

  __device__ __forceinline__ Row<W> operator()(Row<W> x) const {
    const float mean = reduction_.sum_squares(x) * (1.0F / kHeadDim) + p_.eps;
    const float factor = p_.approximate_rsqrt ? device::approximate_rsqrt(mean) : 1.0F / sqrtf(mean);
#pragma unroll
    for (int i = 0; i < 2 * W; ++i) x[i] = x[i] * factor * gain_[i];
    if (is_rotated_) {
#pragma unroll
      for (int i = 0; i < W; ++i) {
        const float first = x[i];
        x[i] = rotate_fused(first, -x[W + i], angles_.cos[i], angles_.sin[i]);
        x[W + i] = rotate_fused(x[W + i], first, angles_.cos[i], angles_.sin[i]);
      }
    }
    return x;
  }

 private:
  const Params& p_;
  SquareReduction<W> reduction_;
  bool is_rotated_;
  Row<W> gain_;
  Angles<W> angles_;
};

template <int W>
__device__ __forceinline__ float compute_token_scale(const Row<W>& y, lc_dtype fp8) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < 2 * W; ++i) amax = fmaxf(amax, fabsf(y[i]));
#pragma unroll
  for (int distance = kGroupSize<W> / 2; distance > 0; distance /= 2)
    amax = fmaxf(amax, device::shuffle_xor(amax, distance, kGroupSize<W>));
  return amax == 0 ? 1.0F : amax / (fp8 == LC_E4M3FNUZ ? 240.0F : 448.0F);
}

// Where a lane's channels of one token go in the cache of `part`, with the scales.
template <lc_dtype T, int W>
class CacheDestination {
 public:
  __device__ __forceinline__ CacheDestination(const Part& part, int32_t slot, uint32_t lane,
                                              const uint32_t (&channels)[2], uint32_t step)
      : part_(part), has_slot_(slot >= 0), stores_scale_(lane == 0), writer_(part.cache, channels, step) {
    writer_.select_slot(max(slot, 0));
    const auto [block, block_offset] = part.cache.block_size.divide(max(slot, 0));
    scale_offset_ = block * part.scales.block_stride + block_offset * part.scales.token_stride;
  }

  __device__ __forceinline__ void store(uint32_t head, const Row<W>& y) const {
    const Packed<W> values[2]{narrow<T, W>(y.vector[0]), narrow<T, W>(y.vector[1])};
    if (!part_.cache.is_quantized()) {
      if (has_slot_) writer_.store_values(head, values);
      return;
    }
    const Scales& scales = part_.scales;
    const float scale = scales.data != nullptr ? compute_token_scale(y, part_.cache.dtype) : 1.0F;
    if (!has_slot_) return;
    if (scales.data != nullptr && stores_scale_)
      device::store_retained(scales.data + scale_offset_ + head * scales.head_stride, __float_as_uint(scale));
    writer_.template store_quantized<T>(head, values, Reciprocal(scale));
  }

 private:
  const Part& part_;
  bool has_slot_;
  bool stores_scale_;
  CacheWriter<W, 2> writer_;
  int64_t scale_offset_;
};

template <lc_dtype T, bool Aligned, int W>
__global__ void __launch_bounds__(kThreadCount) group_per_head(const __grid_constant__ Params p) {
  constexpr int kLaneCount = kGroupSize<W>;
  device::allow_next_launch();
  const auto [token_batch, chunk] = p.chunks_per_token.divide(blockIdx.x);
  const uint32_t token = token_batch * (kThreadCount / kLaneCount) + threadIdx.x / kLaneCount;
  const uint32_t lane = threadIdx.x % kLaneCount;
  if (token >= p.token_count) return;

  int index = 0;
#pragma unroll
  for (int i = 1; i < kPartCount; ++i) index += chunk >= p.part[i].first_chunk ? 1 : 0;
  const Part& part = p.part[index];
  const uint32_t first = (chunk - part.first_chunk) * part.heads_per_chunk;
  const uint32_t end = min(first + part.heads_per_chunk, part.head_count);
  const uint16_t* in = p.qkv + token * p.qkv_stride + (part.first_head + first) * kHeadDim;
  const LaneChannels lane_channels(lane, kLaneCount, W, p.pair_count);
  const auto& channels = lane_channels.first;

  // Later heads are then in flight without occupying registers. L2 is coherent, so this need not wait.
  if (lane * kLineElements < (end - first) * kHeadDim) device::prefetch_to_l2(in + lane * kLineElements);
  device::wait_for_previous_launch();
  const int32_t position = p.positions[token];
  const int32_t slot = part.slots[token];
  Packed<W> next[2]{load_channels<Aligned, W>(in + channels[0]), load_channels<Aligned, W>(in + channels[1])};
  const auto take_head = [&](uint32_t head) {
    const Row<W> x = widen_row<T, W>(next);
    in += kHeadDim;
    if (head + 1 < end) {
#pragma unroll
      for (int n = 0; n < 2; ++n) next[n] = load_channels<Aligned, W>(in + channels[n]);
    }
    return x;
  };

  uint32_t head = first;
  if (part.out != nullptr) {
    const Transform<T, Aligned, W> transform(p, part, position, lane, lane_channels);
    uint16_t* out = part.out + token * part.out_stride + first * kHeadDim;
#pragma unroll 1
    do {
      const Row<W> y = transform(take_head(head));
#pragma unroll
      for (int n = 0; n < 2; ++n) store_channels<Aligned, W>(out + channels[n], narrow<T, W>(y.vector[n]));
      out += kHeadDim;
    } while (++head < end);
  } else if (part.weight != nullptr) {
    const Transform<T, Aligned, W> transform(p, part, position, lane, lane_channels);
    const CacheDestination<T, W> destination(part, slot, lane, channels, 1);
#pragma unroll 1
    do {
      destination.store(head, transform(take_head(head)));
    } while (++head < end);
  } else {
    // For a V that is scattered, adjacent lanes take adjacent channels, so that they share sectors.
    const bool is_interleaved = part.cache.needs_scatter();
    const CacheDestination<T, W> destination(
        part, slot, lane,
        {is_interleaved ? lane : channels[0], is_interleaved ? lane + kHeadDim / 2 : channels[1]},
        is_interleaved ? kLaneCount : 1);
#pragma unroll 1
    do {
      const uint16_t* row = in;
      Row<W> y = take_head(head);
      if (is_interleaved) {
#pragma unroll
        for (int i = 0; i < 2 * W; ++i) y[i] = widen<T>((row + lane)[i * kLaneCount]);
      }
      destination.store(head, y);
    } while (++head < end);
  }
}

}  // namespace

const char* launch_group_per_head(const Params& params, lc_dtype dtype, bool aligned, void* stream) {
  const bool has_full_vectors = aligned && params.pair_count % 8 == 0;
  const uint32_t tokens_per_block =
      kThreadCount / (has_full_vectors ? kGroupSize<8> : kGroupSize<kLeafChannels>);
  const dim3 grid(ceil_div(params.token_count, tokens_per_block) * params.chunks_per_token.get_value());
  dispatch_constant<LC_BF16, LC_F16>(dtype, [&](auto type) {
    constexpr lc_dtype kType = type.value;
    const auto kernel = has_full_vectors ? group_per_head<kType, true, 8>
                        : aligned        ? group_per_head<kType, true, kLeafChannels>
                                         : group_per_head<kType, false, kLeafChannels>;
    device::launch(kernel,
                   {.grid = grid, .block = dim3(kThreadCount), .stream = stream, .overlap_previous = true},
                   params);
  });
  return "group_per_head";
}

}  // namespace lanecheck::kernels::qk_norm
