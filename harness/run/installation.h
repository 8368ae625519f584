#pragma once

#include <filesystem>

namespace lanecheck {

// The paths of lanecheck's files. A build tree and an install tree have the same layout.
struct Installation {
  std::filesystem::path root;

  static Installation find_from_executable() {
    return {std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path()};
  }

  std::filesystem::path get_program_path() const { return root / "bin" / "lanecheck"; }
  std::filesystem::path get_worker_path() const { return root / "bin" / "lanecheck-worker"; }
  std::filesystem::path get_library_directory() const { return root / "lib"; }
  std::filesystem::path get_digest_directory() const { return root / "share" / "lanecheck" / "digests"; }
  std::filesystem::path get_matrix_path(const std::string& name) const {
    return root / "share" / "lanecheck" / "matrix" / (name + ".toml");
  }
};

}  // namespace lanecheck
