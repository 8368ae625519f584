// A minimal front end that executes a wave at a time. A test's program chooses the order of the waves.
#pragma once

#include <omp.h>

#include <array>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "reference/emulator/core/block_context.h"
#include "reference/emulator/emulator.h"

namespace lanecheck::emulator::wave_testing {

constexpr Address kOutputAddress = 0x10000;  // Not a host address.
constexpr int kOutputLength = 4096;
constexpr int kWaveSize = 32;
constexpr int kWavesPerBlock = 2;
constexpr int kSharedBytes = 1024;
constexpr LaneMask kFullWave = make_lane_mask(kWaveSize);

using Row = std::array<uint32_t, kWaveSize>;
using LaneFunction = std::function<uint32_t(int lane)>;

inline uint32_t get_lane(int lane) { return lane; }
inline LaneFunction make_constant(uint32_t value) {
  return [value](int) { return value; };
}
inline LaneFunction make_sequence(uint32_t first) {
  return [first](int lane) { return first + lane; };
}
inline LaneFunction select_lanes(const Row& row) {
  return [row](int lane) { return row[lane]; };
}

struct Instruction {
  int line = 1;
  int wave = 0;
  LaneMask lanes = kFullWave;
  AddressSpace space = AddressSpace::global;
  uint64_t bytes = 4;  // At most 4. Indices are in this unit.
  MemoryOrder order = MemoryOrder::weak;
  AsyncId async_id = 0;
  const char* origin = nullptr;
};

class WaveExecutor;
using Program = std::function<void(WaveExecutor&)>;

class WaveExecutor final : public BlockExecutor {
 public:
  WaveExecutor(BlockContext& block_context, Program program)
      : context(block_context),
        program_(std::move(program)),
        shared_(count_elements(context.get_group_size())) {}

  void run_block() override { program_(*this); }
  std::byte* get_host_pointer(AddressSpace /*space*/, Address address) override {
    return &shared_.at(address >> kSharedRankShift).at(address % kSharedBytes);
  }

  int get_block() const { return static_cast<int>(context.get_index().x); }

  WaveEvent make_event(const Instruction& instruction) const {
    const int line = instruction.line;
    return {instruction.wave, instruction.lanes,
            context.get_launch().locations.intern(line, [line] { return SourceLocation{"k.py", line}; })};
  }

  Row load_values(const Instruction& instruction, const LaneFunction& get_index) {
    return access_memory(instruction, AccessKind::load, get_index, make_constant(0));
  }
  void store_values(const Instruction& instruction, const LaneFunction& get_index,
                    const LaneFunction& get_value) {
    access_memory(instruction, AccessKind::store, get_index, get_value);
  }
  // By lane 0. Returns the previous value.
  uint32_t add_atomically(Instruction instruction, uint32_t index, uint32_t value) {
    instruction.lanes = 1;
    return access_memory(instruction, AccessKind::atomic, make_constant(index), make_constant(value))[0];
  }

  void synchronise_block() {
    std::vector<WaveEvent> arrivals(shared_.size() * kWavesPerBlock);
    for (int wave = 0; wave < std::ssize(arrivals); ++wave) arrivals[wave] = make_event({.wave = wave});
    context.emit_barrier(arrivals);
  }
  void synchronise_lanes(int wave, LaneMask lanes) {
    context.emit_collective({make_event({.wave = wave, .lanes = lanes}), CollectiveKind::wave_barrier,
                             "bar.warp.sync", lanes, kFullWave});
  }
  // Each lane receives the value of the lane `distance` above it.
  Row shuffle_down(const Instruction& instruction, const Row& values, int distance) {
    const WaveEvent event = make_event(instruction);
    std::array<LaneMask, kWaveSize> sources{};
    Row results{};
    for_each_lane(event.lanes, [&](int lane) {
      sources[lane] = get_lane_bit(lane + distance);
      results[lane] =
          is_lane_in_mask(event.lanes, lane + distance) ? values[lane + distance] : get_poison(event);
    });
    context.emit_collective({event, CollectiveKind::shuffle, "shfl", event.lanes, kFullWave, sources.data()});
    return results;
  }

  BlockContext& context;

 private:
  uint32_t get_poison(const WaveEvent& event) const {
    return 0x01010101 * std::to_integer<uint32_t>(context.get_poison_byte(event.location));
  }

