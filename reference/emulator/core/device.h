// An emulated GPU. Devices share no state, and one host thread at a time may use each.
#pragma once

#include <optional>
#include <random>
#include <string>
#include <vector>

#include "reference/emulator/core/findings.h"
#include "reference/emulator/core/kernel.h"
#include "reference/emulator/core/launch_runner.h"
#include "reference/targets/target.h"

namespace lanecheck::emulator {

class EmulatedDevice {
 public:
  // `target` must outlive the device. Blocks run on up to `thread_count` threads.
  EmulatedDevice(const Target& target, CheckerFactory create_checkers, int thread_count);

  const Target& get_target() const { return target_; }
  LocationTable& get_locations() { return locations_; }
  const LocationTable& get_locations() const { return locations_; }
  const TensorMap& get_tensors() const { return memory_->get_tensors(); }
  const FindingList& get_findings() const { return findings_; }

  // Clears the findings. `recorders` observe every block of the case once, on one thread.
  void begin_case(uint64_t schedule_seed, MemoryDescription memory, std::vector<Observer*> recorders = {});

  // Runs the launch to completion, or appends it to the graph under capture. A launch that exceeds the
  // target's limits does not run; it causes a finding and a launch error.
  void submit_launch(Launch launch);
  // Reports a launch on the default stream during graph capture.
  void check_stream(bool is_default_stream, LocationId location);
  // Returns and clears the first launch error.
  std::optional<std::string> take_launch_error();

  // These throw InvalidInputError when called out of order.
  void begin_capture();
  void end_capture();
  void replay_graph();

 private:
  using Graph = std::vector<Launch>;

  void execute_launch(const Launch& launch);

  const Target& target_;
  CheckerFactory create_checkers_;
  int thread_count_;
  LocationTable locations_;

  std::optional<GlobalMemory> memory_;
  std::vector<Observer*> recorders_;
  std::mt19937_64 random_engine_;
  FindingList findings_{locations_};
  int launch_count_ = 0;

  std::optional<std::string> launch_error_;
  std::optional<Graph> captured_graph_;
  std::optional<Graph> graph_;
};

}  // namespace lanecheck::emulator
