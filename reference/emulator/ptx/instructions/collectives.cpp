// Instructions through which the lanes of a member mask exchange values.
#include <algorithm>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

// Executes a collective for lanes that all gave `member_mask`.
using MemberHandler = void (*)(Warp& warp, const Instruction& instruction, WarpMask lanes,
                               WarpMask member_mask);

template <MemberHandler Execute>
LANECHECK_SIMD void execute_by_mask(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Row<uint32_t> member_masks = warp.get_row(instruction.sources.back());
  while (lanes != 0) {
    const WarpMask member_mask = member_masks[find_first_lane(lanes)];
    WarpMask matching_lanes = 0;
    for (uint32_t lane = 0; lane < kLaneCount; ++lane)
      matching_lanes |= WarpMask{member_masks[lane] == member_mask} << lane;
    Execute(warp, instruction, lanes & matching_lanes, member_mask);
    lanes &= ~matching_lanes;
  }
}

void broadcast_value(Warp& warp, Register destination, uint32_t value, WarpMask lanes) {
  for_each_lane(lanes, [&](int lane) { warp.write_lane(destination, lane, value); });
}

// Every lane receives from all.
void emit_reduction(Warp& warp, const Instruction& instruction, WarpMask lanes, WarpMask member_mask) {
  Row<LaneMask> source_lanes;
  source_lanes.fill(lanes);
  warp.emit_collective(instruction, CollectiveKind::vote, lanes, member_mask, source_lanes.data());
}

template <ShuffleMode Mode>
LANECHECK_SIMD void shuffle_values(Warp& warp, const Instruction& instruction, WarpMask lanes,
                                   WarpMask member_mask) {
  const Row<uint32_t>& values = warp.get_row(instruction.sources[0]);
  const Row<uint32_t>& operands = warp.get_row(instruction.sources[1]);
  const Row<uint32_t>& controls = warp.get_row(instruction.sources[2]);
  Row<uint32_t> sources;
  Row<uint32_t> in_range;
  for (int lane = 0; lane < kLaneCount; ++lane) {
    const int operand = static_cast<int>(operands[lane] & 31);
    const int segment_mask = static_cast<int>(controls[lane] >> 8 & 31);
    const int limit = (lane & segment_mask) | (static_cast<int>(controls[lane] & 31) & ~segment_mask);
    const int source = Mode == ShuffleMode::up          ? lane - operand
                       : Mode == ShuffleMode::down      ? lane + operand
                       : Mode == ShuffleMode::butterfly ? lane ^ operand
                                                        : (lane & segment_mask) | (operand & ~segment_mask);
    in_range[lane] = Mode == ShuffleMode::up ? source >= limit : source <= limit;
    sources[lane] = in_range[lane] != 0 ? source : lane;
  }
  Row<uint32_t> results;
  for (int lane = 0; lane < kLaneCount; ++lane) results[lane] = values[sources[lane]];
  if ((lanes & member_mask) != kFullMask || warp.is_recorded()) {
    Row<LaneMask> source_lanes;
    for (int lane = 0; lane < kLaneCount; ++lane) source_lanes[lane] = LaneMask{1} << sources[lane];
    warp.emit_collective(instruction, CollectiveKind::shuffle, lanes, member_mask, source_lanes.data());
    const std::byte poison =
        warp.executor.context.get_poison_byte(warp.make_event(instruction, lanes).location);
    for_each_lane(lanes, [&](int lane) {
      if ((source_lanes[lane] & lanes) == 0) results[lane] = 0x01010101U * std::to_integer<uint32_t>(poison);
    });
  }
  warp.write_row(instruction.destinations[0], results, lanes);
  if (instruction.destinations.size() > 1) warp.write_row(instruction.destinations[1], in_range, lanes);
}

void vote_on_predicate(Warp& warp, const Instruction& instruction, WarpMask lanes, WarpMask member_mask) {
  const WarpMask ballot = warp.read_predicate(instruction.sources[0]) & lanes;
  const std::array<uint32_t, 4> results{ballot == lanes, ballot != 0, ballot == lanes || ballot == 0, ballot};
  emit_reduction(warp, instruction, lanes, member_mask);
  broadcast_value(warp, instruction.destinations[0], results.at(instruction.immediate), lanes);
}

// `immediate` is 1 for match.all.
void match_values(Warp& warp, const Instruction& instruction, WarpMask lanes, WarpMask member_mask) {
  Row<uint32_t> matches{};
  for_each_lane(lanes, [&](int lane) {
    for_each_lane(lanes, [&](int other_lane) {
      const bool is_equal =
          warp.read_lane(instruction.sources[0], lane) == warp.read_lane(instruction.sources[0], other_lane);
      matches[lane] |= WarpMask{is_equal} << other_lane;
    });
  });
  const bool are_all_equal = matches[find_first_lane(lanes)] == lanes;
  if (instruction.immediate != 0 && !are_all_equal) matches.fill(0);
  emit_reduction(warp, instruction, lanes, member_mask);
  warp.write_row(instruction.destinations[0], matches, lanes);
  if (instruction.destinations.size() > 1)
    broadcast_value(warp, instruction.destinations[1], are_all_equal, lanes);
}

