#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "harness/verdict/error_map.h"
#include "reference/ops/operator.h"

namespace lanecheck {

enum class Verdict { exact, bounded, mismatch, error, skipped };

constexpr std::array<std::string_view, 5> kVerdictNames{"exact", "bounded", "mismatch", "error", "skipped"};

inline std::string_view get_name(Verdict verdict) { return kVerdictNames.at(static_cast<size_t>(verdict)); }

// An unknown name gives `error`, so that it never counts as a pass.
inline Verdict parse_verdict(std::string_view name) {
  const auto* const found = std::ranges::find(kVerdictNames, name);
  return found == kVerdictNames.end() ? Verdict::error : static_cast<Verdict>(found - kVerdictNames.begin());
}

// `skipped` is neither.
inline bool is_pass(Verdict verdict) { return verdict == Verdict::exact || verdict == Verdict::bounded; }
inline bool is_failure(Verdict verdict) { return !is_pass(verdict) && verdict != Verdict::skipped; }

struct MismatchedElement {
  Shape coordinates;
  std::string actual;  // value and bits
  std::string expected;
};

// One way in which one tensor is wrong.
struct Difference {
  static constexpr size_t kMaxListedCount = 5;

  std::string tensor;
  std::string description;  // follows the count: "elements differ"
  int64_t count = 0;
  int64_t total_count = 0;
  std::vector<MismatchedElement> examples{};
  std::optional<ErrorMap> map{};
  std::string location{};  // "in channels 16-47 of every head"
};

// A shuffle that reads the wrong lane.
struct LaneExchange {
  int64_t lane;
  int64_t source_lane;
  int64_t expected_source_lane;
};

// See docs/diagnosis.md.
enum class Confidence { none, likely, tied, confirmed };

constexpr std::array<std::string_view, 4> kConfidenceNames{"none", "likely", "tied", "confirmed"};

inline std::string_view get_name(Confidence confidence) {
  return kConfidenceNames.at(static_cast<size_t>(confidence));
}

// The default value is an unknown cause.
struct Diagnosis {
  // Another hypothesis that matches equally well.
  struct Tie {
    std::string kind;
    std::string text;
  };

  std::string kind = "unknown";  // a string, since a stored report may have any kind
  Confidence confidence = Confidence::none;
  std::string text{};
  std::vector<Tie> ties{};
  std::vector<LaneExchange> exchanges{};

  bool has_cause() const { return confidence != Confidence::none; }
};

struct Result {
  std::string id;
  std::string op;
  Params config;
  // A code path that sets no verdict must not count as a pass.
  Verdict verdict = Verdict::error;
  std::string recipe{};
  std::string kernel{};
  std::string reason{};    // for a skip or an error, or for the choice of kernel
  std::string evidence{};  // for what the recipe needs of the target
  std::vector<Difference> differences{};
  std::optional<Diagnosis> diagnosis{};
  std::vector<std::string> unchecked{};         // outputs that a file lacks
  std::map<std::string, double> bound_usage{};  // by output, if the bound decided the verdict
  std::map<std::string, double> bound_width{};  // likewise: its radius over the output's size, both as RMS

  bool has_passed() const { return is_pass(verdict); }
  bool has_failed() const { return is_failure(verdict); }
};

}  // namespace lanecheck
