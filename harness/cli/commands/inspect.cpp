#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "harness/cli/commands/json_output.h"
#include "harness/inspect/machine_code.h"
#include "harness/text_format.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

enum class KernelChange { identical, changed, added, removed };

const char* get_change_name(KernelChange change) {
  return std::array{"identical", "changed", "added", "removed"}.at(static_cast<size_t>(change));
}

// One kernel in the inspected file, in the baseline, or in both.
struct KernelVersions {
  std::optional<CompiledKernel> current;
  std::optional<CompiledKernel> baseline;

  KernelChange get_change() const {
    using enum KernelChange;
    return !baseline ? added : !current ? removed : current == baseline ? identical : changed;
  }
};

std::vector<CompiledKernel> select_kernels(const std::string& file, const InspectOptions& options) {
  std::vector<CompiledKernel> kernels = read_kernels(file);
  std::erase_if(kernels, [&](const CompiledKernel& kernel) {
    const auto matches_kernel = [&](const std::string& glob) {
      return fnmatch(glob.c_str(), kernel.name.c_str(), 0) == 0;
    };
    return (!options.target.empty() && kernel.target != options.target) ||
           (!options.kernel_globs.empty() && std::ranges::none_of(options.kernel_globs, matches_kernel));
  });
  return kernels;
}

std::vector<std::string> list_faults(const CompiledKernel& kernel) {
  std::vector<std::string> faults;
  if (kernel.spills > 0) faults.emplace_back("spills");
  if (kernel.scratch_bytes > 0) faults.emplace_back("scratch");
  faults.append_range(kernel.hazards);
  return faults;
}

nlohmann::json convert_kernel_to_json(const CompiledKernel& kernel) {
  return {{"registers", kernel.registers},
          {"scalar_registers", kernel.scalar_registers},
          {"shared_bytes", kernel.shared_bytes},
          {"scratch_bytes", kernel.scratch_bytes},
          {"spills", kernel.spills},
          {"instructions", kernel.instructions},
          {"faults", list_faults(kernel)}};
}

constexpr std::string_view kKernelRowFormat = "{:<9}{:>9}{:>7}{:>7}{:>8}{:>7}{:>13}  {}\n";

void print_kernel_row(const CompiledKernel& kernel, const std::string& label) {
  const std::vector<std::string> faults = list_faults(kernel);
  fmt::print(kKernelRowFormat, kernel.target, kernel.registers,
             kernel.scalar_registers > 0 ? std::to_string(kernel.scalar_registers) : "-", kernel.shared_bytes,
             kernel.scratch_bytes, kernel.spills, kernel.instructions,
             escape_control_characters(
                 faults.empty() ? label : fmt::format("{}  [{}]", label, fmt::join(faults, ", "))));
}

}  // namespace

ExitStatus run_inspect_command(const InspectOptions& options) {
  const bool has_baseline = !options.baseline_file.empty();
  std::map<std::pair<std::string, std::string>, KernelVersions> kernels;
  for (const CompiledKernel& kernel : select_kernels(options.file, options))
    kernels[{kernel.target, kernel.name}].current = kernel;
  if (has_baseline) {
    for (const CompiledKernel& kernel : select_kernels(options.baseline_file, options))
      kernels[{kernel.target, kernel.name}].baseline = kernel;
  }
  require(
      !kernels.empty(),
      "the selection has no kernel; --kernel must match a whole name, as `lanecheck inspect {}` lists them",
      options.file);

  fmt::print(kKernelRowFormat, "target", "registers", "scalar", "shared", "scratch", "spills", "instructions",
             "kernel");
  nlohmann::json rows = nlohmann::json::array();
  size_t faulty_count = 0;
  std::map<KernelChange, size_t> count_by_change;
  for (const auto& [key, versions] : kernels) {
    const auto& [target, name] = key;
    const auto& [current, baseline] = versions;
    nlohmann::json& row =
        rows.emplace_back(current ? convert_kernel_to_json(*current) : nlohmann::json::object());
    row["target"] = target;
    row["name"] = name;
    faulty_count += current && !list_faults(*current).empty() ? 1 : 0;
    if (!has_baseline) {
      print_kernel_row(*current, name);
      continue;
    }
    const KernelChange change = versions.get_change();
    row["comparison"] = get_change_name(change);
    ++count_by_change[change];
    if (current) print_kernel_row(*current, fmt::format("{}: {}", name, get_change_name(change)));
    if (baseline && change != KernelChange::identical) {
      row["against"] = convert_kernel_to_json(*baseline);
      print_kernel_row(*baseline, current ? "  before" : name + ": removed");
    }
  }

  fmt::print("{} kernels, {} with spills, scratch or a hazard to their bits\n", kernels.size(), faulty_count);
  nlohmann::json summary{{"faulty", faulty_count}};
  if (has_baseline) {
    using enum KernelChange;
    std::vector<std::string> counts;
    for (const KernelChange change : {identical, changed, added, removed}) {
      summary[get_change_name(change)] = count_by_change[change];
      counts.push_back(fmt::format("{} {}", count_by_change[change], get_change_name(change)));
    }
    fmt::print("{}\n", fmt::join(counts, ", "));
  }
  write_json_report(options, {{"summary", summary}, {"kernels", rows}});
  const bool has_changes = has_baseline && count_by_change[KernelChange::identical] < kernels.size();
  return has_changes || (options.is_strict && faulty_count > 0) ? kFailed : kPassed;
}

}  // namespace lanecheck
