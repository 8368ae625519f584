// Finds the argument from which each address derives, and 32-bit overflows on the way to it.
//
// A pointer is followed through the register that holds its low word. The static analysis assumes that a
// write replaces a register in every lane, so it is speculative. The tracker follows each lane as the kernel
// runs.
#include <algorithm>
#include <cstring>
#include <ranges>

#include "reference/emulator/amdgcn/analysis/memory_operation.h"
#include "reference/emulator/amdgcn/program.h"
#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/engine/provenance.h"

namespace lanecheck::emulator::amdgcn {

// What a register holds. From kFirstPointer on: the pointer at that word of the arguments, plus an integer.
using Origin = uint32_t;
constexpr Origin kNull = 0;  // Undefined, or the literal 0, which may stand in for any pointer.
constexpr Origin kUnrelated = 1;
constexpr Origin kMixed = 2;
constexpr Origin kArgumentAddress = 3;
constexpr Origin kFirstPointer = 4;

enum class AddressArithmetic : uint8_t {
  other,
  copy,
  select,  // The second if the condition is set.
  add,
  subtract,
  multiply_add,
  shift_add,  // (a << b) + c
  add_shift,  // (a + b) << c
  bit_or,
  sign_extension,
  load_argument,  // The terms are the base address and the offset.
};

// A register, or a constant if `slot` is negative. The slots after the registers are the lanes that hold
// spilled scalar registers.
struct AddressTerm {
  int slot = -1;
  int64_t constant = 0;
  int high_slot = -1;  // Of a 64-bit operand.
};

// Writes one register, or two if the operation has 64 bits.
struct AddressStep {
  int slot;
  AddressArithmetic arithmetic = AddressArithmetic::other;
  std::array<AddressTerm, 3> terms{};
  int high_slot = -1;
  bool extends_signs = false;  // Of its factors.
};

// What the statements that are issued together do.
struct AddressEffect {
  std::vector<AddressStep> steps{};
  std::optional<AddressTerm> base{};  // Of an access to global memory.
  AddressTerm offset{};               // Its unsigned offset of 32 bits.
};

namespace {

struct ArithmeticForm {
  AddressArithmetic arithmetic;
  std::array<int, 3> source_indices;  // Of the terms. -1 is the constant 0.
};

std::optional<ArithmeticForm> find_arithmetic_form(std::string_view mnemonic) {
  using enum AddressArithmetic;
  static const auto forms = [] {
    std::map<std::string_view, ArithmeticForm> table;
    const auto add_forms = [&](ArithmeticForm form, std::initializer_list<std::string_view> mnemonics) {
      for (const std::string_view name : mnemonics) table.emplace(name, form);
    };
    add_forms({copy, {0, -1, -1}}, {"s_mov_b32", "s_mov_b64", "v_mov_b32", "v_mov_b64", "v_readfirstlane_b32",
                                    "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"});
    add_forms({select, {0, 1, 2}}, {"v_cndmask_b32"});
    add_forms({select, {1, 0, -1}}, {"s_cselect_b32", "s_cselect_b64"});
    add_forms({add, {0, 1, -1}}, {"s_add_u32", "s_add_i32", "s_addc_u32", "s_add_co_u32", "s_add_co_i32",
                                  "s_add_co_ci_u32", "s_add_nc_u64", "v_add_u32", "v_add_nc_u32",
                                  "v_add_co_u32", "v_addc_co_u32", "v_add_co_ci_u32"});
    add_forms({add, {0, 1, 2}}, {"v_add3_u32"});
    add_forms({subtract, {0, 1, -1}}, {"s_sub_u32", "s_sub_i32", "s_subb_u32", "s_sub_co_u32", "s_sub_co_i32",
                                       "s_sub_co_ci_u32", "s_sub_nc_u64", "v_sub_u32", "v_sub_nc_u32",
                                       "v_sub_co_u32", "v_subb_co_u32", "v_sub_co_ci_u32"});
    add_forms({subtract, {1, 0, -1}}, {"v_subrev_u32", "v_subrev_nc_u32", "v_subrev_co_u32"});
    add_forms({multiply_add, {0, 1, -1}},
              {"s_mul_i32", "s_mul_u64", "v_mul_lo_u32", "v_mul_u32_u24", "v_mul_i32_i24"});
    add_forms({multiply_add, {0, 1, 2}}, {"v_mad_u32_u24", "v_mad_i32_i24", "v_mad_u64_u32", "v_mad_i64_i32",
                                          "v_mad_co_u64_u32", "v_mad_co_i64_i32"});
    add_forms({shift_add, {0, 1, -1}}, {"s_lshl_b32", "s_lshl_b64"});
    add_forms({shift_add, {1, 0, -1}}, {"v_lshlrev_b32", "v_lshlrev_b64"});
    add_forms({shift_add, {0, 1, 2}}, {"v_lshl_add_u32", "v_lshl_add_u64", "v_lshl_or_b32"});
    add_forms({add_shift, {0, 1, 2}}, {"v_add_lshl_u32"});
    add_forms({bit_or, {0, 1, -1}}, {"s_or_b32", "v_or_b32"});
    add_forms({bit_or, {0, 1, 2}}, {"v_or3_b32"});
    add_forms({sign_extension, {0, 1, -1}}, {"s_ashr_i32"});
    add_forms({sign_extension, {1, 0, -1}}, {"v_ashrrev_i32"});
    return table;
  }();
  const auto form = forms.find(mnemonic);
  return form != forms.end() ? std::optional(form->second) : std::nullopt;
}

AddressTerm make_term(const Operand* operand) {
  if (operand == nullptr) return {};
  if (!operand->is_register()) return {.constant = operand->integer};
  return {operand->get_register_id(), 0, operand->register_count > 1 ? operand->get_register_id(1) : -1};
}

bool is_vector_slot(int slot) { return slot >= kScalarRegisterCount && slot < kRegisterCount; }

Origin join_origins(Origin first, Origin second) {
  return first == second || second == kNull ? first : first == kNull ? second : kMixed;
}

// `pointer_words` tells which words of the arguments start a pointer into a tensor.
Origin get_argument_origin(uint64_t offset, const std::vector<bool>& pointer_words) {
  const uint64_t word = offset / 4;
  return word < pointer_words.size() && pointer_words[word] ? kFirstPointer + word : kUnrelated;
}

Origin compute_origin(const AddressStep& step, const std::array<Origin, 3>& terms,
                      const std::vector<bool>& pointer_words) {
  using enum AddressArithmetic;
  if (step.arithmetic == copy) return terms[0];
  if (step.arithmetic == select) return join_origins(terms[0], terms[1]);
  if (step.arithmetic == load_argument)
    return terms[0] == kArgumentAddress ? get_argument_origin(step.terms[1].constant, pointer_words)
                                        : kUnrelated;
  Origin result = kUnrelated;
  for (const auto [index, origin] : std::views::enumerate(terms)) {
    if (origin <= kUnrelated || origin == kArgumentAddress) continue;
    // With a shift of 0, v_lshl_add_u64 is the 64-bit addition of CDNA.
    const bool is_unshifted =
        step.arithmetic == shift_add && step.terms[1].slot < 0 && step.terms[1].constant == 0;
    const bool keeps_pointer =
        step.arithmetic == add || step.arithmetic == bit_or || is_unshifted ||
        (step.arithmetic == subtract && index == 0) ||
        ((step.arithmetic == multiply_add || step.arithmetic == shift_add) && index == 2);
    result = keeps_pointer && result == kUnrelated ? origin : kMixed;
  }
  return result;
}

Origin get_constant_origin(const AddressTerm& term) { return term.constant == 0 ? kNull : kUnrelated; }

struct LaunchPointers {
  LaunchPointers(std::span<const std::byte> arguments, const TensorMap& tensor_map)
      : tensors(arguments.size() / 4), words(tensors.size()) {
    for (size_t offset = 0; offset + sizeof(Address) <= arguments.size(); offset += sizeof(Address)) {
      Address value = 0;
      std::memcpy(&value, &arguments[offset], sizeof value);
      const Provenance provenance = classify_argument(value, tensor_map);
      tensors[offset / 4] = provenance.tensor;
      words[offset / 4] = provenance.kind != Provenance::Kind::unrelated;
    }
  }

