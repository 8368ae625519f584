// Finishes the tree of each row that xqa's workers shared. A subtree's sum replaces its first granule and an
// empty sum the others; adding an empty sum is exact, so the bits are those of the whole tree.
#pragma once

#include "kernels/paged_attention/xqa_schedule.h"

namespace lanecheck::kernels::attention {

// The grid is (any width, workers - 1). A row is merged by the blocks of all its workers but the first. They
// derive the subtrees from the lengths while xqa still runs, so only one load follows the wait. The lengths
// are final by then, because xqa allows this launch only after its own wait.
class Merger {
 public:
  static constexpr int kThreadCount = Schedule::kThreadCount;
  static constexpr int kChannelsPerTree = 4;
  static constexpr int kInputsPerLane = 4;

  struct Scratch {
    Schedule::Scratch schedule;
    int owners[kMaxChunks];  // of each granule
    int slots[kMaxChunks];   // of the subtree that starts at each granule, or kNoSlot
  };

  __device__ __forceinline__ Merger(const Params& p, const XqaPlan& plan, Scratch& scratch)
      : p_(p), plan_(plan), scratch_(scratch) {}

  // Returns at once, without waiting for xqa, if the block has nothing to merge.
  template <lc_dtype T>
  __device__ __forceinline__ void run(const Divisor& head_dim, const Divisor& q_heads) {
    const int worker = static_cast<int>(blockIdx.y) + 1;
    Schedule schedule(p_, plan_, scratch_.schedule);
    schedule.restart(worker);
    if (!schedule.advance_row()) return;
    const Granules granules = schedule.get_granules();
    const int granule_count = granules.count_before(granules.row_leaf_count);
    const int granule = static_cast<int>(threadIdx.x);
    if (granule < kMaxChunks)
      scratch_.owners[granule] =
          schedule.find_owner(granules.get_middle_leaf(min(granule, granule_count - 1)));
    __syncthreads();
    const Span workers{scratch_.owners[0] + 1, scratch_.owners[kMaxChunks - 1] + 1};
    if (!workers.contains(worker)) return;
    if (granule < kMaxChunks)
      scratch_.slots[granule] = granule < granule_count ? find_slot(granule, granules.height) : kNoSlot;
    __syncthreads();

    const Row& row = schedule.get_row();
    const int spacing_log2 = find_spacing_log2();
    const int input_count = ((granule_count - 1) >> spacing_log2) + 1;
    const int lanes_log2 = 32 - __clz((input_count - 1) / kInputsPerLane);
    const int tree_count = row.token_count * p_.count_q_heads() * p_.head_dim / kChannelsPerTree;
    const int trees_per_block = kThreadCount >> lanes_log2;
    const int worker_count = workers.end - workers.begin;
#pragma unroll 1
    for (int first = (static_cast<int>(blockIdx.x) * worker_count + worker - workers.begin) * trees_per_block;
         first < tree_count; first += static_cast<int>(gridDim.x) * worker_count * trees_per_block) {
      const int tree = first + static_cast<int>(threadIdx.x >> lanes_log2);
      const auto [column, channel] = head_dim.divide(min(tree, tree_count - 1) * kChannelsPerTree);
      const auto [token_index, head] = q_heads.divide(column);
      const int lane = static_cast<int>(threadIdx.x) & ((1 << lanes_log2) - 1);
      const Inputs inputs = locate_inputs(lane * kInputsPerLane, input_count, spacing_log2,
                                          plan_.get_partial(p_, 0, token_index, head));
      const OutputChannels<T> output(p_, row.token + token_index, head, plan_.group.divide(head).quotient,
                                     channel);
      device::wait_for_previous_launch();
      Partial<kChannelsPerTree> sum = add_inputs(inputs, channel);
      add_lanes(sum, 1 << lanes_log2);
      if (lane == 0 && tree < tree_count) output.store(p_, sum);
    }
  }

 private:
  static constexpr int kNoSlot = -1;

  // Of one lane.
  struct Inputs {
    const float* partials[kInputsPerLane];  // null for an empty sum
  };

  // A stored subtree is a maximal one with a single owner. Granules past the row's end have its last owner.
  __device__ __forceinline__ int find_slot(int granule, int granule_height) const {
    const int* owners = scratch_.owners;
    int height = 0;
#pragma unroll 1
    for (;; ++height) {
      const int parent_mask = (2 << height) - 1;
      if (owners[granule & ~parent_mask] != owners[granule | parent_mask]) break;
    }
    if (granule % (1 << height) != 0) return kNoSlot;
    return XqaPlan::get_slot(owners[granule], granule << granule_height, height + granule_height);
  }

  // The height of the lowest subtree. Only granules at multiples of its size are inputs of the merge.
  __device__ __forceinline__ int find_spacing_log2() const {
    int start_bits = 0;
#pragma unroll
    for (int granule = get_lane_id(); granule < kMaxChunks; granule += kWarpSize)
      start_bits |= scratch_.slots[granule] != kNoSlot ? granule : 0;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      start_bits |= device::shuffle_xor(start_bits, distance, kWarpSize);
    return __ffs(start_bits) - 1;
  }

  // `partial` is the column's partial sum in slot 0.
  __device__ __forceinline__ Inputs locate_inputs(int first_input, int input_count, int spacing_log2,
                                                  const float* partial) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kInputsPerLane; ++i) {
      const int slot =
          first_input + i < input_count ? scratch_.slots[(first_input + i) << spacing_log2] : kNoSlot;
      inputs.partials[i] = slot != kNoSlot ? partial + int64_t{slot} * plan_.slot_floats : nullptr;
    }
    return inputs;
  }

  __device__ __forceinline__ Partial<kChannelsPerTree> add_inputs(const Inputs& inputs, int channel) const {
    Partial<kChannelsPerTree> sums[kInputsPerLane];
#pragma unroll
    for (int i = 0; i < kInputsPerLane; ++i) {
      if (inputs.partials[i] != nullptr) sums[i] = load_partial(inputs.partials[i], p_.head_dim, channel);
    }
    sums[0].add(sums[1]);
    sums[2].add(sums[3]);
    sums[0].add(sums[2]);
    return sums[0];
  }

  __device__ __forceinline__ static void add_lanes(Partial<kChannelsPerTree>& sum, int lane_count) {
#pragma unroll 1
    for (int distance = 1; distance < lane_count; distance *= 2) {
      Partial<kChannelsPerTree> other{device::shuffle_xor(sum.maximum, distance, kWarpSize),
                                      device::shuffle_xor(sum.weight, distance, kWarpSize)};
#pragma unroll
      for (int i = 0; i < kChannelsPerTree; ++i)
        other.sum[i] = device::shuffle_xor(sum.sum[i], distance, kWarpSize);
      sum.add(other);
    }
  }

  const Params& p_;
  const XqaPlan& plan_;
  Scratch& scratch_;
};

}  // namespace lanecheck::kernels::attention
