// Two ways to make an instruction from a function of one lane: a vectorised handler for each common form, and
// one shared scalar handler for all the rest.
#pragma once

#include <bit>
#include <functional>
#include <utility>

#include "reference/emulator/engine/f16_pairs.h"
#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

// As the last parameter of a vectorised function, it receives Instruction::immediate.
struct Immediate {
  uint64_t value;
};

template <class T>
struct SourceRow {
  SourceRow(const Warp& warp, const Instruction& instruction, size_t index)
      : elements(warp.get_row<RowElement<T>>(instruction.sources[index]).data()) {}
  T operator[](int lane) const { return std::bit_cast<T>(elements[lane]); }

  const RowElement<T>* elements;
};

template <>
struct SourceRow<Immediate> {
  SourceRow(const Warp& /*warp*/, const Instruction& instruction, size_t /*index*/)
      : immediate{instruction.immediate} {}
  Immediate operator[](int /*lane*/) const { return immediate; }

  Immediate immediate;
};

template <>
struct SourceRow<F16Pair> {
  SourceRow(const Warp& warp, const Instruction& instruction, size_t index) {
    widen_f16_pairs(warp.get_row(instruction.sources[index]), pairs);
  }
  F16Pair operator[](int lane) const { return {pairs[lane].low, pairs[lane].high}; }

  alignas(32) Row<F16Pair> pairs;
};

// Runs `handler` for all lanes, and then restores the destination's other lanes.
LANECHECK_SIMD void execute_masked(Warp& warp, const Instruction& instruction, WarpMask lanes,
                                   Handler handler);

template <class Function, class Signature>
struct VectorHandler;

template <class Function, class Result, class... Parameters>
struct VectorHandler<Function, Result (*)(Parameters...)> {
  static constexpr bool kReturnsPairs = std::is_same_v<Result, F16Pair>;
  using Element = std::conditional_t<kReturnsPairs, uint32_t, RowElement<Result>>;

  static void compute_row(Row<Element>& results, const SourceRow<Parameters>&... sources) {
    if constexpr (kReturnsPairs) {
      alignas(32) Row<F16Pair> pairs;
      for (int lane = 0; lane < kLaneCount; ++lane) {
        const auto [low, high] = Function{}(sources[lane]...);
        pairs[lane].low = low;
        pairs[lane].high = high;
      }
      narrow_f16_pairs(pairs, results);
    } else {
      // A destination row either is a source row or does not overlap it.
#ifndef __clang__
#pragma GCC ivdep
#endif
      for (int lane = 0; lane < kLaneCount; ++lane) {
        results[lane] = std::bit_cast<Element>(Function{}(sources[lane]...));
      }
    }
  }

  template <size_t... Indices>
  static void bind_sources(const Warp& warp, const Instruction& instruction, Row<Element>& results,
                           std::index_sequence<Indices...> /*indices*/) {
    compute_row(results, SourceRow<Parameters>(warp, instruction, Indices)...);
  }

  LANECHECK_SIMD [[gnu::flatten]] static void execute(Warp& warp, const Instruction& instruction,
                                                      WarpMask lanes) {
    if (lanes != kFullMask) [[unlikely]]
      return execute_masked(warp, instruction, lanes, execute);
    bind_sources(warp, instruction, warp.get_row<Element>(instruction.destinations[0]),
                 std::index_sequence_for<Parameters...>{});
  }
};

// `Function` is a lambda without captures, whose parameters and result have 32 or 64 bits or are F16Pair. It
// is evaluated for inactive lanes too, so it must be defined for all inputs.
template <class Function>
constexpr Handler vectorise(Function /*function*/) {
  return VectorHandler<Function, decltype(+Function{})>::execute;
}

// One lane's sources in order, and the value of the second destination if the instruction has one.
struct Lane {
  uint64_t a = 0;
  uint64_t b = 0;
  uint64_t c = 0;
  uint64_t d = 0;
  uint64_t second_result = 0;
};

using LaneFunction = std::function<uint64_t(Lane& lane)>;

// The details are a LaneFunction.
void execute_lane_function(Warp& warp, const Instruction& instruction, WarpMask lanes);

}  // namespace lanecheck::emulator::engine
