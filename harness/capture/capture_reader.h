#pragma once

#include <memory>

#include "golden/files/case_file.h"
#include "harness/replay/captured_launch.h"
#include "reference/targets/target.h"

namespace lanecheck {

class CaptureReader {
 public:
  // Verifies every digest and every launch's description. Throws InvalidInputError, without the file's name.
  explicit CaptureReader(CaseFile file);
  ~CaptureReader();

  const Target& get_target() const;
  int64_t get_launch_count() const;
  // Copies the launch's memory out of the file.
  CapturedLaunch read_launch(int64_t index) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lanecheck
