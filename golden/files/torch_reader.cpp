// A file from torch.save is a pickle, so PyTorch converts it to safetensors: see
// python/lanecheck/_torch_file.py.
#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "golden/files/readers.h"
#include "reference/error.h"
#include "reference/process/child_process.h"

namespace lanecheck {
namespace {

// The filter keeps a torch.py in the working directory from being imported.
constexpr const char* kConverterSource =
    "import sys; sys.path = list(filter(None, sys.path)); from lanecheck._torch_file import main; main()";

int create_unnamed_file() {
  std::string path = std::filesystem::temp_directory_path() / "lanecheck-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot create " + path);
  unlink(path.c_str());
  return descriptor;
}

std::string read_last_line(const InputFile& file) {
  std::string text = file.read_string(0, file.get_size());
  text.erase(text.find_last_not_of('\n') + 1);
  return text.substr(text.rfind('\n') + 1);
}

}  // namespace

bool is_torch_archive(const std::vector<ZipEntry>& entries) {
  return std::ranges::any_of(entries,
                             [](const ZipEntry& entry) { return entry.name.ends_with("/data.pkl"); });
}

CaseFile read_torch_archive(const InputFile& file) {
  const char* python = std::getenv("LANECHECK_PYTHON");
  require(
      python != nullptr && *python != '\0',
      "is a PyTorch ZIP archive (torch.save), which only PyTorch can load; run `python -m lanecheck` with "
      "the same arguments in an environment that has the packages lanecheck and torch");
  const FileDescriptor converted(create_unnamed_file());
  const FileDescriptor messages(create_unnamed_file());
  const int wait_status =
      ChildProcess({python, "-c", kConverterSource}, {file.get_descriptor(), converted.get(), messages.get()})
          .wait_for_exit()
          .value_or(0);
  if (wait_status == 0) return read_safetensors(InputFile(converted.get_proc_path()));

  constexpr int kInvalidInputStatus = 2;
  const std::string message = read_last_line(InputFile(messages.get_proc_path()));
  if (WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == kInvalidInputStatus)
    throw InvalidInputError(message);
  throw EnvironmentError(fmt::format("{} could not convert the PyTorch file: {}", python,
                                     WIFSIGNALED(wait_status) ? strsignal(WTERMSIG(wait_status)) : message));
}

}  // namespace lanecheck
