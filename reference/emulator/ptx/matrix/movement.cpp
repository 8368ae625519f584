// ldmatrix, stmatrix and movmatrix. The warp synchronises before and after a memory access.
#include "reference/emulator/ptx/matrix/matrix.h"

namespace lanecheck::emulator::ptx {
namespace {

struct MatrixMovement {
  AddressOperand address;
  StateSpace space;
  size_t matrix_count;
  bool is_transposed;

  // Each gives the address of one row.
  WarpMask get_address_lanes() const { return kFullMask >> (kLaneCount - kFragmentRowCount * matrix_count); }
};

LANECHECK_SIMD void execute_ldmatrix(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const auto& movement = instruction.get_details<MatrixMovement>();
  Row<std::byte*> pointers;
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
  warp.resolve_access(instruction, {movement.space, AccessKind::load, kFragmentRowBytes, kFragmentRowBytes},
                      movement.get_address_lanes(), warp.compute_addresses(movement.address), pointers);
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
  for (size_t matrix = 0; matrix < movement.matrix_count; ++matrix) {
    Fragment& fragment = warp.get_row(instruction.destinations[matrix]);
#pragma GCC unroll 8
    for (size_t row = 0; row < kFragmentRowCount; ++row)
      std::memcpy(&fragment[row * kFragmentRowWords], pointers[matrix * kFragmentRowCount + row],
                  kFragmentRowBytes);
    if (movement.is_transposed) transpose_fragment(fragment);
  }
  if (warp.is_recorded()) {
    warp.emit_collective(instruction, CollectiveKind::matrix_load, lanes, kFullMask,
                         get_ldmatrix_source_lanes(movement.is_transposed, movement.matrix_count));
  }
}

// The sources are the matrices, then the address.
LANECHECK_SIMD void execute_stmatrix(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const auto& movement = instruction.get_details<MatrixMovement>();
  std::array<Fragment, kLaneCount / kFragmentRowCount> fragments;
  for (size_t matrix = 0; matrix < movement.matrix_count; ++matrix) {
    fragments[matrix] = warp.get_row(instruction.sources[matrix]);
    if (movement.is_transposed) transpose_fragment(fragments[matrix]);
  }
  if (warp.is_recorded()) {
    warp.emit_collective(
        instruction, CollectiveKind::matrix_load, lanes, kFullMask,
        (movement.is_transposed ? kStmatrixSourceLanes<true> : kStmatrixSourceLanes<false>).data());
  }
  const auto* rows = reinterpret_cast<const std::byte*>(fragments.data());
  Row<std::byte*> pointers;
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
  warp.resolve_access(instruction,
                      {.space = movement.space,
                       .kind = AccessKind::store,
                       .bytes = kFragmentRowBytes,
                       .alignment = kFragmentRowBytes,
                       .stored_values = rows},
                      movement.get_address_lanes(), warp.compute_addresses(movement.address), pointers);
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
  for (size_t row = 0; row < movement.matrix_count * kFragmentRowCount; ++row)
    std::memcpy(pointers[row], rows + row * kFragmentRowBytes, kFragmentRowBytes);
}

LANECHECK_SIMD void execute_movmatrix(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  static constexpr SourceLaneTable kSourceLanes =
      tabulate_source_lanes([](size_t lane) { return LaneMask{0x11} << (lane % 4 * 8 + lane / 8); });
  if (!check_whole_warp(warp, instruction, lanes)) return;
  Fragment& fragment = warp.get_row(instruction.destinations[0]);
  fragment = warp.get_row(instruction.sources[0]);
  transpose_fragment(fragment);
  if (warp.is_recorded())
    warp.emit_collective(instruction, CollectiveKind::matrix_load, lanes, kFullMask, kSourceLanes.data());
}

void take_movement_shape(Decoder& decoder) {
  take_warp_modifiers(decoder);
  decoder.require_supported(decoder.take_modifier("m8n8") && decoder.take_modifier("b16"),
                            "only .m8n8.b16 is implemented");
}

MatrixMovement decode_movement(Decoder& decoder, size_t address_index) {
  take_movement_shape(decoder);
  const std::optional<size_t> count_index = decoder.take_choice({"x1", "x2", "x4"});
  if (!count_index) decoder.reject_statement("it has no matrix count");
  const StateSpace space = decoder.take_state_space();
  decoder.require_supported(space == StateSpace::shared || space == StateSpace::generic,
                            "its matrices must be in shared memory");
  return {decoder.decode_address(address_index), space, size_t{1} << *count_index,
          decoder.take_modifier("trans")};
}

}  // namespace

bool decode_ldmatrix(Decoder& decoder) {
  const MatrixMovement movement = decode_movement(decoder, 1);
  emit_warp_instruction(decoder, execute_ldmatrix,
                        decoder.decode_destinations(0, get_untyped(32), movement.matrix_count),
                        {movement.address.base})
      .details = std::make_shared<MatrixMovement>(movement);
  return true;
}

bool decode_stmatrix(Decoder& decoder) {
  require_generation(decoder, 90);
  const MatrixMovement movement = decode_movement(decoder, 0);
  std::vector<Register> sources = decoder.decode_sources(1, get_untyped(32), movement.matrix_count);
  sources.push_back(movement.address.base);
  emit_warp_instruction(decoder, execute_stmatrix, {}, sources).details =
      std::make_shared<MatrixMovement>(movement);
  return true;
}

bool decode_movmatrix(Decoder& decoder) {
  take_movement_shape(decoder);
  decoder.require_supported(decoder.take_modifier("trans"), "it lacks .trans");
  emit_warp_instruction(decoder, execute_movmatrix, {decoder.decode_destination(0, get_untyped(32))},
                        {decoder.decode_source(1, get_untyped(32))});
  return true;
}

}  // namespace lanecheck::emulator::ptx
