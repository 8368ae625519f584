#include <fmt/format.h>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/matrix/matrix.h"

namespace lanecheck::emulator::ptx {

void require_generation(const Decoder& decoder, int generation) {
  if (decoder.get_target().generation < generation)
    decoder.reject_statement(fmt::format("it requires sm{} or later", generation));
}

void take_warp_modifiers(Decoder& decoder) {
  decoder.require_supported(decoder.take_modifier("sync") && decoder.take_modifier("aligned"),
                            "it lacks .sync.aligned");
}

Instruction& emit_warp_instruction(Decoder& decoder, Handler handler,
                                   const std::vector<Register>& destinations,
                                   const std::vector<Register>& sources, uint64_t immediate) {
  Instruction& instruction = decoder.emit_instruction(handler, destinations, sources, immediate);
  instruction.convergence = Convergence::whole_warp;
  return instruction;
}

bool check_whole_warp(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (lanes == kFullMask) [[likely]]
    return true;
  warp.emit_collective(instruction, CollectiveKind::matrix_multiply, lanes);
  const auto poison = std::to_integer<uint64_t>(
      warp.executor.context.get_poison_byte(warp.make_event(instruction, lanes).location));
  for (const Register destination : instruction.destinations)
    for_each_lane(lanes,
                  [&](int lane) { warp.write_lane(destination, lane, poison * (UINT64_MAX / UINT8_MAX)); });
  return false;
}

void add_matrix_opcodes(OpcodeTable& table) {
  table.insert({{"ldmatrix", decode_ldmatrix},
                {"stmatrix", decode_stmatrix},
                {"movmatrix", decode_movmatrix},
                {"mma", decode_mma},
                {"wmma", decode_wmma},
                {"wgmma", decode_wgmma},
                {"cp", decode_bulk_copy},
                {"tensormap", decode_tensor_map_instruction}});
}

}  // namespace lanecheck::emulator::ptx
