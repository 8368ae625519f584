#include <malloc.h>
#include <omp.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>

#include "harness/cli/commands.h"
#include "harness/report/report_files.h"
#include "harness/text_format.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

void add_case_options(CLI::App& app, CaseSelection& cases) {
  app.add_option("one-case", cases.arguments, "OP key=value ...");
  app.add_option("--matrix", cases.matrix,
                 "smoke (default), full, conventions, forms, bench, or a TOML file");
  app.add_option("--model", cases.model, "A Hugging Face config.json: run cases with its geometry");
  app.add_option("--op", cases.op, "Only this operator");
  app.add_option("--case", cases.globs, "Only cases that match this glob")->allow_extra_args(false);
  app.add_option("--exclude", cases.excluded_globs, "No cases that match this glob")->allow_extra_args(false);
  app.add_option("--shard", cases.shard, "I/N: only the I-th of N shards");
}

void add_kernel_options(CLI::App& app, KernelSelection& kernels) {
  app.add_option("--plugin", kernels.plugin, "A library of your own kernels");
  app.add_option("--goldens", kernels.golden_directory, "Directory of goldens (default: the cache)");
  app.add_option("--time-limit", kernels.time_limit, "Timeout of each launch, in seconds")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
}

void add_diagnosis_option(CLI::App& app, double& seconds) {
  app.add_option("--diagnosis-time", seconds,
                 "Time limit of all diagnoses together, in seconds; 0 disables them")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
}

void add_launch_option(CLI::App& app, int64_t& launch_number) {
  app.add_option("--launch", launch_number, "Only this launch of a capture, counted from 1")
      ->check(CLI::PositiveNumber);
}

void add_emulator_option(CLI::App& app, std::string& backend) {
  app.add_option("--backend", backend,
                 "emu for kernel source, ptx for compiled CUDA, or amdgcn for compiled HIP")
      ->check(CLI::IsMember({"emu", "ptx", "amdgcn"}))
      ->default_val("emu");
}

void add_options(CLI::App& app, GoldenOptions& options) {
  add_case_options(app, options.cases);
  app.add_option("--out", options.output_directory, "Output directory (default: the cache)");
  app.add_flag("--check", options.check_digests, "Compare with the committed digests");
  app.add_flag("--record", options.record_digests, "Add the digests of new cases to the committed ones");
}

void add_options(CLI::App& app, VerifyOptions& options) {
  add_case_options(app, options.cases);
  add_kernel_options(app, options.kernels);
  app.add_option("--backend", options.kernels.backend, "Default: the GPU if there is one, else the emulator")
      ->check(CLI::IsMember({"cuda", "hip", "emu", "ptx", "amdgcn"}));
  app.add_option("--guard-bytes", options.guard_bytes,
                 "Size of the guard band around each buffer; 0 lets a sanitizer detect overruns")
      ->check(CLI::Range(0, 1 << 24))
      ->capture_default_str();
  app.add_flag(
      "--traced", options.force_traced,
      "Check each memory access of the built-in kernels in the emulator (default for smoke and one case)");
  app.add_flag("--plain", options.force_untraced, "Disable those checks, for speed")->excludes("--traced");
  app.add_option("--repeat", options.repeat_count, "Number of runs of each case")
      ->check(CLI::Range(1, 100000));
  app.add_option("--shrink", options.max_reproducer_count,
                 "Maximum number of failures to reduce to a minimal case, and save")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  app.add_flag("--resume", options.resume,
               "Reuse the results of an interrupted run of the same cases and kernels");
  add_diagnosis_option(app, options.diagnosis_seconds);
}

void add_options(CLI::App& app, ReportOptions& options) {
  app.add_option("reports", options.input_paths, "Files from --json")->required();
  app.add_option("--html", options.html_path, "Write one self-contained page");
  app.add_option("--junit", options.junit_path, "Write JUnit XML");
}

