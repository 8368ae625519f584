#include "reference/emulator/emulator.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/emulator/checkers/checkers.h"
#include "reference/emulator/trace/dataflow.h"
#include "reference/emulator/trace/lane_log.h"

namespace lanecheck::emulator {

Emulator::Emulator(const Target& target, int thread_count) : device_(target, create_checkers, thread_count) {}

Emulator::~Emulator() = default;

void Emulator::begin_case(CaseSettings settings) {
  slice_query_ = std::move(settings.slice_query);
  lane_log_ = settings.log_lanes ? std::make_unique<LaneLog>() : nullptr;
  dataflow_ = slice_query_.empty() ? nullptr : std::make_unique<DataflowTrace>();
  std::vector<Observer*> recorders{lane_log_.get(), dataflow_.get()};
  std::erase(recorders, nullptr);
  device_.begin_case(settings.schedule_seed, std::move(settings.memory), std::move(recorders));
}

std::vector<ReportedFinding> Emulator::list_findings() const {
  const LocationTable& locations = device_.get_locations();
  const int wave_size = device_.get_target().wave_size;
  std::vector<ReportedFinding> findings;
  for (const Finding& finding : device_.get_findings().get_findings()) {
    const SourceLocation& source = locations.resolve(finding.location);
    const bool has_thread = finding.thread != Finding::kNoThread;
    const int wave = has_thread ? finding.thread / wave_size : Finding::kNoThread;
    const int lane = has_thread ? finding.thread % wave_size : Finding::kNoThread;
    std::string prefix = source.format_full();
    if (has_thread) {
      prefix += fmt::format(": thread {} (lane {} of wave {}) in block ({}, {}, {})", finding.thread, lane,
                            wave, finding.block.x, finding.block.y, finding.block.z);
    }
    findings.push_back({finding.kind, prefix + ": " + finding.message, finding.message, source,
                        locations.resolve(finding.kernel), finding.block, finding.thread, wave, lane,
                        finding.count, finding.element, finding.shuffle_width});
  }
  // Uninitialised reads come last, since a race or an overrun often causes them.
  std::ranges::stable_partition(findings, [](const ReportedFinding& finding) {
    return finding.kind != FindingKind::uninitialised_shared_read &&
           finding.kind != FindingKind::uninitialised_global_read;
  });
  return findings;
}

std::vector<std::string> Emulator::list_unchecked_rules() const {
  const FindingList& findings = device_.get_findings();
  std::vector<std::string> rules{"races between overlapping launches", "registers and launch bounds",
                                 "overruns of a lane's own arrays", "use of the host's static variables",
                                 "the declared alignment of __shared__ arrays"};
  if (findings.has_coverage_gap(CoverageGap::compiled_kernel)) {
    rules = {"races between overlapping launches", "the scope of acquires and releases", "proxy fences",
             "uninitialised registers and local memory"};
    if (device_.get_target().vendor == Vendor::amd)
      rules[2] = "waits for stores and for loads into LDS, and the wait states between instructions";
  }
  if (findings.has_coverage_gap(CoverageGap::unchecked_kernel))
    rules.insert(rules.end(), {"races in shared or global memory", "undefined values", "lane masks"});
  if (findings.has_coverage_gap(CoverageGap::untraced_kernel)) {
    rules.insert(rules.end(), {"accesses outside a tensor", "misaligned loads and stores",
                               "races in shared or global memory", "reads of uninitialised shared memory",
                               "the size of static shared memory"});
  }
  if (findings.has_coverage_gap(CoverageGap::missing_shared_symbols))
    rules.emplace_back("the bounds and sizes of __shared__ arrays, as the library is stripped");
  if (findings.has_coverage_gap(CoverageGap::truncated_race_history))
    rules.emplace_back("races between distant accesses, as their history exceeded its memory limit");
  return rules;
}

}  // namespace lanecheck::emulator
