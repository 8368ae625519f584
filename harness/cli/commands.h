// The commands and their options; main.cpp parses them. Each command prints its report and returns the exit
// status, or throws InvalidInputError or EnvironmentError. See docs/commands.md.
#pragma once

#include <string>
#include <vector>

#include "harness/report/status.h"
#include "harness/run/selection.h"
#include "harness/run/verifier.h"

namespace lanecheck {

struct CommonOptions {
  Installation installation;
  std::string command_name;
  std::string target;  // empty for the file's, the GPU's or the default
  std::string json_path;
};

constexpr double kDefaultTimeLimit = 120;

// Which kernels run, and against which goldens.
struct KernelSelection {
  std::string backend;                    // empty for the plugin's, or else a GPU, or else the emulator
  std::string plugin;                     // empty for the built-in kernels
  std::string golden_directory;           // empty for the cache directory
  double time_limit = kDefaultTimeLimit;  // seconds per request
};

struct GoldenOptions : CommonOptions {
  CaseSelection cases;
  std::string output_directory;
  bool check_digests = false;
  bool record_digests = false;
};
ExitStatus run_golden_command(const GoldenOptions& options);

struct VerifyOptions : CommonOptions {
  CaseSelection cases;
  KernelSelection kernels;
  int64_t guard_bytes = kDefaultGuardBytes;
  bool force_traced = false;
  bool force_untraced = false;
  int repeat_count = 1;
  int max_reproducer_count = 3;
  bool resume = false;
  double diagnosis_seconds = kDefaultDiagnosisSeconds;
};
ExitStatus run_verify_command(const VerifyOptions& options);

struct ReportOptions : CommonOptions {
  std::vector<std::string> input_paths;
  std::string html_path;
  std::string junit_path;
};
ExitStatus run_report_command(const ReportOptions& options);

// For a capture file.
struct ReplayOptions {
  int64_t launch_number = 0;              // from 1; 0 for the default
  double time_limit = kDefaultTimeLimit;  // seconds per launch
};

struct CheckCommandOptions : CommonOptions {
  std::string file;
  std::vector<std::string> arguments;  // [OP] key=value ...
  std::string recipe;
  std::vector<std::string> omitted;  // each a comma-separated list
  ReplayOptions replay;
  double diagnosis_seconds = kDefaultDiagnosisSeconds;
};
ExitStatus run_check_command(const CheckCommandOptions& options);

struct ListOptions : CommonOptions {
  CaseSelection cases;  // its only argument may be `cases`, `targets`, `recipes` or `keys`
};
ExitStatus run_list_command(const ListOptions& options);

struct LanesOptions : CommonOptions {
  CaseSelection cases;
  KernelSelection kernels;
  int64_t launch_number = 0;  // of a capture
  double diagnosis_seconds = kDefaultDiagnosisSeconds;
};
ExitStatus run_lanes_command(const LanesOptions& options);

struct ExplainOptions : CommonOptions {
  std::vector<std::string> arguments;  // FILE or OP, then key=value ...
  KernelSelection kernels;
  std::string element;
  int64_t launch_number = 0;  // of a capture
  double diagnosis_seconds = kDefaultDiagnosisSeconds;
};
ExitStatus run_explain_command(const ExplainOptions& options);

struct ProgramOptions : CommonOptions {
  std::vector<std::string> command;
  std::string capture_path;
};
ExitStatus run_program_command(const ProgramOptions& options);

struct BenchOptions : CommonOptions {
  CaseSelection cases;
  KernelSelection kernels;  // the backend `cpu` selects the models
  std::string baseline_plugin;
};
ExitStatus run_bench_command(const BenchOptions& options);

struct ProbeOptions : CommonOptions {
  KernelSelection kernels;
  int bucket_step = 1;
  std::string record_path;   // receives an AMD GPU's instruction results
  std::string compare_path;  // holds such results
};
ExitStatus run_probe_command(const ProbeOptions& options);

struct InspectOptions : CommonOptions {
  std::string file;
  std::string baseline_file;
  std::vector<std::string> kernel_globs;
  bool is_strict = false;
};
ExitStatus run_inspect_command(const InspectOptions& options);

}  // namespace lanecheck
