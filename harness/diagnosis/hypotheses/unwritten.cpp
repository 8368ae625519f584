#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"

namespace lanecheck::diagnosis {
namespace {

// Fewer could match by chance.
constexpr int64_t kMinWrongCount = 8;

// Whether the wrong elements fill whole rows, segments or channels, as a loop that stops early leaves them.
bool is_regular(const FailingSlice& slice) {
  const ErrorCluster cluster(slice);
  const auto mismatch_count = std::ssize(slice.wrong_indices);
  if (mismatch_count >= kMinWrongCount && 4 * mismatch_count >= 3 * cluster.size()) return true;
  std::map<int64_t, int64_t> by_segment;
  for (const int64_t i : slice.wrong_indices) ++by_segment[i - slice.get_channel(i)];
  return mismatch_count >= kMinWrongCount && std::ranges::all_of(by_segment, [&](const auto& segment) {
           return 4 * segment.second >= 3 * slice.channel_count;
         });
}

bool is_wrong(const FailingSlice& slice, int64_t index) { return slice.is_wrong[index]; }

// Values that are unrelated to the correct ones, in every element from some index of one axis on.
void check_wrong_suffix(HypothesisTester& tester, const FailingSlice& slice) {
  constexpr double kMaxCorrelation = 0.2;
  const ErrorCluster cluster(slice);
  double products = 0;
  double squares = 0;
  for (const int64_t i : slice.wrong_indices) {
    products += slice.actual.get_value(i) * slice.get_reference_value(i);
    squares += std::pow(slice.get_reference_value(i), 2);
  }
  if (slice.wrong_indices.empty() || !is_regular(slice) || std::abs(products) > kMaxCorrelation * squares)
    return;
  for (const auto& [name, indices, size] : {std::tuple{slice.axes.row, &cluster.rows, slice.count_rows()},
                                            {slice.axes.segment, &cluster.segments, slice.segment_count},
                                            {slice.axes.channel, &cluster.channels, slice.channel_count}}) {
    const int64_t first = indices->front();
    if (first == 0 || cluster.size() != slice.size() / size * (size - first)) continue;
    const std::string text = fmt::format("{} has unrelated values from {} {} on, and is right before it\n",
                                         slice.output, name, first);
    if (first == 1 && size > 2)
      tester.set_likely_cause(
          "wrong-index", text + fmt::format("a wrong {} stride in an input or the output does that", name));
    if (first % 8 == 0)
      tester.set_likely_cause("not-written", text + "a loop or grid that ends there does that");
  }
}

void test_equal_to_input(HypothesisTester& tester) {
  check_wrong_suffix(tester, tester.context.get_failing_slices().front());
  const Tensors& inputs = tester.context.validated_call.get_inputs();
  const auto& slices = tester.context.get_failing_slices();
  if (tester.context.count_wrong_elements() < kMinWrongCount ||
      std::ranges::count(slices, "", &FailingSlice::input) > 0)
    return;
  tester.test_hypothesis({.kind = "not-written",
                          .text = "the wrong elements equal their input, unchanged",
                          .rank = Rank::unwritten,
                          .predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
                            const Tensor& input = inputs.at(slice.input);
                            return slice.is_wrong[i]
                                       ? make_exact_bound(input.get_value(get_input_index(slice, input, i)))
                                       : slice.get_bound(i);
                          }});
}

// The written elements of a slice's output before the call. If those are unknown, the one value that all its
// wrong elements share. Absent otherwise.
Tensor get_initial_contents(const MismatchContext& context, const FailingSlice& slice) {
  if (const Tensor& before = context.get_tensor_before(slice.output))
    return context.validated_call.find_output(slice.output).gather_written(before);
  if (slice.wrong_indices.empty()) return {};
  const uint64_t fill_value = slice.actual.get_bits(slice.wrong_indices.front());
  if (!std::ranges::all_of(slice.wrong_indices,
                           [&](int64_t i) { return slice.actual.get_bits(i) == fill_value; }))
    return {};
  Tensor filled = slice.actual.make_zeros_like(slice.actual.get_dtype());
  for (int64_t i = 0; i < filled.size(); ++i) filled.set_bits(i, fill_value);
  return filled;
}

}  // namespace

ElementPredictor make_unwritten_predictor(const MismatchContext& context,
                                          std::function<bool(const FailingSlice&, int64_t)> is_skipped) {
  std::map<const FailingSlice*, Tensor> contents;
  for (const FailingSlice& slice : context.get_failing_slices())
    contents[&slice] = get_initial_contents(context, slice);
  return [contents, is_skipped = std::move(is_skipped)](const FailingSlice& slice, int64_t i,
                                                        const CallPrediction&) {
    const Tensor& earlier = contents.at(&slice);
    if (!is_skipped(slice, i)) return slice.get_bound(i);
    // With no such contents, nothing may pass.
    const bool is_unchanged = earlier && earlier.get_bits(i) == slice.actual.get_bits(i);
    return is_unchanged ? make_exact_bound(slice.actual.get_value(i)) : Bound{NAN, NAN, NAN, 0, false};
  };
}