  const MappedTensor* get_tensor(Origin origin) const {
    return origin >= kFirstPointer ? tensors[origin - kFirstPointer] : nullptr;
  }

  std::vector<const MappedTensor*> tensors;
  std::vector<bool> words;
};

}  // namespace

struct AddressAnalysis {
  explicit AddressAnalysis(const Program& analysed_program)
      : program(analysed_program), effects(program.statements.size()) {
    for (const auto& [index, statement] : std::views::enumerate(program.statements))
      add_effect(statement, effects[index - statement.is_issued_with_previous]);
  }

  int get_spill_slot(const Operand& vector_register, const Operand& lane) {
    return spill_slots.try_emplace({vector_register.first_register, lane.integer}, count_slots())
        .first->second;
  }
  int count_slots() const { return kRegisterCount + static_cast<int>(spill_slots.size()); }

  void add_memory_effect(const Statement& statement, const MemoryOperation& operation,
                         AddressEffect& effect) {
    using Unit = MemoryOperation::Unit;
    if (operation.unit != Unit::shared && operation.unit != Unit::scratch) {
      const bool has_scalar_base = operation.scalar_address != nullptr;
      effect.base = make_term(has_scalar_base ? operation.scalar_address : operation.vector_address);
      if (has_scalar_base) effect.offset = make_term(operation.vector_address);
    }
    const AddressTerm offset = make_term(operation.scalar_offset);
    const bool may_load_argument =
        operation.unit == Unit::scalar && offset.slot < 0 && statement.find_option("offset") == nullptr;
    for (int word = 0; operation.destination != nullptr && word < operation.destination->register_count;
         ++word) {
      AddressStep& step = effect.steps.emplace_back(operation.destination->get_register_id(word));
      if (!may_load_argument) continue;
      step.arithmetic = AddressArithmetic::load_argument;
      step.terms = {make_term(operation.scalar_address),
                    AddressTerm{.constant = offset.constant + int64_t{4} * word}};
    }
  }

