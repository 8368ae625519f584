#include "harness/interpose/runtime/plugin_shadow.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "reference/emulator/core/locations.h"
#include "reference/emulator/engine/shadow/unrounded_run.h"
#include "reference/emulator/engine/shadow/value_trace.h"

namespace lanecheck::interpose {
namespace {

std::string format_source_line(const emulator::engine::SourceLine& source) {
  return emulator::SourceLocation{source.path, source.line}.format_brief();
}

ShadowReply read_unrounded_values(emulator::engine::UnroundedRun& unrounded, const ShadowRequest& request,
                                  std::span<const std::span<std::byte>> buffers) {
  ShadowReply reply{unrounded.losses.empty() ? "" : format_source_line(unrounded.losses.begin()->first)};
  for (const ElementRun& run : request.runs) {
    std::vector<float> values(run.count);
    const auto is_unrounded = std::make_unique<bool[]>(run.count);
    unrounded.read_values(&buffers[run.buffer][run.offset], run.dtype, values,
                          {is_unrounded.get(), values.size()});
    for (size_t index = 0; index < values.size(); ++index) {
      if (!is_unrounded[index]) reply.untagged_indices.push_back(std::ssize(reply.value_bits));
      reply.value_bits.push_back(std::bit_cast<uint32_t>(values[index]));
    }
  }
  return reply;
}

ShadowReply read_traced_inputs(emulator::engine::ValueTrace& trace, const ElementRun& element,
                               std::span<const std::span<std::byte>> buffers) {
  const emulator::engine::Dependencies dependencies =
      trace.find_dependencies(&buffers[element.buffer][element.offset], element.dtype, true);
  if (!dependencies.is_complete || dependencies.store_index < 0) return {"the trace is incomplete"};
  ShadowReply reply;
  for (const emulator::engine::InputUse& use : dependencies.inputs) {
    const emulator::engine::TracedAccess& load = dependencies.accesses[use.access_index];
    for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
      const uint64_t offset = use.address - reinterpret_cast<uintptr_t>(buffers[buffer].data());
      if (offset >= buffers[buffer].size()) continue;
      reply.inputs.push_back(
          {buffer, static_cast<int64_t>(offset),
           fmt::format("lane {} at {}", load.first_lane + use.lane, format_source_line(load.source)),
           use.cut_index < 0 ? "" : format_source_line(dependencies.cut_lines[use.cut_index])});
    }
  }
  return reply;
}

}  // namespace

std::unique_ptr<emulator::engine::Shadow> create_shadow(const ShadowRequest& request) {
  if (request.is_trace) return std::make_unique<emulator::engine::ValueTrace>();
  return std::make_unique<emulator::engine::UnroundedRun>();
}

ShadowReply read_shadow(emulator::engine::Shadow& shadow, const ShadowRequest& request,
                        std::span<const std::span<std::byte>> buffers) {
  if (request.is_trace)
    return read_traced_inputs(dynamic_cast<emulator::engine::ValueTrace&>(shadow), request.runs.at(0),
                              buffers);
  return read_unrounded_values(dynamic_cast<emulator::engine::UnroundedRun&>(shadow), request, buffers);
}

}  // namespace lanecheck::interpose
