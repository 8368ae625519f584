// How `lanecheck run` communicates with the libraries that it loads into a program and its child processes.
#pragma once

#include <array>

namespace lanecheck::interpose {

// Relative to the installation's library directory.
constexpr const char* kRuntimeLibrary = "interpose/emulator/libcudart.so.13";
constexpr const char* kDriverLibrary = "interpose/emulator/libcuda.so.1";  // It loads the runtime.
constexpr const char* kHipRuntimeLibrary = "interpose/hip/liblanecheck_hip_runtime.so";
// One for each major version of HIP. They load the runtime.
constexpr std::array kHipLibraries{"interpose/hip/libamdhip64.so.6", "interpose/hip/libamdhip64.so.7"};
constexpr const char* kRecorderLibrary = "interpose/recorder/liblanecheck_recorder.so";

// The environment variables that `run` sets.
constexpr const char* kTargetVariable = "LANECHECK_RUN_TARGET";
constexpr const char* kThreadCountVariable = "LANECHECK_RUN_THREADS";
constexpr const char* kDirectoryVariable = "LANECHECK_RUN_DIRECTORY";

// In that directory. A process appends a byte for each event, so the log survives a crash.
constexpr const char* kEventLogName = "events";
// Also there. The recorder writes a file per launch, with names in chronological order.
constexpr const char* kLaunchDirectoryName = "launches";

enum class RunEvent : char {
  launch = 'L',
  finding = 'F',
  refusal = 'R',  // The process has printed why, and has exited.
  unrecorded_launch = 'U',
};

}  // namespace lanecheck::interpose
