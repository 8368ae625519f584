// The backends ptx and amdgcn: submits a plugin's launches to the device of the backend emu, which owns the
// memory, the stream and the graph, and reports the findings.
#include <fmt/ranges.h>

#include <set>
#include <utility>

#include "harness/interpose/compiled_backend.h"
#include "harness/interpose/run_log.h"
#include "harness/interpose/runtime/plugin_shadow.h"
#include "harness/interpose/runtime/runtime.h"
#include "harness/interpose/runtime/transfer_kernel.h"
#include "harness/replay/kernel_text.h"
#include "reference/emulator/source/launch_api.h"
#include "reference/error.h"

namespace lanecheck::interpose {
namespace {

class PluginHost : public Host {
 public:
  PluginHost(Runtime& runtime, const Target& target, bool is_checked)
      : runtime_(runtime),
        target_(target),
        options_{.is_checked = is_checked, .launch_info = &launch_info_} {}

  const Target& get_target() const override { return target_; }
  int get_multiprocessor_count() const override { return multiprocessor_count; }

  void launch_kernel(const KernelCall& call, StreamHandle stream) override {
    emulator::engine::Module& module = runtime_.get_module(call.binary);
    const emulator::engine::KernelInfo& info = module.load_kernel(call.kernel);
    if (info.fusion == emulator::engine::FusionSource::predicted &&
        predicted_kernels_.insert(call.kernel).second) {
      print_message(fmt::format("a GPU may give other bits for {}: {}", format_symbol_name(call.kernel),
                                format_inexact_reason(info)));
    }
    record_evidence(info);
    submit_launch(module.make_launch(emulator::get_current_device(), call.kernel, call.config,
                                     std::as_bytes(std::span(call.arguments)), options_),
                  stream);
  }

  void enqueue_transfer(const Transfer& transfer, StreamHandle stream) override {
    submit_launch(make_transfer_launch(emulator::get_current_device(), transfer, options_.is_checked),
                  stream);
    if (shadow_ != nullptr) transfer_tags(transfer);
  }

  void set_shadow(std::unique_ptr<emulator::engine::Shadow> shadow) {
    shadow_ = std::move(shadow);
    options_.shadow = shadow_.get();
  }
  emulator::engine::Shadow& get_shadow() const { return *shadow_; }

  bool owns_memory() const override { return false; }

  std::string format_resource_refusal(const std::string& function) const override {
    return fmt::format("this use of {} is not supported in a plugin; use call->workspace and call->stream",
                       function);
  }

  void check_synchronization(const char* function) const override {
    require(!is_capturing, "the plugin calls {} during graph capture", format_function_name(function));
  }

  void report_refusal(const std::string& message) override {
    if (!refusal) refusal = message;
  }

  // The next launch belongs to another case.
  const std::string& report_evidence() {
    if (launch_info_.evidence != Evidence::measured) record_evidence(std::exchange(launch_info_, {}));
    is_evidence_reported_ = true;
    return evidence_text_;
  }

  int multiprocessor_count = 0;
  bool is_capturing = false;
  std::optional<std::string> refusal;

 private:
  // No call with a shadow is captured, so the transfer has just run.
  void transfer_tags(const Transfer& transfer) const {
    emulator::engine::TagStore::Cursor cursor(shadow_->global_tags);
    std::vector<emulator::engine::Tag> tags(transfer.row_bytes);
    for (size_t row = 0; row < transfer.row_count; ++row) {
      if (transfer.source != nullptr)
        cursor.read_tags(static_cast<const std::byte*>(transfer.source) + row * transfer.source_pitch, tags);
      cursor.write_tags(
          static_cast<const std::byte*>(transfer.destination) + row * transfer.destination_pitch, tags);
    }
  }

  void record_evidence(const emulator::engine::KernelInfo& info) {
    if (std::exchange(is_evidence_reported_, false) || info.evidence < evidence_) {
      evidence_ = info.evidence;
      assumed_opcodes_.clear();
    }
    if (info.evidence == Evidence::assumed) assumed_opcodes_.insert_range(info.unmeasured_opcodes);
    evidence_text_ =
        evidence_ == Evidence::measured ? "" : fmt::format("instructions {}", get_name(evidence_));
    if (!assumed_opcodes_.empty()) evidence_text_ += fmt::format(" ({})", fmt::join(assumed_opcodes_, ", "));
  }

