// QK-norm, rotation, quantisation and the append. A lane holds eight channels of one head, and a head takes a
// power of two of lanes, at most 32, so the wave size does not matter.
#include "kernels/paged_attention/launchers.h"

namespace lanecheck::kernels::attention {
namespace {

constexpr int kThreadCount = 128;
constexpr int kWidth = 8;
using Channels = Floats<kWidth>;

struct LaneMap {
  Divisor heads_per_token;
  uint32_t q_heads;  // those that the prologue changes: all or none
  uint32_t lanes_per_head;
};

// The squares are summed by halving: first between lanes, then inside one.
__device__ __forceinline__ float compute_inverse_rms(const Channels& x, int lane_count, int head_dim,
                                                     float epsilon) {
  Channels squares;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) squares[i] = x[i] * x[i];
  for (int distance = lane_count / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) squares[i] += device::shuffle_xor(squares[i], distance, lane_count);
  }
  const float sum = ((squares[0] + squares[4]) + (squares[2] + squares[6])) +
                    ((squares[1] + squares[5]) + (squares[3] + squares[7]));
  return 1.0F / sqrtf(sum / static_cast<float>(head_dim) + epsilon);
}

template <lc_dtype T>
__device__ __forceinline__ Channels load_normalized(const uint16_t* head, const uint16_t* gain, float factor,
                                                    int channel) {
  Channels x = widen<T, kWidth>(Packed<kWidth>::load(head + channel));
  if (gain == nullptr) return x;
  const Channels w = widen<T, kWidth>(Packed<kWidth>::load(gain + channel));
#pragma unroll
  for (int i = 0; i < kWidth; ++i) x[i] = round_to<T>(x[i] * factor * w[i]);
  return x;
}

template <lc_dtype T>
__device__ __forceinline__ Packed<kWidth> normalize_and_rotate(const Prologue& steps, const uint16_t* head,
                                                               const uint16_t* gain, float factor,
                                                               int position, int channel) {
  Channels x = load_normalized<T>(head, gain, factor, channel);
  const int rotated = channel - steps.rotary_offset;
  if (rotated < 0 || rotated >= 2 * steps.pair_count) return narrow<T, kWidth>(x);

  if (steps.interleaved) {
    Angles<kWidth / 2> angles[1];
    steps.angles.load<T>(position, {static_cast<uint32_t>(rotated / 2)}, angles);
    const auto& [cos, sin] = angles[0];
    const Channels original = x;
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      x[i] = rotate_with_rounded_products<T>(original[i], i % 2 == 0 ? -original[i ^ 1] : original[i ^ 1],
                                             cos[i / 2], sin[i / 2]);
  } else {
    const bool first = rotated < steps.pair_count;
    const Channels partner =
        load_normalized<T>(head, gain, factor, channel + (first ? 1 : -1) * steps.pair_count);
    Angles<kWidth> angles[1];
    steps.angles.load<T>(position, {static_cast<uint32_t>(first ? rotated : rotated - steps.pair_count)},
                         angles);
    const auto& [cos, sin] = angles[0];
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      x[i] = rotate_with_rounded_products<T>(x[i], first ? -partner[i] : partner[i], cos[i], sin[i]);
  }
  return narrow<T, kWidth>(x);
}

__device__ __forceinline__ uint32_t quantize_value(lc_dtype format, float x, float scale) {
  if (scale == 0) return 0;
  const float y = x * (1.0F / scale);
  if (format == LC_INT8) return y != y ? 0 : static_cast<int>(rintf(fminf(fmaxf(y, -128.0F), 127.0F))) & 0xff;
  // Upstream's clamp turns NaN into the largest code.
  return device::pack_fp8x2(format, y != y ? INFINITY : y, 0.0F) & 0xff;
}

template <lc_dtype T>
__device__ __forceinline__ void append_to_cache(const PagedCache& cache, const ScaleTable& scales, int slot,
                                                int kv_head, int channel, const Packed<kWidth>& bits) {
  const int64_t index = cache.get_offset(slot, kv_head) + channel;
  if (!cache.is_quantized()) return bits.store(cache.data + 2 * index);
  const Channels x = widen<T, kWidth>(bits);
  Words<kWidth> codes{};
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    codes.word[i / 4] |= quantize_value(cache.dtype, x[i], scales.get(kv_head, channel + i)) << (i % 4 * 8);
  codes.store(cache.data + index);
}

