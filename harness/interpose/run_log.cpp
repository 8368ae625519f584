#include "harness/interpose/run_log.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>

namespace lanecheck::interpose {
namespace {

[[noreturn]] void exit_with_message(std::string_view message) {
  constexpr int kInvalidInputStatus = 2;
  print_message(message);
  std::fflush(nullptr);
  std::_Exit(kInvalidInputStatus);
}

}  // namespace

const std::filesystem::path& get_run_directory() {
  // Never destroyed, since the program's destructors may call the runtime.
  static const auto* const directory = [] {
    const char* value = std::getenv(kDirectoryVariable);
    return new std::filesystem::path(value != nullptr ? value : "");
  }();
  return *directory;
}

void log_event(RunEvent event) {
  if (get_run_directory().empty()) return;
  const std::filesystem::path path = get_run_directory() / kEventLogName;
  if (!std::ofstream(path, std::ios::app).put(static_cast<char>(event)).flush())
    exit_with_message("cannot append to " + path.string());
}

void print_message(std::string_view message) {
  std::fflush(stdout);
  std::fputs(fmt::format("lanecheck: {}\n", message).c_str(), stderr);
}

void exit_with_refusal(std::string_view message) {
  log_event(RunEvent::refusal);
  exit_with_message(message);
}

}  // namespace lanecheck::interpose
