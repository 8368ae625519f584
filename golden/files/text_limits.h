#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

// Limits for files that are parsed in memory. The error messages omit the file name, which the caller adds.
namespace lanecheck {

constexpr uintmax_t kMaxSettingsMiB = 16;
constexpr uintmax_t kMaxReportMiB = 4096;

void require_file_size_at_most(const std::filesystem::path& file, uintmax_t max_mib);

// Parsing takes any depth, but copying, comparing and printing recurse.
void require_json_depth_limit(const nlohmann::json& value);

}  // namespace lanecheck
