// Branches, barriers, the MODE register, and instructions that only affect timing or caches on a GPU.
#include "reference/emulator/amdgcn/analysis/float_modes.h"
#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"
#include "reference/emulator/engine/barriers.h"
#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::amdgcn {
namespace {

Instruction& emit_branch(Decoder& decoder) {
  ProgramBuilder& builder = decoder.get_builder();
  const std::optional<size_t> target =
      builder.get_program().control_flow.get_target(decoder.get_statement_index());
  if (!target) decoder.reject_statement("its target is not a known instruction of the kernel");
  return builder.append_branch(*target);
}

void decode_conditional_branch(Decoder& decoder) {
  ProgramBuilder& builder = decoder.get_builder();
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  Register condition = builder.get_scc_row();
  if (!mnemonic.contains("scc")) {
    const int first_id = mnemonic.contains("vcc") ? kVcc : kExec;
    condition = decoder.emit_temporary(
        vectorise([](uint32_t low, uint32_t high) { return (low | high) != 0 ? kFullMask : 0; }),
        {builder.get_register_row(first_id),
         builder.get_register_row(first_id + decoder.count_halves() - 1)});
  }
  Instruction& branch = emit_branch(decoder);
  branch.guard = condition;
  branch.guard_inversion = mnemonic.ends_with("nz") || mnemonic.ends_with('1') ? 0 : kFullMask;
}

void take_all_options(Decoder& decoder) {
  for (const Modifier& option : decoder.get_statement().options) decoder.take_flag(option.name);
}

OpcodeEntry make_control_entry(Handler handler) {
  return {
      [handler](Decoder& decoder) { decoder.emit_instruction(handler, {}, {}).changes_control_flow = true; },
      Scope::scalar};
}

void decode_barrier(Decoder& decoder) {
  decoder
      .emit_instruction(execute_barrier, {}, {decoder.make_constant(0), decoder.make_constant(0)}, {},
                        std::to_underlying(BarrierMode::sync))
      .changes_control_flow = true;
}

// gfx12 splits the barrier, and its waves meet at the second part.
void decode_split_barrier(Decoder& decoder) {
  decoder.require_supported(static_cast<int16_t>(decoder.get_operand(0).integer) == -1,
                            "only the block's barrier is implemented");
  if (decoder.get_statement().mnemonic == "s_barrier_wait") decode_barrier(decoder);
}

void decode_mode_write(Decoder& decoder) {
  const std::optional<ModeUpdate> update = find_mode_update(decoder.get_statement());
  if (!update) decoder.reject_statement("only MODE can be written");
  const Register mode = decoder.get_builder().get_mode_row();
  decoder.emit_instruction(
      vectorise([](uint32_t value, uint32_t mask, uint32_t bits) { return (value & ~mask) | bits; }), {mode},
      {mode, decoder.make_constant(update->mask), decoder.make_constant(update->bits)});
}

void decode_mode_read(Decoder& decoder) {
  const HardwareField field = decode_hardware_field(decoder.get_statement());
  decoder.require_supported(field.register_id == kModeRegisterId, "only MODE can be read");
  decoder.emit_move(decoder.decode_raw_destination(0),
                    decoder.make_constant((decoder.get_builder().read_mode() & field.mask) >> field.shift));
}

void decode_program_counter(Decoder& decoder) {
  const Address next_address = decoder.get_builder().get_load_address() + decoder.get_statement().address + 4;
  decoder.emit_move(decoder.decode_raw_destination(0, 0), decoder.make_constant(next_address));
  decoder.emit_move(decoder.decode_raw_destination(0, 1), decoder.make_constant(next_address >> 32));
}

void decode_clock(Decoder& decoder) {
  decoder.get_builder().get_program().info.depends_on_schedule = true;
  emit_split(decoder, decoder.get_destination(0), decoder.emit_temporary(execute_read_clock, {}, {}, 0, 64));
}

}  // namespace

