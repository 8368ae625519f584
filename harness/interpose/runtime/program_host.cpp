// Runs the launches of a program under `lanecheck run`, and prints their findings.
#include <algorithm>
#include <cstdlib>
#include <set>
#include <tuple>

#include "harness/interpose/run_log.h"
#include "harness/interpose/runtime/device_model.h"
#include "harness/interpose/runtime/runtime.h"
#include "harness/replay/kernel_text.h"
#include "reference/emulator/core/launch_limits.h"
#include "reference/emulator/emulator.h"
#include "reference/error.h"

namespace lanecheck::interpose {
namespace {

using emulator::FindingKind;

class ProgramHost : public Host {
 public:
  ProgramHost(Runtime& runtime, const Target& target, int thread_count)
      : runtime_(runtime), target_(target), emulator_(target, thread_count) {}

  const Target& get_target() const override { return target_; }
  int get_multiprocessor_count() const override { return get_device_model(target_).multiprocessor_count; }

  void launch_kernel(const KernelCall& call, StreamHandle stream) override {
    const emulator::engine::KernelInfo& info = runtime_.get_module(call.binary).load_kernel(call.kernel);
    if (const auto message = emulator::find_exceeded_limit(call.config, target_, info.static_shared_bytes)) {
      throw_api_finding(fmt::format("{} in {}: {}", get_kind_name(FindingKind::launch_limit_exceeded),
                                    format_symbol_name(call.kernel), *message),
                        Error::InvalidValue);
    }
    runtime_.enqueue_operation(stream, [this, call] { run_kernel(call); });
  }

  void enqueue_transfer(const Transfer& transfer, StreamHandle stream) override {
    runtime_.enqueue_operation(stream, [transfer] { run_transfer(transfer); });
  }

  bool owns_memory() const override { return true; }
  void check_synchronization(const char* /*function*/) const override {}
  void report_refusal(const std::string& message) override { exit_with_refusal(message); }

 private:
  // Every allocation is declared, since a kernel may load pointers from memory.
  emulator::MemoryDescription describe_memory(const std::vector<NamedAllocation>& arguments) const {
    emulator::MemoryDescription memory;
    const auto append_tensor = [&](const Allocation& allocation, std::string name) {
      memory.tensors.push_back({.name = std::move(name),
                                .address = allocation.get_address(),
                                .element_bytes = 1,
                                .shape = {static_cast<int64_t>(allocation.bytes)},
                                .strides = {1},
                                .is_writable = true,
                                .may_be_uninitialised = allocation.type == MemoryType::device});
    };
    for (const NamedAllocation& allocation : arguments) append_tensor(allocation, allocation.name);
    for (const auto& [address, allocation] : runtime_.allocations.get_allocations()) {
      if (!std::ranges::contains(arguments, allocation.data, &Allocation::data))
        append_tensor(allocation, allocation.format_name());
    }
    return memory;
  }

  void run_kernel(const KernelCall& call) {
    if (runtime_.sticky_error != Error::Success) return;
    emulator::engine::Module& module = runtime_.get_module(call.binary);
    log_event(RunEvent::launch);
    emulator_.begin_case({.schedule_seed = launch_count_++,
                          .memory = describe_memory(runtime_.allocations.list_argument_allocations(
                              module.list_parameters(call.kernel), call.arguments))});
    emulator::EmulatedDevice& device = emulator_.get_device();
    emulator::engine::KernelInfo info = module.load_kernel(call.kernel);
    device.submit_launch(module.make_launch(
        device, call.kernel, call.config, std::as_bytes(std::span(call.arguments)), {.launch_info = &info}));
    if (!info.is_exact() && inexact_kernels_.insert(call.kernel).second) {
      print_message(fmt::format("a GPU may give other bits for {}: {}", format_symbol_name(call.kernel),
                                format_inexact_reason(info)));
    }
    std::ignore = device.take_launch_error();  // It is also a finding.
    for (const emulator::ReportedFinding& finding : emulator_.list_findings()) report_finding(call, finding);
  }

  void report_finding(const KernelCall& call, const emulator::ReportedFinding& finding) {
    if (finding.kind == FindingKind::assertion_failed) runtime_.sticky_error = Error::Assert;
    if (finding.kind == FindingKind::deadlock || finding.kind == FindingKind::timeout)
      runtime_.sticky_error = Error::LaunchTimeout;
    if (!reported_positions_.emplace(finding.kind, call.kernel, finding.source.format_full()).second) return;
    print_message(fmt::format("{} in {}, launch {}: {}", get_kind_name(finding.kind),
                              format_symbol_name(call.kernel), launch_count_, finding.text));
    log_event(RunEvent::finding);
  }

  Runtime& runtime_;
  const Target& target_;
  emulator::Emulator emulator_;
  uint64_t launch_count_ = 0;
  std::set<std::string> inexact_kernels_;
  std::set<std::tuple<FindingKind, std::string, std::string>> reported_positions_;
};

}  // namespace

std::unique_ptr<Host> create_program_host(Runtime& runtime) {
  const char* target = std::getenv(kTargetVariable);
  const char* thread_count = std::getenv(kThreadCountVariable);
  require(target != nullptr && thread_count != nullptr,
          "{} or {} is not set; start the program with `lanecheck run`", kTargetVariable,
          kThreadCountVariable);
  return std::make_unique<ProgramHost>(runtime, find_target(target), std::stoi(thread_count));
}

}  // namespace lanecheck::interpose