// `immediate` is twice the operation's index, plus 1 for a signed type.
void reduce_values(Warp& warp, const Instruction& instruction, WarpMask lanes, WarpMask member_mask) {
  const Row<uint32_t>& values = warp.get_row(instruction.sources[0]);
  const auto bias = static_cast<uint32_t>(instruction.immediate % 2) << 31;
  uint32_t result = values[find_first_lane(lanes)];
  for_each_lane(lanes & (lanes - 1), [&](int lane) {
    const uint32_t value = values[lane];
    result = std::array{result + value,
                        std::min(result ^ bias, value ^ bias) ^ bias,
                        std::max(result ^ bias, value ^ bias) ^ bias,
                        result & value,
                        result | value,
                        result ^ value}
                 .at(instruction.immediate / 2);
  });
  emit_reduction(warp, instruction, lanes, member_mask);
  broadcast_value(warp, instruction.destinations[0], result, lanes);
}

void elect_leader(Warp& warp, const Instruction& instruction, WarpMask lanes, WarpMask member_mask) {
  warp.emit_collective(instruction, CollectiveKind::vote, lanes, member_mask);
  broadcast_value(warp, instruction.destinations[0], find_first_lane(lanes), lanes);
  broadcast_value(warp, instruction.destinations[1], 0, lanes);
  warp.write_lane(instruction.destinations[1], find_first_lane(lanes), 1);
}

void synchronize_lanes(Warp& warp, const Instruction& instruction, WarpMask lanes, WarpMask member_mask) {
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes, member_mask);
}

void execute_active_mask(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  broadcast_value(warp, instruction.destinations[0], lanes, lanes);
}

// "d" or "d|p".
std::vector<Register> decode_results(Decoder& decoder, Type type) {
  const Operand& operand = decoder.get_operand(0);
  if (operand.kind != Operand::Kind::pair) return {decoder.decode_destination(operand, type)};
  return {decoder.decode_destination(operand.elements[0], type),
          decoder.decode_destination(operand.elements[1], kPredicateType)};
}

// The member mask is the operand at `mask_index`.
bool emit_synchronized(Decoder& decoder, Handler handler, const std::vector<Register>& destinations,
                       std::vector<Register> sources, size_t mask_index, uint64_t immediate = 0) {
  decoder.require_supported(decoder.take_modifier("sync"), "only the .sync form exists from sm70 on");
  sources.push_back(decoder.decode_source(mask_index, get_untyped(32)));
  decoder.emit_instruction(handler, destinations, sources, immediate).convergence = Convergence::member_mask;
  return true;
}

Type take_word_type(Decoder& decoder) {
  const Type type = decoder.take_type();
  decoder.require_supported(type.bits == 32 && !type.is_float(), "its type is not supported");
  return type;
}

bool decode_shuffle(Decoder& decoder) {
  using enum ShuffleMode;
  const Handler handler =
      std::array{execute_by_mask<shuffle_values<index>>, execute_by_mask<shuffle_values<butterfly>>,
                 execute_by_mask<shuffle_values<up>>, execute_by_mask<shuffle_values<down>>}
          .at(decoder.take_required_choice({"idx", "bfly", "up", "down"}));
  const Type type = take_word_type(decoder);
  return emit_synchronized(
      decoder, handler, decode_results(decoder, type),
      {decoder.decode_source(1, type), decoder.decode_source(2, type), decoder.decode_source(3, type)}, 4);
}

bool decode_vote(Decoder& decoder) {
  const size_t mode = decoder.take_required_choice({"all", "any", "uni", "ballot"});
  const Type type = decoder.take_type();
  decoder.require_supported(type.bits == (mode == 3 ? 32 : 1), "its type is not supported");
  return emit_synchronized(decoder, execute_by_mask<vote_on_predicate>, {decoder.decode_destination(0, type)},
                           {decoder.decode_source(1, kPredicateType)}, 2, mode);
}

bool decode_match(Decoder& decoder) {
  const size_t mode = decoder.take_required_choice({"any", "all"});
  return emit_synchronized(decoder, execute_by_mask<match_values>, decode_results(decoder, get_untyped(32)),
                           {decoder.decode_source(1, decoder.take_type())}, 2, mode);
}

bool decode_reduction(Decoder& decoder) {
  const size_t operation = decoder.take_required_choice({"add", "min", "max", "and", "or", "xor"});
  const Type type = take_word_type(decoder);
  return emit_synchronized(decoder, execute_by_mask<reduce_values>, {decoder.decode_destination(0, type)},
                           {decoder.decode_source(1, type)}, 2, 2 * operation + type.is_signed());
}

bool decode_election(Decoder& decoder) {
  const std::vector<Register> destinations = decode_results(decoder, get_untyped(32));
  decoder.require_supported(destinations.size() == 2, "it has no predicate");
  return emit_synchronized(decoder, execute_by_mask<elect_leader>, destinations, {}, 1);
}

bool decode_warp_barrier(Decoder& decoder) {
  return decoder.take_modifier("warp") &&
         emit_synchronized(decoder, execute_by_mask<synchronize_lanes>, {}, {}, 0);
}

bool decode_active_mask(Decoder& decoder) {
  decoder.get_builder().get_program().info.depends_on_schedule = true;
  decoder.emit_instruction(execute_active_mask, {decoder.decode_destination(0, take_word_type(decoder))}, {});
  return true;
}

}  // namespace

void add_collective_opcodes(OpcodeTable& table) {
  table.insert({{"shfl", decode_shuffle},
                {"vote", decode_vote},
                {"match", decode_match},
                {"redux", decode_reduction},
                {"elect", decode_election},
                {"bar", decode_warp_barrier},
                {"activemask", decode_active_mask}});
}

}  // namespace lanecheck::emulator::ptx
