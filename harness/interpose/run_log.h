// Reports from inside a program to its user and to `lanecheck run`.
#pragma once

#include <filesystem>
#include <string_view>

#include "harness/interpose/run_protocol.h"

namespace lanecheck::interpose {

// Empty if `lanecheck run` did not start this process.
const std::filesystem::path& get_run_directory();

void log_event(RunEvent event);
// A line on stderr.
void print_message(std::string_view message);
// Continuing would let the program draw conclusions from work that was not done.
[[noreturn]] void exit_with_refusal(std::string_view message);

}  // namespace lanecheck::interpose
