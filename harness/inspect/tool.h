// Runs a vendor's binary utilities.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace lanecheck {

// Removed, with its contents, by the destructor.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  const std::filesystem::path& get_path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// Runs `command` and returns its standard output, from a file in `directory` that the next call overwrites.
// Throws EnvironmentError, with `install_hint` if the program cannot be started.
std::ifstream run_tool(const TemporaryDirectory& directory, const std::vector<std::string>& command,
                       std::string_view install_hint);

}  // namespace lanecheck