  Row access_memory(const Instruction& instruction, AccessKind kind, const LaneFunction& get_index,
                    const LaneFunction& get_value) {
    const uint64_t bytes = instruction.bytes;
    const bool is_shared = instruction.space == AddressSpace::shared;
    const Address base = is_shared
                             ? static_cast<Address>(instruction.wave / kWavesPerBlock) << kSharedRankShift
                             : kOutputAddress;
    std::array<Address, kWaveSize> addresses{};
    std::array<std::byte, sizeof(Row)> operands{};
    for_each_lane(instruction.lanes, [&](int lane) {
      addresses[lane] = base + bytes * get_index(lane);
      const uint32_t value = get_value(lane);
      std::memcpy(&operands[lane * bytes], &value, bytes);
    });
    MemoryAccess access{make_event(instruction), instruction.space, kind, bytes,
                        addresses.data(),        operands.data()};
    if (instruction.origin != nullptr)
      access.origin = context.get_launch().memory.get_tensors().find_by_name(instruction.origin, true);
    access.async_id = instruction.async_id;
    access.order = instruction.order;
    std::array<std::byte*, kWaveSize> pointers{};
    Row results{};
    results.fill(get_poison(access));
    for_each_lane(context.check_access(access, pointers.data()), [&](int lane) {
      std::byte* memory = is_shared ? get_host_pointer(instruction.space, addresses[lane]) : pointers[lane];
      results[lane] = 0;
      if (kind != AccessKind::store) std::memcpy(&results[lane], memory, bytes);
      const uint32_t value = results[lane] + get_value(lane);
      if (kind != AccessKind::load) std::memcpy(memory, &value, bytes);
    });
    return results;
  }

  Program program_;
  std::vector<std::array<std::byte, kSharedBytes>> shared_;
};

struct WaveLaunch {
  unsigned block_count = 1;
  int thread_count = 1;
  bool is_compiled = true;
  bool is_checked = true;
  bool has_strong_accesses = true;
  bool is_uninitialised = false;
  bool logs_lanes = false;
  unsigned cluster_size = 1;
  // Views of the output, with offsets in place of addresses. By default "out" covers all of it.
  std::vector<DeviceTensor> tensors{{"out", 0, 4, {kOutputLength}, {1}, true}};
  std::string written_tensor{};  // If set, the kernel declares that it writes no other.
};

struct WaveKernel final : Kernel {
  std::unique_ptr<BlockExecutor> create_executor(BlockContext& block) const override {
    return std::make_unique<WaveExecutor>(block, program);
  }
  bool may_write(const MappedTensor& tensor) const override {
    return written_tensor.empty() || tensor.name == written_tensor;
  }

  Program program;
  std::string written_tensor;
};

struct WaveResult {
  std::vector<uint32_t> output = std::vector<uint32_t>(kOutputLength, 7);
  std::vector<ReportedFinding> findings{};
  std::string text{};  // Of the findings, one per line, with no newline at the end.
  std::string report{};
  std::string printed_text{};

  bool operator==(const WaveResult& other) const {
    return output == other.output && report == other.report && printed_text == other.printed_text;
  }
};

inline WaveResult run_program(WaveLaunch launch, Program program) {
  omp_set_num_threads(launch.thread_count);
  WaveResult result;
  if (launch.is_uninitialised) fill_uninitialised(result.output.data(), sizeof(uint32_t) * kOutputLength);
  for (DeviceTensor& tensor : launch.tensors) {
    tensor.host_data = reinterpret_cast<std::byte*>(result.output.data()) + tensor.address;
    tensor.address += kOutputAddress;
    tensor.may_be_uninitialised = launch.is_uninitialised;
  }
  Emulator emulator(find_target("sm90"), launch.thread_count);
  emulator.begin_case({.log_lanes = launch.logs_lanes, .memory = {launch.tensors}});
  const auto kernel = std::make_shared<WaveKernel>();
  kernel->memory.shared_arrays = {{{0, kSharedBytes}, "tile", true}};
  kernel->is_compiled = launch.is_compiled;
  kernel->is_checked = launch.is_checked;
  kernel->has_strong_accesses = launch.has_strong_accesses;
  kernel->print_text = [&](std::string_view text) { result.printed_text += text; };
  kernel->program = std::move(program);
  kernel->written_tensor = launch.written_tensor;
  EmulatedDevice& device = emulator.get_device();
  const LocationId location = device.get_locations().intern(0, [] { return SourceLocation{"k.py", 0}; });
  const LaunchConfig config{.grid = {launch.block_count, 1, 1},
                            .block = {kWavesPerBlock * kWaveSize, 1, 1},
                            .cluster = {launch.cluster_size, 1, 1}};
  device.submit_launch({config, location, kernel});
  result.findings = emulator.list_findings();
  for (const ReportedFinding& finding : result.findings)
    result.text += (result.text.empty() ? "" : "\n") + finding.text;
  result.report = emulator.serialize_report();
  return result;
}

}  // namespace lanecheck::emulator::wave_testing
