// The tags of a warp's registers. Plane p holds byte p of each tag, in the layout of the register file, so a
// handler that moves bytes also moves tags when it runs on the planes.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "reference/emulator/engine/shadow/tag_store.h"
#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

constexpr int kPlaneCount = sizeof(Tag);
// It alone decides whether a byte has a tag.
constexpr int kTopPlane = kPlaneCount - 1;

// The bits of `byte_count` bytes from `byte_offset`.
constexpr uint64_t make_byte_mask(uint32_t byte_offset, uint32_t byte_count) {
  return (byte_count >= 8 ? UINT64_MAX : (uint64_t{1} << 8 * byte_count) - 1) << 8 * byte_offset;
}

constexpr uint32_t count_lane_bytes(Register row) { return row.bits / 8; }
constexpr size_t count_row_bytes(Register row) {
  return row.bits == 64 ? sizeof(Row<uint64_t>) : sizeof(Row<uint32_t>);
}

// 0xff in each byte that has a tag, given a word of the top plane.
template <class Word>
constexpr Word find_tagged_bytes(Word top_bytes) {
  constexpr Word kLowBits = ~Word{0} / 0xff * 0x7f;
  const Word top_bits = ((top_bytes & kLowBits) + kLowBits) & ~top_bytes & ~kLowBits;
  return top_bits | (top_bits - (top_bits >> 7));
}

class TagPlanes {
 public:
  explicit TagPlanes(size_t register_bytes);

  std::byte* get_plane(int plane) const { return planes_ + plane * plane_bytes_; }
  template <class Word = uint32_t>
  Row<Word>& get_row(int plane, Register row) const {
    return *static_cast<Row<Word>*>(__builtin_assume_aligned(get_plane(plane) + row.offset, 64));
  }

  // If false, the row's top plane is zero.
  bool may_have_tags(Register row) const { return row_flags_[row.offset / kFlagBytes] != 0; }
  // Call it after writing the row's top plane.
  LANECHECK_SIMD void update_flag(Register row);

  // 0 in the lanes in which that byte has no tag.
  LANECHECK_SIMD Row<Tag> read_tags(Register row, uint32_t byte_offset) const;
  // Gives each byte of `byte_mask` its lane's tag.
  LANECHECK_SIMD void write_tags(Register row, uint64_t byte_mask, const Row<Tag>& tags, WarpMask lanes);
  void erase_tags(Register row, WarpMask lanes, uint64_t byte_mask = UINT64_MAX) {
    if (may_have_tags(row)) write_tags(row, byte_mask, {}, lanes);
  }
  // Those with a tag on any of the row's bytes.
  LANECHECK_SIMD WarpMask find_tagged_lanes(Register row) const;
  void erase_all_tags();

 private:
  static constexpr size_t kFlagBytes = 64;

  size_t plane_bytes_;
  std::unique_ptr<void, decltype(&std::free)> memory_;
  std::byte* planes_;
  // The row's size in units of kFlagBytes, if it may have tags.
  std::vector<uint8_t> row_flags_;
};

}  // namespace lanecheck::emulator::engine
