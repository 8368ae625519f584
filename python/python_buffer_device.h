#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "harness/run/launcher.h"
#include "harness/text_format.h"
#include "harness/worker/buffer_device.h"
#include "reference/numerics/float_mode.h"
#include "reference/parallel.h"

namespace lanecheck {

// Forwards each operation to the method of the same name of an ArrayDevice, from lanecheck/_launcher.py. The
// caller must not hold the GIL.
class PythonBufferDevice final : public BufferDevice {
 public:
  // The methods, and so the user's kernel, run in `float_mode`.
  PythonBufferDevice(nanobind::handle device, const femode_t& float_mode)
      : device_(device), float_mode_(float_mode) {}

  // An exception such as KeyboardInterrupt that a method raised, which then threw CancelledError.
  const std::exception_ptr& get_interrupt() const { return interrupt_; }

  void allocate_buffers(const CallSpec& call, SharedMemory& host_memory) override {
    std::vector<int64_t> sizes;
    sizes.reserve(call.buffers.size());
    for (const BufferSpec& buffer : call.buffers) sizes.push_back(buffer.size);
    call_method("allocate_buffers", sizes, host_memory.get_descriptor());
  }

  void release_buffer(size_t index) override { call_method("release_buffer", index); }

  void upload_buffer(size_t index, const BufferSpec& buffer) override {
    for (const Range& range : buffer.mirrored)
      call_method("upload_range", index, range.begin, range.end, buffer.offset);
  }

  void download_buffer(size_t index, const BufferSpec& buffer) override {
    for (const Range& range : buffer.mirrored)
      call_method("download_range", index, range.begin, range.end, buffer.offset);
  }

  void fill_range(size_t index, Range bytes, uint16_t pattern) override {
    call_method("fill_range", index, bytes.begin, bytes.end, pattern);
  }

  std::optional<int64_t> find_first_change(size_t index, Range bytes, uint16_t pattern) override {
    return call_method<int64_t>("find_first_change", index, bytes.begin, bytes.end, pattern);
  }

  RunReply launch_kernel(const RunRequest& request) override {
    const CallSpec& call = request.call;
    const std::map<std::string, Value>& params = call.params;
    if (request.settings.shadow_request) return launch_with_shadow(call, *request.settings.shadow_request);
    return {*call_method<std::string>(
        "launch_kernel", convert_specs(call.inputs), convert_specs(call.outputs), params,
        request.settings.mode == LaunchMode::capture, request.settings.mode == LaunchMode::replay)};
  }

  bool is_emulating() override { return call_method<bool>("is_emulating").value_or(false); }

 private:
  RunReply launch_with_shadow(const CallSpec& call, const ShadowRequest& request) {
    using InputTuple = std::tuple<size_t, int64_t, std::string, std::string>;
    using ReplyTuple =
        std::tuple<std::string, std::vector<uint32_t>, std::vector<int64_t>, std::vector<InputTuple>>;
    std::vector<std::tuple<size_t, int64_t, int64_t, std::string_view>> runs;
    runs.reserve(request.runs.size());
    for (const ElementRun& run : request.runs)
      runs.emplace_back(run.buffer, run.offset, run.count, get_name(run.dtype));
    const std::map<std::string, Value>& params = call.params;
    std::optional<ReplyTuple> fields =
        call_method<ReplyTuple>("launch_with_shadow", convert_specs(call.inputs), convert_specs(call.outputs),
                                params, request.is_trace, runs);
    if (!fields) return {};
    auto& [loss, value_bits, untagged_indices, inputs] = *fields;
    ShadowReply reply{loss, std::move(value_bits), std::move(untagged_indices)};
    for (const InputTuple& input : inputs) reply.inputs.push_back(std::make_from_tuple<TracedInput>(input));
    return {.kernel = "", .shadow_reply = std::move(reply)};
  }

  // As TensorSpec in _launcher.py.
  using SpecTuple = std::tuple<std::string, std::string_view, Shape, Shape, size_t, int64_t>;

  static std::vector<SpecTuple> convert_specs(const std::vector<TensorSpec>& specs) {
    std::vector<SpecTuple> tuples;
    tuples.reserve(specs.size());
    for (const TensorSpec& spec : specs)
      tuples.emplace_back(spec.name, get_name(spec.dtype), spec.shape, spec.strides, spec.buffer,
                          spec.offset);
    return tuples;
  }

  // Returns nullopt for None.
  template <class Returned = int64_t, class... Arguments>
  std::optional<Returned> call_method(const char* name, const Arguments&... arguments) {
    using Message = std::optional<std::string>;
    const FloatModeScope float_mode(&float_mode_);
    const nanobind::gil_scoped_acquire gil;
    try {
      const auto [value, skip_reason, failure] =
          nanobind::cast<std::tuple<std::optional<Returned>, Message, Message>>(
              device_.attr("call_method")(name, arguments...));
      // Escaped, since what() would end at a NUL.
      if (skip_reason) throw UnsupportedCaseError(escape_control_characters(*skip_reason, "\n\t"));
      if (failure) throw KernelFailure(escape_control_characters(*failure, "\n\t"));
      return value;
    } catch (const nanobind::python_error&) {
      interrupt_ = std::current_exception();
      throw CancelledError();
    }
  }

  nanobind::handle device_;
  femode_t float_mode_;
  std::exception_ptr interrupt_;
};

}  // namespace lanecheck
