// The observers that report rule violations. Each is defined in the file of its name.
#pragma once

#include <memory>
#include <vector>

#include "reference/emulator/core/run.h"

namespace lanecheck::emulator {

std::unique_ptr<Observer> create_lane_rule_checker();
std::unique_ptr<Observer> create_bounds_checker();
std::unique_ptr<Observer> create_race_checker(const LaunchContext& launch);
std::unique_ptr<Observer> create_initialisation_checker();

// All that apply to the run.
inline std::vector<std::unique_ptr<Observer>> create_checkers(const LaunchContext& launch) {
  const Kernel& kernel = *launch.kernel;
  std::vector<std::unique_ptr<Observer>> checkers;
  if (kernel.is_checked) checkers.push_back(create_lane_rule_checker());
  if (kernel.is_traced) checkers.push_back(create_bounds_checker());
  if (kernel.is_traced && kernel.is_checked) {
    // A run with other poison only compares stores.
    if (launch.settings.poison == nullptr) checkers.push_back(create_race_checker(launch));
    checkers.push_back(create_initialisation_checker());
  }
  return checkers;
}

}  // namespace lanecheck::emulator
