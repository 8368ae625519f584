#include "reference/emulator/amdgcn/decoder.h"

#include <algorithm>
#include <ranges>

#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"
#include "reference/error.h"

namespace lanecheck::emulator::amdgcn {
namespace {

constexpr SpecialRegister kLaneBits{"lane bit", [](const ThreadPosition& position, int) {
                                      return uint64_t{1} << position.thread % kLaneCount;
                                    }};

uint64_t get_lane_index(const ThreadPosition& position, int wave_size) { return position.thread % wave_size; }
constexpr std::array<SpecialRegister, 2> kLaneIndices{
    {{"lane", get_lane_index, 32}, {"lane", get_lane_index, 64}}};

bool is_packed(OperandType type) { return type >= OperandType::b16x2 && type <= OperandType::bf16x2; }

int count_bits(OperandType type) {
  return type <= OperandType::bf16 ? 16 : type >= OperandType::b64 ? 64 : 32;
}

uint64_t encode_constant(const Operand& operand, OperandType type) {
  using enum OperandType;
  if (operand.kind == Operand::Kind::integer) {
    // Inline constants are -16 to 64. Any other integer is a literal of 32 bits.
    const bool is_literal = operand.integer > 64 && operand.integer <= int64_t{UINT32_MAX};
    if (is_literal && type == f64) return operand.integer << 32;
    if (is_literal && type == i64) return static_cast<int32_t>(operand.integer);
    return count_bits(type) == 64 ? operand.integer : operand.integer & UINT32_MAX;
  }
  if (count_bits(type) == 64) return std::bit_cast<uint64_t>(operand.real);
  const auto value = static_cast<float>(operand.real);
  if (type == f16 || type == f16x2) return narrow<F16>(value).bits;
  return std::bit_cast<uint32_t>(value) >> (type == bf16 || type == bf16x2 ? 16 : 0);
}

// "BYTE_1", "WORD_0" or "DWORD"
BitField parse_sdwa_selection(std::string_view selection) {
  const uint32_t width = selection.starts_with("BYTE") ? 8 : selection.starts_with("WORD") ? 16 : 32;
  return {width == 32 ? 0 : (selection.back() - '0') % (32 / width) * width, width};
}

// On CDNA the 16-bit instructions that have op_sel, and those that accumulate, keep the other half.
bool preserves_other_half(const Decoder& decoder) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  return decoder.is_rdna() || (decoder.count_sources() >= 3 && !mnemonic.contains("legacy")) ||
         mnemonic == "v_add_i16" || mnemonic == "v_sub_i16" || mnemonic == "v_mac_f16";
}

// The sources are a predicate and the active lanes' mask.
LANECHECK_SIMD void execute_ballot(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const Row<uint32_t>& predicates = warp.get_row(instruction.sources[0]);
  uint32_t mask = 0;
  for (uint32_t lane = 0; lane < kLaneCount; ++lane) mask |= (predicates[lane] & 1) << lane;
  mask &= warp.get_row(instruction.sources[1])[0];
  for (const Register destination : instruction.destinations) warp.get_row(destination).fill(mask);
}

LANECHECK_SIMD void execute_split(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Row<uint64_t>& values = warp.get_row<uint64_t>(instruction.sources[0]);
  Row<uint32_t> low_words;
  Row<uint32_t> high_words;
  for (int lane = 0; lane < kLaneCount; ++lane) {
    low_words[lane] = static_cast<uint32_t>(values[lane]);
    high_words[lane] = values[lane] >> 32;
  }
  warp.write_row(instruction.destinations[0], low_words, lanes);
  warp.write_row(instruction.destinations[1], high_words, lanes);
}

}  // namespace

Register emit_join(Decoder& decoder, Register low, Register high) {
  return decoder.emit_temporary(
      vectorise([](uint32_t low_word, uint32_t high_word) { return low_word | uint64_t{high_word} << 32; }),
      {low, high}, make_move_flow(), 0, 64);
}

