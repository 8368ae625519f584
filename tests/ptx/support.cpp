#include "tests/ptx/support.h"

#include <fmt/format.h>

namespace lanecheck::emulator::ptx {

TestRun run_module(engine::Module& module, const std::vector<TestBuffer>& buffers, const TestLaunch& launch) {
  CaseSettings settings;
  std::vector<std::byte> arguments;
  for (const TestBuffer& buffer : buffers) {
    settings.memory.tensors.push_back(buffer.tensor);
    arguments.append_range(std::as_bytes(std::span(&buffer.tensor.address, 1)));
  }
  arguments.append_range(launch.trailing_arguments);
  const std::string kernel = launch.kernel.empty() ? module.list_kernels().at(0) : launch.kernel;

  Emulator emulator(find_target(launch.target));
  emulator.begin_case(std::move(settings));
  EmulatedDevice& device = emulator.get_device();
  TestRun run{module.load_kernel(kernel), {}, ""};
  LaunchOptions options = launch.options;
  options.launch_info = &run.info;
  device.submit_launch(module.make_launch(device, kernel, launch.config, arguments, std::move(options)));
  run.findings = emulator.list_findings();
  for (const ReportedFinding& finding : run.findings) run.text += finding.text + "\n";
  return run;
}

TestRun run_ptx(const std::string& text, const std::vector<TestBuffer>& buffers, const TestLaunch& launch) {
  Module module(text, find_target(launch.target), launch.module_options);
  return run_module(module, buffers, launch);
}

std::string make_test_module(const std::string& body, const std::string& declarations, int buffer_count) {
  std::string parameters;
  std::string loads;
  for (const char name : std::string_view("abc").substr(0, buffer_count)) {
    parameters += fmt::format("{}.param .u64 {}", name == 'a' ? "" : ", ", name);
    loads += fmt::format("ld.param.u64 %{0}, [{0}]; ", name);
  }
  return fmt::format(R"(.version 8.7
.target sm_90a
.address_size 64
{}
.visible .entry kernel({}) {{
.reg .b32 %t, %r<32>; .reg .b64 %a, %b, %c, %d<16>; .reg .pred %p<8>;
{}
mov.u32 %t, %tid.x;

{}
ret;
}}
)",
                     declarations, parameters, loads, body);
}

}  // namespace lanecheck::emulator::ptx
