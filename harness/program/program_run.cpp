#include "harness/program/program_run.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <set>

#include "harness/capture/capture_format.h"
#include "harness/capture/capture_writer.h"
#include "harness/inspect/tool.h"
#include "harness/interpose/run_protocol.h"
#include "harness/replay/launch_archive.h"
#include "harness/report/status.h"
#include "harness/run/selection.h"
#include "harness/text_format.h"
#include "reference/error.h"
#include "reference/parallel.h"
#include "reference/process/child_process.h"

namespace lanecheck {
namespace {

using interpose::RunEvent;

constexpr int kSignalStatusBase = 128;  // As a shell reports a signal.

volatile std::sig_atomic_t received_signal = 0;

void prepend_to_variable(const char* variable, const std::string& entry) {
  const char* previous = std::getenv(variable);
  const bool is_empty = previous == nullptr || *previous == '\0';
  setenv(variable, (is_empty ? entry : entry + ":" + previous).c_str(), /*replace=*/1);
}

void print_run_note(const std::string& note) {
  fmt::print(stderr, "lanecheck: {}\n", escape_control_characters(note));
}

std::string format_count(int64_t count, std::string_view singular, std::string_view plural) {
  return fmt::format("{} {}", count, count == 1 ? singular : plural);
}

// "python", "python3.12" or "/opt/env/bin/python3".
bool is_python_interpreter(const std::filesystem::path& program) {
  constexpr std::string_view kPrefix = "python";
  const std::string name = program.filename();
  return name.starts_with(kPrefix) &&
         name.find_first_not_of("0123456789.", kPrefix.size()) == std::string::npos;
}

// As `python -m lanecheck._gpu`, except for a missing module, where Python's status of 1 would mean a
// finding.
constexpr const char* kPythonEntryPoint = R"(
import os, runpy, sys
sys.path[0] = sys.path[0] or os.getcwd()
try:
    import lanecheck._gpu
except ModuleNotFoundError as error:
    print(f"lanecheck: {sys.executable} has no module {error.name}; install lanecheck's package there with "
          "pip install '.[triton]'", file=sys.stderr)
    sys.exit(3)
runpy.run_module("lanecheck._gpu", run_name="__main__", alter_sys=True)
)";

[[noreturn]] void execute_python(const ProgramRequest& request) {
  const bool has_interpreter = is_python_interpreter(request.command.front());
  std::vector<std::string> command{has_interpreter ? request.command.front() : "python3", "-c",
                                   kPythonEntryPoint};
  if (!request.target.empty()) command.push_back("--target=" + request.target);
  if (!request.capture_path.empty()) command.push_back("--capture=" + request.capture_path);
  command.emplace_back("--");
  command.insert(command.end(), request.command.begin() + (has_interpreter ? 1 : 0), request.command.end());
  // A build tree's package. A wheel's is installed already.
  const std::filesystem::path packages = request.installation.root / "python";
  if (std::filesystem::exists(packages / "lanecheck")) prepend_to_variable("PYTHONPATH", packages);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& argument) { return argument.data(); });
  execvp(arguments.front(), arguments.data());
  throw_invalid_input("cannot start {}: {}", command.front(), std::strerror(errno));
}

// Before the program runs, so that its launches are not lost.
void require_replaceable_capture(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path) ||
      (std::filesystem::is_regular_file(path) && std::filesystem::is_empty(path)))
    return;
  bool is_replaceable = false;
  try {
    is_replaceable = is_capture(read_case_file(path));
  } catch (const InvalidInputError&) {
    is_replaceable = false;
  }
  require(is_replaceable, "{} exists and is not a capture; remove it or choose another path", path.string());
}

void set_up_interposition(const ProgramRequest& request, const std::filesystem::path& run_directory) {
  // LD_PRELOAD cannot quote a space in the installation's path.
  const std::filesystem::path libraries = run_directory / "lib";
  std::filesystem::create_directory_symlink(request.installation.get_library_directory(), libraries);
  setenv(interpose::kDirectoryVariable, run_directory.c_str(), /*replace=*/1);
  if (!request.capture_path.empty()) {
    std::filesystem::create_directory(run_directory / interpose::kLaunchDirectoryName);
    return prepend_to_variable("LD_PRELOAD", libraries / interpose::kRecorderLibrary);
  }
  const Target& target = select_target(request.target);
  require(target.vendor == Vendor::amd || target.has_mma(),
          "run executes PTX for NVIDIA targets from sm80 on, not for {}", target.name);
  setenv(interpose::kTargetVariable, std::string(target.name).c_str(), /*replace=*/1);
  setenv(interpose::kThreadCountVariable, std::to_string(request.thread_count).c_str(), /*replace=*/1);
  // Preloading overrides a program's RPATH. The search path serves libcuda.so.1.
  if (target.vendor == Vendor::amd) {
    for (const char* library : interpose::kHipLibraries)
      prepend_to_variable("LD_PRELOAD", libraries / library);
    return;
  }
  const std::filesystem::path runtime = libraries / interpose::kRuntimeLibrary;
  prepend_to_variable("LD_PRELOAD", runtime);
  prepend_to_variable("LD_LIBRARY_PATH", runtime.parent_path());
}

