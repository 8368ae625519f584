#pragma once

#include <span>
#include <unordered_map>

#include "reference/ops/paged_attention/attention.h"

namespace lanecheck {

// A view of a cache after the call: the appended rows overlay the input tensor, which is not copied. Slots
// come from Attention::get_slot(), and slot -1 reads as zeros. Codes are not scaled.
class CacheRows {
 public:
  // `appended` has a row of Hkv·D codes for each of attention.writes.slots.
  CacheRows(const Attention& attention, const KvCache& kv_cache, Tensor appended);

  const Tensor& get_appended_rows() const { return appended_; }

  // One head's layout.head_dim codes, widened.
  void read_row(int64_t slot, int64_t kv_head, float* row) const;
  // The same as bits of the activation type, which holds every 8-bit code exactly.
  void read_row(int64_t slot, int64_t kv_head, uint16_t* row) const;

  // Prefetches rows. Those of one head are too far apart for the hardware prefetcher.
  void prefetch_rows(std::span<const int64_t> slots, int64_t kv_head) const;

 private:
  int64_t get_row_bytes() const {
    return count_storage_bytes(kv_cache_.cache.get_dtype(), kv_cache_.layout.head_dim);
  }
  // Valid until the thread's next call.
  const std::byte* get_codes(int64_t slot, int64_t kv_head) const;

  const KvCache& kv_cache_;
  DType activation_;
  Tensor appended_;
  std::unordered_map<int64_t, int64_t> appended_row_of_slot_;
  std::vector<int64_t> channel_offsets_;  // of each head and channel
  bool is_contiguous_;
};

}  // namespace lanecheck
