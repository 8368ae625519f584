// Runs kernels without their roundings to formats narrower than f32. A narrow element has its usual bits, and
// each of its bytes has a tag with the magnitude of the f32 value.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "reference/emulator/engine/shadow/shadow.h"
#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::engine {

struct RoundingSite {
  SourceLine source;
  DType type;  // f32 stands for tf32.
  Rounding rounding;

  auto operator<=>(const RoundingSite&) const = default;
};

inline std::string_view get_format_name(const RoundingSite& site) {
  return site.type == DType::f32 ? "tf32" : get_name(site.type);
}

struct RoundingCounts {
  uint64_t inexact_count = 0;
  uint64_t overflow_count = 0;   // Finite values that became infinite or NaN.
  uint64_t underflow_count = 0;  // Nonzero values that became zero.

  void add_counts(const RoundingCounts& other) {
    inexact_count += other.inexact_count;
    overflow_count += other.overflow_count;
    underflow_count += other.underflow_count;
  }
};

class UnroundedRun final : public Shadow {
 public:
  // The instructions of `lines` still round.
  explicit UnroundedRun(std::set<SourceLine> lines = {}) : rounded_lines(std::move(lines)) {}

  std::unique_ptr<TagTracker> create_tracker(GroupExecutor& executor) override;

  // Of contiguous elements. `is_unrounded` is set for those that differ from their bits.
  void read_values(const void* memory, DType type, std::span<float> values, std::span<bool> is_unrounded);
  // Stores the rounded bits, and tags them.
  void write_values(void* memory, DType type, std::span<const float> values);

  const std::set<SourceLine> rounded_lines;

  // Trackers add to these under `mutex` when their launch ends.
  std::map<RoundingSite, RoundingCounts> roundings;
  // How many times each line consumed rounded bits in place of a tag's value.
  std::map<SourceLine, uint64_t> losses;
  std::mutex mutex;
};

}  // namespace lanecheck::emulator::engine
