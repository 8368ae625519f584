// One run of a launch's grid. A launch may take several; see launch_runner.h.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "reference/emulator/core/findings.h"
#include "reference/emulator/core/kernel.h"
#include "reference/emulator/core/schedule.h"

namespace lanecheck::emulator {

class RunFootprint;

// Lanes of one global load whose values depend on the order of their block's threads.
struct RacingLoad {
  uint64_t key;  // See compute_load_key.
  LaneMask lanes;
};

// Identifies one execution of a load within its group, in any run.
uint64_t compute_load_key(const MemoryAccess& access);

// What a group did that produced undefined values.
struct GroupRecord {
  uint64_t sequence = 0;
  uint64_t digest = 0;      // Of its stores and its findings.
  uint64_t poll_count = 0;  // Calls of is_aborted, as a reproducible measure of its work.
  std::vector<LocationId> sites{};
  std::vector<RacingLoad> racing_loads{};  // In ascending order of key.
};

// Changes the undefined values of a run.
struct PoisonSettings {
  const std::vector<GroupRecord>& ordinary_groups;  // In ascending order of sequence.
  std::map<LocationId, std::byte> site_bytes;
};

struct RunSettings {
  GridSchedule schedule;
  int thread_count = 1;
  bool is_undoable = false;
  // The run aborts if one group accesses a byte that another writes, so the race checker needs no history of
  // earlier groups.
  bool assumes_independence = false;
  bool compares_stored_values = false;
  // If set, the race checker keeps the history of earlier groups for these host pages only.
  const std::unordered_set<uint64_t>* contended_pages = nullptr;
  bool is_recorded = false;
  std::vector<uint64_t> selected_groups{};  // Ascending sequence numbers. Empty selects all.
  const PoisonSettings* poison = nullptr;
  // The undefined values that reach an output, and so are reported: ascending sequence numbers, by site.
  std::map<LocationId, std::vector<uint64_t>> reported_sites{};
};

// Why a run's results are void, in ascending order of precedence.
enum class AbortReason : uint8_t { none, overlapping_stores, dependent_groups, stalled_group };

// The state that the threads of one run share.
struct LaunchContext : Launch {
  const Target& target;
  GlobalMemory& memory;
  LocationTable& locations;
  int number;  // Within the case, from 1.
  const RunSettings& settings;
  RunFootprint* footprint;  // Null unless the run is undoable.

  BlockQueue queue{settings.selected_groups.empty() ? settings.schedule.get_group_count()
                                                    : settings.selected_groups.size()};
  std::vector<std::atomic_flag> used_shared_arrays =
      std::vector<std::atomic_flag>(kernel->memory.shared_arrays.size());
  std::atomic<uint64_t> static_shared_bytes = 0;
  // Every access reads it, so it shares no cache line with the queue.
  alignas(64) std::atomic<AbortReason> abort_reason = AbortReason::none;
};

struct PrintedText {
  uint64_t sequence;
  std::string text;
};

// What one thread of a run produces.
struct ThreadOutput {
  FindingList findings;
  std::vector<PrintedText> texts{};
  std::vector<GroupRecord> groups{};
  std::optional<uint64_t> stopping_group{};  // The sequence number of the group that stopped the launch.
};

}  // namespace lanecheck::emulator
