#include "reference/emulator/core/launch_runner.h"

#include <algorithm>
#include <numeric>

#include "reference/emulator/core/block_context.h"
#include "reference/emulator/core/footprint.h"
#include "reference/parallel.h"

namespace lanecheck::emulator {
namespace {

// With kPoisonByte, which is NaN or -1, these give a float that is NaN, huge or zero, and any predicate.
constexpr std::byte kLargePoison{0x7b};
constexpr std::byte kZeroPoison{0x00};
// The number of groups in which a site is tested before it counts as harmless.
constexpr size_t kMaxGroupsPerSite = 8;

struct RunResult : ThreadOutput {
  AbortReason abort_reason = AbortReason::none;
  std::unique_ptr<RunFootprint> footprint{};

  bool has_timed_out() const {
    return std::ranges::contains(findings.get_findings(), FindingKind::timeout, &Finding::kind);
  }
};

using Digests = std::map<uint64_t, uint64_t>;  // By sequence number.

class LaunchRunner {
 public:
  LaunchRunner(const Launch& launch, const LaunchEnvironment& environment, std::mt19937_64& random_engine)
      : launch_(launch),
        kernel_(*launch.kernel),
        environment_(environment),
        settings_{GridSchedule(random_engine, launch.config, environment.target.wave_size)} {
    const bool has_recorders = !environment.recorders.empty();
    // A compiled kernel's recorders observe only its last run.
    settings_.is_recorded = has_recorders && !kernel_.is_compiled;
    if (kernel_.supports_threads && !settings_.is_recorded)
      settings_.thread_count = environment.max_thread_count;
    const bool is_concurrent = settings_.thread_count > 1 && settings_.schedule.get_group_count() > 1;
    settings_.assumes_independence =
        kernel_.is_compiled ? kernel_.is_checked : kernel_.is_traced && is_concurrent;
    settings_.is_undoable =
        settings_.assumes_independence ||
        (kernel_.is_compiled && (kernel_.has_strong_accesses || kernel_.needs_undo_log || has_recorders));
  }

  FindingList run_to_completion() {
    RunResult result = run_until_valid();
    if (kernel_.is_compiled && result.footprint != nullptr && !result.has_timed_out())
      finish_compiled_launch(result);
    for (const PrintedText& printed : result.texts) {
      if (kernel_.print_text) {
        kernel_.print_text(printed.text);
      } else {
        fmt::print("{}", printed.text);
      }
    }
    return std::move(result.findings);
  }

 private:
  RunResult run_grid(const RunSettings& settings) const {
    RunResult result{{FindingList(environment_.locations)}};
    if (settings.is_undoable) result.footprint = std::make_unique<RunFootprint>(kernel_.tags);
    LaunchContext context{launch_,
                          environment_.target,
                          environment_.memory,
                          environment_.locations,
                          environment_.launch_number,
                          settings,
                          result.footprint.get()};
    kernel_.prepare_launch(environment_.memory.get_tensors());
    const uint64_t thread_count = std::min<uint64_t>(settings.thread_count, context.queue.get_block_count());
    std::vector<ThreadOutput> outputs(thread_count, result);
    run_in_parallel(std::ssize(outputs), [&](int64_t thread) {
      const std::vector<std::unique_ptr<Observer>> checkers = environment_.create_checkers(context);
      std::vector<Observer*> observers;
      if (settings.is_recorded) observers = environment_.recorders;
      for (const auto& checker : checkers) observers.push_back(checker.get());
      BlockContext(context, std::move(observers), outputs[thread]).run_blocks();
    });
    result.abort_reason = context.abort_reason;
    std::vector<FindingList> thread_findings;
    for (ThreadOutput& output : outputs) {
      thread_findings.push_back(std::move(output.findings));
      std::ranges::move(output.texts, std::back_inserter(result.texts));
      std::ranges::move(output.groups, std::back_inserter(result.groups));
      if (output.stopping_group) result.stopping_group = output.stopping_group;
    }
    result.findings.merge(thread_findings);
    std::ranges::sort(result.texts, {}, &PrintedText::sequence);
    std::ranges::sort(result.groups, {}, &GroupRecord::sequence);
    return result;
  }

  RunResult run_until_valid() {
    while (true) {
      RunResult result = run_grid(settings_);
      if (result.footprint == nullptr || !prepare_retry(result)) return result;
      result.footprint->swap_written_bytes();
    }
  }

