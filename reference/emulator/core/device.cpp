#include "reference/emulator/core/device.h"

#include <utility>

#include "reference/emulator/core/launch_limits.h"
#include "reference/error.h"

namespace lanecheck::emulator {

// NOLINTNEXTLINE(bugprone-random-generator-seed): begin_case seeds the engine.
EmulatedDevice::EmulatedDevice(const Target& target, CheckerFactory create_checkers, int thread_count)
    : target_(target), create_checkers_(std::move(create_checkers)), thread_count_(thread_count) {
  require(thread_count >= 1, "the emulator's thread count must be at least 1, not {}", thread_count);
  begin_case(0, {});
}

void EmulatedDevice::begin_case(uint64_t schedule_seed, MemoryDescription memory,
                                std::vector<Observer*> recorders) {
  random_engine_.seed(schedule_seed);
  memory_.emplace(std::move(memory));
  recorders_ = std::move(recorders);
  findings_ = FindingList(locations_);
  launch_count_ = 0;
}

void EmulatedDevice::submit_launch(Launch launch) {
  if (const auto message = find_exceeded_limit(launch.config, target_)) {
    findings_.add({.kind = FindingKind::launch_limit_exceeded,
                   .kernel = launch.location,
                   .location = launch.location,
                   .message = *message});
    if (!launch_error_) launch_error_ = locations_.resolve(launch.location).format_brief() + ": " + *message;
  } else if (captured_graph_) {
    captured_graph_->push_back(std::move(launch));
  } else {
    execute_launch(launch);
  }
}

void EmulatedDevice::check_stream(bool is_default_stream, LocationId location) {
  if (!is_default_stream || !captured_graph_) return;
  findings_.add({.kind = FindingKind::wrong_stream,
                 .kernel = location,
                 .location = location,
                 .message = "launch on the default stream while call->stream is being captured; "
                            "a GPU would omit it from the graph"});
}

std::optional<std::string> EmulatedDevice::take_launch_error() {
  require(!captured_graph_, "cannot synchronise during graph capture");
  return std::exchange(launch_error_, std::nullopt);
}

void EmulatedDevice::begin_capture() {
  require(!captured_graph_, "a graph is already being captured");
  captured_graph_.emplace();
}

void EmulatedDevice::end_capture() {
  require(captured_graph_.has_value(), "no graph is being captured");
  graph_ = std::exchange(captured_graph_, std::nullopt);
}

void EmulatedDevice::replay_graph() {
  require(graph_ && !captured_graph_, "there is no captured graph to replay");
  for (const Launch& launch : *graph_) execute_launch(launch);
}

void EmulatedDevice::execute_launch(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  if (!kernel.is_traced) findings_.add_coverage_gap(CoverageGap::untraced_kernel);
  if (!kernel.has_shared_symbols) findings_.add_coverage_gap(CoverageGap::missing_shared_symbols);
  if (kernel.is_compiled) findings_.add_coverage_gap(CoverageGap::compiled_kernel);
  if (!kernel.is_checked) findings_.add_coverage_gap(CoverageGap::unchecked_kernel);
  const LaunchEnvironment environment{target_,    *memory_,      locations_,     create_checkers_,
                                      recorders_, thread_count_, ++launch_count_};
  findings_.merge({run_launch(launch, environment, random_engine_)});
}

}  // namespace lanecheck::emulator
