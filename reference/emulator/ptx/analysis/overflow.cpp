#include "reference/emulator/ptx/analysis/overflow.h"

#include <algorithm>
#include <ranges>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {

OverflowTracker::OverflowTracker(const Program& program, size_t warp_count)
    : program_(program),
      row_count_(program.register_bytes / sizeof(Row<uint32_t>)),
      rows_(row_count_ * warp_count) {
  // Only the instructions that can contribute to an address are followed.
  std::vector<bool> reaches_address(row_count_);
  const auto get_flag = [&](Register row) { return reaches_address[row.offset / sizeof(Row<uint32_t>)]; };
  for (const InstructionInfo& info : program.instruction_infos) {
    if (info.global_base) get_flag(*info.global_base) = true;
  }
  operations_.resize(program.instructions.size());
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (const Instruction& instruction : program.instructions | std::views::reverse) {
      Operation& operation = operations_[instruction.index];
      if (operation != Operation::other || instruction.destinations.size() != 1 ||
          !get_flag(instruction.destinations[0]))
        continue;
      operation = classify_instruction(instruction);
      if (operation == Operation::other) continue;
      for (const Register source : instruction.sources) get_flag(source) = true;
      has_changed = true;
    }
  }
}

OverflowTracker::Operation OverflowTracker::classify_instruction(const Instruction& instruction) {
  struct Form {
    std::string_view mnemonic;
    size_t source_count;
    Operation operation;
  };
  using enum Operation;
  constexpr auto kForms = std::to_array<Form>({{"mov", 1, copy},
                                               {"cvt", 1, copy},
                                               {"cvta", 1, copy},
                                               {"selp", 3, select},
                                               {"add", 2, add},
                                               {"sub", 2, subtract},
                                               {"mul", 2, multiply},
                                               {"mad", 3, multiply_add},
                                               {"shl", 2, shift_left},
                                               {"or", 2, bit_or},
                                               {"and", 2, bit_and}});
  if (instruction.execute == execute_copy) return copy;
  const Opcode& statement = *instruction.statement;
  for (const std::string& modifier : statement.modifiers) {
    const std::optional<Type> type = find_type(modifier);
    if (type ? type->is_float() || type->bits < 32 : modifier == "hi" || modifier == "sat") return other;
  }
  const auto form = std::ranges::find(kForms, statement.mnemonic, &Form::mnemonic);
  return form != kForms.end() && form->source_count == instruction.sources.size() ? form->operation : other;
}

void OverflowTracker::reset_rows() {
  for (WrappedRow& row : rows_) row.lanes = 0;
}

OverflowTracker::WrappedRow& OverflowTracker::get_wrapped_row(const Warp& warp, Register row) {
  return rows_[warp.index * row_count_ + row.offset / sizeof(Row<uint32_t>)];
}

// Operands count as signed. An unsigned result that fits is cleared when it is extended.
std::optional<OverflowTracker::WrappedValue> OverflowTracker::compute_narrow(const Warp& warp,
                                                                             const Instruction& instruction,
                                                                             int lane) {
  const Instruction* cause = &instruction;
  std::array<uint64_t, 3> values{};
  for (auto [source, value] : std::views::zip(instruction.sources, values)) {
    value = static_cast<int32_t>(warp.read_lane(source, lane));
    const WrappedRow& row = get_wrapped_row(warp, source);
    if (source.bits == 64 || !is_lane_in_mask(row.lanes, lane)) continue;
    cause = (*row.values)[lane].cause;
    value = (*row.values)[lane].exact_value;
  }
  const auto [first, second, third] = values;
  const auto exact_value = static_cast<int64_t>(
      std::array{first, first, third != 0 ? first : second, first + second, first - second, first * second,
                 first * second + third, second < 32 ? first << second : 0, first | second, first & second}
          .at(std::to_underlying(operations_[instruction.index])));
  // Subtracting from an unsigned value of 2^31 or more looks like a signed underflow.
  const Operation operation = operations_[instruction.index];
  if (cause == &instruction && exact_value < 0 &&
      (operation == Operation::add || operation == Operation::subtract))
    return std::nullopt;
  return std::in_range<int32_t>(exact_value) ? std::nullopt : std::optional(WrappedValue{cause, exact_value});
}

std::optional<OverflowTracker::WrappedValue> OverflowTracker::compute_wide(const Warp& warp,
                                                                           const Instruction& instruction,
                                                                           int lane) {
  std::span<const Register> sources = instruction.sources;
  if (operations_[instruction.index] == Operation::select)
    sources = sources.subspan(1 - warp.read_lane(sources[2], lane) % 2, 1);
  for (const Register source : sources) {
    const WrappedRow& row = get_wrapped_row(warp, source);
    if (!is_lane_in_mask(row.lanes, lane)) continue;
    const WrappedValue wrapped = (*row.values)[lane];
    const bool is_extension_exact = source.bits != 64 && !instruction.statement->has_modifier("s32") &&
                                    std::in_range<uint32_t>(wrapped.exact_value);
    if (!is_extension_exact) return wrapped;
  }
  return std::nullopt;
}

void OverflowTracker::check_address(Warp& warp, const Instruction& instruction, Register base,
                                    WarpMask lanes) {
  const WrappedRow& row = get_wrapped_row(warp, base);
  lanes &= row.lanes;
  // cp.async masks a lane by its size operand, or by a predicate in its place.
  if (instruction.statement->mnemonic == "cp" && !instruction.statement->has_modifier("bulk")) {
    const Register size = instruction.sources.back();
    for_each_lane(lanes, [&](int lane) {
      if ((warp.read_lane(size, lane) == 0) != (size.bits == 1)) lanes &= ~(WarpMask{1} << lane);
    });
  }
  if (lanes == 0) return;
  const WrappedValue wrapped = (*row.values)[find_first_lane(lanes)];
  warp.report_index_overflow(instruction, lanes, *wrapped.cause, wrapped.exact_value,
                             warp.read_lane(base, find_first_lane(lanes)));
}

void OverflowTracker::track_instruction(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (const std::optional<Register>& base = program_.instruction_infos[instruction.index].global_base)
    check_address(warp, instruction, *base, lanes);
  const bool is_followed = operations_[instruction.index] != Operation::other;
  for (const Register destination : instruction.destinations) {
    WrappedRow& row = get_wrapped_row(warp, destination);
    WarpMask wrapped_lanes = 0;
    for_each_lane(is_followed ? lanes : 0, [&](int lane) {
      const auto wrapped = destination.bits == 64 ? compute_wide(warp, instruction, lane)
                                                  : compute_narrow(warp, instruction, lane);
      if (!wrapped) return;
      if (!row.values) row.values = std::make_unique<Row<WrappedValue>>();
      (*row.values)[lane] = *wrapped;
      wrapped_lanes |= WarpMask{1} << lane;
    });
    row.lanes = (row.lanes & ~lanes) | wrapped_lanes;
  }
}

std::unique_ptr<AddressTracker> Program::create_address_tracker(size_t warp_count) const {
  return std::make_unique<OverflowTracker>(*this, warp_count);
}

}  // namespace lanecheck::emulator::ptx
