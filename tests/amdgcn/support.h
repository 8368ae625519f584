// Builds small AMD kernels, and runs them on the emulator with one pointer argument per buffer.
#pragma once

#include <numeric>

#include "reference/emulator/amdgcn/module.h"
#include "tests/ptx/support.h"

namespace lanecheck::emulator::amdgcn {

using ptx::TestBuffer;
using ptx::TestLaunch;
using ptx::TestRun;

// A code object whose kernel starts with its pointer arguments a and b in s[4:5] and s[6:7], the thread's
// index in v0 and four times that in v1. It has 1 KiB of LDS and 16 bytes of scratch memory. `body` is body.s
// in the line information, and may use the macro wait_all.
std::string assemble_kernel(const std::string& target, const std::string& body);
// `source` is OpenCL C, and is kernels.cl in the line information.
std::string compile_kernels(const std::string& target, const std::string& source);

TestRun run_code_object(const std::string& code_object, const std::vector<TestBuffer>& buffers,
                        const TestLaunch& launch);

// Runs assembly on one block. a[i] is 100 + i, and b starts as zeros.
class AssemblyFixture {
 protected:
  AssemblyFixture() { std::ranges::iota(a, 100); }

  // By default the block is one wave.
  TestRun run_body(const std::string& target, const std::string& body, unsigned thread_count = 0);
  // Loads a[thread] into v2, runs `body` with no finding, and returns each thread's v3, which starts as 7.
  std::vector<uint32_t> compute_lanes(const std::string& target, const std::string& body);

  std::vector<uint32_t> a = std::vector<uint32_t>(128);
  std::vector<uint32_t> b = std::vector<uint32_t>(128);
};

std::vector<uint32_t> make_lane_values(int lane_count,
                                       const std::function<uint32_t(int lane)>& compute_value);

}  // namespace lanecheck::emulator::amdgcn