  void add_effect(const Statement& statement, AddressEffect& effect) {
    if (const std::optional<MemoryOperation> operation = describe_memory_operation(statement))
      return add_memory_effect(statement, *operation, effect);
    const std::vector<Operand>& operands = statement.operands;
    const std::string_view mnemonic = statement.mnemonic;
    for (const Operand& destination : operands | std::views::take(statement.destination_count)) {
      for (int word = 0; word < destination.register_count; ++word)
        effect.steps.push_back({destination.get_register_id(word)});
    }
    if (statement.destination_count == 0 || !operands[0].is_register()) return;
    const AddressTerm destination = make_term(operands.data());
    const auto sources = std::span(operands).subspan(statement.destination_count);
    const bool has_constant_lane = sources.size() == 2 && sources[1].is_constant();
    if (mnemonic == "v_writelane_b32" && has_constant_lane) {
      effect.steps.push_back(
          {get_spill_slot(operands[0], sources[1]), AddressArithmetic::copy, {make_term(sources.data())}});
    } else if (mnemonic == "v_readlane_b32" && has_constant_lane) {
      effect.steps.push_back(
          {destination.slot, AddressArithmetic::copy, {AddressTerm{get_spill_slot(sources[0], sources[1])}}});
    } else if (mnemonic == "v_pk_mov_b32" && sources.size() == 2) {
      // It copies a pair of registers with op_sel:[0,1].
      const Modifier* selection = statement.find_option("op_sel");
      if (selection == nullptr || selection->value.starts_with("[0"))
        effect.steps.push_back({destination.slot, AddressArithmetic::copy, {make_term(sources.data())}});
    } else if (const auto form = find_arithmetic_form(mnemonic);
               form && statement.encoding == Statement::Encoding::plain) {
      AddressStep step{
          destination.slot, form->arithmetic, {}, destination.high_slot, mnemonic.ends_with("i64_i32")};
      for (auto [term, index] : std::views::zip(step.terms, form->source_indices)) {
        if (index >= 0 && index < std::ssize(sources)) term = make_term(&sources[index]);
      }
      if (step.arithmetic != AddressArithmetic::sign_extension || step.terms[1].constant == 31)
        effect.steps.push_back(step);
    }
  }

