// Asks an emulator of compiled kernels for an unrounded run or a value trace. See docs/equivalence.md.
#pragma once

#include <string>
#include <vector>

#include "reference/numerics/dtype.h"

namespace lanecheck {

// Contiguous elements of a device buffer.
struct ElementRun {
  size_t buffer = 0;
  int64_t offset = 0;  // in bytes
  int64_t count = 0;
  DType dtype = DType::f32;
};

struct ShadowRequest {
  bool is_trace = false;
  std::vector<ElementRun> runs;  // A trace has one element.
};

// A byte of an input that a traced element depends on. A float is represented by its last byte.
struct TracedInput {
  size_t buffer = 0;
  int64_t offset = 0;
  std::string load;      // "lane 4 at rope.py:17"
  std::string cut_line;  // that discards the value; empty if it reaches the element
};

struct ShadowReply {
  // Where the run lost a value, or that the trace is incomplete. If it is set, the rest proves no fault.
  std::string loss{};
  std::vector<uint32_t> value_bits{};       // of f32 values
  std::vector<int64_t> untagged_indices{};  // of the values that are just their elements' bits
  std::vector<TracedInput> inputs{};
  std::string failure{};  // Set by the harness, if the launch did not complete.
};

}  // namespace lanecheck
