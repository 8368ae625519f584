// Maps a token to its sequence, visible positions and cache slots. All are read on the device, so a replayed
// graph uses the current lengths and tables.
#pragma once

#include "kernels/common/divisor.h"

namespace lanecheck::kernels::attention {

// Every kernel walks the positions in leaves of this many, aligned to position 0.
constexpr int kLeaf = 64;
constexpr int kUnmapped = -1;

// Positions from `begin` up to but not including `end`.
struct Span {
  int begin;
  int end;

  __device__ __forceinline__ bool contains(int position) const { return position >= begin && position < end; }
  __device__ __forceinline__ bool overlaps(int first, int count) const {
    return max(first, begin) < min(first + count, end);
  }
  __device__ __forceinline__ int get_first_leaf() const { return begin / kLeaf; }
  // An empty span has one, in which everything is masked.
  __device__ __forceinline__ int count_leaves() const {
    return max(ceil_div(end, kLeaf) - get_first_leaf(), 1);
  }
};

struct Sequence {
  int index;
  int first_token;
  int new_tokens;
  int length;  // after the call

  __device__ __forceinline__ int get_position(int token) const {
    return length - new_tokens + token - first_token;
  }
};

struct Paging {
  const int32_t* first_tokens;  // (batch + 1); null for one token each
  const int32_t* lengths;       // (batch)
  const int32_t* table;         // (batch, pages)
  int64_t table_stride;

  Divisor block_size;
  int batch;
  int window;  // counts the query's own position; INT32_MAX for none
  bool lengths_count_new_tokens;
  bool causal;

  __device__ __forceinline__ Sequence get_sequence(int index) const {
    const int first = first_tokens != nullptr ? first_tokens[index] : index;
    const int count = first_tokens != nullptr ? first_tokens[index + 1] - first : 1;
    return {index, first, count, lengths[index] + (lengths_count_new_tokens ? 0 : count)};
  }

  // The last sequence for which `predicate` is true. It must be true for the first.
  template <class Predicate>
  __device__ __forceinline__ Sequence find_last_sequence(Predicate predicate) const {
    int low = 0;
    for (int high = batch - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (predicate(middle, first_tokens != nullptr ? first_tokens[middle] : middle)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return get_sequence(low);
  }

  __device__ __forceinline__ Sequence find_sequence(int token) const {
    // In a decode step the guess is right, which saves a chain of dependent loads.
    const Sequence guess = get_sequence(min(token, batch - 1));
    if (token >= guess.first_token && token < guess.first_token + guess.new_tokens) return guess;
    return find_last_sequence([token](int, int first_token) { return first_token <= token; });
  }

  __device__ __forceinline__ Span get_visible_span(const Sequence& sequence, int token) const {
    const int causal_end = max(sequence.get_position(token) + 1, 0);
    return {max(causal_end - window, 0), causal ? causal_end : sequence.length};
  }

  // Negative if unmapped. `position` must be below the sequence's length.
  __device__ __forceinline__ int get_page(int sequence, int position) const {
    return table[sequence * table_stride + block_size.divide(position).quotient];
  }

  __device__ __forceinline__ int get_slot(int sequence, int position) const {
    const int page = get_page(sequence, position);
    if (page < 0) return kUnmapped;
    return static_cast<int>(page * block_size.get_value() + block_size.divide(position).remainder);
  }
};

}  // namespace lanecheck::kernels::attention
