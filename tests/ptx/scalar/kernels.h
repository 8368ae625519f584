// Test kernels for instruction forms and random programs, with their inputs.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lanecheck::scalar_tests {

constexpr uint32_t kThreadCount = 2048;
constexpr uint32_t kBlockSize = 256;

// The entry is `test(const uint64_t* inputs, uint64_t* outputs)`. Both are [operand][thread].
struct TestKernel {
  std::string name;  // The form, or "program N".
  std::string ptx;
  std::vector<std::string> input_types;
  size_t output_count = 0;
};

// Whether ptxas 13.0 can give a program with this form another result than the PTX manual defines.
bool is_miscompiled(const std::string& form, bool is_guarded);

std::vector<TestKernel> generate_form_kernels();
// Chains of guarded forms that share registers. The last ones also have literal operands.
std::vector<TestKernel> generate_random_programs();

// First every pair of edge values for the first two inputs, then random values.
std::vector<uint64_t> generate_inputs(const std::vector<std::string>& input_types);
std::string compute_digest(std::span<const uint64_t> outputs);

}  // namespace lanecheck::scalar_tests
