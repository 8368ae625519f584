// The contents of a report. json.h, text.h and markup.h convert them to each format.
#pragma once

#include <optional>
#include <set>

#include "harness/explain/explanation.h"
#include "harness/report/lane_map.h"
#include "harness/run/launcher.h"
#include "harness/verdict/result.h"

namespace lanecheck {

struct ReproducerReport {
  std::string case_id;
  std::string replay_command;
  std::string file{};  // empty if it was not saved
};

struct CaseReport {
  Result result{};
  std::string text{};  // `result`, formatted; `verify` drops it unless the case failed

  // From `verify`.
  std::string output_digest{};             // of a `bounded` case, with which two backends can be compared
  std::optional<bool> is_deterministic{};  // if the case ran more than once
  std::optional<int> first_failed_run{};   // counted from 1, unless it was the first
  std::optional<FailureKind> failure_kind{};
  std::optional<double> time_limit{};          // in seconds, after a timeout
  std::vector<std::string> unchecked_rules{};  // until they are merged into RunReport::unchecked_rules
  std::optional<ReproducerReport> reproducer{};

  std::vector<LaneMap> lane_maps{};                        // from `lanes`, and from `verify` after a failure
  std::optional<std::vector<ReportedFinding>> findings{};  // from `lanes`
  std::optional<Explanation> explanation{};                // from `explain`
};

// The same in every shard of a run.
struct SelectionSummary {
  std::string digest;  // of the case ids
  size_t case_count = 0;
  size_t gpu_only_count = 0;  // of the cases that are too large for the emulator, which case_count omits
  std::vector<std::string> exclusion_notes;

  bool operator==(const SelectionSummary&) const = default;
};

struct ShardId {
  int index = 1;
  int count = 1;
};

// The report of `verify`, `check` or `report`.
struct RunReport {
  std::string backend;  // "file" for `check`
  std::string target;
  std::string device{};
  std::string build_digest{};
  std::optional<SelectionSummary> selection{};
  std::optional<ShardId> shard{};
  std::optional<std::set<std::string>> unchecked_rules{};
  std::vector<CaseReport> cases{};
};

inline int64_t count_verdict(const std::vector<CaseReport>& cases, Verdict verdict) {
  return std::ranges::count(cases, verdict, [](const CaseReport& report) { return report.result.verdict; });
}

}  // namespace lanecheck