void add_options(CLI::App& app, CheckCommandOptions& options) {
  app.add_option("file", options.file, "A case file (HDF5, safetensors, .npz or .pt), or a capture")
      ->required();
  add_launch_option(app, options.replay.launch_number);
  app.add_option("--time-limit", options.replay.time_limit, "Timeout of each launch of a capture, in seconds")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("call", options.arguments,
                 "[OP] key=value ...: adds to the file's parameters, or overrides them");
  app.add_option("--recipe", options.recipe, "The recipe that the outputs must match");
  app.add_option("--omitted", options.omitted, "Outputs, separated by commas, that may be left unchecked")
      ->allow_extra_args(false);
  add_diagnosis_option(app, options.diagnosis_seconds);
}

void add_options(CLI::App& app, ListOptions& options) { add_case_options(app, options.cases); }

void add_options(CLI::App& app, LanesOptions& options) {
  add_emulator_option(app, options.kernels.backend);
  add_launch_option(app, options.launch_number);
  add_case_options(app, options.cases);
  add_kernel_options(app, options.kernels);
  add_diagnosis_option(app, options.diagnosis_seconds);
}

void add_options(CLI::App& app, ExplainOptions& options) {
  add_emulator_option(app, options.kernels.backend);
  add_launch_option(app, options.launch_number);
  add_kernel_options(app, options.kernels);
  app.add_option("case", options.arguments, "FILE or OP, then key=value ...")->required();
  app.add_option("--at", options.element, "An element of an output, such as 'q_out[0,0,16]'")->required();
  add_diagnosis_option(app, options.diagnosis_seconds);
}

void add_options(CLI::App& app, ProgramOptions& options) {
  app.remove_option(app.get_option("--json"));
  app.add_option("--capture", options.capture_path, "Run on the GPU, and record the launches in this file");
  // Whatever follows the program's name is the program's.
  app.positionals_at_end();
  app.add_option("command", options.command, "-- PROGRAM ARGS ...")->required();
}

void add_options(CLI::App& app, BenchOptions& options) {
  add_case_options(app, options.cases);
  add_kernel_options(app, options.kernels);
  app.add_option("--backend", options.kernels.backend, "Default: the GPU if there is one, else the CPU")
      ->check(CLI::IsMember({"cuda", "hip", "cpu"}));
  app.add_option("--against", options.baseline_plugin,
                 "The library of a baseline build, to be timed alternately");
}

void add_options(CLI::App& app, ProbeOptions& options) {
  app.add_option("--backend", options.kernels.backend, "Default: the GPU")
      ->check(CLI::IsMember({"cuda", "hip", "emu", "amdgcn"}));
  app.add_option("--every", options.bucket_step, "Only every N-th of the 512 buckets of inputs")
      ->check(CLI::Range(1, 512));
  app.add_option("--record", options.record_path,
                 "Record an AMD GPU's instructions in this new file, and compare the emulator with them")
      ->check(CLI::NonexistentPath)
      ->excludes("--every");
  app.add_option("--compare", options.compare_path, "Compare the emulator with such a recording")
      ->excludes("--record", "--every", "--backend", "--target");
}

void add_options(CLI::App& app, InspectOptions& options) {
  app.add_option("library", options.file, "A library, program or code object, for AMD or NVIDIA")->required();
  app.add_option("--against", options.baseline_file, "A baseline build; fail if a kernel differs");
  app.add_option("--kernel", options.kernel_globs, "Only kernels that match this glob")
      ->allow_extra_args(false);
  app.add_flag("--strict", options.is_strict, "Fail on spills, scratch, or instructions that change bits");
}

