// Runs a user's program with the emulator in place of its GPU, or records its launches. See docs/run.md.
#pragma once

#include <string>
#include <vector>

#include "harness/run/installation.h"

namespace lanecheck {

struct ProgramRequest {
  Installation installation;
  std::vector<std::string> command;
  std::string target;        // Empty for the default.
  std::string capture_path;  // Empty to emulate.
  int thread_count;
};

// Returns the exit status. For a Python script it replaces this process.
int run_program(const ProgramRequest& request);

}  // namespace lanecheck
