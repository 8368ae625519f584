// Runs a launch. Its blocks first run on threads, on the assumption that they are independent. The run is
// rolled back and repeated if they are not, if a block waits for another, or to learn whether undefined
// values reach an output. Memory and findings end as one serial run would leave them.
#pragma once

#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "reference/emulator/core/findings.h"
#include "reference/emulator/core/kernel.h"
#include "reference/targets/target.h"

namespace lanecheck::emulator {

struct LaunchContext;

// Called for each thread of each run.
using CheckerFactory = std::function<std::vector<std::unique_ptr<Observer>>(const LaunchContext&)>;

struct LaunchEnvironment {
  const Target& target;
  GlobalMemory& memory;
  LocationTable& locations;
  const CheckerFactory& create_checkers;
  const std::vector<Observer*>& recorders;
  int max_thread_count;
  int launch_number;
};

FindingList run_launch(const Launch& launch, const LaunchEnvironment& environment,
                       std::mt19937_64& random_engine);

}  // namespace lanecheck::emulator