// Dividing by the head's largest scale keeps the products inside f16's range.
template <lc_dtype T>
__device__ __forceinline__ Packed<kWidth> fold_key_scales(const Params& p, int kv_head, int channel,
                                                          const Packed<kWidth>& query, float& maximum_value) {
  maximum_value = 0;
  for (int i = 0; i < p.head_dim; ++i) maximum_value = fmaxf(maximum_value, p.key_scales.get(kv_head, i));
  Channels x = widen<T, kWidth>(query);
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    x[i] *= maximum_value == 0 ? 0.0F : p.key_scales.get(kv_head, channel + i) / maximum_value;
  return narrow<T, kWidth>(x);
}

template <lc_dtype T>
__global__ void __launch_bounds__(kThreadCount)
    prologue(const __grid_constant__ Params p, const __grid_constant__ Prologue steps, const LaneMap map) {
  device::allow_next_launch();
  const uint32_t thread = blockIdx.x * kThreadCount + threadIdx.x;
  const auto [token, head_in_token] = map.heads_per_token.divide(thread / map.lanes_per_head);
  const int channel = thread % map.lanes_per_head * kWidth;
  const bool is_active = static_cast<int>(token) < p.token_count && channel < p.head_dim;
  const bool is_query = head_in_token < map.q_heads;
  const bool is_value = head_in_token >= map.q_heads + p.kv_heads;
  const int head = is_query ? head_in_token : head_in_token - map.q_heads - (is_value ? p.kv_heads : 0);
  const uint16_t* in = (is_query ? p.query : is_value ? steps.value : steps.key).get_row(token, head);

  device::wait_for_previous_launch();
  Packed<kWidth> bits = is_active ? Packed<kWidth>::load(in + channel) : Packed<kWidth>{};
  float factor = 1;
  if (steps.q_gain != nullptr)
    factor = compute_inverse_rms(widen<T, kWidth>(bits), map.lanes_per_head, p.head_dim, steps.epsilon);
  if (!is_active) return;

  const Sequence sequence = p.paging.find_sequence(token);
  const int position = sequence.get_position(token);
  if (!is_value && (steps.q_gain != nullptr || steps.pair_count > 0))
    bits =
        normalize_and_rotate<T>(steps, in, is_query ? steps.q_gain : steps.k_gain, factor, position, channel);

  if (is_query) {
    if (steps.max_key_scales != nullptr) {
      float maximum_value = 0;
      bits = fold_key_scales<T>(p, head / p.group, channel, bits, maximum_value);
      if (token == 0 && head % p.group == 0 && channel == 0)
        steps.max_key_scales[head / p.group] = maximum_value;
    }
    bits.store(steps.query_out.get_row(token, head) + channel);
    return;
  }
  const int slot = steps.slots != nullptr ? steps.slots[token] : p.paging.get_slot(sequence.index, position);
  if (slot < 0 || slot >= steps.slot_count) return;
  append_to_cache<T>(is_value ? p.values : p.keys, is_value ? p.value_scales : p.key_scales, slot, head,
                     channel, bits);
}

}  // namespace

void launch_prologue(const Params& params, const Prologue& steps, void* stream) {
  const uint32_t q_heads = steps.query_out.data != nullptr ? params.count_q_heads() : 0;
  const uint32_t heads = q_heads + (steps.key.data != nullptr ? 2 * params.kv_heads : 0);
  if (heads == 0) return;
  int lane_count = 1;
  while (lane_count * kWidth < params.head_dim) lane_count *= 2;
  device::launch(params.dtype == LC_F16 ? prologue<LC_F16> : prologue<LC_BF16>,
                 {.grid = dim3(ceil_div(params.token_count * heads * lane_count, kThreadCount)),
                  .block = dim3(kThreadCount),
                  .stream = stream,
                  .overlap_previous = true},
                 params, steps, LaneMap{Divisor(heads), q_heads, static_cast<uint32_t>(lane_count)});
}

}  // namespace lanecheck::kernels::attention
