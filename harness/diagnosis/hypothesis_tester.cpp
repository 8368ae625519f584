#include "harness/diagnosis/hypothesis_tester.h"

#include <fmt/format.h>

#include <algorithm>

namespace lanecheck::diagnosis {
namespace {

bool predicts_only_nan(const MatchResult& match) {
  return match.reproduced_count == 0 && match.undefined_count > 0;
}

}  // namespace

bool HypothesisTester::test_hypothesis(const Hypothesis& hypothesis) {
  if (!accepts_rank(hypothesis.rank) || context.get_failing_slices().empty()) return false;
  const std::optional<MatchResult> match = evaluate_hypothesis(context, hypothesis);
  if (match) add_match(hypothesis, *match);
  return match.has_value();
}

void HypothesisTester::add_match(const Hypothesis& hypothesis, const MatchResult& match) {
  if (hypothesis.is_symptom) return set_likely_cause(hypothesis.kind, hypothesis.text);
  if (!accepts_rank(hypothesis.rank)) return;
  if (predicts_only_nan(match))
    set_likely_cause(hypothesis.kind, hypothesis.text + "\nthis fault gives NaN in exactly these elements");
  if (hypothesis.rank < best_rank_) matches_.clear();
  best_rank_ = hypothesis.rank;
  matches_.push_back({hypothesis, match});
}

bool HypothesisTester::test_hypothesis(Rank rank, std::string kind, std::string text, Call call) {
  return test_hypothesis(
      {.kind = std::move(kind), .text = std::move(text), .rank = rank, .calls = {std::move(call)}});
}

void HypothesisTester::set_likely_cause(std::string kind, std::string text) {
  if (!likely_cause_) likely_cause_ = {std::move(kind), Confidence::likely, std::move(text)};
}

std::optional<Diagnosis> HypothesisTester::get_conclusion() const {
  if (matches_.empty()) return std::nullopt;
  // A hypothesis that defines more elements, or gets every bit of them, reproduces what the others do not.
  const auto get_strength = [](const MatchedHypothesis& hypothesis) {
    return std::pair(-hypothesis.match.undefined_count, hypothesis.match.exact);
  };
  const MatchedHypothesis& best = *std::ranges::max_element(matches_, {}, get_strength);

  if (predicts_only_nan(best.match)) return std::nullopt;

  Diagnosis diagnosis{best.kind, Confidence::confirmed, best.text};
  diagnosis.exchanges = best.exchanges;
  if (best.match.reproduced_count > 0) {
    diagnosis.text +=
        fmt::format("\nthis fault reproduces {} elements {}", fmt::group_digits(best.match.reproduced_count),
                    best.match.exact ? "bit for bit" : "within its bound");
  }
  if (best.match.undefined_count > 0) {
    diagnosis.text +=
        fmt::format("; the other {} {}", fmt::group_digits(best.match.undefined_count),
                    best.undefined_reason.empty() ? "are undefined under it" : best.undefined_reason);
  }

  std::set<std::string> listed{best.text};
  for (const MatchedHypothesis& other : matches_) {
    const bool is_tied = get_strength(other) == get_strength(best) || predicts_only_nan(other.match);
    if (!is_tied || !listed.insert(other.text).second) continue;
    if (other.kind != best.kind) diagnosis.confidence = Confidence::tied;
    diagnosis.ties.push_back({other.kind, other.text.substr(0, other.text.find('\n'))});
  }
  return diagnosis;
}

void ModelSelector::add_candidate(const Hypothesis& hypothesis, const std::optional<MatchResult>& match) {
  constexpr double kParameterPenalty = 4;
  if (!match) return;
  MatchedHypothesis candidate{hypothesis, *match};
  candidate.match.evidence -= kParameterPenalty * static_cast<double>(hypothesis.parameter_count);
  if (candidate.match.evidence >= kLikelyEvidence) candidates_.push_back(std::move(candidate));
}

void ModelSelector::submit_best(HypothesisTester& tester) {
  constexpr double kTieMargin = 3.5;
  constexpr int kMaxCountPerKind = 2;
  if (candidates_.empty()) return;
  const auto get_evidence = [](const MatchedHypothesis& candidate) { return candidate.match.evidence; };
  const double evidence = get_evidence(std::ranges::max(candidates_, {}, get_evidence));
  std::erase_if(candidates_, [&](const auto& other) { return get_evidence(other) < evidence - kTieMargin; });
  std::ranges::stable_sort(candidates_, {}, &Hypothesis::rank);
  const bool has_generic_tie =
      std::erase_if(candidates_, [](const auto& other) { return other.kind.empty(); }) > 0;
  if (candidates_.empty()) return;
  tester.tests_generic_factors = false;
  std::map<std::string, int> counts;
  for (MatchedHypothesis& candidate : candidates_) {
    if (++counts[candidate.kind] > kMaxCountPerKind) continue;
    candidate.is_symptom |= has_generic_tie || evidence < kConfirmedEvidence;
    tester.add_match(candidate, candidate.match);
  }
}

}  // namespace lanecheck::diagnosis
