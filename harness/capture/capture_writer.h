#pragma once

#include <filesystem>
#include <memory>

#include "golden/files/case_file.h"
#include "harness/replay/captured_launch.h"
#include "reference/emulator/ptx/module.h"

namespace lanecheck {

// Collects launches in memory, storing equal contents once, and writes them as a capture file.
class CaptureWriter {
 public:
  // `target` is the GPU's, and must outlive the writer.
  explicit CaptureWriter(const Target& target);
  ~CaptureWriter();

  // Reads the fusion record with the tools in `options`, and drops the pages of large ranges that the launch
  // does not access. A kernel that the emulator refuses is stored whole.
  void add_launch(CapturedLaunch launch, const emulator::ptx::ModuleOptions& options);
  // Stores the launch as it is.
  void add_prepared_launch(const CapturedLaunch& launch);

  // Throws InvalidInputError if there is no launch.
  CaseFile build_file() const;
  // The file appears whole or not at all. Throws InvalidInputError as above, or if `path` is a
  // file that lanecheck did not write.
  void write_file(const std::filesystem::path& path) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lanecheck
