// An emulated device with every checker, the optional traces and the JSON report.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reference/emulator/core/device.h"

namespace lanecheck::emulator {

class DataflowTrace;
class LaneLog;

struct CaseSettings {
  uint64_t schedule_seed = 0;  // Determines the order of blocks, waves and lanes.
  bool log_lanes = false;
  MemoryDescription memory{};
  std::string slice_query{};  // JSON, or empty; see "The report" in docs/emulator.md.
};

// A finding with its source locations resolved.
struct ReportedFinding {
  FindingKind kind;
  std::string text;  // "k.py:5: thread 38 (lane 6 of wave 1) in block (0, 0, 0): " and `message`.
  std::string message;
  SourceLocation source;
  SourceLocation kernel;  // Where it was launched.
  Index3 block;
  // All three are Finding::kNoThread if the launch itself is invalid.
  int thread;
  int wave;
  int lane;
  int64_t count;                         // Of all violations of this rule at this position.
  std::optional<TensorElement> element;  // Set if the finding concerns a tensor.
  int shuffle_width;                     // For FindingKind::bad_shuffle_width.
};

class Emulator {
 public:
  // `target` must outlive the emulator.
  explicit Emulator(const Target& target, int thread_count = 1);
  ~Emulator();

  EmulatedDevice& get_device() { return device_; }

  // Clears the findings and the traces.
  void begin_case(CaseSettings settings);
  // All findings of the current case, likely causes first.
  std::vector<ReportedFinding> list_findings() const;
  std::vector<std::string> list_unchecked_rules() const;
  // The findings and traces of the current case; see docs/emulator.md.
  std::string serialize_report() const;

 private:
  EmulatedDevice device_;
  std::unique_ptr<LaneLog> lane_log_;
  std::unique_ptr<DataflowTrace> dataflow_;
  std::string slice_query_;
};

}  // namespace lanecheck::emulator
