// Instructions through which the lanes of a wave exchange values: DPP, swizzles, permutes and readlane.
#include <algorithm>
#include <ranges>

#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"
#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// The rows of the two halves. With 32 lanes both are the same.
using WaveRows = std::array<Register, 2>;

// A source lane that does not exist.
constexpr uint32_t kNoLane = kMaxWaveSize;

enum class InactiveSource : uint8_t {
  zero,
  fetched,
  undefined,  // The hardware gives 0, which is a finding if it reaches an output.
};

struct Exchange {
  WaveRows source_lanes;
  InactiveSource inactive_source = InactiveSource::zero;
};

// `rows` are the two words of a mask.
LaneMask read_wave_mask(const Warp& warp, std::span<const Register> rows) {
  return warp.get_row(rows[0])[0] | (rows[1] != rows[0] ? LaneMask{warp.get_row(rows[1])[0]} << 32 : 0);
}

bool is_readable(uint32_t source_lane, LaneMask readable_lanes) {
  return source_lane != kNoLane && is_lane_in_mask(readable_lanes, static_cast<int>(source_lane));
}

// The sources are the two rows of data, the source lanes, and the two words of the readable lanes' mask.
// `immediate` is an InactiveSource.
LANECHECK_SIMD void execute_gather(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  std::array<uint32_t, kMaxWaveSize + 1> values;
  std::ranges::copy(warp.get_row(instruction.sources[0]), values.begin());
  std::ranges::copy(warp.get_row(instruction.sources[1]), values.begin() + kLaneCount);
  values[kNoLane] = 0;
  const LaneMask wave_lanes = instruction.sources[0] != instruction.sources[1] ? kAllLanes : kFullMask;
  const LaneMask inactive_lanes = wave_lanes & ~read_wave_mask(warp, instruction.sources.subspan(3));
  const auto inactive_source = static_cast<InactiveSource>(instruction.immediate);
  if (inactive_lanes != 0 && inactive_source != InactiveSource::fetched) {
    const BlockContext& context = warp.executor.context;
    const bool is_poisoned =
        inactive_source == InactiveSource::undefined && context.get_launch().settings.poison != nullptr;
    const std::byte fill =
        is_poisoned ? context.get_poison_byte(warp.make_event(instruction, lanes).location) : std::byte{};
    for_each_lane(inactive_lanes,
                  [&](int lane) { values[lane] = 0x01010101U * std::to_integer<uint32_t>(fill); });
  }
  const Row<uint32_t>& source_lanes = warp.get_row(instruction.sources[2]);
  Row<uint32_t> results;
  for (int lane = 0; lane < kLaneCount; ++lane) results[lane] = values[std::min(source_lanes[lane], kNoLane)];
  warp.write_row(instruction.destinations[0], results, lanes);
}

// The sources are the two rows of source lanes, and the two words of EXEC. `immediate` is an InactiveSource.
void execute_exchange_event(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const bool is_checked = static_cast<InactiveSource>(instruction.immediate) == InactiveSource::undefined;
  const LaneMask active_lanes = read_wave_mask(warp, instruction.sources.subspan(2));
  const LaneMask wave_lanes = instruction.sources[2] != instruction.sources[3] ? kAllLanes : kFullMask;
  if (active_lanes == 0 || ((!is_checked || active_lanes == wave_lanes) && !warp.is_recorded())) return;
  std::array<LaneMask, kMaxWaveSize> source_masks{};
  for_each_lane(active_lanes, [&](int lane) {
    const uint32_t source = warp.get_row(instruction.sources[lane / kLaneCount])[lane % kLaneCount];
    const bool is_reported = is_readable(source, is_checked ? kAllLanes : active_lanes);
    source_masks[lane] = get_lane_bit(is_reported ? static_cast<int>(source) : lane);
  });
  warp.emit_collective(instruction, CollectiveKind::shuffle, active_lanes, active_lanes, source_masks.data());
}

// The sources are the source lanes, a mask, and optionally the two words of the readable lanes' mask. The
// result is the lanes of the mask and of `immediate` that have a source.
void execute_source_mask(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const LaneMask readable_lanes =
      instruction.sources.size() > 2 ? read_wave_mask(warp, instruction.sources.subspan(2)) : kAllLanes;
  const Row<uint32_t>& source_lanes = warp.get_row(instruction.sources[0]);
  uint32_t mask = 0;
  for (int lane = 0; lane < kLaneCount; ++lane)
    mask |= uint32_t{is_readable(source_lanes[lane], readable_lanes)} << lane;
  warp.get_row(instruction.destinations[0])
      .fill(mask & warp.get_row(instruction.sources[1])[0] & instruction.immediate);
}

