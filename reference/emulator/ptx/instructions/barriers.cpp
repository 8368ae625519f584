// bar and barrier.
#include "reference/emulator/engine/barriers.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

void decode_cluster_barrier(Decoder& decoder, Convergence convergence) {
  decoder.take_choice({"release", "relaxed", "acquire"});
  const bool is_wait = decoder.take_modifier("wait");
  decoder.require_supported(is_wait || decoder.take_modifier("arrive"));
  Instruction& barrier =
      decoder.emit_instruction(is_wait ? execute_cluster_wait : execute_cluster_arrive, {}, {});
  barrier.changes_control_flow = true;
  barrier.convergence = is_wait ? Convergence::none : convergence;
}

bool decode_barrier(Decoder& decoder) {
  if (decoder.get_statement().has_modifier("warp")) return false;
  const bool is_aligned = decoder.take_modifier("aligned") || decoder.get_statement().mnemonic == "bar";
  const Convergence convergence = is_aligned ? Convergence::whole_warp : Convergence::whole_warp_unaligned;
  if (decoder.take_modifier("cluster")) {
    decode_cluster_barrier(decoder, convergence);
    return true;
  }
  decoder.take_modifier("cta");
  const bool is_reduction = decoder.take_modifier("red");
  const std::optional<size_t> mode = decoder.take_choice({"sync", "arrive", "popc", "and", "or"});
  if (!mode || is_reduction != (*mode >= 2)) decoder.reject_statement();
  const Type word = get_untyped(32);
  const size_t first_source = is_reduction ? 1 : 0;
  const bool has_thread_count = decoder.count_operands() == (is_reduction ? 4 : 2);
  std::vector<Register> sources{
      decoder.decode_source(first_source, word),
      has_thread_count ? decoder.decode_source(first_source + 1, word) : decoder.make_constant(0, 32)};
  std::vector<Register> destinations;
  if (is_reduction) {
    sources.push_back(decoder.decode_source(has_thread_count ? 3 : 2, kPredicateType));
    destinations.push_back(decoder.decode_destination(0, decoder.take_type()));
  }
  Instruction& barrier = decoder.emit_instruction(execute_barrier, destinations, sources, *mode);
  barrier.changes_control_flow = true;
  barrier.convergence = is_reduction ? Convergence::whole_warp : convergence;
  return true;
}

}  // namespace

void add_barrier_opcodes(OpcodeTable& table) {
  table.insert({{"bar", decode_barrier}, {"barrier", decode_barrier}});
}

}  // namespace lanecheck::emulator::ptx
