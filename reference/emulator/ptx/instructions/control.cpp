// Branches, calls, and instructions that only affect timing on a GPU.
#include <ranges>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

bool decode_branch(Decoder& decoder) {
  decoder.take_modifier("uni");
  decoder.get_builder().emit_branch(decoder, decoder.get_operand(0));
  return true;
}

// A chain of tests, and a trap for an index past the last target.
bool decode_indexed_branch(Decoder& decoder) {
  decoder.take_modifier("uni");
  decoder.require_supported(decoder.take_modifier("idx") && !decoder.get_statement().guard);
  ProgramBuilder& builder = decoder.get_builder();
  const Register index = decoder.decode_source(0, get_untyped(32));
  const Register is_selected = decoder.allocate_temporary(1);
  for (const auto& [value, label] :
       std::views::enumerate(builder.get_branch_targets(decoder, decoder.get_operand(1)))) {
    decoder.emit_instruction(execute_test_equal, {is_selected}, {index}, value);
    builder.emit_branch(decoder, label, is_selected);
  }
  decoder.emit_instruction(execute_trap, {}, {}).changes_control_flow = true;
  return true;
}

bool decode_exit(Decoder& decoder) {
  decoder.take_modifier("uni");
  if (decoder.get_statement().mnemonic == "ret" && !decoder.get_builder().is_in_kernel()) {
    decoder.get_builder().emit_return();
  } else {
    decoder.emit_instruction(execute_exit, {}, {}).changes_control_flow = true;
  }
  return true;
}

bool decode_call(Decoder& decoder) {
  decoder.take_modifier("uni");
  size_t index = 0;
  const auto take_list = [&]() -> std::span<const Operand> {
    if (index == decoder.count_operands() || decoder.get_operand(index).kind != Operand::Kind::list)
      return {};
    return decoder.get_operand(index++).elements;
  };
  const std::span<const Operand> results = take_list();
  const Operand& callee = decoder.get_operand(index++);
  const std::span<const Operand> arguments = take_list();
  decoder.require_supported(callee.symbol == Operand::kNoSymbol, "indirect calls are not supported");
  if (!decoder.get_builder().inline_call(decoder, callee.name, results, arguments) &&
      !decode_system_call(decoder, callee.name, results, arguments))
    decoder.reject_statement(fmt::format("the module does not define {}", callee.name));
  return true;
}

bool decode_trap(Decoder& decoder) {
  decoder.emit_instruction(execute_trap, {}, {}).changes_control_flow = true;
  return true;
}

bool decode_sleep(Decoder& decoder) {
  decoder.decode_source(0, decoder.take_type());
  decoder.emit_instruction(execute_yield, {}, {}).changes_control_flow = true;
  return true;
}

// Launches run one after another, there is no cache, and registers are not limited.
bool decode_hint(Decoder& decoder) {
  while (decoder.take_prefixed("")) {
  }
  if (decoder.count_operands() > 0) decoder.get_operand(decoder.count_operands() - 1);
  if (decoder.get_statement().mnemonic == "createpolicy")
    decoder.emit_instruction(execute_copy, {decoder.decode_destination(0, get_untyped(64))},
                             {decoder.make_constant(0, 64)});
  return true;
}

}  // namespace

void add_control_opcodes(OpcodeTable& table) {
  table.insert({{"bra", decode_branch},
                {"brx", decode_indexed_branch},
                {"ret", decode_exit},
                {"exit", decode_exit},
                {"call", decode_call},
                {"trap", decode_trap},
                {"brkpt", decode_trap},
                {"nanosleep", decode_sleep}});
  for (const char* hint :
       {"griddepcontrol", "setmaxnreg", "prefetch", "prefetchu", "applypriority", "createpolicy", "pmevent"})
    table.emplace(hint, decode_hint);
}

void add_machine_opcodes(OpcodeTable& table) {
  add_atomic_opcodes(table);
  add_barrier_opcodes(table);
  add_collective_opcodes(table);
  add_control_opcodes(table);
  add_mbarrier_opcodes(table);
  add_memory_opcodes(table);
}

}  // namespace lanecheck::emulator::ptx