void execute_load_table(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  warp.get_row(instruction.destinations[0]) = instruction.get_details<Row<uint32_t>>();
}

// The sources are the two rows of data and the lane's index, which is below the wave size.
LANECHECK_SIMD void execute_broadcast(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const uint32_t lane = warp.get_row(instruction.sources[2])[0];
  const uint32_t value = warp.get_row(instruction.sources[lane / kLaneCount % 2])[lane % kLaneCount];
  warp.get_row(instruction.destinations[0]).fill(value);
}

// The sources are the two rows of destination lanes, and the two words of EXEC. The highest lane wins.
void execute_inversion(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  std::array<uint32_t, kMaxWaveSize> source_lanes;
  source_lanes.fill(kNoLane);
  for_each_lane(read_wave_mask(warp, instruction.sources.subspan(2)), [&](int lane) {
    source_lanes[warp.get_row(instruction.sources[lane / kLaneCount])[lane % kLaneCount]] = lane;
  });
  std::copy_n(&source_lanes[instruction.first_lane], kLaneCount,
              warp.get_row(instruction.destinations[0]).begin());
}

// Calls `make_row` with each half selected.
WaveRows collect_rows(Decoder& decoder, const std::function<Register()>& make_row) {
  WaveRows rows;
  for (int half = 0; half < decoder.count_halves(); ++half) {
    decoder.select_half(half);
    rows[half] = rows[1] = make_row();
  }
  decoder.select_half(0);
  return rows;
}

WaveRows get_register_rows(Decoder& decoder, const Operand& operand) {
  return collect_rows(decoder, [&] { return decoder.read_operand(operand); });
}

WaveRows get_exec_rows(Decoder& decoder) {
  return collect_rows(decoder,
                      [&] { return decoder.get_builder().get_register_row(kExec + decoder.get_half()); });
}

// For all lanes, whatever EXEC is.
Register emit_unguarded(Decoder& decoder, Handler handler, const std::vector<Register>& sources,
                        uint64_t immediate = 0) {
  const Register row = decoder.allocate_temporary();
  decoder.emit_instruction(handler, {row}, sources, {}, immediate).guard = {};
  return row;
}

// `find_source` gives each lane's source. Any value outside the wave means none.
WaveRows emit_lane_table(Decoder& decoder, const std::function<int(int lane)>& find_source) {
  return collect_rows(decoder, [&] {
    auto table = std::make_shared<Row<uint32_t>>();
    for (int lane = 0; lane < kLaneCount; ++lane) {
      const int source = find_source(decoder.get_half() * kLaneCount + lane);
      (*table)[lane] = source >= 0 && source < decoder.get_target().wave_size ? source : kNoLane;
    }
    const Register row = decoder.allocate_temporary();
    decoder.get_builder().append_instruction(execute_load_table, {row}, {}).details = std::move(table);
    return row;
  });
}

void emit_exchange_event(Decoder& decoder, const Exchange& exchange) {
  const WaveRows exec = get_exec_rows(decoder);
  decoder.get_builder()
      .append_instruction(execute_exchange_event, {},
                          {exchange.source_lanes[0], exchange.source_lanes[1], exec[0], exec[1]})
      .immediate = std::to_underlying(exchange.inactive_source);
}

// Writes the lanes of `masks` in `results`.
void emit_exchange(Decoder& decoder, const Exchange& exchange, WaveRows results, WaveRows data,
                   WaveRows masks) {
  emit_exchange_event(decoder, exchange);
  const WaveRows exec = get_exec_rows(decoder);
  for (int half = 0; half < decoder.count_halves(); ++half) {
    decoder.select_half(half);
    decoder
        .emit_instruction(execute_gather, {results[half]},
                          {data[0], data[1], exchange.source_lanes[half], exec[0], exec[1]},
                          make_move_flow(0b11100), std::to_underlying(exchange.inactive_source))
        .guard = masks[half];
  }
  decoder.select_half(0);
}