void emit_split(Decoder& decoder, const Operand& destination, Register source) {
  decoder.emit_instruction(execute_split,
                           {decoder.write_operand(destination, 0), decoder.write_operand(destination, 1)},
                           {source}, make_move_flow());
}

Register emit_extraction(Decoder& decoder, Register source, BitField field, bool is_signed) {
  if (field.width == 32) return source;
  // The immediate's low byte is the left shift, and its next the right shift.
  const Handler handler = is_signed ? vectorise([](uint32_t word, Immediate shifts) {
    return static_cast<int32_t>(word << (shifts.value & 31)) >> static_cast<uint32_t>(shifts.value >> 8);
  })
                                    : vectorise([](uint32_t word, Immediate shifts) {
                                        return word << static_cast<uint32_t>(shifts.value & 31) >>
                                               static_cast<uint32_t>(shifts.value >> 8);
                                      });
  return decoder.emit_temporary(handler, {source}, make_move_flow(),
                                (32 - field.width - field.shift) | (32 - field.width) << 8);
}

void emit_insertion(Decoder& decoder, Register destination, Register background, Register source,
                    BitField field) {
  // The immediate's low word is the field's mask, and its high word the shift.
  decoder.emit_instruction(vectorise([](uint32_t other_bits, uint32_t value, Immediate layout) {
                             const auto mask = static_cast<uint32_t>(layout.value);
                             return (other_bits & ~mask) |
                                    (value << static_cast<uint32_t>(layout.value >> 32) & mask);
                           }),
                           {destination}, {background, source}, make_move_flow(),
                           UINT32_MAX >> (32 - field.width) << field.shift | uint64_t{field.shift} << 32);
}

Decoder::Decoder(ProgramBuilder& builder, const Statement& statement)
    : builder_(builder), statement_(statement) {}

std::span<const Statement> Decoder::list_statements() const { return builder_.get_program().statements; }

const Target& Decoder::get_target() const { return builder_.get_target(); }

FloatMode Decoder::get_float_mode() {
  constexpr std::array kRoundings{Rounding::nearest_even, Rounding::up, Rounding::down,
                                  Rounding::toward_zero};
  const uint32_t mode = builder_.read_mode();
  const auto is_set = [&](int bit) { return (mode >> bit & 1) != 0; };
  const bool is_gfx12 = get_target().generation >= 0x1200;
  return {.f32_rounding = kRoundings.at(mode & 3),
          .f16_f64_rounding = kRoundings.at(mode >> 2 & 3),
          .flushes_f32_inputs = !is_set(4),
          .flushes_f32_results = !is_set(5),
          .flushes_f16_f64_inputs = !is_set(6),
          .flushes_f16_f64_results = !is_set(7),
          .has_dx10_clamp = is_gfx12 || is_set(8),
          .is_ieee = !is_gfx12 && is_set(9),
          .saturates_f16 = is_set(23)};
}

std::optional<std::string_view> Decoder::take_text(std::string_view name) {
  const Modifier* option = statement_.find_option(name);
  if (option == nullptr) return std::nullopt;
  taken_options_ |= uint64_t{1} << (option - statement_.options.data()) % 64;
  return option->value;
}

std::optional<int64_t> Decoder::take_integer(std::string_view name) {
  const std::optional<std::string_view> text = take_text(name);
  if (!text) return std::nullopt;
  if (!text->starts_with('[')) {
    const std::optional<int64_t> value = parse_integer(*text);
    if (!value) reject_statement(fmt::format("modifier {}:{} is not implemented", name, *text));
    return value;
  }
  int64_t mask = 0;
  for (size_t index = 0; 2 * index + 1 < text->size(); ++index)
    mask |= int64_t{(*text)[2 * index + 1] == '1'} << index;
  return mask;
}

bool Decoder::is_bit_set(std::string_view list_name, size_t index, bool default_value) {
  const std::optional<int64_t> mask = take_integer(list_name);
  return mask ? (*mask >> index & 1) != 0 : default_value;
}

const Operand& Decoder::get_operand(size_t index) const {
  require_supported(index < statement_.operands.size(), "it has too few operands");
  return statement_.operands[index];
}