  // Returns false if the run stands. Otherwise it adjusts the settings.
  bool prepare_retry(const RunResult& result) {
    if (result.abort_reason == AbortReason::stalled_group) {
      settings_.schedule.select_fallback_order();
      settings_.contended_pages = nullptr;
    } else if (result.abort_reason == AbortReason::overlapping_stores && kernel_.is_compiled) {
      settings_.compares_stored_values = true;
    } else if (result.abort_reason != AbortReason::none) {
      settings_.thread_count = 1;
      settings_.assumes_independence = settings_.compares_stored_values = false;
      settings_.is_undoable = kernel_.is_compiled;
    } else if (result.has_timed_out()) {
      return false;
    } else if (result.stopping_group && settings_.thread_count > 1 &&
               settings_.schedule.get_group_count() > 1) {
      settings_.thread_count = 1;  // Other threads may have run groups that come after the one that stopped.
    } else if (result.findings.has_coverage_gap(CoverageGap::truncated_race_history) &&
               !settings_.assumes_independence && settings_.contended_pages == nullptr) {
      contended_pages_ = result.footprint->list_contended_pages();
      settings_.contended_pages = &contended_pages_;
    } else {
      return kernel_.request_rerun(result.findings);
    }
    return true;
  }

  // Runs the launch once more if undefined values must be reported, or recorders must observe it.
  void finish_compiled_launch(RunResult& result) {
    const bool has_recorders = !environment_.recorders.empty();
    if (result.groups.empty() && !has_recorders) return;
    result.footprint->swap_written_bytes();
    if (!result.groups.empty()) settings_.reported_sites = find_effective_sites(result.groups);
    if (settings_.reported_sites.empty() && !has_recorders) return result.footprint->swap_written_bytes();
    result.footprint.reset();
    settings_.is_recorded = has_recorders;
    if (has_recorders) settings_.thread_count = 1;
    result = run_grid(settings_);
  }

  // Runs the groups of `sequences` with other poison, and rolls them back.
  Digests compute_digests(const PoisonSettings& poison, std::vector<uint64_t> sequences) const {
    RunSettings settings = settings_;
    // Groups that may communicate need all those that come before them.
    if (!settings_.assumes_independence || kernel_.has_strong_accesses) {
      sequences.resize(sequences.back() + 1);
      std::iota(sequences.begin(), sequences.end(), 0);
    }
    settings.assumes_independence = settings.compares_stored_values = false;
    settings.selected_groups = std::move(sequences);
    settings.poison = &poison;
    const RunResult result = run_grid(settings);
    result.footprint->swap_written_bytes();
    Digests digests;
    for (const GroupRecord& group : result.groups) digests[group.sequence] = group.digest;
    return digests;
  }

  // Returns the sites whose undefined values change what a group stores, with those groups.
  std::map<LocationId, std::vector<uint64_t>> find_effective_sites(
      const std::vector<GroupRecord>& groups) const {
    std::vector<uint64_t> sequences;
    PoisonSettings poison{groups, {}};
    for (const GroupRecord& group : groups) {
      sequences.push_back(group.sequence);
      for (const LocationId site : group.sites) poison.site_bytes[site] = kLargePoison;
    }
    const Digests large_digests = compute_digests(poison, sequences);
    for (auto& [site, byte] : poison.site_bytes) byte = kZeroPoison;
    const Digests zero_digests = compute_digests(poison, sequences);

    std::map<LocationId, std::vector<uint64_t>> candidates;
    for (const GroupRecord& group : groups) {
      if (large_digests.at(group.sequence) == group.digest && zero_digests.at(group.sequence) == group.digest)
        continue;
      for (const LocationId site : group.sites) candidates[site].push_back(group.sequence);
    }
    if (candidates.size() <= 1) return candidates;
    std::map<LocationId, std::vector<uint64_t>> effective_sites;
    for (const auto& [site, site_sequences] : candidates) {
      if (is_site_effective(poison, site, site_sequences, zero_digests))
        effective_sites[site] = site_sequences;
    }
    // The sites may have an effect only in combination, as two factors of a product do.
    return effective_sites.empty() ? candidates : effective_sites;
  }

  // The other sites give zero, since a NaN from any of them could hide this site's effect.
  bool is_site_effective(PoisonSettings poison, LocationId site, std::vector<uint64_t> sequences,
                         const Digests& zero_digests) const {
    sequences.resize(std::min(sequences.size(), kMaxGroupsPerSite));
    for (const std::byte byte : {std::byte{kPoisonByte}, kLargePoison}) {
      poison.site_bytes[site] = byte;
      const Digests digests = compute_digests(poison, sequences);
      for (const uint64_t sequence : sequences) {
        if (digests.at(sequence) != zero_digests.at(sequence)) return true;
      }
    }
    return false;
  }

  const Launch& launch_;
  const Kernel& kernel_;
  const LaunchEnvironment& environment_;
  RunSettings settings_;
  std::unordered_set<uint64_t> contended_pages_;
};

}  // namespace

FindingList run_launch(const Launch& launch, const LaunchEnvironment& environment,
                       std::mt19937_64& random_engine) {
  return LaunchRunner(launch, environment, random_engine).run_to_completion();
}

}  // namespace lanecheck::emulator
