#include "reference/emulator/engine/shadow/tag_tracker.h"

#include <algorithm>

#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::engine {
namespace {

// Calls visitor(memory, offset in the access's tags, byte count) for each run of lanes with consecutive
// bytes.
template <class Access, class Visitor>
void for_each_run(const Access& access, Visitor visitor) {
  for (WarpMask lanes = access.lanes; lanes != 0;) {
    const int first_lane = std::countr_zero(lanes);
    int lane = first_lane;
    do {
      lanes &= lanes - 1;
      ++lane;
    } while (std::countr_zero(lanes) == lane && lanes != 0 &&
             access.pointers[lane] == access.pointers[lane - 1] + access.bytes);
    visitor(access.pointers[first_lane], size_t{access.bytes} * first_lane,
            size_t{access.bytes} * (lane - first_lane));
  }
}

// Constant sizes let the copy be inlined.
[[gnu::always_inline]] inline void copy_row(void* destination, const void* source, Register row) {
  if (row.bits == 64) {
    std::memcpy(destination, source, sizeof(Row<uint64_t>));
  } else {
    std::memcpy(destination, source, sizeof(Row<uint32_t>));
  }
}

// The bytes of one operand of a bitwise operation that pass to the result with their tags, and those whose
// tags the result neither keeps nor discards. The top bit of a byte may be a sign, which tags do not hold.
struct BitwiseEffect {
  uint32_t kept_bytes;
  uint32_t mixed_bytes;
};

[[gnu::always_inline]] inline BitwiseEffect find_bitwise_effect(bool is_and, uint32_t tagged_bytes,
                                                                uint32_t other_bits,
                                                                uint32_t other_tagged_bytes) {
  constexpr uint32_t kLowBits = 0x7f7f7f7f;
  const uint32_t zero_bytes = ~find_tagged_bytes(other_bits & kLowBits) & ~other_tagged_bytes;
  const uint32_t full_bytes = ~find_tagged_bytes(~other_bits & kLowBits) & ~other_tagged_bytes;
  const uint32_t and_mask = is_and ? ~0U : 0;
  return {tagged_bytes & ((full_bytes & and_mask) | (zero_bytes & ~and_mask)),
          tagged_bytes & ~(zero_bytes | (full_bytes & and_mask))};
}

}  // namespace

TagTracker::TagTracker(Shadow& shadow, GroupExecutor& executor)
    : executor_(executor), global_cursor_(shadow.global_tags) {
  const size_t warp_count = executor.blocks.size() * executor.context.get_waves_per_block();
  while (warp_planes_.size() < warp_count) warp_planes_.emplace_back(executor.count_register_bytes());
}

void TagTracker::begin_group() {
  unfollowed_tag_ = get_unfollowed_tag();
  for (TagPlanes& planes : warp_planes_) planes.erase_all_tags();
}

LANECHECK_SIMD void TagTracker::execute_instruction(Warp& warp, const Instruction& instruction,
                                                    WarpMask lanes) {
  const Step step{warp, instruction, lanes, warp_planes_[warp.index]};
  accesses_.clear();
  staged_byte_count_ = 0;
  bool has_tagged_source = false;
  step.for_each_tagged_source([&](Register /*source*/) { has_tagged_source = true; });
  switch (instruction.flow.kind) {
    case FlowKind::select:
      return has_tagged_source ? execute_select(step) : execute_move(step);
    case FlowKind::move:
      if (!has_tagged_source || is_byte_move(step)) return execute_move(step);
      break;
    case FlowKind::bitwise_and:
    case FlowKind::bitwise_or:
      if (has_tagged_source && try_execute_bitwise(step)) return;
      break;
    case FlowKind::f32:
      if (has_tagged_source) return execute_f32(step);
      break;
    case FlowKind::narrow:
      return execute_narrow(step);
    case FlowKind::matrix:
      return execute_matrix(step);
    case FlowKind::float_atomic_add:
      return execute_atomic(step);
    case FlowKind::opaque_rounding:
      has_tagged_source = true;
      break;
    case FlowKind::opaque:
      break;
  }
  if (has_tagged_source) {
    execute_opaque(step);
  } else {
    step.execute_handler();
    step.erase_destination_tags();
  }
  for (const Access& access : accesses_) {
    if (!access.is_control) handle_opaque_access(step, access);
  }
}

void TagTracker::record_access(const AccessRequest& request, StateSpace space, WarpMask lanes,
                               const Row<std::byte*>& pointers) {
  const bool is_global = space == StateSpace::global || space == StateSpace::constant;
  if (!is_following() && (!is_global || request.kind == AccessKind::load)) return;
  const Access access{request.kind,  is_global, request.is_control, lanes,
                      request.bytes, pointers,  staged_byte_count_};
  if (!is_following()) {
    return for_each_run(access, [&](const std::byte* memory, size_t /*offset*/, size_t bytes) {
      global_cursor_.fill_tags(memory, bytes, unfollowed_tag_);
    });
  }
  accesses_.push_back(access);
  staged_byte_count_ += access.count_bytes();
  if (request.kind != AccessKind::atomic) return;
  previous_bytes_.resize(staged_byte_count_);
  for_each_run(access, [&](const std::byte* memory, size_t offset, size_t bytes) {
    std::memcpy(&previous_bytes_[access.offset + offset], memory, bytes);
  });
}