  std::vector<Origin> make_initial_origins(const std::vector<bool>& pointer_words) const {
    std::vector<Origin> origins(count_slots(), kNull);
    std::fill_n(origins.begin(), kScalarRegisterCount + 1, kUnrelated);
    if (program.argument_pointer_register) origins[*program.argument_pointer_register] = kArgumentAddress;
    for (const auto& [slot, offset] : program.preloaded_offsets)
      origins[slot] = get_argument_origin(offset, pointer_words);
    return origins;
  }

  // By statement.
  std::vector<Origin> find_base_origins(const std::vector<bool>& pointer_words) const {
    std::vector<Origin> base_origins(effects.size(), kNull);
    std::vector<Origin> results;
    program.control_flow.propagate_states(
        make_initial_origins(pointer_words),
        [&](std::vector<Origin>& state, size_t index) {
          const auto read_term = [&](const AddressTerm& term) {
            return term.slot >= 0 ? state[term.slot] : get_constant_origin(term);
          };
          const AddressEffect& effect = effects[index];
          if (effect.base) base_origins[index] = read_term(*effect.base);
          results.clear();
          for (const AddressStep& step : effect.steps) {
            const auto& [first, second, third] = step.terms;
            results.push_back(
                compute_origin(step, {read_term(first), read_term(second), read_term(third)}, pointer_words));
          }
          for (const auto& [step, result] : std::views::zip(effect.steps, results)) state[step.slot] = result;
        },
        [](std::vector<Origin>& state, const std::vector<Origin>& other) {
          bool has_changed = false;
          for (size_t slot = 0; slot < state.size(); ++slot) {
            const Origin joined = join_origins(state[slot], other[slot]);
            has_changed |= std::exchange(state[slot], joined) != joined;
          }
          return has_changed;
        });
    return base_origins;
  }

  const Program& program;
  std::vector<AddressEffect> effects;  // By statement.
  std::map<std::pair<int, int64_t>, int> spill_slots;
  std::map<std::vector<bool>, std::vector<Origin>> cached_origins;  // By LaunchPointers::words.
};

namespace {

class LaneTracker final : public AddressTracker {
 public:
  LaneTracker(const AddressAnalysis& analysis, size_t warp_count)
      : analysis_(analysis), program_(analysis.program), waves_(warp_count) {}

  void reset_rows() override {
    for (WaveState& wave : waves_) wave.slots.clear();
  }

  // A statement is tracked at the first of its instructions that executes.
  void track_instruction(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) override {
    WaveState& wave = waves_[warp.index];
    const Instruction* previous = std::exchange(wave.previous_instruction, &instruction);
    if (instruction.statement == &program_.prologue) return;
    if (previous->ordinal == instruction.ordinal && previous->index < instruction.index) return;
    if (!pointers_)
      pointers_.emplace(warp.executor.kernel.arguments,
                        warp.executor.context.get_launch().memory.get_tensors());
    if (wave.slots.empty()) {
      for (const Origin origin : analysis_.make_initial_origins(pointers_->words))
        wave.slots.emplace_back(1, Value{origin});
    }
    const auto& statement = static_cast<const Statement&>(*instruction.statement);
    track_statement(warp, &statement - program_.statements.data() - statement.is_issued_with_previous,
                    instruction, pointers_.value());
  }

 private:
  struct Value {
    Origin origin = kNull;
    // `wrapped`: unbounded arithmetic gives `exact_value`. `extended`: it is the high word of such a value,
    // or derives from one.
    enum class Overflow : uint8_t { none, wrapped, extended } overflow = Overflow::none;
    const Instruction* cause = nullptr;
    int64_t exact_value = 0;
  };

  struct WaveState {
    std::vector<std::vector<Value>> slots;  // One value for all lanes, or one for each.
    const Instruction* previous_instruction = nullptr;
  };

  uint32_t read_word(const Warp& warp, int slot, int lane) const {
    if (slot < 0 || slot >= kRegisterCount) return 0;
    const Register row = program_.register_rows[slot][is_vector_slot(slot) ? lane / kLaneCount : 0];
    return row.bits != 0 ? warp.get_row(row)[lane % kLaneCount] : 0;
  }

