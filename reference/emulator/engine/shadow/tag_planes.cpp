#include "reference/emulator/engine/shadow/tag_planes.h"

#include <new>

namespace lanecheck::emulator::engine {
namespace {

template <class Word>
[[gnu::always_inline]] inline Row<Tag> read_row_tags(const TagPlanes& planes, Register row, uint32_t shift) {
  Row<Tag> tags{};
#pragma GCC unroll 4
  for (int plane = 0; plane < kPlaneCount; ++plane) {
    const Row<Word>& words = planes.get_row<Word>(plane, row);
    for (int lane = 0; lane < kLaneCount; ++lane)
      tags[lane] |= static_cast<Tag>(words[lane] >> shift & 0xff) << 8 * plane;
  }
  for (Tag& tag : tags) tag = is_tag(tag) ? tag : 0;
  return tags;
}

template <class Word>
[[gnu::always_inline]] inline void write_row_tags(const TagPlanes& planes, Register row, Word byte_mask,
                                                  const Row<Tag>& tags, WarpMask lanes, int first_plane) {
  Row<Word> masks;
  for (uint32_t lane = 0; lane < kLaneCount; ++lane)
    masks[lane] = byte_mask & (Word{0} - (lanes >> lane & 1));
  for (int plane = first_plane; plane < kPlaneCount; ++plane) {
    Row<Word>& words = planes.get_row<Word>(plane, row);
    for (int lane = 0; lane < kLaneCount; ++lane) {
      const Word repeated = Word{tags[lane] >> 8 * plane & 0xff} * (~Word{0} / 0xff);
      words[lane] ^= (words[lane] ^ repeated) & masks[lane];
    }
  }
}

}  // namespace

// The odd cache line keeps the planes' rows in different cache sets.
TagPlanes::TagPlanes(size_t register_bytes)
    : plane_bytes_((register_bytes + 127) / 128 * 128 + 64),
      memory_(std::calloc(kPlaneCount * plane_bytes_ + 64, 1), std::free),
      planes_(static_cast<std::byte*>(memory_.get()) + -reinterpret_cast<uintptr_t>(memory_.get()) % 64),
      row_flags_(plane_bytes_ / kFlagBytes) {
  if (!memory_) throw std::bad_alloc();
}

LANECHECK_SIMD void TagPlanes::update_flag(Register row) {
  uint32_t combined = 0;
  for (const uint32_t word : get_row(kTopPlane, row)) combined |= word;
  if (row.bits == 64) {
    for (const uint64_t word : get_row<uint64_t>(kTopPlane, row)) combined |= word | word >> 32;
  }
  row_flags_[row.offset / kFlagBytes] = combined != 0 ? count_row_bytes(row) / kFlagBytes : 0;
}

LANECHECK_SIMD Row<Tag> TagPlanes::read_tags(Register row, uint32_t byte_offset) const {
  if (!may_have_tags(row)) return {};
  return row.bits == 64 ? read_row_tags<uint64_t>(*this, row, 8 * byte_offset)
                        : read_row_tags<uint32_t>(*this, row, 8 * byte_offset);
}

LANECHECK_SIMD void TagPlanes::write_tags(Register row, uint64_t byte_mask, const Row<Tag>& tags,
                                          WarpMask lanes) {
  Tag combined = 0;
  for (const Tag tag : tags) combined |= tag;
  const int first_plane = combined != 0 ? 0 : kTopPlane;
  if (row.bits == 64) {
    write_row_tags<uint64_t>(*this, row, byte_mask, tags, lanes, first_plane);
  } else {
    write_row_tags<uint32_t>(*this, row, byte_mask, tags, lanes, first_plane);
  }
  update_flag(row);
}

LANECHECK_SIMD WarpMask TagPlanes::find_tagged_lanes(Register row) const {
  WarpMask lanes = 0;
  const uint64_t byte_mask = make_byte_mask(0, count_lane_bytes(row));
  for (uint32_t lane = 0; may_have_tags(row) && lane < kLaneCount; ++lane) {
    const uint64_t word =
        row.bits == 64 ? get_row<uint64_t>(kTopPlane, row)[lane] : get_row(kTopPlane, row)[lane];
    lanes |= WarpMask{(find_tagged_bytes(word) & byte_mask) != 0} << lane;
  }
  return lanes;
}

void TagPlanes::erase_all_tags() {
  for (size_t index = 0; index < row_flags_.size(); ++index) {
    if (row_flags_[index] != 0)
      std::memset(get_plane(kTopPlane) + index * kFlagBytes, 0,
                  std::exchange(row_flags_[index], 0) * kFlagBytes);
  }
}

}  // namespace lanecheck::emulator::engine