void execute_missing_end(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  warp.report_violation(instruction, FindingKind::invalid_operand, 1,
                        "the wave runs past the kernel's last instruction, with no s_endpgm");
  warp.executor.stop_launch();
}

bool is_store_wait(const Statement& statement) {
  if (statement.mnemonic == "s_wait_storecnt_dscnt") return statement.immediate_field >> 8 == 0;
  return (statement.mnemonic == "s_waitcnt_vscnt" || statement.mnemonic == "s_wait_storecnt") &&
         statement.immediate_field == 0;
}

void add_control_opcodes(OpcodeTable& table) {
  const auto add_opcodes = [&](const std::function<void(Decoder&)>& decode,
                               std::initializer_list<const char*> mnemonics) {
    for (const char* mnemonic : mnemonics) table[mnemonic] = {decode, Scope::scalar};
  };
  add_opcodes(emit_branch, {"s_branch", "s_setpc_b64"});
  add_opcodes(decode_conditional_branch, {"s_cbranch_scc0", "s_cbranch_scc1", "s_cbranch_vccz",
                                          "s_cbranch_vccnz", "s_cbranch_execz", "s_cbranch_execnz"});
  add_opcodes(decode_barrier, {"s_barrier"});
  add_opcodes(decode_split_barrier, {"s_barrier_signal", "s_barrier_wait"});
  add_opcodes(decode_mode_write, {"s_setreg_imm32_b32", "s_round_mode", "s_denorm_mode"});
  add_opcodes(decode_mode_read, {"s_getreg_b32"});
  add_opcodes(decode_program_counter, {"s_getpc_b64"});
  add_opcodes(decode_clock, {"s_memtime", "s_memrealtime"});
  add_opcodes(
      [](Decoder& decoder) { decoder.reject_statement("calls are not supported; inline the function"); },
      {"s_swappc_b64", "s_call_b64"});
  add_opcodes(
      [](Decoder& decoder) {
        decoder.require_supported(decoder.get_operand(0).name == "sendmsg(MSG_DEALLOC_VGPRS)");
      },
      {"s_sendmsg"});
  add_opcodes(
      [](Decoder& decoder) {
        take_all_options(decoder);
        decoder.emit_instruction(execute_fence, {}, {}, {}, std::to_underlying(FenceScope::device));
      },
      {"buffer_wbl2", "global_wb"});
  // A load completes at once. WaitChecker reports a missing wait.
  add_opcodes(take_all_options, {"s_nop",
                                 "v_nop",
                                 "s_delay_alu",
                                 "s_clause",
                                 "s_setprio",
                                 "s_inst_prefetch",
                                 "s_set_inst_prefetch_distance",
                                 "s_prefetch_inst",
                                 "s_prefetch_inst_pc_rel",
                                 "s_prefetch_data",
                                 "s_icache_inv",
                                 "s_dcache_inv",
                                 "s_wakeup",
                                 "buffer_inv",
                                 "buffer_gl0_inv",
                                 "buffer_gl1_inv",
                                 "global_inv",
                                 "s_waitcnt",
                                 "s_waitcnt_depctr",
                                 "s_waitcnt_vscnt",
                                 "s_waitcnt_vmcnt",
                                 "s_waitcnt_lgkmcnt",
                                 "s_waitcnt_expcnt",
                                 "s_wait_alu",
                                 "s_wait_idle",
                                 "s_wait_loadcnt",
                                 "s_wait_storecnt",
                                 "s_wait_dscnt",
                                 "s_wait_kmcnt",
                                 "s_wait_expcnt",
                                 "s_wait_samplecnt",
                                 "s_wait_bvhcnt",
                                 "s_wait_loadcnt_dscnt",
                                 "s_wait_storecnt_dscnt"});
  table["s_endpgm"] = make_control_entry(execute_exit);
  table["s_trap"] = make_control_entry(execute_trap);
  table["s_sleep"] = make_control_entry(execute_yield);
}

void add_machine_opcodes(OpcodeTable& table) {
  add_control_opcodes(table);
  add_cross_lane_opcodes(table);
  add_scalar_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
