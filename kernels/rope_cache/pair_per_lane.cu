// The default lane layout. A lane holds two vectors of one head, half the rotated width apart, so it has both
// channels of each of its pairs and exchanges nothing. It takes those channels of several heads, and loads
// each while it computes the previous one. A block works on one of Q, K and V. Its lanes run over heads and
// tokens without a gap, so none idles at any head size, and the wave size does not matter.
#include <algorithm>
#include <bit>

#include "kernels/rope_cache/steps.h"

namespace lanecheck::kernels::rope {
namespace {

// The blocks of Q, K and V alternate by batches of this many tokens, whose lanes fill whole blocks.
constexpr uint32_t kTokensPerBatch = 256;
constexpr uint32_t kLineElements = device::kLineBytes / sizeof(uint16_t);

// Narrow vectors are faster in large blocks, but too few of those fit into the registers with full vectors.
__host__ __device__ constexpr uint32_t get_thread_count(int width) { return width == 8 ? 128 : 256; }

struct PartMap {
  uint32_t first_block;  // in a batch
  Divisor tokens_per_tile;
  Divisor lanes_per_token;
  uint32_t head_step;                 // between the heads of one lane
  uint32_t prefetched_element_count;  // of each token
};

struct LaneMap {
  Divisor blocks_per_batch;
  Divisor lanes_per_head;
  PartMap part[kPartCount];
};

template <lc_dtype T, int W, bool Interleaved>
__global__ void __launch_bounds__(get_thread_count(W))
    pair_per_lane(const __grid_constant__ Params p, const __grid_constant__ LaneMap map) {
  device::allow_next_launch();
  const auto [batch, block] = map.blocks_per_batch.divide(blockIdx.x);
  const int index = (block >= map.part[kK].first_block ? 1 : 0) + (block >= map.part[kV].first_block ? 1 : 0);
  const Part& part = p.part[index];
  const PartMap& part_map = map.part[index];
  const auto [tiled_lane, token_in_tile] =
      part_map.tokens_per_tile.divide((block - part_map.first_block) * get_thread_count(W) + threadIdx.x);
  const auto [tile, lane_in_token] = part_map.lanes_per_token.divide(tiled_lane);
  const uint32_t token =
      batch * kTokensPerBatch + tile * part_map.tokens_per_tile.get_value() + token_in_tile;
  if (token >= p.token_count) return;
  auto [head, lane] = map.lanes_per_head.divide(lane_in_token);

  LaneChannels channels(lane, map.lanes_per_head.get_value(), W, p.pair_count);
  auto& [first, second] = channels.first;
  if (Interleaved && W == 1 && channels.is_rotated) {
    first = 2 * lane;
    second = first + 1;
  }
  // The last lane of a head with an odd number of vectors handles its one vector twice.
  if (second >= p.head_dim) second = first;
  const uint16_t* in[2]{part.in.get_row(token, head) + first, part.in.get_row(token, head) + second};
  Destination<T, W, 2> destination(part, token, head, channels.first);

  // Later heads are then in flight without occupying registers. L2 is coherent, so this need not wait.
  if (lane_in_token * kLineElements < part_map.prefetched_element_count)
    device::prefetch_to_l2(part.in.get_row(token, 0) + lane_in_token * kLineElements);
  device::wait_for_previous_launch();
  const int32_t position = p.positions[token];
  const int32_t slot = p.slots[token];
  Packed<W> next[2]{Packed<W>::load(in[0]), Packed<W>::load(in[1])};
  destination.select_slot(slot);  // overlaps the latency of the loads

  const bool rotates = channels.is_rotated && index != kV;
  // NeoX pairs span the two vectors, which then share their angles.
  constexpr int kAngleSetCount = Interleaved && W > 1 ? 2 : 1;
  Angles<W> angles[kAngleSetCount]{};
  if (rotates) {
    if constexpr (kAngleSetCount == 2) {
      load_angles<T, W, Interleaved>(p, position, {first, second}, angles);
    } else {
      load_angles<T, W, Interleaved>(p, position, {first}, angles);
    }
  }

  const uint32_t head_step = part_map.head_step;
  const auto rotate_vectors = [&](bool each_op, Packed<W>& a, Packed<W>& b) {
    const Packed<W> rotated = rotate<T, W, Interleaved>(each_op, a, b, true, angles[0]);
    b = rotate<T, W, Interleaved>(each_op, b, a, false, angles[kAngleSetCount - 1]);
    a = rotated;
  };
  // The bound is the same for all lanes, which keeps the strides in uniform registers.
#pragma unroll 1
  for (uint32_t step = 0; step < part.head_count; step += head_step) {
    Packed<W> vectors[2]{next[0], next[1]};
    head += head_step;
    const bool has_next = head < part.head_count;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      in[n] += head_step * part.in.head_stride;
      if (has_next) next[n] = Packed<W>::load(in[n]);
    }
    if (rotates) {
      if (p.each_op) {  // one branch for both vectors
        rotate_vectors(true, vectors[0], vectors[1]);
      } else {
        rotate_vectors(false, vectors[0], vectors[1]);
      }
    }
    destination.store(vectors);
    if (!has_next) return;
    destination.advance_heads(head_step);
  }
}

// The heads of a lane share its angles and most address arithmetic, but are computed one after another. So a
// lane takes more only while that leaves every multiprocessor enough lanes.
uint32_t choose_heads_per_lane(const Params& params, uint32_t lanes_per_head, int width,
                               int multiprocessor_count) {
  constexpr uint32_t kMinLanesPerMultiprocessor = 1024;
  const uint32_t max_heads_per_lane = width == 8 ? 3 : 4;  // Prefetching more than this is slower.
  const uint32_t head_count =
      params.part[kQ].head_count + params.part[kK].head_count + params.part[kV].head_count;
  const uint32_t lane_count = params.token_count * head_count * lanes_per_head;
  return std::clamp(lane_count / (kMinLanesPerMultiprocessor * multiprocessor_count), 1U, max_heads_per_lane);
}

// In a tiled layout the neighbour of a channel or of a tile is the next slot's, so adjacent lanes take
// adjacent tokens.
uint32_t choose_tokens_per_tile(const PagedCache& cache, uint32_t token_count) {
  const uint32_t tile = cache.needs_scatter() ? 32 : cache.channel.tile_stride != 0 ? 8 : 1;
  return std::min(tile, std::bit_floor(token_count));
}

LaneMap make_lane_map(const Params& params, int width, int multiprocessor_count) {
  const uint32_t lanes_per_head = ceil_div(params.head_dim, 2 * width);
  const uint32_t heads_per_lane = choose_heads_per_lane(params, lanes_per_head, width, multiprocessor_count);
  LaneMap map{};
  uint32_t block_count = 0;
  for (int index = 0; index < kPartCount; ++index) {
    const Part& part = params.part[index];
    map.part[index].first_block = block_count;
    if (part.head_count == 0) continue;
    const uint32_t head_step = ceil_div(part.head_count, heads_per_lane);
    const uint32_t lanes_per_token = head_step * lanes_per_head;
    const uint32_t tile = choose_tokens_per_tile(part.cache, params.token_count);
    const bool has_dense_heads = part.in.head_stride == params.head_dim;
    map.part[index] = {block_count, Divisor(tile), Divisor(lanes_per_token), head_step,
                       has_dense_heads ? part.head_count * params.head_dim : 0};
    const uint32_t tile_count = ceil_div(std::min(params.token_count, kTokensPerBatch), tile);
    block_count += ceil_div(tile_count * tile * lanes_per_token, get_thread_count(width));
  }
  map.blocks_per_batch = Divisor(block_count);
  map.lanes_per_head = Divisor(lanes_per_head);
  return map;
}

}  // namespace

const char* launch_pair_per_lane(const Params& params, lc_dtype dtype, int width, int multiprocessor_count,
                                 void* stream) {
  const LaneMap map = make_lane_map(params, width, multiprocessor_count);
  const dim3 grid(ceil_div(params.token_count, kTokensPerBatch) * map.blocks_per_batch.get_value());
  dispatch_variant(dtype, width, params.interleaved, [&](auto type, auto w, auto interleaved) {
    device::launch(
        pair_per_lane<type.value, w.value, interleaved.value>,
        {.grid = grid, .block = dim3(get_thread_count(width)), .stream = stream, .overlap_previous = true},
        params, map);
  });
  return "pair_per_lane";
}

}  // namespace lanecheck::kernels::rope
