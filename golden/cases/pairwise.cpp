#include "golden/cases/pairwise.h"

#include <algorithm>
#include <iterator>

#include "golden/inputs/random.h"

namespace lanecheck {
namespace {

constexpr int kMaxAttempts = 300;

struct AxisChoice {
  const Axis* axis;
  const Choice* choice;
};

class PairExpansion {
 public:
  PairExpansion(const std::vector<Axis>& axes, int pair_coverage, const CaseMaker& make_row_case)
      : axes_(axes), pair_coverage_(pair_coverage), make_row_case_(make_row_case) {}

  std::vector<Case> generate_cases() {
    std::vector<AxisChoice> selections;
    for (const Axis& axis : axes_) {
      for (const Choice& choice : axis.choices) selections.push_back({&axis, &choice});
    }
    std::ranges::stable_sort(selections, {},
                             [](const AxisChoice& selection) { return selection.choice->stage; });
    for (size_t second = 0; second < selections.size(); ++second) {
      for (size_t first = 0; first < second; ++first) {
        if (selections[first].axis != selections[second].axis)
          cover_pair(selections[first], selections[second]);
      }
    }
    return std::move(cases_);
  }

 private:
  void cover_pair(const AxisChoice& first, const AxisChoice& second) {
    std::vector<size_t> covering_cases;
    std::ranges::set_intersection(cases_by_choice_[first.choice], cases_by_choice_[second.choice],
                                  std::back_inserter(covering_cases));
    if (std::ssize(covering_cases) >= pair_coverage_) return;
    Random random(0, first.choice->label + " " + second.choice->label);
    for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
      std::vector<const Choice*> row{first.choice, second.choice};
      for (const Axis& axis : axes_) {
        const int64_t available_count = std::ranges::count_if(
            axis.choices, [&](const Choice& choice) { return choice.stage <= second.choice->stage; });
        if (available_count > 0 && &axis != first.axis && &axis != second.axis)
          row.push_back(&axis.choices[random.draw_below(available_count)]);
      }
      if (try_add_case(row)) return;
    }
  }

  bool try_add_case(const std::vector<const Choice*>& row) {
    std::optional<Case> test_case = make_row_case_(row);
    if (!test_case) return false;
    for (const Choice* choice : row) cases_by_choice_[choice].push_back(cases_.size());
    cases_.push_back(std::move(*test_case));
    return true;
  }

  const std::vector<Axis>& axes_;
  int pair_coverage_;
  const CaseMaker& make_row_case_;
  std::map<const Choice*, std::vector<size_t>> cases_by_choice_;  // ascending indices into cases_
  std::vector<Case> cases_;
};

}  // namespace

std::vector<Case> expand_pairs(const std::vector<Axis>& axes, int pair_coverage,
                               const CaseMaker& make_row_case) {
  return PairExpansion(axes, pair_coverage, make_row_case).generate_cases();
}

}  // namespace lanecheck