const Operand& Decoder::get_source(size_t index) const {
  return get_operand(statement_.destination_count + index);
}

const Operand& Decoder::get_destination(size_t index) const {
  require_supported(index < statement_.destination_count, "it has too few destinations");
  return statement_.operands[index];
}

Register Decoder::read_operand(const Operand& operand, int word, OperandType type) {
  if (operand.is_register()) return write_operand(operand, word);
  if (operand.name == "src_scc")
    return word == 0 ? Register{builder_.get_scc_row().offset, 32} : make_constant(0);
  uint64_t value = 0;
  if (operand.is_constant()) {
    value = encode_constant(operand, type);
  } else if (operand.name == "src_shared_base" || operand.name == "src_private_base") {
    value = operand.name == "src_shared_base" ? kSharedWindow : kLocalWindow;
  } else if (operand.kind != Operand::Kind::none) {
    reject_statement(fmt::format("operand {} is not implemented", operand.name));
  }
  // A constant accumulator of a matrix instruction is in every word.
  return make_constant(count_bits(type) == 64 && word % 2 == 1 ? value >> 32 : value);
}

Register Decoder::write_operand(const Operand& operand, int word) {
  if (operand.kind == Operand::Kind::none) return allocate_temporary();
  if (!operand.is_register()) reject_statement(fmt::format("operand {} is not implemented", operand.name));
  require_supported(word < operand.register_count, "an operand has too few registers");
  return builder_.get_register_row(operand.get_register_id(word), half_);
}

Register Decoder::decode_raw_source(size_t index, OperandType type, int word) {
  if (index != 0 || dpp_rows_[half_].bits == 0) return read_operand(get_source(index), word, type);
  require_supported(word == 0, "DPP on 64 bits is not implemented");
  return dpp_rows_[half_];
}

std::optional<uint64_t> Decoder::find_constant(size_t index, OperandType type) const {
  const Operand& operand = get_source(index);
  return operand.is_constant() ? std::optional(encode_constant(operand, type)) : std::nullopt;
}

// `op_sel_index` is npos for the destination, whose element is the list's last.
bool Decoder::selects_high_half(const Operand& operand, size_t op_sel_index) {
  const std::string_view list = take_text("op_sel").value_or("");
  if (operand.part != Operand::Part::whole) return operand.part == Operand::Part::high;
  return op_sel_index == std::string_view::npos ? list.ends_with("1]") : is_bit_set("op_sel", op_sel_index);
}

Register Decoder::select_sdwa_source(size_t index, Register row) {
  const std::optional<std::string_view> selection =
      index < 2 ? take_text(index == 0 ? "src0_sel" : "src1_sel") : std::nullopt;
  return emit_extraction(*this, row, parse_sdwa_selection(selection.value_or("DWORD")),
                         get_source(index).is_sign_extended);
}

Register Decoder::apply_signs(Register row, uint64_t cleared_bits, uint64_t flipped_bits) {
  if (row.bits == 64) {
    if ((cleared_bits | flipped_bits) == 0) return row;
    return emit_temporary(
        vectorise([](uint64_t value, uint64_t kept, uint64_t flipped) { return (value & kept) ^ flipped; }),
        {row, make_constant(~cleared_bits, 64), make_constant(flipped_bits, 64)}, {}, 0, 64);
  }
  if (cleared_bits != 0) {
    row = emit_temporary(vectorise([](uint32_t value, uint32_t kept) { return value & kept; }),
                         {row, make_constant(~cleared_bits)}, {.kind = FlowKind::bitwise_and});
  }
  if (flipped_bits == 0) return row;
  return emit_temporary(vectorise([](uint32_t value, uint32_t flipped) { return value ^ flipped; }),
                        {row, make_constant(flipped_bits)}, {.kind = FlowKind::bitwise_or});
}