// A signal to this process ends the program, and leaves this one to report and to remove its files.
int wait_for_program(const std::vector<std::string>& command) {
  for (const int signal_number : {SIGHUP, SIGINT, SIGTERM}) {
    if (std::signal(signal_number, [](int number) { received_signal = number; }) == SIG_IGN)
      std::signal(signal_number, SIG_IGN);
  }
  std::optional<ChildProcess> program;
  try {
    program.emplace(command, std::vector<int>(), ChildProcess::Isolation::none);
  } catch (const EnvironmentError& error) {
    throw InvalidInputError(error.what());
  }
  try {
    const CancellationScope scope([] { return received_signal != 0; });
    const std::optional<int> status = program->wait_for_exit();
    if (!status) throw EnvironmentError("the program's exit status is lost, since SIGCHLD is ignored");
    if (!WIFSIGNALED(*status)) return WEXITSTATUS(*status);
    print_run_note(fmt::format("{} died: {}", command.front(), strsignal(WTERMSIG(*status))));
    return kSignalStatusBase + WTERMSIG(*status);
  } catch (const CancelledError&) {
    return kSignalStatusBase + received_signal;
  }
}

void write_capture(const ProgramRequest& request, const std::filesystem::path& launch_directory) {
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(launch_directory)) {
    if (entry.path().extension() == kLaunchExtension) paths.insert(entry.path());
  }
  std::optional<CaptureWriter> writer;
  std::string target;
  for (const std::filesystem::path& path : paths) {
    const ArchivedLaunch archived = read_launch_archive(path);
    if (!writer) writer.emplace(find_target(target = archived.target));
    require(archived.target == target, "the program ran on both {} and {}; set CUDA_VISIBLE_DEVICES", target,
            archived.target);
    writer->add_prepared_launch(archived.launch);
  }
  if (!writer) return;
  writer->write_file(request.capture_path);
  print_run_note(fmt::format("captured {} on {} in {}", format_count(std::ssize(paths), "launch", "launches"),
                             target, request.capture_path));
}

}  // namespace

int run_program(const ProgramRequest& request) {
  const std::string& program = request.command.front();
  const bool is_capturing = !request.capture_path.empty();
  require(!is_capturing || request.target.empty(), "--capture runs on the GPU, so it takes no --target");
  if (is_capturing) require_replaceable_capture(request.capture_path);
  if (is_python_interpreter(program) || program.ends_with(".py")) execute_python(request);

  const TemporaryDirectory directory;
  const std::filesystem::path run_directory = std::filesystem::absolute(directory.get_path());
  set_up_interposition(request, run_directory);
  const int program_status = wait_for_program(request.command);
  unsetenv("LD_PRELOAD");  // The HDF5 helper needs no interposition.

  std::ifstream log(run_directory / interpose::kEventLogName);
  const std::string events(std::istreambuf_iterator<char>(log), {});
  const auto count_events = [&](RunEvent event) {
    return std::ranges::count(events, static_cast<char>(event));
  };
  const int64_t launch_count = count_events(RunEvent::launch);
  const int64_t finding_count = count_events(RunEvent::finding);
  if (is_capturing) write_capture(request, run_directory / interpose::kLaunchDirectoryName);
  if (count_events(RunEvent::refusal) > 0) return finding_count > 0 ? kFailed : kInvalidInput;
  const int64_t unrecorded_count = count_events(RunEvent::unrecorded_launch);
  require(unrecorded_count == 0,
          "{} not captured: recording is impossible in a CUDA graph or after a GPU error",
          format_count(unrecorded_count, "launch was", "launches were"));
  if (launch_count == 0 && finding_count == 0) {
    print_run_note(fmt::format("{} exited with status {} and launched no kernel through {}", program,
                               program_status,
                               select_target(request.target).vendor == Vendor::amd
                                   ? "the shared library libamdhip64 of HIP 6 or 7"
                                   : "libcudart.so.13; build it with CUDA 13 and nvcc -cudart shared, or for "
                                     "a HIP program pass --target gfx942"));
    return program_status > kSignalStatusBase ? program_status : kInvalidInput;
  }
  if (!is_capturing) {
    print_run_note(fmt::format("emulated {} on {}: {}", format_count(launch_count, "launch", "launches"),
                               select_target(request.target).name,
                               format_count(finding_count, "finding", "findings")));
  }
  return finding_count > 0 ? kFailed : program_status;
}

}  // namespace lanecheck
