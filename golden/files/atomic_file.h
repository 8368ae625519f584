#pragma once

#include <filesystem>
#include <string_view>

namespace lanecheck {

// Concurrent readers and writers, and an interrupted run, see either the old file or the new one. Creates the
// parent directories. Throws EnvironmentError.
void write_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace lanecheck
