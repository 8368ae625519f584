#pragma once

#include "harness/diagnosis/hypothesis.h"

namespace lanecheck::diagnosis {

struct MatchedHypothesis : Hypothesis {
  MatchResult match;
};

// Tests hypotheses against one mismatch, and keeps the best of those that match.
class HypothesisTester {
 public:
  explicit HypothesisTester(const MismatchContext& mismatch) : context(mismatch) {}

  const MismatchContext& context;
  // An operator's diagnoser clears these if it has more specific tests, or if the generic ones cost too much.
  bool tests_misread_inputs = true;
  bool tests_generic_factors = true;

  // False once a hypothesis of an earlier rank matches, so that inferring this one can be skipped.
  bool accepts_rank(Rank rank) const { return matches_.empty() || rank <= best_rank_; }

  // Returns whether the hypothesis matches.
  bool test_hypothesis(const Hypothesis& hypothesis);
  // For a fault that only changes the call.
  bool test_hypothesis(Rank rank, std::string kind, std::string text, Call call);

  // For a hypothesis that the caller has evaluated.
  void add_match(const Hypothesis& hypothesis, const MatchResult& match);

  // Records evidence for a kind of fault from which no output values can be predicted.
  void set_likely_cause(std::string kind, std::string text);
  // Records a note that is printed if the cause stays unknown.
  void add_note(std::string text) { notes_.push_back(std::move(text)); }

  // `confirmed`, or `tied` if hypotheses of several kinds match.
  std::optional<Diagnosis> get_conclusion() const;
  const std::optional<Diagnosis>& get_likely_cause() const { return likely_cause_; }
  const std::vector<std::string>& get_notes() const { return notes_; }

 private:
  std::vector<MatchedHypothesis> matches_;
  Rank best_rank_ = Rank::general;
  std::optional<Diagnosis> likely_cause_;
  std::vector<std::string> notes_;
};

// Selects among hypotheses on one computation by their evidence, less a penalty for each fitted parameter.
class ModelSelector {
 public:
  void add_candidate(const Hypothesis& hypothesis, const std::optional<MatchResult>& match);
  bool has_candidate() const { return !candidates_.empty(); }
  // Adds the best candidate to `tester`, with those that are about as good. A candidate with no kind only
  // competes: the generic tests report it.
  void submit_best(HypothesisTester& tester);

 private:
  std::vector<MatchedHypothesis> candidates_;
};

}  // namespace lanecheck::diagnosis
