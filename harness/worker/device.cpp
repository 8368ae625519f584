#include "harness/worker/device.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "harness/interpose/run_protocol.h"
#include "reference/error.h"
#include "reference/targets/target.h"

namespace lanecheck {
namespace {

static_assert(static_cast<int>(DType::int64) == LC_INT64 && static_cast<int>(DType::e4m3fn) == LC_E4M3FN);

void* open_library(const std::string& library) {
  return dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
}

void* load_symbol(const std::string& library, const char* symbol) {
  void* handle = open_library(library);
  if (handle == nullptr) throw_invalid_input("{}", dlerror());
  void* address = dlsym(handle, symbol);
  require(address != nullptr, "{} does not export {}()", library, symbol);
  return address;
}

template <class Table>
const Table* load_table(const std::string& library, const char* symbol) {
  const Table* table = reinterpret_cast<const Table* (*)()>(load_symbol(library, symbol))();
  require(table != nullptr && table->version == LC_VERSION, "{} was not built for version {} of plugin.h",
          library, LC_VERSION);
  return table;
}

// `backend` is empty for any.
const lc_plugin* load_plugin(const std::string& library, const std::string& backend) {
  const auto* plugin = load_table<lc_plugin>(library, "lanecheck_plugin");
  require(plugin->backend != nullptr && plugin->plan != nullptr && plugin->launch != nullptr,
          "{} leaves backend, plan or launch null", library);
  require(backend.empty() || backend == plugin->backend, "{} is built for backend {}, not {}", library,
          plugin->backend, backend);
  return plugin;
}

// dlopen() and lc_runtime::open report an absent device only in their messages. These two functions convert
// that to NoDeviceError, and no other code examines the text.

const lc_runtime* load_runtime(const std::string& library) {
  try {
    return load_table<lc_runtime>(library, "lanecheck_runtime");
  } catch (const InvalidInputError& error) {
    if (std::string_view(error.what()).contains("cannot open shared object file"))
      throw NoDeviceError(error.what());  // The vendor's libraries are not installed.
    throw EnvironmentError(error.what());
  }
}

void open_runtime(const lc_runtime& runtime, const std::string& target, lc_device& properties,
                  void*& stream) {
  const char* error_message = runtime.open(target.c_str(), &properties, &stream);
  if (error_message == nullptr) return;
  if (std::string_view(error_message).starts_with("no usable")) throw NoDeviceError(error_message);
  throw DeviceUnavailableError(error_message, properties.device_count);
}

std::vector<lc_tensor> convert_tensors(const std::vector<TensorSpec>& specs,
                                       const Device::BufferAddresses& buffers) {
  std::vector<lc_tensor> tensors;
  for (const TensorSpec& spec : specs) {
    lc_tensor tensor{spec.name.c_str(),
                     buffers.at(spec.buffer) + spec.offset,
                     static_cast<lc_dtype>(spec.dtype),
                     static_cast<int32_t>(spec.shape.size()),
                     {},
                     {}};
    std::ranges::copy(spec.shape, tensor.shape);
    std::ranges::copy(spec.strides, tensor.strides);
    tensors.push_back(tensor);
  }
  return tensors;
}

lc_param convert_parameter(const std::string& name, const Value& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return {name.c_str(), text->c_str(), 0};
  const auto* integer = std::get_if<int64_t>(&value);
  return {name.c_str(), nullptr,
          integer != nullptr ? static_cast<double>(*integer) : std::get<double>(value)};
}

// A plugin may have filled the field without a terminating NUL.
template <size_t N>
std::string read_text_field(const char (&field)[N]) {
  return {field, strnlen(field, N)};
}

}  // namespace

void throw_on_error(const char* error_message) {
  if (error_message != nullptr) throw std::runtime_error(error_message);
}

Device::BufferAddresses get_buffer_addresses(const CallSpec& call, std::byte* base) {
  Device::BufferAddresses addresses;
  addresses.reserve(call.buffers.size());
  for (const BufferSpec& buffer : call.buffers) addresses.push_back(base + buffer.offset);
  return addresses;
}

// The substitute runtime is loaded first, so that it satisfies the plugin's need for the vendor's.
void Device::load_compiled_backend(const OpenRequest& request) {
  const std::filesystem::path libraries = request.library_directory;
  const std::string plugin_backend = get_info().get_plugin_backend();
  const Target& target = find_target(request.target);
  std::filesystem::path substitute = libraries / interpose::kDriverLibrary;
  if (plugin_backend == "hip") {
    require(target.vendor == Vendor::amd, "the backend amdgcn emulates AMD targets, not {}", target.name);
    for (const char* library : interpose::kHipLibraries) open_library(substitute = libraries / library);
  } else {
    require(target.has_mma(), "the backend ptx emulates NVIDIA targets from sm80 on, not {}", target.name);
  }
  const std::string plugin = request.plugin.empty()
                                 ? (libraries / fmt::format("liblanecheck_{}.so", plugin_backend)).string()
                                 : request.plugin;
  if (request.plugin.empty() && !std::filesystem::exists(plugin)) {
    throw NoDeviceError(
        fmt::format("this lanecheck was built without the {} backend, whose kernels the backend {} runs",
                    plugin_backend, backend_));
  }
  const auto create_backend = reinterpret_cast<decltype(&interpose::lanecheck_create_compiled_backend)>(
      load_symbol(substitute, "lanecheck_create_compiled_backend"));
  compiled_backend_ = create_backend(load_runtime(libraries / "liblanecheck_emu.so"), request.target.c_str(),
                                     request.is_traced);
  runtime_ = &compiled_backend_->runtime;
  plugin_ = load_plugin(plugin, plugin_backend);
  if (const char* error_message = compiled_backend_->check_plugin()) throw InvalidInputError(error_message);
}

void Device::load_backend(const OpenRequest& request) {
  if (!request.plugin.empty()) {
    // A CUDA plugin prefers the runtime that it was built with, which a GPU host may lack.
    if (open_library(request.plugin) == nullptr) open_library(request.library_directory + "/libcudart.so.13");
    plugin_ = load_plugin(request.plugin, backend_);
    backend_ = plugin_->backend;
  }
  const std::string library = fmt::format("{}/liblanecheck_{}.so", request.library_directory, backend_);
  if (!std::filesystem::exists(library))
    throw NoDeviceError(fmt::format("this lanecheck was built without the {} backend", backend_));
  runtime_ = load_runtime(library);
  if (request.plugin.empty()) {
    const bool is_traced = request.is_traced && backend_ == "emu";
    plugin_ = load_table<lc_plugin>(
        is_traced ? request.library_directory + "/liblanecheck_emu_traced.so" : library, "lanecheck_plugin");
  }
}

Device::Device(const OpenRequest& request) : backend_(request.backend) {
  if (get_info().emulates_compiled_code()) {
    load_compiled_backend(request);
  } else {
    load_backend(request);
  }
  properties_.ordinal = request.ordinal;
  open_runtime(*runtime_, request.target, properties_, stream_);
  // From the table of targets, so that kernels and goldens cannot disagree.
  properties_.e4m3 = static_cast<lc_dtype>(find_target(properties_.target).e4m3);
}

DeviceInfo Device::get_info() const {
  return {.backend = backend_,
          .name = properties_.name,
          .target = properties_.target,
          .memory_bytes = properties_.memory_bytes,
          .device_count = properties_.device_count,
          .shared_memory_bytes = properties_.shared_memory_bytes};
}

Device::Allocation Device::allocate_memory(int64_t bytes) const {
  void* address = nullptr;
  throw_on_error(runtime_->allocate(bytes, &address));
  return {static_cast<std::byte*>(address), runtime_->release};
}

lc_status Device::call_plugin(decltype(lc_plugin::plan) function, const CallSpec& call,
                              const BufferAddresses& buffers, lc_answer& answer) const {
  const std::vector<lc_tensor> inputs = convert_tensors(call.inputs, buffers);
  const std::vector<lc_tensor> outputs = convert_tensors(call.outputs, buffers);
  const std::vector<lc_tensor> workspace = convert_tensors(call.workspace, buffers);
  std::vector<lc_param> params;
  for (const auto& [name, value] : call.params) params.push_back(convert_parameter(name, value));
  const lc_call arguments{call.op.c_str(),
                          inputs.data(),
                          static_cast<int32_t>(inputs.size()),
                          outputs.data(),
                          static_cast<int32_t>(outputs.size()),
                          params.data(),
                          static_cast<int32_t>(params.size()),
                          &properties_,
                          workspace.empty() ? nullptr : workspace.front().data,
                          stream_};
  return function(&arguments, &answer);
}

PlanReply Device::plan_call(const CallSpec& call, const BufferAddresses& buffers) const {
  lc_answer answer{};
  const lc_status status = call_plugin(plugin_->plan, call, buffers, answer);
  if ((status != LC_OK && status != LC_UNSUPPORTED) || answer.workspace_bytes < 0)
    throw std::runtime_error("plan() failed: " + read_text_field(answer.message));
  return {.is_supported = status == LC_OK,
          .recipe = read_text_field(answer.recipe),
          .message = read_text_field(answer.message),
          .workspace_bytes = answer.workspace_bytes};
}

std::string Device::launch_call(const CallSpec& call, const BufferAddresses& buffers) const {
  lc_answer answer{};
  if (call_plugin(plugin_->launch, call, buffers, answer) != LC_OK)
    throw std::runtime_error("launch() failed: " + read_text_field(answer.message));
  return read_text_field(answer.kernel);
}

void Device::begin_emulated_case(const RunRequest& request, const BufferAddresses& buffers) const {
  if (runtime_->emulate == nullptr) return;
  const std::vector<lc_tensor> inputs = convert_tensors(request.call.inputs, buffers);
  std::vector<lc_tensor> outputs = convert_tensors(request.call.outputs, buffers);
  outputs.append_range(convert_tensors(request.call.workspace, buffers));
  const RunSettings& settings = request.settings;
  const std::string slice_request =
      settings.slice_request ? serialize_slice_request(*settings.slice_request) : "";
  const lc_emulation emulation{.schedule_seed = settings.schedule_seed,
                               .log_lanes = settings.log_lanes ? 1 : 0,
                               .inputs = inputs.data(),
                               .input_count = static_cast<int32_t>(inputs.size()),
                               .outputs = outputs.data(),
                               .output_count = static_cast<int32_t>(outputs.size()),
                               .question = slice_request.c_str()};
  runtime_->emulate(&emulation);
  if (compiled_backend_ != nullptr)
    compiled_backend_->set_shadow(settings.shadow_request ? &*settings.shadow_request : nullptr);
}

std::optional<ShadowReply> Device::read_shadow_reply(const RunRequest& request,
                                                     const BufferAddresses& buffers) const {
  if (compiled_backend_ == nullptr || !request.settings.shadow_request) return std::nullopt;
  std::vector<std::span<std::byte>> spans(buffers.size());
  for (size_t index = 0; index < spans.size(); ++index)
    spans[index] = {buffers[index], static_cast<size_t>(request.call.buffers[index].size)};
  return compiled_backend_->read_shadow(*request.settings.shadow_request, spans);
}

std::optional<EmulatorReport> Device::read_emulator_report() const {
  if (runtime_->lane_report == nullptr) return std::nullopt;
  EmulatorReport report = parse_emulator_report(runtime_->lane_report());
  if (compiled_backend_ != nullptr) report.instruction_evidence = compiled_backend_->get_evidence();
  return report;
}

}  // namespace lanecheck
