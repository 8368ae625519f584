#pragma once

#include <functional>
#include <utility>

#include "reference/ops/operator.h"
#include "reference/parallel.h"

namespace lanecheck::diagnosis {

class HypothesisTester;
class MismatchContext;

// What the three axes of a slice are called in messages, such as token, head and channel.
struct SliceAxes {
  std::string row;
  std::string segment;  // empty if a row is one segment
  std::string channel;
};

// Adjacent columns of an output's written elements that are computed alike. Each row of a slice has
// `segment_count` segments of `channel_count` elements. Indices are into the output's written elements.
struct OutputSlice {
  std::string output;
  SliceAxes axes;
  std::vector<int64_t> row_coordinates;  // for each row, its index along axes.row
  int64_t segment_count;
  int64_t channel_count;
  int64_t width = segment_count * channel_count;  // of the output's rows
  int64_t column = 0;
  std::string part{};   // its name, if the output holds several
  std::string input{};  // the tensor whose rows it transforms, if there is one
  int64_t input_column = 0;
  bool is_rotated = false;              // whether each element is a sum of products, which may cancel
  std::string weight{};                 // the input that scales each channel, if there is one
  int intermediate_rounding_count = 0;  // how often a kernel may round to the output's type before the store

  int64_t count_rows() const { return std::ssize(row_coordinates); }
  int64_t size() const { return count_rows() * segment_count * channel_count; }
  int64_t get_index(int64_t row, int64_t segment, int64_t channel) const {
    return row * width + column + segment * channel_count + channel;
  }
  int64_t get_row(int64_t index) const { return index / width; }
  int64_t get_segment(int64_t index) const { return (index % width - column) / channel_count; }
  int64_t get_channel(int64_t index) const { return (index % width - column) % channel_count; }

  template <class Visit>
  void for_each_index(Visit visit) const {
    for (int64_t row = 0; row < count_rows(); ++row) {
      throw_if_cancelled();
      for (int64_t i = get_index(row, 0, 0); i < get_index(row, segment_count, 0); ++i) visit(i);
    }
  }
};

// If a case that has `failing_value` for `key` passes with `passing_value`, the likely cause is `kind`.
struct Ablation {
  std::string key;
  Value failing_value;  // the empty string matches any value
  Value passing_value;
  std::string kind;
  std::string text;
};

// Approximates one written element of an output.
using ApproximateModel = std::function<double(const std::string& output, int64_t index)>;

// One slice for each output, by the output's declared axes.
std::vector<OutputSlice> list_output_slices(const ValidatedCall& validated_call);

// The operator-specific part of diagnosis. The defaults need only the operator's declaration.
struct OperatorDiagnoser {
  // Every written element is in one slice. A slice comes before those that are computed from it.
  std::vector<OutputSlice> (*list_slices)(const ValidatedCall& validated_call) = list_output_slices;
  // Tests the operator's own hypotheses, before the generic ones.
  void (*test_hypotheses)(HypothesisTester& tester) = [](HypothesisTester&) {};
  std::vector<Ablation> ablations{};
  Params debug_settings{};  // the settings that make a case's values easiest to trace
  std::vector<std::string> cache_dtype_parameters{};  // those that repeat the type of a cache
  // For an operator whose model costs too much to run for every hypothesis.
  ApproximateModel (*make_approximate_model)(const ValidatedCall& validated_call) = nullptr;
};

// The default diagnoser if none is registered for `op`.
const OperatorDiagnoser& get_diagnoser(const std::string& op);

}  // namespace lanecheck::diagnosis
