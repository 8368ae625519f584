#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/text_format.h"
#include "harness/verdict/bound_check.h"

namespace lanecheck::diagnosis {
namespace {

// A tensor in which wrong values are searched for: an output's correct values, or an input.
struct Source {
  std::string name;
  int64_t size;
  int64_t width;  // of a row
  std::function<Bound(int64_t index)> get_bound;
};

Source make_input_source(const std::string& name, const Tensor& input, int64_t width) {
  return {name, input.size(), width, [input](int64_t i) { return make_exact_bound(input.get_value(i)); }};
}

std::vector<Source> list_sources(const MismatchContext& context) {
  std::vector<Source> sources;
  for (const Output& output : context.validated_call.get_outputs()) {
    const std::vector<Bound>* bounds = &context.get_bounds(output.name);
    sources.push_back({"the correct " + output.name, std::ssize(*bounds), output.written.get_shape()[1],
                       [bounds](int64_t i) { return (*bounds)[i]; }});
  }
  for (const auto& [name, input] : context.validated_call.get_inputs()) {
    if (has_role(context, name, TensorRole::data) && input.size() > 0)
      sources.push_back(make_input_source("the input " + name, input, input.size() / input.get_dim(0)));
  }
  return sources;
}

// For the wrong elements of each segment, finds a source that has their values at one distance.
bool test_sources(HypothesisTester& tester, const std::vector<Source>& sources, const char* kind,
                  std::string text, bool searches_distance) {
  constexpr int64_t kMinRunLength = 8;
  constexpr size_t kMaxListedCount = 4;
  int64_t comparison_budget = int64_t{1} << 24;
  MatchResult match;
  for (const FailingSlice& slice : tester.context.get_failing_slices()) {
    std::vector<std::string> moves;
    std::pair<const Source*, int64_t> origin{&sources.front(), 0};  // with the distance
    for (auto begin = slice.wrong_indices.begin(), end = begin; begin != slice.wrong_indices.end();
         begin = end) {
      throw_if_cancelled();
      end = std::lower_bound(begin, slice.wrong_indices.end(),
                             *begin - slice.get_channel(*begin) + slice.channel_count);
      const std::span run(begin, end);
      const auto matches_source = [&](const Source& source, int64_t distance) {
        return run.front() + distance >= 0 && run.back() + distance < source.size &&
               std::ranges::all_of(
                   run,
                   [&](int64_t i) {
                     return is_within_bound(source.get_bound(i + distance), slice.actual.get_value(i));
                   });
      };
      // Flushed values keep their signs, and would match any row of zeros.
      if (std::ranges::all_of(run, [&](int64_t i) {
            return slice.actual.get_bits(i) == slice.actual.get_bits(run.front()) ||
                   slice.actual.get_value(i) == slice.actual.get_value(run.front());
          })) {
        match.undefined_count += std::ssize(run);
        continue;
      }
      // A run that is only biased would match its own location.
      const auto is_in_bound = [&](int64_t i) {
        return is_within_bound(slice.get_bound(i), slice.actual.get_value(i));
      };
      if (std::ssize(run) < kMinRunLength || std::ranges::all_of(run, is_in_bound)) return false;
      match.reproduced_count += std::ssize(run);
      const auto previous = origin;
      for (auto source = sources.begin(); !matches_source(*origin.first, origin.second); ++source) {
        if (source == sources.end() || !searches_distance) return false;
        comparison_budget -= source->size;
        if (comparison_budget < 0) return false;
        origin = {&*source, -run.front()};
        while (origin.second + run.back() < source->size && !matches_source(*source, origin.second))
          ++origin.second;
      }
      if (origin == previous && !moves.empty()) continue;
      const int64_t from = run.front() + origin.second;
      moves.push_back(fmt::format("{} {} column {} holds row {} column {} of {}", slice.axes.row,
                                  slice.row_coordinates[slice.get_row(run.front())],
                                  run.front() % slice.width, from / origin.first->width,
                                  from % origin.first->width, origin.first->name));
    }
    text += fmt::format("\n{} {}: {}", slice.output, format_error_location(slice),
                        join_truncated(std::move(moves), kMaxListedCount));
  }
  if (match.reproduced_count == 0) return false;
  tester.add_match(
      {.kind = kind, .text = text, .rank = Rank::general, .undefined_reason = "hold a fill value"}, match);
  return true;
}

// How far past the end of a written run the changes and errors of an output reach. 0 unless every run is
// followed by such changes.
int64_t measure_overrun(const MismatchContext& context, const FailingSlice& slice) {
  const Footprint& written = context.validated_call.find_output(slice.output).written;
  const Tensor& before = context.get_tensor_before(slice.output);
  const Tensor& after = context.get_tensor_after(slice.output);
  std::vector<Range> runs;
  std::set<int64_t> ends;
  written.for_each_run([&](int64_t, int64_t first, int64_t count) {
    runs.push_back({first, first + count});
    ends.insert(first + count);
  });
  runs = merge_ranges(std::move(runs));
  int64_t length = 0;
  int64_t overrun_count = 0;
  const auto add_element = [&](int64_t i) {
    const auto next = ends.upper_bound(i);
    length = std::max(length, next == ends.begin() ? after.size() : i + 1 - *std::prev(next));
  };
  for (const int64_t i : slice.wrong_indices) add_element(written.get_flat_index(i));
  for (const Range& range : before.get_resident_ranges()) {
    for (int64_t i = range.begin; i < range.end && length < slice.channel_count; ++i) {
      if (before.get_bits(i) == after.get_bits(i)) continue;
      const auto run = std::ranges::upper_bound(runs, i, {}, &Range::end);
      if (run != runs.end() && run->begin <= i) continue;
      add_element(i);
      ++overrun_count;
    }
  }
  return length < slice.channel_count && runs.size() > 1 && 2 * overrun_count > length * std::ssize(runs)
             ? length
             : 0;
}

void test_overrun(HypothesisTester& tester) {
  const FailingSlice& first = tester.context.get_failing_slices().front();
  int64_t length = 0;
  for (const FailingSlice& slice : tester.context.get_failing_slices()) {
    const int64_t overrun = tester.context.outputs.corrupted_outputs.contains(slice.output)
                                ? measure_overrun(tester.context, slice)
                                : 0;
    if (overrun == 0) return;
    length = std::max(length, overrun);
  }
  tester.add_match(
      {"store-overrun",
       fmt::format("each store continues for {} elements past the end of its row, as if {} channels were {}\n"
                   "the lanes or the vector elements past the last channel are not masked",
                   length, first.channel_count, first.channel_count + length),
       Rank::general},
      {});
}

}  // namespace

void test_moved_values(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  if (tester.get_conclusion() || context.get_failing_slices().empty()) return;
  if (!context.outputs.unexpected_writes.empty()) return test_overrun(tester);
  if (!context.violates_bound()) return;
  const Tensor packed = pack_data_inputs(context);
  if (packed &&
      test_sources(tester,
                   {make_input_source("the packed inputs, at the output's width", packed,
                                      context.get_failing_slices().front().width)},
                   "stride-assumed-dense",
                   "the input is a view of a packed tensor, and is read with the output's dense token stride",
                   false))
    return;
  test_sources(tester, list_sources(context), "permuted", "runs of values come from another location", true);
}

}  // namespace lanecheck::diagnosis