Register Decoder::decode_source(size_t index, OperandType type) {
  const Operand& operand = get_source(index);
  const int bits = count_bits(type);
  Register row = decode_raw_source(index, type);
  if (is_packed(type)) {
    const uint64_t low_shift = is_bit_set("op_sel", index) ? 16 : 0;
    const uint64_t high_shift = is_bit_set("op_sel_hi", index, true) ? 16 : 0;
    if (low_shift != 0 || high_shift != 16) {
      row = emit_temporary(vectorise([](uint32_t pair, Immediate shifts) {
                             return (pair >> static_cast<uint32_t>(shifts.value & 31) & 0xffff) |
                                    pair >> static_cast<uint32_t>(shifts.value >> 8) << 16;
                           }),
                           {row}, make_move_flow(), low_shift | high_shift << 8);
    }
    constexpr uint32_t kBothSigns = 0x8000'8000;
    return apply_signs(row, operand.is_absolute ? kBothSigns : 0,
                       (operand.is_negated ? kBothSigns : 0) | (is_bit_set("neg_lo", index) ? 0x8000 : 0) |
                           (is_bit_set("neg_hi", index) ? 0x8000'0000 : 0));
  }
  if (bits == 64) {
    const std::optional<uint64_t> constant = find_constant(index, type);
    row = constant ? make_constant(*constant, 64) : emit_join(*this, row, decode_raw_source(index, type, 1));
  } else if (statement_.encoding == Statement::Encoding::sdwa) {
    row = select_sdwa_source(index, row);
  } else if (bits == 16 ? selects_high_half(operand, index) : operand.part == Operand::Part::high) {
    row = emit_extraction(*this, row, {16, 16}, false);
  }
  const uint64_t sign_bit = uint64_t{1} << (bits - 1);
  return apply_signs(row, operand.is_absolute ? sign_bit : 0, operand.is_negated ? sign_bit : 0);
}

Register Decoder::decode_f32_element(size_t index, int element) {
  const int word = is_bit_set(element == 0 ? "op_sel" : "op_sel_hi", index, element == 1) ? 1 : 0;
  // A constant fills only the low word.
  const Register row = word == 1 && get_source(index).is_constant()
                           ? make_constant(0)
                           : decode_raw_source(index, OperandType::f32, word);
  return apply_signs(row, 0, is_bit_set(element == 0 ? "neg_lo" : "neg_hi", index) ? 0x8000'0000 : 0);
}

Register Decoder::decode_mask_source(size_t index) {
  return read_operand(get_source(index), half_, OperandType::b64);
}

Register Decoder::decode_raw_destination(size_t index, int word) {
  return write_operand(get_destination(index), word);
}

Register Decoder::decode_destination(size_t index, OperandType type) {
  const int bits = count_bits(type);
  if (bits == 32 && statement_.encoding != Statement::Encoding::sdwa) return decode_raw_destination(index);
  const Register row = allocate_temporary(bits == 64 ? 64 : 32);
  pending_destinations_.push_back({index, {row.offset, static_cast<uint32_t>(bits)}, half_});
  return row;
}

Register Decoder::decode_accumulator(OperandType type) {
  const Register row = decode_raw_destination(0);
  if (count_bits(type) == 64) return emit_join(*this, row, decode_raw_destination(0, 1));
  const bool is_high =
      count_bits(type) == 16 && selects_high_half(get_destination(0), std::string_view::npos);
  return is_high ? emit_extraction(*this, row, {16, 16}, false) : row;
}

Register Decoder::decode_mask_destination(size_t index) {
  if (is_scalar_) return builder_.get_scc_row();
  return pending_destinations_.emplace_back(index, allocate_temporary(1), half_).row;
}

// `row.bits` is 16, or 32 with SDWA.
void Decoder::write_narrow_destination(const Operand& operand, Register row) {
  BitField field{0, row.bits};
  row.bits = 32;
  bool is_preserved = !is_scalar_ && preserves_other_half(*this);
  if (statement_.encoding == Statement::Encoding::sdwa) {
    const BitField selection = parse_sdwa_selection(take_text("dst_sel").value_or("DWORD"));
    const std::string_view unused_bits = take_text("dst_unused").value_or("UNUSED_PAD");
    is_preserved = selection.width < 32 && unused_bits == "UNUSED_PRESERVE";
    if (selection.width < 32) field = selection;
    if (selection.width < 32 && unused_bits == "UNUSED_SEXT") {
      row = emit_extraction(*this, row, {0, field.width}, true);
      field.width = 32 - field.shift;
    }
  } else if (selects_high_half(operand, std::string_view::npos)) {
    field.shift = 16;
    is_preserved = true;
  }
  const Register destination = write_operand(operand);
  emit_insertion(*this, destination, is_preserved ? destination : make_constant(0), row, field);
}

void Decoder::write_mask_destination(size_t index, Register row) {
  std::vector<Register> words;
  for (; index < statement_.destination_count; ++index) {
    if (get_destination(index).kind != Operand::Kind::none)
      words.push_back(decode_raw_destination(index, half_));
  }
  if (words.empty()) return;
  const Register active_lanes =
      dpp_masks_[half_].bits != 0 ? dpp_masks_[half_] : builder_.get_register_row(kExec + half_);
  emit_instruction(execute_ballot, words, {row, active_lanes}).guard = {};
}

void Decoder::flush_destinations() {
  for (const auto& [index, row, half] : std::exchange(pending_destinations_, {})) {
    half_ = half;
    if (row.bits == 1) {
      write_mask_destination(index, row);
    } else if (row.bits == 64) {
      emit_split(*this, get_destination(index), row);
    } else {
      write_narrow_destination(get_destination(index), row);
    }
  }
}

Register Decoder::allocate_temporary(int bits) { return builder_.allocate_temporary(bits); }

Register Decoder::make_constant(uint64_t value, int bits) {
  return builder_.get_program().make_constant(ConstantRow::Kind::literal,
                                              bits == 64 ? value : value & UINT32_MAX, bits);
}

Register Decoder::get_lane_bits() { return builder_.get_special_row(kLaneBits); }

Register Decoder::get_lane_indices() {
  return builder_.get_special_row(kLaneIndices.at(count_halves() - 1), half_);
}

Instruction& Decoder::emit_instruction(Handler handler, const std::vector<Register>& destinations,
                                       const std::vector<Register>& sources, DataFlow flow,
                                       uint64_t immediate) {
  Instruction& instruction = builder_.append_instruction(handler, destinations, sources, std::move(flow));
  instruction.immediate = immediate;
  instruction.first_lane = half_ * kLaneCount;
  if (!is_scalar_)
    instruction.guard =
        dpp_masks_[half_].bits != 0 ? dpp_masks_[half_] : builder_.get_register_row(kExec + half_);
  return instruction;
}

Register Decoder::emit_temporary(Handler handler, const std::vector<Register>& sources, DataFlow flow,
                                 uint64_t immediate, int bits) {
  const Register row = allocate_temporary(bits);
  emit_instruction(handler, {row}, sources, std::move(flow), immediate);
  return row;
}

void Decoder::emit_move(Register destination, Register source) {
  emit_instruction(execute_copy, {destination}, {source}, make_move_flow());
}

void Decoder::apply_dpp(std::array<Register, 2> rows, std::array<Register, 2> masks) {
  dpp_rows_ = rows;
  dpp_masks_ = masks;
}

void Decoder::lower_evidence(Evidence evidence) {
  builder_.get_program().info.lower_evidence(evidence, statement_.format_opcode());
}

void Decoder::reject_statement(std::string_view reason) const {
  throw_invalid_input("{}: the emulator does not support {} in kernel {}{}{}",
                      builder_.get_location(get_statement_index()).format_full(), statement_.mnemonic,
                      builder_.get_program().name, reason.empty() ? "" : ": ", reason);
}

void Decoder::finish_statement() const {
  for (const auto& [index, option] : std::views::enumerate(statement_.options)) {
    if ((taken_options_ >> index % 64 & 1) == 0)
      reject_statement(fmt::format("modifier {} is not implemented", option.name));
  }
}

}  // namespace lanecheck::emulator::amdgcn
