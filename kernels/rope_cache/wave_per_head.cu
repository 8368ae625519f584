// The lane layout of FlyDSL's kernel: a wave per token and head, in which lane l holds the W channels from
// l·W and gets their partners by a shuffle. Tokens are on grid x, the only axis that may exceed 65,535.
#include "kernels/rope_cache/steps.h"

namespace lanecheck::kernels::rope {
namespace {

// `span` lanes hold each half of the rotated channels. XOR equals adding or subtracting it only when it is a
// power of two.
__device__ __forceinline__ uint32_t get_neox_partner(uint32_t lane, uint32_t span) {
  const bool span_is_power_of_two = (span & (span - 1)) == 0;
  if (span_is_power_of_two) return lane ^ span;
  return lane < span ? lane + span : lane - span;
}

template <lc_dtype T, int W, bool Interleaved>
__global__ void wave_per_head(const __grid_constant__ Params p) {
  const uint32_t token = blockIdx.x;
  const uint32_t head = blockIdx.y;
  const uint32_t lane = threadIdx.x;
  const uint32_t channel = lane * W;
  if (channel >= p.head_dim) return;

  const bool is_rotated = channel < 2 * p.pair_count;
  const bool is_first_of_pair = Interleaved ? lane % 2 == 0 : channel < p.pair_count;
  uint32_t partner = lane;
  if (is_rotated) partner = Interleaved ? lane ^ 1 : get_neox_partner(lane, p.pair_count / W);
  const int32_t slot = p.slots[token];
  Angles<W> angles[1];
  load_angles<T, W, Interleaved>(p, p.positions[token], {is_rotated ? channel : 0}, angles);

#pragma unroll
  for (int index = kQ; index <= kV; ++index) {
    const Part& part = p.part[index];
    if (head >= part.head_count) continue;
    Packed<W> values = Packed<W>::load(part.in.get_row(token, head) + channel);
    if (index != kV) {
      Packed<W> partners = values;
      if constexpr (!Interleaved || W == 1) {
#pragma unroll
        for (uint32_t& word : partners.word) word = device::shuffle(word, partner, blockDim.x);
      }
      if (is_rotated)
        values = rotate<T, W, Interleaved>(p.each_op, values, partners, is_first_of_pair, angles[0]);
    }
    Destination<T, W, 1> destination(part, token, head, {channel});
    // Knowing that Q has no cache spares registers while the angles are still needed.
    if (index != kQ) destination.select_slot(slot);
    destination.store({values});
  }
}

}  // namespace

const char* launch_wave_per_head(const Params& params, lc_dtype dtype, int width, int wave_size,
                                 void* stream) {
  const dim3 grid(params.token_count, max(params.part[kQ].head_count, params.part[kK].head_count));
  dispatch_variant(dtype, width, params.interleaved, [&](auto type, auto w, auto interleaved) {
    device::launch(wave_per_head<type.value, w.value, interleaved.value>,
                   {.grid = grid, .block = dim3(wave_size), .stream = stream}, params);
  });
  return "wave_per_head";
}

}  // namespace lanecheck::kernels::rope
