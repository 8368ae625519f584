#include "reference/ops/paged_attention/cache_rows.h"

#include <cstring>

#include "reference/numerics/microscaling.h"
#include "reference/numerics/rows.h"

namespace lanecheck {

CacheRows::CacheRows(const Attention& attention, const KvCache& kv_cache, Tensor appended)
    : kv_cache_(kv_cache),
      activation_(attention.activation),
      appended_(std::move(appended)),
      is_contiguous_(kv_cache.layout.order == PageOrder::token_major ||
                     kv_cache.layout.order == PageOrder::head_major) {
  for (int64_t row = 0; row < attention.writes.count_rows(); ++row)
    appended_row_of_slot_[attention.writes.slots[row]] = row;
  for (int64_t head = 0; head < attention.kv_head_count; ++head) {
    for (int64_t channel = 0; channel < kv_cache.layout.head_dim; ++channel)
      channel_offsets_.push_back(kv_cache.layout.get_channel_offset(head, channel));
  }
}

const std::byte* CacheRows::get_codes(int64_t slot, int64_t kv_head) const {
  const CacheLayout& layout = kv_cache_.layout;
  if (const auto found = appended_row_of_slot_.find(slot); found != appended_row_of_slot_.end())
    return appended_.get_address((found->second * layout.head_count + kv_head) * layout.head_dim);

  const int64_t* offsets = &channel_offsets_[kv_head * layout.head_dim];
  if (slot >= 0 && is_contiguous_)
    return kv_cache_.cache.get_address(layout.get_slot_offset(slot) + offsets[0]);

  thread_local std::vector<std::byte> gathered;
  gathered.assign(get_row_bytes(), std::byte{0});
  if (slot >= 0) {
    const int64_t element_bytes = kv_cache_.cache.get_element_size();
    const int64_t start = layout.get_slot_offset(slot);
    for (int64_t channel = 0; channel < layout.head_dim; ++channel)
      std::memcpy(&gathered[channel * element_bytes], kv_cache_.cache.get_address(start + offsets[channel]),
                  element_bytes);
  }
  return gathered.data();
}

void CacheRows::prefetch_rows(std::span<const int64_t> slots, int64_t kv_head) const {
  constexpr int64_t kLineBytes = 64;
  for (const int64_t slot : slots) {
    if (slot < 0 || !is_contiguous_) continue;
    const std::byte* row = get_codes(slot, kv_head);
    for (int64_t byte = 0; byte < get_row_bytes(); byte += kLineBytes)
      __builtin_prefetch(row + byte, /*rw=*/0, /*locality=*/2);
  }
}

void CacheRows::read_row(int64_t slot, int64_t kv_head, float* row) const {
  // An unrounded run appends f32 rows.
  const bool is_wide =
      appended_ && appended_.get_dtype() == DType::f32 && appended_row_of_slot_.contains(slot);
  const DType type = is_wide ? DType::f32 : kv_cache_.cache.get_dtype();
  const std::byte* codes = get_codes(slot, kv_head);
  if (type != DType::e2m1) return widen_row(type, codes, row, kv_cache_.layout.head_dim);
  for (int64_t channel = 0; channel < kv_cache_.layout.head_dim; ++channel)
    row[channel] =
        microscaling::widen_bits(type, std::to_integer<uint32_t>(codes[channel / 2]) >> (channel % 2 * 4));
}

void CacheRows::read_row(int64_t slot, int64_t kv_head, uint16_t* row) const {
  const int64_t head_dim = kv_cache_.layout.head_dim;
  if (kv_cache_.cache.get_dtype() == activation_) {
    std::memcpy(row, get_codes(slot, kv_head), head_dim * sizeof(uint16_t));
    return;
  }
  thread_local std::vector<float> widened;
  widened.resize(head_dim);
  read_row(slot, kv_head, widened.data());
  narrow_row(activation_, widened.data(), row, head_dim);
}

}  // namespace lanecheck
