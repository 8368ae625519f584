// Runs a test's kernels in the emulator and reads its report.
#pragma once

#include <doctest/doctest.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "kernels/device/device.h"
#include "reference/emulator/emulator.h"

namespace lanecheck::testing {

using KindSet = std::set<std::string>;

constexpr uint32_t kPoisonWord = 0xffffffff;

inline std::unique_ptr<emulator::Emulator> current_emulator;

// Returns the wave size.
inline int open_target(const char* name, int thread_count = 1) {
  current_emulator = std::make_unique<emulator::Emulator>(find_target(name), thread_count);
  current_emulator->begin_case({.schedule_seed = 1});
  emulator::set_current_device(&current_emulator->get_device());
  return find_target(name).wave_size;
}

// Repeats the calling test case at both wave sizes.
inline int open_each_wave_size() {
  const char* name = nullptr;
  SUBCASE("wave32") { name = "sm90"; }
  SUBCASE("wave64") { name = "gfx942"; }
  return open_target(name);
}

template <class Body>
__global__ void call_body(Body body) {
  body();
}

template <class Body>
void run_kernel(const device::LaunchShape& shape, Body body) {
  device::launch(call_body<Body>, shape, body);
}

inline nlohmann::json read_report() { return nlohmann::json::parse(current_emulator->serialize_report()); }

inline KindSet get_finding_kinds() {
  KindSet kinds;
  for (const emulator::Finding& finding : current_emulator->get_device().get_findings().get_findings())
    kinds.emplace(emulator::get_kind_name(finding.kind));
  return kinds;
}

inline bool report_contains(const std::string& text) {
  return current_emulator->serialize_report().find(text) != std::string::npos;
}

}  // namespace lanecheck::testing
