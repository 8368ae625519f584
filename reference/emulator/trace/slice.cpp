#include "reference/emulator/trace/slice.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "reference/emulator/core/geometry.h"
#include "reference/error.h"

namespace lanecheck::emulator {
namespace {

using TraceEvent = DataflowTrace::Event;
using ByteSet = std::unordered_set<Address>;
using TimeByThread = std::unordered_map<uint64_t, uint32_t>;

// An event, reduced to the bytes or source threads that lie on a path of the slice.
struct SlicedEvent {
  const TraceEvent* event;
  std::vector<Address> bytes{};
  std::vector<int> source_threads{};

  bool is_empty() const { return bytes.empty() && source_threads.empty(); }
};

uint64_t get_thread_key(const TraceEvent& event, int thread) {
  return uint64_t{event.block} * kMaxBlockThreads + thread;
}

void insert_element(ElementSet& elements, const TensorMap& tensors, Address address, bool is_write) {
  if (const MappedTensor* tensor = tensors.find_by_address(address, is_write))
    elements[tensor->name].insert(tensor->get_element_index(address));
}

ByteSet collect_bytes(const ElementSet& elements, const TensorMap& tensors, bool is_write) {
  ByteSet bytes;
  for (const auto& [name, indices] : elements) {
    const MappedTensor* tensor = tensors.find_by_name(name, is_write);
    require(tensor != nullptr, "cannot trace tensor {}, which the case does not have", name);
    for (const int64_t index : indices) {
      for (int64_t offset = 0; offset < tensor->element_bytes; ++offset)
        bytes.insert(tensor->get_element_address(index) + offset);
    }
  }
  return bytes;
}

// Returns the events last first, and leaves in `live_bytes` those that no event defines.
std::vector<SlicedEvent> slice_backward(const DataflowTrace& trace, int wave_size, ByteSet& live_bytes) {
  std::vector<SlicedEvent> slice;
  TimeByThread last_use_times;
  for (const TraceEvent& event : trace.get_events() | std::views::reverse) {
    SlicedEvent sliced{&event};
    const uint64_t thread_key = get_thread_key(event, event.thread);
    if (event.kind != AccessKind::load) {
      for (Address address = event.address; address < event.address + event.extent; ++address) {
        if (live_bytes.erase(address) != 0) sliced.bytes.push_back(address);
      }
      if (sliced.bytes.empty()) continue;
      last_use_times.try_emplace(thread_key, event.time);
      if (event.kind == AccessKind::atomic) live_bytes.insert_range(sliced.bytes);
    } else {
      const auto last_use = last_use_times.find(thread_key);
      if (last_use == last_use_times.end() || event.time >= last_use->second) continue;
      if (event.exchange != nullptr) {
        for_each_lane(event.extent, [&](int lane) {
          const int source_thread = event.thread - event.thread % wave_size + lane;
          sliced.source_threads.push_back(source_thread);
          last_use_times.try_emplace(get_thread_key(event, source_thread), event.time);
        });
      } else {
        sliced.bytes.append_range(std::views::iota(event.address, event.address + event.extent));
        live_bytes.insert_range(sliced.bytes);
      }
    }
    slice.push_back(std::move(sliced));
  }
  return slice;
}

// Removes what does not depend on `tainted_bytes`.
void slice_forward(std::vector<SlicedEvent>& slice, ByteSet tainted_bytes) {
  TimeByThread taint_times;
  for (SlicedEvent& sliced : slice | std::views::reverse) {
    const TraceEvent& event = *sliced.event;
    const auto is_tainted = [&](int thread) {
      const auto entry = taint_times.find(get_thread_key(event, thread));
      return entry != taint_times.end() && entry->second < event.time;
    };
    if (event.kind != AccessKind::load && is_tainted(event.thread)) {
      tainted_bytes.insert_range(sliced.bytes);
      continue;
    }
    if (event.kind == AccessKind::store) {
      for (const Address address : sliced.bytes) tainted_bytes.erase(address);
    }
    std::erase_if(sliced.bytes, [&](Address address) { return !tainted_bytes.contains(address); });
    std::erase_if(sliced.source_threads, std::not_fn(is_tainted));
    if (!sliced.is_empty()) taint_times.try_emplace(get_thread_key(event, event.thread), event.time);
  }
  // The final store remains even if no input reaches it.
  if (!slice.empty())
    slice.erase(std::remove_if(slice.begin() + 1, slice.end(), std::mem_fn(&SlicedEvent::is_empty)),
                slice.end());
}

std::string format_action(const TraceEvent& event) {
  if (event.exchange != nullptr) return event.exchange;
  const bool is_shared = (event.address & DataflowTrace::kSharedTag) != 0;
  return fmt::format("{}{}", is_shared ? "shared " : "", get_access_name(event.kind));
}

std::vector<SliceStep> group_by_line(const std::vector<SlicedEvent>& slice, const DataflowTrace& trace,
                                     const EmulatedDevice& device) {
  std::map<std::tuple<int, std::string, std::string>, size_t> step_indices;
  std::vector<SliceStep> steps;
  for (const SlicedEvent& sliced : slice) {
    const TraceEvent& event = *sliced.event;
    const DataflowTrace::Block& block = trace.get_blocks()[event.block];
    const std::string action = format_action(event);
    const auto [entry, is_new] = step_indices.try_emplace(
        {block.launch_number, action, device.get_locations().resolve(event.location).format_brief()},
        steps.size());
    if (is_new) steps.push_back({action, event.location, block, event.thread, sliced.source_threads});
    SliceStep& step = steps[entry->second];
    step.blocks.insert(event.block);
    step.threads.insert(event.thread);
    for (const Address address : sliced.bytes)
      insert_element(step.elements, device.get_tensors(), address, event.kind != AccessKind::load);
  }
  return steps;
}

}  // namespace

Slice compute_slice(const DataflowTrace& trace, const EmulatedDevice& device, const SliceQuery& query) {
  const TensorMap& tensors = device.get_tensors();
  ByteSet live_bytes = collect_bytes(query.outputs, tensors, /*is_write=*/true);
  std::vector<SlicedEvent> events = slice_backward(trace, device.get_target().wave_size, live_bytes);
  if (query.inputs) slice_forward(events, collect_bytes(*query.inputs, tensors, /*is_write=*/false));
  Slice slice{group_by_line(events, trace, device), {}};
  for (const Address address : live_bytes) insert_element(slice.inputs, tensors, address, /*is_write=*/false);
  return slice;
}

}  // namespace lanecheck::emulator