// An access to generic addresses was recorded once for each state space. A replay omits updates of barriers.
void TagTracker::replay_access(const AccessRequest& request, WarpMask lanes, Row<std::byte*>& pointers) {
  while (lanes != 0) {
    const Access& access = accesses_.at(replayed_access_count_++);
    if (access.is_control != request.is_control || access.bytes != request.bytes) continue;
    auto* staged_bytes = reinterpret_cast<std::byte*>(staged_plane_.data()) + access.offset;
    for_each_lane(access.lanes, [&](int lane) {
      pointers[lane] = access.is_control ? access.pointers[lane] : staged_bytes + size_t{access.bytes} * lane;
    });
    lanes &= ~access.lanes;
  }
}

LANECHECK_SIMD bool TagTracker::is_byte_move(const Step& step) const {
  const Instruction& instruction = step.instruction;
  for (uint64_t indices = instruction.flow.bit_count_sources; indices != 0; indices &= indices - 1) {
    const Register source = instruction.sources[std::countr_zero(indices)];
    uint64_t combined = 0;
    for_each_lane(step.lanes, [&](int lane) { combined |= step.warp.read_lane(source, lane); });
    if (combined % 8 != 0) return false;
  }
  // A replay cannot give one row both its bits and its tags. Zeros serve as either.
  for (uint64_t indices = instruction.flow.control_sources; indices != 0; indices &= indices - 1) {
    const auto control_index = static_cast<size_t>(std::countr_zero(indices));
    if (control_index >= instruction.sources.size()) break;
    const Register control = instruction.sources[control_index];
    for (size_t index = 0; index < instruction.sources.size(); ++index) {
      if (instruction.sources[index].offset != control.offset || !step.is_data_source(index)) continue;
      if (step.planes.may_have_tags(control) || step.warp.get_row(control) != Row<uint32_t>{}) return false;
    }
  }
  return true;
}

LANECHECK_SIMD void TagTracker::execute_move(const Step& step) {
  const Instruction& instruction = step.instruction;
  control_row_count_ = 0;
  for (size_t index = 0; index < instruction.sources.size(); ++index) {
    if (step.is_data_source(index)) continue;
    const Register row = instruction.sources[index];
    const auto saved_rows = std::span(control_rows_).first(control_row_count_);
    if (std::ranges::any_of(saved_rows,
                            [&](const SavedRow& saved) { return saved.row.offset == row.offset; }))
      continue;
    if (control_row_count_ == control_rows_.size()) control_rows_.emplace_back();
    SavedRow& saved = control_rows_[control_row_count_++];
    saved.row = row;
    copy_row(saved.bits.data(), step.warp.registers + row.offset, row);
  }
  bool has_tags = false;
  step.for_each_tagged_source([&](Register /*source*/) { has_tags = true; });
  step.execute_handler();
  if (!accesses_.empty()) has_tags = stage_loaded_tags(step) || has_tags;

  const auto may_have_tags = [&](Register row) { return step.planes.may_have_tags(row); };
  if (has_tags || std::ranges::any_of(instruction.destinations, may_have_tags)) {
    for (int plane = has_tags ? 0 : kTopPlane; plane < kPlaneCount; ++plane) replay_handler(step, plane);
    for (const Register destination : instruction.destinations) {
      if (destination.bits == 1) step.planes.get_row(kTopPlane, destination) = {};
      step.planes.update_flag(destination);
    }
  }
  if (!accesses_.empty()) commit_stored_tags(step, has_tags);
}

// Returns whether any loaded byte has a tag.
LANECHECK_SIMD bool TagTracker::stage_loaded_tags(const Step& step) {
  staged_tags_.assign(staged_byte_count_, 0);
  if (staged_plane_.size() < staged_byte_count_) staged_plane_.resize(staged_byte_count_);
  bool has_tags = false;
  for (const Access& access : accesses_) {
    if (access.kind != AccessKind::load || access.is_control) continue;
    const std::span<Tag> tags = get_staged_tags(access);
    for_each_run(access, [&](const std::byte* memory, size_t offset, size_t bytes) {
      has_tags = get_cursor(access).read_tags(memory, tags.subspan(offset, bytes)) || has_tags;
    });
    if (stamps_accesses_ && access.is_global) {
      stamp_access(step, access, tags);
      has_tags = true;
    }
  }
  return has_tags;
}

