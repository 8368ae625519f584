// tensormap.replace and tensormap.cp_fenceproxy.
#include "reference/emulator/ptx/instructions/instructions.h"
#include "reference/emulator/ptx/matrix/matrix.h"
#include "reference/emulator/ptx/matrix/tensor_map_fields.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr uint32_t kMapBytes = sizeof(EncodedTensorMap);

struct MapReplacement {
  StateSpace space;
  AddressOperand address;
  TensorMapField field;
  size_t dimension;
};

// ptxas reads and writes only the words that contain the field, so threads may replace different fields at
// once.
void execute_map_replacement(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& replacement = instruction.get_details<MapReplacement>();
  const Row<Address> addresses = warp.compute_addresses(replacement.address);
  for_each_lane(lanes, [&](int lane) {
    const uint64_t value = warp.read_lane(instruction.sources[1], lane);
    // A bit that the replacement sets is equal in both maps afterwards.
    EncodedTensorMap zeros{};
    EncodedTensorMap ones;
    ones.fill(std::byte{0xff});
    replace_tensor_map_field(zeros, replacement.field, replacement.dimension, value);
    replace_tensor_map_field(ones, replacement.field, replacement.dimension, value);
    using Words = std::array<uint32_t, kMapBytes / sizeof(uint32_t)>;
    const auto set_bits = std::bit_cast<Words>(zeros);
    const auto allowed_bits = std::bit_cast<Words>(ones);
    for (size_t i = 0; i < set_bits.size(); ++i) {
      const uint32_t kept_bits = set_bits[i] ^ allowed_bits[i];
      if (kept_bits == UINT32_MAX) continue;
      uint32_t word = 0;
      const Address address = addresses[lane] + i * sizeof word;
      AccessRequest request{replacement.space, AccessKind::load, sizeof word, sizeof word};
      if (kept_bits != 0)
        std::memcpy(&word, warp.resolve_range(instruction, request, lane, address), sizeof word);
      word = (word & kept_bits) | set_bits[i];
      request.kind = AccessKind::store;
      request.stored_values = reinterpret_cast<const std::byte*>(&word);
      std::memcpy(warp.resolve_range(instruction, request, lane, address), &word, sizeof word);
    }
  });
}

void decode_map_replacement(Decoder& decoder) {
  using enum TensorMapField;
  const std::optional<size_t> field_index =
      decoder.take_choice({"global_address", "rank", "box_dim", "global_dim", "global_stride",
                           "element_stride", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode"});
  if (!field_index) decoder.reject_statement("its field is not implemented");
  const auto field = static_cast<TensorMapField>(*field_index);
  decoder.require_supported(decoder.take_modifier("tile") && decoder.take_modifier("b1024"));
  const bool has_dimension = field >= box_size && field <= element_stride;
  const MapReplacement replacement{decoder.take_state_space(), decoder.decode_address(0), field,
                                   has_dimension ? decoder.decode_integer(1) : 0};
  decoder.require_supported(replacement.dimension < kMaxTensorRank - (field == stride ? 1 : 0),
                            "its dimension does not exist");
  const Register value = decoder.decode_source(has_dimension ? 2 : 1, decoder.take_type());
  decoder.emit_instruction(execute_map_replacement, {}, {replacement.address.base, value}).details =
      std::make_shared<MapReplacement>(replacement);
  declare_access(decoder, {replacement.space, AccessKind::store, 0, 0}, replacement.address.base);
}

// The warp synchronises before and after the copy. The details are the destination and the source.
void execute_map_copy(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const auto& [destination, source] = instruction.get_details<std::array<AddressOperand, 2>>();
  EncodedTensorMap map;
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
  std::memcpy(&map,
              warp.resolve_range(instruction, {StateSpace::shared, AccessKind::load, kMapBytes, 4}, 0,
                                 warp.compute_addresses(source)[0]),
              kMapBytes);
  const AccessRequest request{.space = StateSpace::global,
                              .kind = AccessKind::store,
                              .bytes = kMapBytes,
                              .alignment = 4,
                              .stored_values = map.data()};
  std::memcpy(warp.resolve_range(instruction, request, 0, warp.compute_addresses(destination)[0]), &map,
              kMapBytes);
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
}

void decode_map_copy(Decoder& decoder) {
  decoder.require_supported(
      decoder.take_modifier("cp_fenceproxy") && decoder.take_modifier("tensormap::generic") &&
      decoder.take_state_space() == StateSpace::global && decoder.take_state_space() == StateSpace::shared);
  take_memory_order(decoder, MemoryOrder::release);
  take_warp_modifiers(decoder);
  decoder.require_supported(decoder.decode_integer(2) == kMapBytes, "its size is not 128");
  const std::array addresses{decoder.decode_address(0), decoder.decode_address(1)};
  emit_warp_instruction(decoder, execute_map_copy, {}, {addresses[0].base, addresses[1].base}).details =
      std::make_shared<std::array<AddressOperand, 2>>(addresses);
  declare_access(decoder, {StateSpace::global, AccessKind::store, 0, 0}, addresses[0].base);
}

}  // namespace

bool decode_tensor_map_instruction(Decoder& decoder) {
  require_generation(decoder, 90);
  if (decoder.take_modifier("replace")) {
    decode_map_replacement(decoder);
  } else {
    decode_map_copy(decoder);
  }
  return true;
}

}  // namespace lanecheck::emulator::ptx