  Value get_value(const Warp& warp, int slot, int lane) const {
    if (slot < 0) return {};
    const std::vector<Value>& values = waves_[warp.index].slots[slot];
    return values[values.size() == 1 ? 0 : lane];
  }

  // The wrapped value that the high word of `term` was extended from, with the sign or with zeros.
  std::optional<Value> find_extension(const Warp& warp, const AddressTerm& term, int lane) const {
    const Value low = get_value(warp, term.slot, lane);
    const Value high = get_value(warp, term.high_slot, lane);
    if (high.overflow == Value::Overflow::extended) return high;
    if (term.high_slot < 0)
      return low.overflow == Value::Overflow::extended ? std::optional(low) : std::nullopt;
    const bool is_zero_extended = exceeds_word(low) && read_word(warp, term.high_slot, lane) == 0;
    return is_zero_extended ? std::optional(low) : std::nullopt;
  }

  static bool exceeds_word(const Value& value) {
    return value.overflow == Value::Overflow::wrapped && value.exact_value > int64_t{UINT32_MAX};
  }

  // Returns the low word and the high word. Operands count as signed.
  std::array<Value, 2> compute_step(const Warp& warp, AddressStep step, int lane,
                                    const Instruction& instruction, const LaunchPointers& pointers) const {
    using enum AddressArithmetic;
    if (step.arithmetic == select && step.terms[2].slot >= 0) {
      const bool is_set =
          (read_word(warp, step.terms[2].slot + lane / kLaneCount, lane) >> lane % kLaneCount & 1) != 0;
      step = {step.slot, copy, {step.terms[is_set ? 1 : 0]}};
    }
    std::array<Origin, 3> origins{};
    std::array<uint64_t, 3> numbers{};
    std::optional<Value> extension;
    const Instruction* cause = &instruction;
    for (const auto& [index, term] : std::views::enumerate(step.terms)) {
      const Value value = get_value(warp, term.slot, lane);
      const bool is_wrapped = value.overflow == Value::Overflow::wrapped;
      origins[index] = term.slot >= 0 ? value.origin : get_constant_origin(term);
      numbers[index] = is_wrapped ? value.exact_value
                                  : static_cast<int32_t>(term.slot >= 0 ? read_word(warp, term.slot, lane)
                                                                        : term.constant);
      if (is_wrapped) cause = value.cause;
      if (!extension && step.arithmetic != select) extension = find_extension(warp, term, lane);
      if (is_wrapped && (step.arithmetic == sign_extension || (step.extends_signs && index < 2)))
        extension = value;
    }
    const auto [first, second, third] = numbers;
    const auto exact_value = static_cast<int64_t>(std::array<uint64_t, 11>{
        0, first, 0, first + second + third, first - second, first * second + third,
        (first << second % 32) + third, (first + second) << third % 32, first | second | third}
                                                      .at(std::to_underlying(step.arithmetic)));
    std::array<Value, 2> words{Value{compute_origin(step, origins, pointers.words)}, Value{kUnrelated}};
    // Subtracting from an unsigned value of 2^31 or more looks like a signed underflow.
    const bool may_be_unsigned =
        cause == &instruction && exact_value < 0 && (step.arithmetic == add || step.arithmetic == subtract);
    if (words[0].origin <= kUnrelated && !may_be_unsigned && !std::in_range<int32_t>(exact_value))
      words[0] = {kUnrelated, Value::Overflow::wrapped, cause, exact_value};
    if (extension) {
      Value& word = words[step.high_slot >= 0 ? 1 : 0];
      word = {word.origin, Value::Overflow::extended, extension->cause, extension->exact_value};
    }
    return words;
  }