LANECHECK_SIMD void TagTracker::replay_handler(const Step& step, int plane) {
  const int shift = 8 * plane;
  for (const Access& access : accesses_) {
    if (access.kind != AccessKind::load) continue;
    uint8_t* __restrict bytes = staged_plane_.data() + access.offset;
    for (const Tag tag : get_staged_tags(access)) *bytes++ = static_cast<uint8_t>(tag >> shift);
  }
  std::byte* const plane_bytes = step.planes.get_plane(plane);
  const auto control_rows = std::span(control_rows_).first(control_row_count_);
  for (SavedRow& saved : control_rows) {
    copy_row(saved.plane.data(), plane_bytes + saved.row.offset, saved.row);
    copy_row(plane_bytes + saved.row.offset, saved.bits.data(), saved.row);
  }

  Warp& warp = step.warp;
  std::byte* const registers = std::exchange(warp.registers, plane_bytes);
  warp.is_replaying = true;
  replayed_access_count_ = 0;
  step.execute_handler();
  warp.is_replaying = false;
  for (const SavedRow& saved : control_rows) {
    const bool is_written =
        std::ranges::contains(step.instruction.destinations, saved.row.offset, &Register::offset);
    const WarpMask restored_lanes = is_written ? ~step.lanes : kFullMask;
    if (saved.row.bits == 64) {
      warp.write_row(saved.row, saved.plane, restored_lanes);
    } else {
      warp.write_row(saved.row, *reinterpret_cast<const Row<uint32_t>*>(saved.plane.data()), restored_lanes);
    }
  }
  warp.registers = registers;

  for (const Access& access : accesses_) {
    if (access.kind != AccessKind::store) continue;
    const uint8_t* __restrict bytes = staged_plane_.data() + access.offset;
    for (Tag& tag : get_staged_tags(access)) tag |= Tag{*bytes++} << shift;
  }
}

LANECHECK_SIMD void TagTracker::commit_stored_tags(const Step& step, bool has_tags) {
  for (const Access& access : accesses_) {
    if (access.kind == AccessKind::load || access.is_control) continue;
    const std::span<Tag> tags = get_staged_tags(access);
    const bool is_stamped = stamps_accesses_ && access.is_global;
    if (is_stamped) stamp_access(step, access, tags);
    for_each_run(access, [&](const std::byte* memory, size_t offset, size_t bytes) {
      if (has_tags || is_stamped) {
        get_cursor(access).write_tags(memory, tags.subspan(offset, bytes));
      } else {
        get_cursor(access).erase_tags(memory, bytes);
      }
    });
  }
}

// Returns false, having done nothing, if the result mixes a tagged byte with other bits.
LANECHECK_SIMD bool TagTracker::try_execute_bitwise(const Step& step) {
  const Instruction& instruction = step.instruction;
  const Register a = instruction.sources[0];
  const Register b = instruction.sources[1];
  const Register result = instruction.destinations[0];
  const bool is_and = instruction.flow.kind == FlowKind::bitwise_and;
  // A lane of 64 bits is two words.
  const uint32_t word_shift = result.bits == 64 ? 1 : 0;
  const uint32_t word_count = kLaneCount << word_shift;
  const auto width_mask = static_cast<uint32_t>(make_byte_mask(0, count_lane_bytes(result)));
  const auto get_words = [](std::byte* base, Register row) {
    return reinterpret_cast<uint32_t*>(base + row.offset);
  };
  const uint32_t* a_bits = get_words(step.warp.registers, a);
  const uint32_t* b_bits = get_words(step.warp.registers, b);
  const uint32_t* a_top = get_words(step.planes.get_plane(kTopPlane), a);
  const uint32_t* b_top = get_words(step.planes.get_plane(kTopPlane), b);

  std::array<uint32_t, size_t{2} * kLaneCount> a_masks;
  std::array<uint32_t, size_t{2} * kLaneCount> b_masks;
  std::array<uint32_t, size_t{2} * kLaneCount> inactive_masks;
  uint32_t mixed_bytes = 0;
  for (uint32_t i = 0; i < word_count; ++i) {
    inactive_masks[i] = (step.lanes >> (i >> word_shift) & 1) - 1;
    const uint32_t a_tagged = find_tagged_bytes(a_top[i]) & width_mask & ~inactive_masks[i];
    const uint32_t b_tagged = find_tagged_bytes(b_top[i]) & width_mask & ~inactive_masks[i];
    const BitwiseEffect a_effect = find_bitwise_effect(is_and, a_tagged, b_bits[i], b_tagged);
    const BitwiseEffect b_effect = find_bitwise_effect(is_and, b_tagged, a_bits[i], a_tagged);
    a_masks[i] = a_effect.kept_bytes;
    b_masks[i] = b_effect.kept_bytes;
    mixed_bytes |= a_effect.mixed_bytes | b_effect.mixed_bytes;
  }
  if (mixed_bytes != 0) return false;
  step.execute_handler();
  for (int plane = 0; plane < kPlaneCount; ++plane) {
    std::byte* const base = step.planes.get_plane(plane);
    const uint32_t* a_words = get_words(base, a);
    const uint32_t* b_words = get_words(base, b);
    uint32_t* words = get_words(base, result);
    for (uint32_t i = 0; i < word_count; ++i)
      words[i] = (a_words[i] & a_masks[i]) | (b_words[i] & b_masks[i]) | (words[i] & inactive_masks[i]);
  }
  step.planes.update_flag(result);
  return true;
}

}  // namespace lanecheck::emulator::engine
