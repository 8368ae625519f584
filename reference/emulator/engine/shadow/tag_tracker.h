// Executes instructions, and moves tags with the bytes that they move. Subclasses give tags their meaning.
#pragma once

#include <vector>

#include "reference/emulator/engine/shadow/shadow.h"
#include "reference/emulator/engine/shadow/tag_planes.h"

namespace lanecheck::emulator::engine {

class TagTracker {
 public:
  TagTracker(Shadow& shadow, GroupExecutor& executor);
  virtual ~TagTracker() = default;

  // Precedes each group of blocks.
  void begin_group();
  // If false, the group's instructions bypass execute_instruction.
  bool is_following() const { return unfollowed_tag_ == 0; }
  LANECHECK_SIMD void execute_instruction(Warp& warp, const Instruction& instruction, WarpMask lanes);

  // For Warp::resolve_access, while a handler runs on bits and on tags respectively.
  void record_access(const AccessRequest& request, StateSpace space, WarpMask lanes,
                     const Row<std::byte*>& pointers);
  void replay_access(const AccessRequest& request, WarpMask lanes, Row<std::byte*>& pointers);

 protected:
  struct Access {
    AccessKind kind;
    bool is_global;
    bool is_control;
    WarpMask lanes;
    uint32_t bytes;  // Per lane.
    Row<std::byte*> pointers;
    size_t offset;  // In the staged tags.

    size_t count_bytes() const { return size_t{bytes} * std::bit_width(lanes); }
  };

  // The instruction that is being executed.
  struct Step {
    Warp& warp;
    const Instruction& instruction;
    WarpMask lanes;
    TagPlanes& planes;

    void execute_handler() const { instruction.execute(warp, instruction, lanes); }
    bool is_data_source(size_t index) const {
      return index >= 64 || (instruction.flow.control_sources >> index & 1) == 0;
    }
    template <class Visitor>
    void for_each_tagged_source(Visitor visitor) const {
      for (size_t index = 0; index < instruction.sources.size(); ++index) {
        if (planes.may_have_tags(instruction.sources[index]) && is_data_source(index))
          visitor(instruction.sources[index]);
      }
    }
    void erase_destination_tags(uint64_t byte_mask = UINT64_MAX) const {
      for (const Register destination : instruction.destinations)
        planes.erase_tags(destination, lanes, byte_mask);
    }
  };

  // What the current group stores in global memory if its tags are not followed, or 0 to follow them.
  virtual Tag get_unfollowed_tag() const { return 0; }

  // Each of these runs the handler. The first two are called only if a source may have tags.
  virtual void execute_opaque(const Step& step) = 0;
  virtual void execute_f32(const Step& step) = 0;
  virtual void execute_narrow(const Step& step) = 0;
  virtual void execute_matrix(const Step& step) = 0;
  virtual void execute_atomic(const Step& step) = 0;
  virtual void execute_select(const Step& step) { execute_move(step); }
  // An instruction other than a move or a float atomic made this access.
  virtual void handle_opaque_access(const Step& step, const Access& access) = 0;
  // Called for each global load and store of a move if `stamps_accesses_` is set. It may change the tags.
  virtual void stamp_access(const Step& /*step*/, const Access& /*access*/, std::span<Tag> /*tags*/) {}

  LANECHECK_SIMD void execute_move(const Step& step);
  TagStore::Cursor& get_cursor(const Access& access) {
    return access.is_global ? global_cursor_ : local_cursor_;
  }

  GroupExecutor& executor_;
  bool stamps_accesses_ = false;
  std::vector<Access> accesses_;  // Of the current instruction.
  // The bytes that its atomic accesses found, at `Access::offset`.
  std::vector<std::byte> previous_bytes_;

 private:
  struct SavedRow {
    Register row;
    alignas(32) Row<uint64_t> bits;
    alignas(32) Row<uint64_t> plane;
  };

  LANECHECK_SIMD bool is_byte_move(const Step& step) const;
  LANECHECK_SIMD bool stage_loaded_tags(const Step& step);
  LANECHECK_SIMD void replay_handler(const Step& step, int plane);
  LANECHECK_SIMD void commit_stored_tags(const Step& step, bool has_tags);
  LANECHECK_SIMD bool try_execute_bitwise(const Step& step);
  std::span<Tag> get_staged_tags(const Access& access) {
    return std::span(staged_tags_).subspan(access.offset, access.count_bytes());
  }

  Tag unfollowed_tag_ = 0;
  std::vector<TagPlanes> warp_planes_;
  TagStore local_tags_;  // Of shared and local memory.
  TagStore::Cursor global_cursor_;
  TagStore::Cursor local_cursor_{local_tags_};

  std::vector<SavedRow> control_rows_;
  size_t control_row_count_ = 0;
  size_t staged_byte_count_ = 0;
  std::vector<Tag> staged_tags_;
  std::vector<uint8_t> staged_plane_;
  size_t replayed_access_count_ = 0;
};

}  // namespace lanecheck::emulator::engine