  static void submit_launch(emulator::Launch launch, StreamHandle stream) {
    emulator::EmulatedDevice& device = emulator::get_current_device();
    device.check_stream(stream == nullptr, launch.location);
    device.submit_launch(std::move(launch));
  }

  Runtime& runtime_;
  const Target& target_;
  emulator::engine::KernelInfo launch_info_;  // Only what the case's launches lower at run time.
  emulator::engine::LaunchOptions options_;
  std::unique_ptr<emulator::engine::Shadow> shadow_;
  std::set<std::string> predicted_kernels_;
  Evidence evidence_ = Evidence::measured;
  std::set<std::string> assumed_opcodes_;
  std::string evidence_text_;
  bool is_evidence_reported_ = false;
};

// The functions of lc_runtime take no context.
PluginHost* plugin_host = nullptr;
const lc_runtime* emulator_runtime = nullptr;

const char* take_refusal() {
  static std::string message;
  const std::optional<std::string> refusal = std::exchange(plugin_host->refusal, std::nullopt);
  if (!refusal) return nullptr;
  message = *refusal;
  return message.c_str();
}

const char* open_plugin_device(const char* target, lc_device* device, void** stream) {
  if (const char* failure = emulator_runtime->open(target, device, stream)) return failure;
  plugin_host->multiprocessor_count = device->multiprocessors;
  run_api_call([&](Runtime& runtime) { *stream = runtime.streams.add_object({}); });
  return nullptr;
}

// Otherwise each case would fail with the same message.
void require_disassembler(Runtime& runtime, const RegisteredSymbol& kernel) {
  emulator::engine::Module& module = runtime.get_module(kernel.binary);
  try {
    module.load_kernel(kernel.name);
  } catch (const InvalidInputError&) {
    return;  // An unsupported instruction is an error only if the kernel is launched.
  }
}

const char* check_plugin_code() {
  run_api_call([](Runtime& runtime) {
    require(!runtime.code.binaries.empty(), "the plugin has registered no device code with {}; {}",
            kRuntimeNames.library, kRuntimeNames.linking_advice);
    // A kernel for another architecture is an error only if it is launched, or if all are.
    size_t remaining_count = runtime.code.kernels.size();
    for (const auto& [address, kernel] : runtime.code.kernels) {
      try {
        kernel.binary->get_image(runtime.get_target());
        if (runtime.get_target().vendor == Vendor::amd) require_disassembler(runtime, kernel);
        return;
      } catch (const InvalidInputError&) {
        if (--remaining_count == 0) throw;
      }
    }
  });
  return take_refusal();
}

const char* begin_plugin_capture() {
  plugin_host->is_capturing = true;
  return emulator_runtime->begin_capture();
}

const char* end_plugin_capture() {
  plugin_host->is_capturing = false;
  return emulator_runtime->end_capture();
}

const char* synchronize_plugin_device() {
  const char* failure = emulator_runtime->synchronize();
  const Error error = cudaGetLastError();
  if (const char* refusal = take_refusal()) return refusal;
  return error != Error::Success ? cudaGetErrorString(error) : failure;
}

}  // namespace

LANECHECK_CUDA_API const CompiledBackend* lanecheck_create_compiled_backend(const lc_runtime* emu_runtime,
                                                                            const char* target,
                                                                            bool is_checked) {
  run_api_call([&](Runtime& runtime) {
    auto host = std::make_unique<PluginHost>(runtime, find_target(target), is_checked);
    plugin_host = host.get();
    runtime.host = std::move(host);
  });
  emulator_runtime = emu_runtime;
  static CompiledBackend backend{
      *emu_runtime, check_plugin_code, [] { return plugin_host->report_evidence().c_str(); },
      [](const ShadowRequest* request) {
        plugin_host->set_shadow(request != nullptr ? create_shadow(*request) : nullptr);
      },
      [](const ShadowRequest& request, std::span<const std::span<std::byte>> buffers) {
        return read_shadow(plugin_host->get_shadow(), request, buffers);
      }};
  backend.runtime.open = open_plugin_device;
  backend.runtime.begin_capture = begin_plugin_capture;
  backend.runtime.end_capture = end_plugin_capture;
  backend.runtime.synchronize = synchronize_plugin_device;
  return &backend;
}

}  // namespace lanecheck::interpose