// The active lanes among `enabled_lanes`. Unless `writes_zero`, only those whose source can be read.
WaveRows emit_write_masks(Decoder& decoder, const Exchange& exchange, bool writes_zero,
                          LaneMask enabled_lanes = kAllLanes) {
  const WaveRows exec = get_exec_rows(decoder);
  if (writes_zero && enabled_lanes == kAllLanes) return exec;
  return collect_rows(decoder, [&] {
    const int half = decoder.get_half();
    std::vector sources{writes_zero ? decoder.get_lane_indices() : exchange.source_lanes[half], exec[half]};
    if (!writes_zero && exchange.inactive_source != InactiveSource::fetched) sources.append_range(exec);
    return emit_unguarded(decoder, execute_source_mask, sources, enabled_lanes >> half * kLaneCount);
  });
}

// "[1,0,3,2]"
std::function<int(int)> make_group_permutation(Decoder& decoder, std::string_view list, int group_size) {
  decoder.require_supported(std::ssize(list) == 2 * group_size + 1, "its list of lanes is malformed");
  return [=](int lane) { return lane / group_size * group_size + list[1 + 2 * (lane % group_size)] - '0'; };
}

std::function<int(int)> take_dpp_control(Decoder& decoder) {
  if (const auto list = decoder.take_text("quad_perm")) return make_group_permutation(decoder, *list, 4);
  if (const auto list = decoder.take_text("dpp8")) return make_group_permutation(decoder, *list, 8);
  using Control = int (*)(int lane, int count);
  constexpr Control kShare = [](int lane, int count) { return (lane & ~15) + count; };
  constexpr auto kControls = std::to_array<std::pair<std::string_view, Control>>({
      {"row_shl", [](int lane, int count) { return lane % 16 + count < 16 ? lane + count : -1; }},
      {"row_shr", [](int lane, int count) { return lane % 16 >= count ? lane - count : -1; }},
      {"row_ror", [](int lane, int count) { return (lane & ~15) | ((lane - count) & 15); }},
      {"row_xmask", [](int lane, int count) { return lane ^ count; }},
      {"row_share", kShare},
      {"row_newbcast", kShare},
      {"row_bcast", [](int lane, int count) { return (lane & ~count) - 1; }},
      {"row_mirror", [](int lane, int) { return lane ^ 15; }},
      {"row_half_mirror", [](int lane, int) { return lane ^ 7; }},
      {"wave_shl", [](int lane, int) { return lane + 1; }},
      {"wave_shr", [](int lane, int) { return lane - 1; }},
      {"wave_rol", [](int lane, int) { return (lane + 1) & 63; }},
      {"wave_ror", [](int lane, int) { return (lane - 1) & 63; }},
  });
  for (const auto& [name, control] : kControls) {
    if (const auto text = decoder.take_text(name))
      return std::bind_back(control, static_cast<int>(parse_integer(*text).value_or(0)));
  }
  decoder.reject_statement("its DPP control is not implemented");
}

int find_swizzle_source(int lane, int pattern) {
  const int mask = pattern & 31;
  int source = ((lane & mask) | (pattern >> 5 & 31)) ^ (pattern >> 10 & 31);
  if (pattern >= 0xe000) {
    int reversed = 0;
    for (int bit = 0; bit < 5; ++bit) reversed = reversed << 1 | (lane >> bit & 1);
    source = reversed >> std::popcount(static_cast<unsigned>(mask)) | (lane & mask);
  } else if (pattern >= 0xc000) {
    const int count = pattern >> 5 & 31;
    source = (lane & mask) | ((lane + ((pattern & 0x400) != 0 ? -count : count)) & ~mask);
  } else if (pattern >= 0x8000) {
    source = (lane & ~3) | (pattern >> 2 * (lane % 4) & 3);
  }
  return (lane & 32) | (source & 31);
}

void decode_swizzle(Decoder& decoder) {
  decoder.take_flag("offset");
  const Exchange exchange{
      emit_lane_table(decoder, std::bind_back(find_swizzle_source, decoder.get_statement().immediate_field))};
  emit_exchange(decoder, exchange, get_register_rows(decoder, decoder.get_operand(0)),
                get_register_rows(decoder, decoder.get_operand(1)), get_exec_rows(decoder));
}

