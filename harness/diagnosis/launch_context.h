#pragma once

#include <functional>

#include "harness/verdict/result.h"
#include "harness/worker/emulator_report.h"

namespace lanecheck {

// The data and reruns that are available when the harness launched the kernel itself.
struct LaunchContext {
  enum class Phase { before, after };
  using StridesByTensor = std::map<std::string, Shape>;

  Params config;
  std::vector<ReportedFinding> findings;  // the emulator's
  StridesByTensor strides;                // of every input and output
  bool is_deterministic = true;           // whether every launch gave the same bits

  // Tensors as they appear in device memory through other strides.
  std::function<Tensors(Phase, const StridesByTensor&)> read_tensors;
  // The inputs of the call that ran first in the same buffers. Null if there was none.
  std::function<Tensors()> get_priming_inputs;
  // The case with the same seed and some settings changed. Null inside such a rerun, and for a file's inputs.
  std::function<Result(const Params& changes, bool needs_diagnosis)> rerun_case;

  // Whether the case passes with one setting changed. Empty if the case lacks the setting, has that value
  // already, or cannot run with it. Each change is run once.
  std::optional<bool> passes_with(const std::string& key, const Value& value) const {
    if (!rerun_case || !config.contains(key) || config.at(key) == value) return std::nullopt;
    const std::pair change{key, to_string(value)};
    if (!rerun_verdicts.contains(change))
      rerun_verdicts[change] = rerun_case({{key, value}}, /*needs_diagnosis=*/false).verdict;
    const Verdict verdict = rerun_verdicts.at(change);
    return verdict == Verdict::skipped ? std::nullopt : std::optional(is_pass(verdict));
  }

  mutable std::map<std::pair<std::string, std::string>, Verdict> rerun_verdicts{};  // by key and value
};

}  // namespace lanecheck
