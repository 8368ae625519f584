#pragma once

#include "golden/files/recorded_call.h"
#include "harness/run/launcher.h"

namespace lanecheck {

struct ReproducerOptions {
  const Target& target;
  int64_t guard_bytes;
  int repeat_count;    // the maximum number of runs of each candidate
  bool is_diagnosed;   // if false, mismatches are compared by the emulator's findings only
  double max_seconds;  // after which no candidate is started
};

struct Reproducer {
  Case minimal_case;
  int repeat_count;  // the number of runs up to the first failure
  // The case with the kernel's outputs. Absent if `check` would pass it, as after a write to a guard band.
  std::optional<CaseFile> file;
};

// The smallest case with the verdict and cause of `failing_case`, or nullopt if that does not fail again.
std::optional<Reproducer> find_reproducer(const Case& failing_case, Launcher& launcher,
                                          const ReproducerOptions& options);

}  // namespace lanecheck
