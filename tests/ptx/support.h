// Runs PTX text on the emulator, with one pointer argument per buffer.
#pragma once

#include <string>
#include <vector>

#include "reference/emulator/emulator.h"
#include "reference/emulator/ptx/module.h"

namespace lanecheck::emulator::ptx {

// The memory must outlive the run.
struct TestBuffer {
  template <class T>
  TestBuffer(std::string buffer_name, std::vector<T>& values)
      : tensor{std::move(buffer_name),
               reinterpret_cast<Address>(values.data()),
               sizeof(T),
               {std::ssize(values)},
               {1},
               true} {}
  explicit TestBuffer(DeviceTensor device_tensor) : tensor(std::move(device_tensor)) {}

  DeviceTensor tensor;
};

struct TestLaunch {
  LaunchConfig config{.block = {32, 1, 1}};
  std::string target = "sm90";
  std::string kernel{};  // By default the module's first.
  ModuleOptions module_options{};
  LaunchOptions options{};
  std::vector<std::byte> trailing_arguments{};  // After the pointers.
};

struct TestRun {
  KernelInfo info;
  std::vector<ReportedFinding> findings;
  std::string text;  // Of all findings, one per line.
};

TestRun run_module(engine::Module& module, const std::vector<TestBuffer>& buffers, const TestLaunch& launch);
TestRun run_ptx(const std::string& text, const std::vector<TestBuffer>& buffers,
                const TestLaunch& launch = {});

// A module whose kernel has the pointer parameters a, b and c, already in %a, %b and %c; %t = %tid.x; and
// the registers %r0-%r31 (32 bits), %d0-%d15 (64 bits) and %p0-%p7. `body` starts at PTX line 10, and
// `declarations` is one line at module scope.
std::string make_test_module(const std::string& body, const std::string& declarations = "",
                             int buffer_count = 1);

}  // namespace lanecheck::emulator::ptx
