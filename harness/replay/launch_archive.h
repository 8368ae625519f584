// The temporary files in which a recorded program passes its launches to `lanecheck run --capture`.
#pragma once

#include <filesystem>

#include "harness/replay/captured_launch.h"

namespace lanecheck {

struct ArchivedLaunch {
  std::string target;
  CapturedLaunch launch;
};

// The extension of a complete file.
constexpr const char* kLaunchExtension = ".launch";

// Both throw EnvironmentError. The writer adds the extension.
void write_launch_archive(const std::filesystem::path& stem, const ArchivedLaunch& archived);
ArchivedLaunch read_launch_archive(const std::filesystem::path& path);

}  // namespace lanecheck
