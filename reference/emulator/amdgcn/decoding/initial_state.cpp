// The registers with which a wave starts, as its kernel's descriptor selects them.
#include <algorithm>

#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/core/geometry.h"
#include "reference/emulator/engine/handlers.h"
#include "reference/error.h"

namespace lanecheck::emulator::amdgcn {
namespace {

uint32_t extract_field(uint32_t word, int shift, int bit_count) {
  return word >> shift & ((1U << bit_count) - 1);
}

uint64_t get_block_coordinate(const ThreadPosition& position, int axis) {
  return std::array{position.block.x, position.block.y, position.block.z}.at(axis);
}

// Ten bits for each axis up to `last_axis`.
uint64_t pack_thread_index(const ThreadPosition& position, int last_axis) {
  const Index3 index = unflatten_index(position.config.block, position.thread);
  return index.x | (last_axis >= 1 ? index.y << 10 : 0) | (last_axis >= 2 ? index.z << 20 : 0);
}

uint64_t compute_launched_mask(const ThreadPosition& position, int /*axis*/) {
  const int64_t lane_count = static_cast<int64_t>(count_elements(position.config.block)) -
                             int64_t{position.thread} / kLaneCount * kLaneCount;
  return (uint64_t{1} << std::clamp<int64_t>(lane_count, 0, kLaneCount)) - 1;
}

// The block's number of waves, whether this is the first, and on RDNA its index.
uint64_t pack_block_info(const ThreadPosition& position, int wave_size) {
  const uint64_t wave = position.thread / wave_size;
  return (count_elements(position.config.block) + wave_size - 1) / wave_size |
         (wave_size == 32 ? wave << 20 : 0) | uint64_t{wave == 0} << 31;
}

constexpr std::array<SpecialRegister, 3> kBlockCoordinates{{{"x", get_block_coordinate, 0, true},
                                                            {"y", get_block_coordinate, 1, true},
                                                            {"z", get_block_coordinate, 2, true}}};
constexpr std::array<SpecialRegister, 3> kThreadIndices{
    {{"v0", pack_thread_index, 0}, {"v0", pack_thread_index, 1}, {"v0", pack_thread_index, 2}}};
constexpr std::array<SpecialRegister, 2> kBlockInfos{
    {{"info", pack_block_info, 32}, {"info", pack_block_info, 64}}};
constexpr SpecialRegister kLaunchedMask{"exec", compute_launched_mask};
constexpr SpecialRegister kPackedBlockYz{
    "ttmp7",
    [](const ThreadPosition& position, int) -> uint64_t { return position.block.y | position.block.z << 16; },
    0, true};
constexpr SpecialRegister kWaveIndex{"ttmp8", [](const ThreadPosition& position, int) -> uint64_t {
                                       return position.thread / kLaneCount << 25;
                                     }};

}  // namespace

uint32_t ProgramBuilder::get_initial_mode() const {
  const uint32_t resource = kernel_.descriptor.resource_1;
  const uint32_t mode = extract_field(resource, 12, 8) | extract_field(resource, 26, 1) << 23;
  if (target_.generation >= 0x1200) return mode;
  return mode | extract_field(resource, 21, 1) << 8 | extract_field(resource, 23, 1) << 9;
}

void ProgramBuilder::initialize_registers() {
  const KernelDescriptor& descriptor = kernel_.descriptor;
  const auto initialize_row = [&](Register row, Register source) {
    append_instruction(execute_copy, {row}, {source}, make_move_flow());
  };
  const auto make_literal = [&](uint64_t value) {
    return program_.make_constant(ConstantRow::Kind::literal, value & UINT32_MAX, 32);
  };
  initialize_row(mode_row_, make_literal(get_initial_mode()));

  // By bit of the properties: the scratch descriptor, the dispatch packet, the queue, the arguments, the
  // dispatch's number, the scratch base and the scratch size.
  const auto user_values =
      std::to_array<std::pair<int, uint64_t>>({{4, 0},
                                               {2, kParameterWindow + program_.dispatch_packet_offset},
                                               {2, 0},
                                               {2, kParameterWindow},
                                               {2, 0},
                                               {2, 0},
                                               {1, descriptor.private_bytes}});
  int next_register = 0;
  for (int bit = 0; const auto& [word_count, value] : user_values) {
    if (extract_field(descriptor.properties, bit++, 1) == 0) continue;
    if (value == kParameterWindow) program_.argument_pointer_register = next_register;
    for (int word = 0; word < word_count; ++word)
      initialize_row(get_register_row(next_register++), make_literal(word == 0 ? value : value >> 32));
  }
  const auto user_register_count = static_cast<int>(extract_field(descriptor.resource_2, 1, 5));
  for (uint32_t word = 0; word < extract_field(descriptor.argument_preload, 0, 7); ++word) {
    const uint64_t offset = uint64_t{4} * (extract_field(descriptor.argument_preload, 7, 9) + word);
    require(offset < program_.dispatch_packet_offset && next_register < user_register_count,
            "kernel {} preloads more arguments than it has, or than its user SGPRs hold", kernel_.name);
    program_.preloaded_offsets[next_register] = offset;
    initialize_row(get_register_row(next_register++),
                   program_.make_constant(ConstantRow::Kind::parameter, offset, 32));
  }

  next_register = user_register_count;
  for (int axis = 0; axis < 3; ++axis) {
    if (extract_field(descriptor.resource_2, 7 + axis, 1) != 0)
      initialize_row(get_register_row(next_register++), get_special_row(kBlockCoordinates.at(axis)));
  }
  if (extract_field(descriptor.resource_2, 10, 1) != 0)
    initialize_row(get_register_row(next_register), get_special_row(kBlockInfos.at(program_.half_count - 1)));
  if (target_.generation >= 0x1200) {
    initialize_row(get_register_row(kFirstTrapRegister + 7), get_special_row(kPackedBlockYz));
    initialize_row(get_register_row(kFirstTrapRegister + 8), get_special_row(kWaveIndex));
    initialize_row(get_register_row(kFirstTrapRegister + 9), get_special_row(kBlockCoordinates[0]));
  }

  const uint32_t last_axis = std::min(extract_field(descriptor.resource_2, 11, 2), 2U);
  for (int half = 0; half < program_.half_count; ++half) {
    initialize_row(get_register_row(kExec + half), get_special_row(kLaunchedMask, half));
    initialize_row(get_register_row(kScalarRegisterCount, half),
                   get_special_row(kThreadIndices.at(last_axis), half));
  }
}

}  // namespace lanecheck::emulator::amdgcn