// The parser collects every argument before it validates any, so this also works after a parse error.
CommandPaths collect_paths(const CLI::App& command) {
  CommandPaths paths{.command_name = command.get_name(), .inputs = command.remaining()};
  for (const CLI::Option* option : command.get_options()) {
    const std::optional<ReportFormat> format = find_report_format(option->get_name());
    for (const std::string& value : option->results()) {
      if (!format) {
        paths.inputs.push_back(value);
      } else if (!value.empty()) {
        paths.reports.push_back({value, *format});
      }
    }
  }
  return paths;
}

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", LANECHECK_VERSION);
    add_command("golden", "Write one HDF5 golden per case", run_golden_command);
    add_command("verify", "Run kernels against the goldens", run_verify_command);
    add_command("report", "Merge JSON reports, and write them as HTML or JUnit XML", run_report_command);
    add_command("check", "Check recorded outputs", run_check_command);
    add_command("list", "List cases; or `list targets`, `list recipes [OP]`, `list keys [OP]`",
                run_list_command);
    add_command("lanes", "Show each lane's loads, stores and source lanes", run_lanes_command);
    add_command("explain", "Trace one output element back through lanes to the inputs", run_explain_command);
    add_command("run",
                "Run a CUDA or HIP program or a Python script on the emulator, or capture its launches",
                run_program_command);
    add_command("bench", "Time kernels on a GPU, or the models on the CPU", run_bench_command);
    add_command("probe", "Compare a GPU's conversions and special functions with the models",
                run_probe_command);
    add_command("inspect", "Show compiled kernels' registers, memory and spills, or compare two builds",
                run_inspect_command);
  }

  int run_command(int argc, char** argv) {
    require(argc < 2 || argv[1][0] == '-' || commands_.contains(argv[1]),
            "unknown command {:?}; `lanecheck --help` lists them", argc < 2 ? "" : argv[1]);
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      for (const CLI::App* command : app_.get_subcommands()) remove_older_reports(collect_paths(*command));
      throw_invalid_input("{}; see --help", error.what());
    }
    const CommandPaths paths = collect_paths(*app_.get_subcommands().front());
    remove_older_reports(paths);
    validate_report_paths(paths);
    if (thread_count_ > 0) omp_set_num_threads(thread_count_);
    return commands_.at(paths.command_name)();
  }

 private:
  template <class Options>
  void add_command(const std::string& name, const std::string& summary,
                   ExitStatus (*function)(const Options&)) {
    const auto options = std::make_shared<Options>();
    options->installation = installation_;
    options->command_name = name;
    commands_[name] = [options, function] { return function(*options); };
    add_options(add_subcommand(summary, *options), *options);
  }

  CLI::App& add_subcommand(const std::string& summary, CommonOptions& options) {
    CLI::App& app = *app_.add_subcommand(options.command_name, summary);
    app.add_option("--target", options.target, "GPU architecture (default: the file's, the GPU's, or sm90)");
    app.add_option("--threads", thread_count_, "CPU threads (default: all)")->check(CLI::Range(1, 1024));
    app.add_option("--json", options.json_path, "Also write the report to this file");
    return app;
  }

  CLI::App app_{"Verifies LLM inference kernels against bit-accurate models.", "lanecheck"};
  Installation installation_ = Installation::find_from_executable();
  std::map<std::string, std::function<ExitStatus()>> commands_;
  int thread_count_ = 0;
};

int print_error(const char* message, ExitStatus status) {
  std::fflush(stdout);
  std::fprintf(stderr, "lanecheck: %s\n", escape_control_characters(message).c_str());
  return status;
}

int run_command_line(int argc, char** argv) {
  try {
    const int status = CommandLine().run_command(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      throw EnvironmentError("cannot write to standard output");
    return status;
  } catch (const InvalidInputError& error) {
    return print_error(error.what(), kInvalidInput);
  } catch (const std::bad_alloc&) {
    return print_error("out of memory", kEnvironmentError);
  } catch (const std::exception& error) {
    return print_error(error.what(), kEnvironmentError);
  }
}

}  // namespace
}  // namespace lanecheck

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only if an error cannot be printed
  // By default glibc returns the heap's top to the kernel after each block of the oracle, and faults it in
  // again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  // A write past `ulimit -f` then fails as on a full disk, and its partial file is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  // If libgomp cannot start a thread it calls exit(1), which is the status of a mismatch.
  static bool has_finished = false;
  std::atexit([] {
    if (!has_finished)
      std::_Exit(lanecheck::print_error("the OpenMP runtime ended the run; lower --threads",
                                        lanecheck::kEnvironmentError));
  });
  const int status = lanecheck::run_command_line(argc, argv);
  has_finished = true;
  return status;
}
