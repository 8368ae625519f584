#include "harness/inspect/tool.h"

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>

#include "harness/worker/channel.h"
#include "reference/error.h"
#include "reference/process/child_process.h"

namespace lanecheck {
namespace {

using FileHandle = std::unique_ptr<FILE, int (*)(FILE*)>;

FileHandle create_file(const std::filesystem::path& path) {
  FileHandle file(std::fopen(path.c_str(), "we"), std::fclose);
  check_syscall(file != nullptr ? 0 : -1, "fopen");
  return file;
}

}  // namespace

TemporaryDirectory::TemporaryDirectory() {
  std::string name = std::filesystem::temp_directory_path() / "lanecheck-XXXXXX";
  check_syscall(mkdtemp(name.data()) != nullptr ? 0 : -1, "mkdtemp");
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::ifstream run_tool(const TemporaryDirectory& directory, const std::vector<std::string>& command,
                       std::string_view install_hint) {
  const std::filesystem::path output_path = directory.get_path() / "output";
  const std::filesystem::path error_path = directory.get_path() / "errors";
  const FileHandle output_file = create_file(output_path);
  const FileHandle error_file = create_file(error_path);
  std::optional<ChildProcess> process;
  try {
    process.emplace(command, std::vector{-1, fileno(output_file.get()), fileno(error_file.get())},
                    ChildProcess::Isolation::none);
  } catch (const EnvironmentError& error) {
    throw EnvironmentError(fmt::format("{}; {}", error.what(), install_hint));
  }
  if (process->wait_for_exit() != 0) {
    std::ifstream error_lines(error_path);
    std::string last_line;
    for (std::string line; std::getline(error_lines >> std::ws, line);) last_line = line;
    throw EnvironmentError(fmt::format("{} failed: {}", command.front(), last_line));
  }
  return {output_path};
}

}  // namespace lanecheck