void decode_permute(Decoder& decoder) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  const Register offset = decoder.make_constant(decoder.take_integer("offset").value_or(0));
  const Register lane_mask = decoder.make_constant(decoder.get_target().wave_size - 1);
  Exchange exchange{collect_rows(decoder, [&] {
    return emit_unguarded(decoder, vectorise([](uint32_t address, uint32_t bytes, uint32_t mask) {
                            return (address + bytes) / 4 & mask;
                          }),
                          {decoder.read_operand(decoder.get_operand(1)), offset, lane_mask});
  })};
  const WaveRows exec = get_exec_rows(decoder);
  if (mnemonic == "ds_permute_b32") {
    const WaveRows targets = exchange.source_lanes;
    exchange.source_lanes = collect_rows(decoder, [&] {
      return emit_unguarded(decoder, execute_inversion, {targets[0], targets[1], exec[0], exec[1]});
    });
  } else {
    exchange.inactive_source =
        mnemonic.contains("_fi_") ? InactiveSource::fetched : InactiveSource::undefined;
  }
  emit_exchange(decoder, exchange, get_register_rows(decoder, decoder.get_operand(0)),
                get_register_rows(decoder, decoder.get_operand(2)), exec);
}

// v_permlane16_b32 and v_permlanex16_b32, whose selectors are scalar, and their _var forms.
void decode_row_permute(Decoder& decoder) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  const int64_t flags = decoder.take_integer("op_sel").value_or(0);
  const Register row_flip = decoder.make_constant(mnemonic.contains("x16") ? 16 : 0);
  const Register lanes = decoder.get_lane_indices();
  const Register first = decoder.decode_raw_source(1, OperandType::b32);
  const Register source_lanes =
      mnemonic.contains("_var_")
          ? emit_unguarded(decoder, vectorise([](uint32_t lane, uint32_t flip, uint32_t selector) {
                             return ((lane & 16) ^ flip) | (selector & 15);
                           }),
                           {lanes, row_flip, first})
          : emit_unguarded(decoder, vectorise([](uint32_t lane, uint32_t flip, uint32_t low, uint32_t high) {
                             return ((lane & 16) ^ flip) |
                                    (((lane & 8) != 0 ? high : low) >> lane % 8 * 4 & 15);
                           }),
                           {lanes, row_flip, first, decoder.decode_raw_source(2, OperandType::b32)});
  const Exchange exchange{{source_lanes, source_lanes},
                          (flags & 1) != 0 ? InactiveSource::fetched : InactiveSource::zero};
  const WaveRows masks = emit_write_masks(decoder, exchange, flags != 0);
  emit_exchange(decoder, exchange, get_register_rows(decoder, decoder.get_operand(0)),
                get_register_rows(decoder, decoder.get_operand(1)), masks);
}

// The upper `distance` lanes of the first operand change places with the lower ones of the second.
void decode_row_swap(Decoder& decoder, int distance) {
  const bool is_fetched = decoder.take_integer("fi").value_or(0) != 0;
  const bool writes_zero = decoder.take_flag("bound_ctrl");
  const Exchange exchange{emit_lane_table(decoder, [&](int lane) { return lane ^ distance; }),
                          is_fetched ? InactiveSource::fetched : InactiveSource::zero};
  const LaneMask upper_lanes = distance == 16 ? 0xffff'0000'ffff'0000 : 0xffff'ffff'0000'0000;
  for (const int index : {0, 1}) {
    const WaveRows masks =
        emit_write_masks(decoder, exchange, writes_zero, index == 0 ? upper_lanes : ~upper_lanes);
    emit_exchange(decoder, exchange, get_register_rows(decoder, decoder.get_operand(index)),
                  get_register_rows(decoder, decoder.get_operand(1 - index)), masks);
  }
}

Register decode_lane_index(Decoder& decoder) {
  const uint32_t mask = decoder.get_target().wave_size - 1;
  if (const auto constant = decoder.find_constant(1, OperandType::b32))
    return decoder.make_constant(*constant & mask);
  return emit_unguarded(decoder,
                        vectorise([](uint32_t lane, uint32_t lane_mask) { return lane & lane_mask; }),
                        {decoder.decode_raw_source(1, OperandType::b32), decoder.make_constant(mask)});
}

