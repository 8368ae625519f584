#include "golden/files/text_limits.h"

#include <nlohmann/json.hpp>

#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr int kMaxJsonDepth = 64;

void require_json_depth_limit(const nlohmann::json& value, int level) {
  if (!value.is_structured()) return;
  require(level <= kMaxJsonDepth, "the JSON is nested beyond the limit of {} levels", kMaxJsonDepth);
  for (const nlohmann::json& part : value) require_json_depth_limit(part, level + 1);
}

}  // namespace

void require_file_size_at_most(const std::filesystem::path& file, uintmax_t max_mib) {
  if (!std::filesystem::is_regular_file(file)) return;
  const uintmax_t bytes = std::filesystem::file_size(file);
  require(bytes <= max_mib << 20, "the file has {} bytes, over the limit of {} MiB", bytes, max_mib);
}

void require_json_depth_limit(const nlohmann::json& value) { require_json_depth_limit(value, 1); }

}  // namespace lanecheck