  void check_access(Warp& warp, size_t index, const AddressTerm& base, const AddressTerm& offset,
                    LaneMask lanes, const LaunchPointers& pointers) const {
    Origin origin = kNull;
    for_each_lane(lanes,
                  [&](int lane) { origin = join_origins(origin, get_value(warp, base.slot, lane).origin); });
    const auto instructions = std::span(program_.instructions)
                                  .first(program_.first_instructions[index + 1])
                                  .subspan(program_.first_instructions[index]);
    for (const Instruction& instruction : instructions)
      warp.executor.origins[instruction.index] = pointers.get_tensor(origin);
    if (!warp.executor.kernel.is_checked) return;
    for_each_lane(lanes, [&](int lane) {
      std::optional<Value> wrapped = find_extension(warp, base, lane);
      if (const Value value = get_value(warp, offset.slot, lane); exceeds_word(value)) wrapped = value;
      if (!wrapped) return;
      Instruction access = instructions.back();
      access.first_lane = lane / kLaneCount * kLaneCount;
      const Address address =
          (Address{read_word(warp, base.high_slot, lane)} << 32 | read_word(warp, base.slot, lane)) +
          read_word(warp, offset.slot, lane);
      warp.report_index_overflow(access, WarpMask{1} << lane % kLaneCount, *wrapped->cause,
                                 wrapped->exact_value, address);
    });
  }

  void track_statement(Warp& warp, size_t index, const Instruction& instruction,
                       const LaunchPointers& pointers) {
    const AddressEffect& effect = analysis_.effects[index];
    const LaneMask active_lanes =
        read_word(warp, kExec, 0) |
        (program_.half_count == 2 ? LaneMask{read_word(warp, kExec + 1, 0)} << 32 : 0);
    const LaneMask scalar_lane = active_lanes != 0 ? active_lanes & -active_lanes : 1;
    if (effect.base) {
      const bool is_scalar = program_.statements[index].mnemonic.starts_with("s_");
      check_access(warp, index, *effect.base, effect.offset, is_scalar ? scalar_lane : active_lanes,
                   pointers);
    }
    writes_.clear();
    for (const AddressStep& step : effect.steps) {
      for_each_lane(is_vector_slot(step.slot) ? active_lanes : scalar_lane, [&](int lane) {
        if (step.arithmetic == AddressArithmetic::other)
          return writes_.push_back({step.slot, lane, {kUnrelated}});
        const auto [low, high] = compute_step(warp, step, lane, instruction, pointers);
        writes_.push_back({step.slot, lane, low});
        if (step.high_slot >= 0) writes_.push_back({step.high_slot, lane, high});
      });
    }
    for (const auto& [slot, lane, value] : writes_) {
      std::vector<Value>& values = waves_[warp.index].slots[slot];
      if (is_vector_slot(slot) && values.size() == 1) values.assign(kMaxWaveSize, Value(values[0]));
      values[is_vector_slot(slot) ? lane : 0] = value;
    }
  }

  struct Write {
    int slot;
    int lane;
    Value value;
  };

  const AddressAnalysis& analysis_;
  const Program& program_;
  std::optional<LaunchPointers> pointers_;
  std::vector<WaveState> waves_;
  std::vector<Write> writes_;
};

}  // namespace

AddressAnalysis& Program::get_address_analysis() const {
  if (!address_analysis_) address_analysis_ = std::make_shared<AddressAnalysis>(*this);
  return *address_analysis_;
}

std::vector<const MappedTensor*> Program::find_origins(std::span<const std::byte> arguments,
                                                       const TensorMap& tensors) const {
  const LaunchPointers pointers(arguments, tensors);
  const std::scoped_lock lock(analysis_mutex_);
  AddressAnalysis& analysis = get_address_analysis();
  std::vector<Origin>& base_origins = analysis.cached_origins[pointers.words];
  if (base_origins.empty()) base_origins = analysis.find_base_origins(pointers.words);
  std::vector<const MappedTensor*> origins(instructions.size());
  for (const auto [index, origin] : std::views::enumerate(base_origins)) {
    std::fill(origins.begin() + first_instructions[index], origins.begin() + first_instructions[index + 1],
              pointers.get_tensor(origin));
  }
  return origins;
}

std::unique_ptr<AddressTracker> Program::create_address_tracker(size_t warp_count) const {
  const std::scoped_lock lock(analysis_mutex_);
  return std::make_unique<LaneTracker>(get_address_analysis(), warp_count);
}

}  // namespace lanecheck::emulator::amdgcn