void decode_lane_read(Decoder& decoder) {
  const Operand& source = decoder.get_source(0);
  Register lane;
  if (decoder.count_sources() == 1) {
    const WaveRows exec = get_exec_rows(decoder);
    lane = emit_unguarded(
        decoder,
        [](Warp& warp, const Instruction& instruction, WarpMask) {
          warp.get_row(instruction.destinations[0])
              .fill(std::countr_zero(read_wave_mask(warp, instruction.sources)) % kMaxWaveSize);
        },
        {exec[0], exec[1]});
  } else {
    lane = decode_lane_index(decoder);
    if (!decoder.get_builder().is_spill_register(source.first_register))
      emit_exchange_event(decoder, {{lane, lane}, InactiveSource::fetched});
  }
  const WaveRows data = get_register_rows(decoder, source);
  decoder.emit_instruction(execute_broadcast, {decoder.decode_raw_destination(0)}, {data[0], data[1], lane},
                           make_move_flow(0b100));
}

void decode_lane_write(Decoder& decoder) {
  const Register destination = decoder.decode_raw_destination(0);
  decoder
      .emit_instruction(
          vectorise([](uint32_t value, uint32_t previous, uint32_t lane, uint32_t selected_lane) {
            return lane == selected_lane ? value : previous;
          }),
          {destination},
          {decoder.decode_raw_source(0, OperandType::b32), destination, decoder.get_lane_indices(),
           decode_lane_index(decoder)},
          make_move_flow(0b1100))
      .guard = {};
}

// Adds the number of set bits that belong to lower lanes, in the mask's word `word`.
void decode_bit_count(Decoder& decoder, int word) {
  const int half = decoder.get_half();
  // One more than the mask of those lanes.
  const Register limit = word == half ? decoder.get_lane_bits() : decoder.make_constant(word < half ? 0 : 1);
  decoder.emit_instruction(
      vectorise([](uint32_t mask, uint32_t addend, uint32_t bit) -> uint32_t {
        return std::popcount(mask & (bit - 1)) + addend;
      }),
      {decoder.decode_destination(0, OperandType::b32)},
      {decoder.decode_source(0, OperandType::b32), decoder.decode_source(1, OperandType::b32), limit});
}

}  // namespace

void decode_dpp(Decoder& decoder) {
  const bool is_dpp8 = decoder.get_statement().find_option("dpp8") != nullptr;
  const Exchange exchange{
      emit_lane_table(decoder, take_dpp_control(decoder)),
      decoder.take_integer("fi").value_or(0) != 0 ? InactiveSource::fetched : InactiveSource::zero};
  const int64_t row_mask = decoder.take_integer("row_mask").value_or(15);
  const int64_t bank_mask = decoder.take_integer("bank_mask").value_or(15);
  LaneMask enabled_lanes = 0;
  for (int lane = 0; lane < kMaxWaveSize; ++lane)
    enabled_lanes |= static_cast<LaneMask>(row_mask >> lane / 16 & bank_mask >> lane / 4 % 4 & 1) << lane;
  const WaveRows masks =
      emit_write_masks(decoder, exchange, decoder.take_flag("bound_ctrl") || is_dpp8, enabled_lanes);
  const WaveRows results = collect_rows(decoder, [&] { return decoder.allocate_temporary(); });
  emit_exchange(decoder, exchange, results, get_register_rows(decoder, decoder.get_source(0)), masks);
  decoder.apply_dpp(results, masks);
}

void add_cross_lane_opcodes(OpcodeTable& table) {
  table["ds_swizzle_b32"] = {decode_swizzle, Scope::wave};
  for (const char* mnemonic : {"ds_permute_b32", "ds_bpermute_b32", "ds_bpermute_fi_b32"})
    table[mnemonic] = {decode_permute, Scope::wave};
  for (const char* mnemonic :
       {"v_permlane16_b32", "v_permlanex16_b32", "v_permlane16_var_b32", "v_permlanex16_var_b32"})
    table[mnemonic] = {decode_row_permute, Scope::wave};
  table["v_permlane16_swap_b32"] = {std::bind_back(decode_row_swap, 16), Scope::wave};
  table["v_permlane32_swap_b32"] = {std::bind_back(decode_row_swap, 32), Scope::wave};
  table["v_readlane_b32"] = table["v_readfirstlane_b32"] = {decode_lane_read, Scope::scalar};
  table["v_writelane_b32"] = {decode_lane_write};
  table["v_mbcnt_lo_u32_b32"] = {std::bind_back(decode_bit_count, 0)};
  table["v_mbcnt_hi_u32_b32"] = {std::bind_back(decode_bit_count, 1)};
}

}  // namespace lanecheck::emulator::amdgcn