void test_intermediates(HypothesisTester& tester, const FailingSlice& slice,
                        const std::vector<int64_t>& segments,
                        const std::function<std::vector<Intermediate>(int64_t)>& list_intermediates) {
  // The narrow type that overflows may also give small errors in the other segments.
  std::vector<int64_t> wrong_segments;
  for (const int64_t i : slice.wrong_indices) {
    if (!std::isfinite(slice.actual.get_value(i)) || slice.actual.get_value(i) == 0)
      wrong_segments.push_back(i / slice.channel_count);
  }
  if (2 * wrong_segments.size() <= slice.wrong_indices.size()) return;
  std::array<std::vector<std::vector<Intermediate>>, 2> groups;  // of the correct and the wrong segments
  for (const int64_t segment : segments)
    groups[std::ranges::binary_search(wrong_segments, segment) ? 1 : 0].push_back(
        list_intermediates(segment));
  const auto& [correct, wrong] = groups;
  for (size_t k = 0; !wrong.empty() && k < wrong.front().size(); ++k) {
    // Kernels differ in their constants, so near the limit either result is possible.
    constexpr double kMargin = 0.2;
    const Intermediate& first = wrong.front()[k];
    const auto get_excess = [k](const std::vector<Intermediate>& list) {
      return (list[k].magnitude - list[k].limit) / std::abs(list[k].limit) * (list[k].is_underflow ? -1 : 1);
    };
    if (!std::ranges::all_of(wrong, [&](const auto& list) { return get_excess(list) > -kMargin; }) ||
        std::ranges::any_of(correct, [&](const auto& list) { return get_excess(list) > kMargin; }) ||
        std::ranges::none_of(wrong, [&](const auto& list) { return get_excess(list) > 0; }))
      continue;
    return tester.add_match(
        {.kind = first.is_underflow ? "intermediate-underflow" : "intermediate-overflow",
         .text = fmt::format("{}\nit is past {:.5g} in exactly the wrong {}s, such as {:.5g} in the first",
                             first.description, first.limit, slice.axes.segment, first.magnitude),
         .is_symptom = correct.empty()},
        {});
  }
}

void test_unwritten(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  const auto& slices = context.get_failing_slices();
  if (context.count_wrong_elements() == 0 || !context.violates_bound() ||
      !tester.accepts_rank(Rank::unwritten))
    return;

  std::string text = "the wrong elements have the values that they had before the call";
  bool may_be_computed = false;
  for (const FailingSlice& slice : slices) {
    if (context.get_tensor_before(slice.output)) continue;
    if (!is_regular(slice) || !get_initial_contents(context, slice)) return test_equal_to_input(tester);
    const double fill_value = slice.actual.get_value(slice.wrong_indices.front());
    text = fmt::format("the wrong elements of {} all hold {:.6g}, as a buffer filled with that would",
                       slice.output, fill_value);
    may_be_computed = may_be_computed || !std::isfinite(fill_value) || fill_value == 0;
  }

  constexpr int64_t kMaxGridY = 65535;
  const bool is_all_unwritten = slices.size() == context.get_slices().size() &&
                                std::ranges::all_of(slices, [](const FailingSlice& slice) {
                                  return 2 * std::ssize(slice.wrong_indices) > slice.size();
                                });
  const int64_t row_count = std::ranges::max(context.get_slices(), {}, &OutputSlice::count_rows).count_rows();
  if (is_all_unwritten && row_count > kMaxGridY && context.launch == nullptr &&
      tester.test_hypothesis(
          {.kind = "launch-limit-exceeded",
           .text = fmt::format("nothing is written, and {} rows are more than the {} blocks that grid y or z "
                               "can have",
                               row_count, kMaxGridY),
           .predictor =
               make_unwritten_predictor(context, [](const FailingSlice&, int64_t) { return true; })})) {
    return;
  }
  if (may_be_computed)
    return tester.set_likely_cause("not-written", text + ", unless that value was computed");
  if (!tester.test_hypothesis({.kind = "not-written",
                               .text = text,
                               .rank = Rank::unwritten,
                               .predictor = make_unwritten_predictor(context, is_wrong)}))
    test_equal_to_input(tester);
}

}  // namespace lanecheck::diagnosis
