#include "harness/worker/protocol.h"

#include <array>

#include "harness/worker/emulator_report_json.h"

namespace lanecheck {

using nlohmann::json;

// These overloads are found by argument-dependent lookup, which does not search an unnamed namespace.

static json write_json(DType dtype) { return static_cast<int>(dtype); }
static void read_json(const json& source, std::string_view /*key*/, DType& dtype) {
  dtype = static_cast<DType>(source.get<int>());
}

static auto get_enum_names(LaunchMode) {
  return std::to_array<std::string_view>({"direct", "capture", "replay"});
}

static auto get_enum_names(ErrorReply::Kind) {
  return std::to_array<std::string_view>(
      {"kernel_failure", "invalid_input", "no_device", "device_unavailable"});
}

static void map_fields(auto& mapper, SliceRequest& request) {
  mapper.map_field("element", request.element);
  mapper.map_optional_field("inputs", request.inputs);
}

static void map_fields(auto& mapper, ReportedSlice& slice) {
  mapper.map_field("steps", slice.steps);
  mapper.map_field("inputs", slice.inputs);
  mapper.map_optional_field("too_long", slice.exceeded_event_limit);
}

static void map_fields(auto& mapper, EmulatorReport& report) {
  mapper.map_required_field("findings", report.findings);
  mapper.map_field("unchecked", report.unchecked_rules);
  mapper.map_field("traced", report.is_traced);
  mapper.map_field("launches", report.launches);
  mapper.map_optional_field("flow", report.slice);
  mapper.map_optional_field("instruction_evidence", report.instruction_evidence);
}

static void map_fields(auto& mapper, ElementRun& run) {
  mapper.map_field("buffer", run.buffer);
  mapper.map_field("offset", run.offset);
  mapper.map_field("count", run.count);
  mapper.map_field("dtype", run.dtype);
}

static void map_fields(auto& mapper, ShadowRequest& request) {
  mapper.map_field("is_trace", request.is_trace);
  mapper.map_field("runs", request.runs);
}

static void map_fields(auto& mapper, TracedInput& input) {
  mapper.map_field("buffer", input.buffer);
  mapper.map_field("offset", input.offset);
  mapper.map_field("load", input.load);
  mapper.map_field("cut_line", input.cut_line);
}

static void map_fields(auto& mapper, ShadowReply& reply) {
  mapper.map_field("loss", reply.loss);
  mapper.map_field("value_bits", reply.value_bits);
  mapper.map_field("untagged_indices", reply.untagged_indices);
  mapper.map_field("inputs", reply.inputs);
}

static void map_fields(auto& mapper, BufferSpec& buffer) {
  mapper.map_field("name", buffer.name);
  mapper.map_field("offset", buffer.offset);
  mapper.map_field("size", buffer.size);
  mapper.map_field("poison", buffer.poison);
  mapper.map_field("mirrored", buffer.mirrored);
}

static void map_fields(auto& mapper, TensorSpec& tensor) {
  mapper.map_field("name", tensor.name);
  mapper.map_field("dtype", tensor.dtype);
  mapper.map_field("shape", tensor.shape);
  mapper.map_field("strides", tensor.strides);
  mapper.map_field("buffer", tensor.buffer);
  mapper.map_field("offset", tensor.offset);
}

static void map_fields(auto& mapper, CallSpec& call) {
  mapper.map_field("op", call.op);
  mapper.map_field("params", call.params);
  mapper.map_field("buffers", call.buffers);
  mapper.map_field("inputs", call.inputs);
  mapper.map_field("outputs", call.outputs);
  mapper.map_field("workspace", call.workspace);
}

static void map_fields(auto& mapper, OpenRequest& request) {
  mapper.map_field("library_directory", request.library_directory);
  mapper.map_field("backend", request.backend);
  mapper.map_field("plugin", request.plugin);
  mapper.map_field("target", request.target);
  mapper.map_field("ordinal", request.ordinal);
  mapper.map_field("is_traced", request.is_traced);
}

static void map_fields(auto& mapper, DeviceInfo& device) {
  mapper.map_field("backend", device.backend);
  mapper.map_field("name", device.name);
  mapper.map_field("target", device.target);
  mapper.map_field("memory_bytes", device.memory_bytes);
  mapper.map_field("device_count", device.device_count);
  mapper.map_field("shared_memory_bytes", device.shared_memory_bytes);
}

static void map_fields(auto& mapper, PlanRequest& request) { mapper.map_field("call", request.call); }

static void map_fields(auto& mapper, PlanReply& reply) {
  mapper.map_field("is_supported", reply.is_supported);
  mapper.map_field("recipe", reply.recipe);
  mapper.map_field("message", reply.message);
  mapper.map_field("workspace_bytes", reply.workspace_bytes);
}

static void map_fields(auto& mapper, RunRequest& request) {
  mapper.map_field("call", request.call);
  mapper.map_field("mode", request.settings.mode);
  mapper.map_field("keep_buffers", request.settings.keep_buffers);
  mapper.map_field("schedule_seed", request.settings.schedule_seed);
  mapper.map_field("log_lanes", request.settings.log_lanes);
  mapper.map_optional_field("slice_request", request.settings.slice_request);
  mapper.map_optional_field("shadow_request", request.settings.shadow_request);
}

static void map_fields(auto& mapper, RunReply& reply) {
  mapper.map_field("kernel", reply.kernel);
  mapper.map_field("unmirrored_writes", reply.unmirrored_writes);
  mapper.map_optional_field("emulator_report", reply.emulator_report);
  mapper.map_optional_field("shadow_reply", reply.shadow_reply);
}

static void map_fields(auto& mapper, BaselineBuild& build) {
  mapper.map_field("plugin", build.plugin);
  mapper.map_field("call", build.call);
}

static void map_fields(auto& mapper, TimeRequest& request) {
  mapper.map_field("call", request.call);
  mapper.map_field("read_bytes", request.read_bytes);
  mapper.map_field("written_bytes", request.written_bytes);
  mapper.map_optional_field("baseline", request.baseline);
}

static void map_fields(auto& mapper, BaselineTiming& timing) {
  mapper.map_field("seconds", timing.seconds);
  mapper.map_field("median_ratio", timing.median_ratio);
  mapper.map_field("min_ratio", timing.min_ratio);
  mapper.map_field("max_ratio", timing.max_ratio);
}

static void map_fields(auto& mapper, KernelTiming& timing) {
  mapper.map_field("seconds", timing.seconds);
  mapper.map_optional_field("copy_seconds", timing.copy_seconds);
  mapper.map_optional_field("baseline", timing.baseline);
}

static void map_fields(auto& mapper, ErrorReply& reply) {
  mapper.map_field("kind", reply.kind);
  mapper.map_field("message", reply.message);
  mapper.map_field("device_count", reply.device_count);
}

namespace {

// As [index of the alternative, its fields].
template <class Message>
std::string serialize_message(const Message& message) {
  json array = json::array();
  array.push_back(message.index());
  array.push_back(std::visit([](const auto& alternative) { return write_json(alternative); }, message));
  return serialize_json(array);
}

template <class Message, size_t Index = 0>
Message read_message(const json& array) {
  if constexpr (Index == std::variant_size_v<Message>) {
    throw_invalid_input("unknown message type");
  } else {
    if (array.front() != Index) return read_message<Message, Index + 1>(array);
    Message message(std::in_place_index<Index>);
    read_json(array.back(), "message", std::get<Index>(message));
    return message;
  }
}

json parse_json(std::string_view text) { return json::parse(text, nullptr, /*allow_exceptions=*/false); }

template <class Message>
Message parse_message(std::string_view text) {
  const json array = parse_json(text);
  require_json_type(array.is_array() && array.size() == 2, "a message", "an array of two");
  return read_message<Message>(array);
}

}  // namespace

std::string serialize_request(const WorkerRequest& request) { return serialize_message(request); }
WorkerRequest parse_request(std::string_view text) { return parse_message<WorkerRequest>(text); }

std::string serialize_reply(const WorkerReply& reply) { return serialize_message(reply); }

std::optional<WorkerReply> parse_reply(std::string_view text) {
  try {
    return parse_message<WorkerReply>(text);
  } catch (const InvalidInputError&) {
    return std::nullopt;
  }
}

std::string serialize_slice_request(const SliceRequest& request) {
  return serialize_json(write_json(request));
}

EmulatorReport parse_emulator_report(std::string_view text) {
  EmulatorReport report;
  try {
    read_json(parse_json(text), "the report", report);
  } catch (const InvalidInputError& error) {
    throw std::runtime_error(fmt::format("the emulator's report is malformed: {}", error.what()));
  }
  return report;
}

}  // namespace lanecheck
