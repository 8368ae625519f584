#include "reference/emulator/amdgcn/decoding/program_builder.h"

#include <algorithm>
#include <ranges>

#include "reference/emulator/amdgcn/analysis/float_modes.h"
#include "reference/emulator/amdgcn/analysis/wait_counters.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"
#include "reference/error.h"

namespace lanecheck::emulator::amdgcn {
namespace {

constexpr uint64_t kMaxPrivateBytes = 256 << 10;

const OpcodeEntry* find_opcode(std::string_view mnemonic) {
  static const OpcodeTable table = [] {
    OpcodeTable opcodes;
    add_vector_opcodes(opcodes);
    add_matrix_opcodes(opcodes);
    add_machine_opcodes(opcodes);
    return opcodes;
  }();
  const auto entry = table.find(mnemonic);
  return entry != table.end() ? &entry->second : nullptr;
}

std::optional<OpcodeEntry> select_opcode_entry(const Statement& statement) {
  const std::string& mnemonic = statement.mnemonic;
  if (const OpcodeEntry* entry = find_opcode(mnemonic)) return *entry;
  if (describe_memory_operation(statement)) return OpcodeEntry{decode_memory_operation, Scope::wave};
  const bool is_scalar_float =
      mnemonic.starts_with("s_") && (mnemonic.contains("_f32") || mnemonic.contains("_f16"));
  const OpcodeEntry* entry = mnemonic.starts_with("v_cmpx_") ? find_opcode("v_cmp_" + mnemonic.substr(7))
                             : mnemonic.starts_with("v_s_")  ? find_opcode("v_" + mnemonic.substr(4))
                             : is_scalar_float               ? find_opcode("v" + mnemonic.substr(1))
                                                             : nullptr;
  if (entry == nullptr) return std::nullopt;
  return OpcodeEntry{entry->decode, mnemonic.starts_with("v_cmpx_") ? Scope::half : Scope::scalar};
}

}  // namespace

ProgramBuilder::ProgramBuilder(Program& program, const CodeObject& code_object,
                               const KernelDeclaration& kernel, const Target& target)
    : program_(program), code_object_(code_object), kernel_(kernel), target_(target) {}

void ProgramBuilder::describe_kernel() {
  constexpr uint16_t kHasWave32 = 1 << 10;
  constexpr uint16_t kHasDynamicStack = 1 << 11;
  const KernelDescriptor& descriptor = kernel_.descriptor;
  require(((descriptor.properties & kHasWave32) != 0) == (target_.wave_size == 32),
          "the emulator runs {} only with waves of {} lanes, which kernel {} is not compiled for",
          target_.name, target_.wave_size, kernel_.name);
  require((descriptor.properties & kHasDynamicStack) == 0,
          "the emulator does not support the dynamic stack of kernel {}", kernel_.name);
  require(descriptor.private_bytes <= kMaxPrivateBytes,
          "kernel {} needs more than {} bytes of scratch memory", kernel_.name, kMaxPrivateBytes);
  require(std::cmp_less_equal(descriptor.shared_bytes, target_.shared_memory_bytes),
          "kernel {} has {} bytes of static shared memory; the limit on {} is {}", kernel_.name,
          descriptor.shared_bytes, target_.name, target_.shared_memory_bytes);
  program_.name = kernel_.name;
  program_.half_count = target_.wave_size / kLaneCount;
  program_.has_uniform_control_flow = program_.has_speculative_origins = true;
  program_.required_block_threads = kernel_.required_block_threads;
  program_.local_bytes = descriptor.private_bytes;
  program_.dynamic_shared_offset = descriptor.shared_bytes;
  if (descriptor.shared_bytes != 0)
    program_.static_shared_arrays.push_back({{0, descriptor.shared_bytes}, "static shared memory", false});
  // The compiler may widen a load of the last arguments.
  program_.dispatch_packet_offset = kernel_.argument_bytes / 64 * 64 + 128;

  KernelInfo& info = program_.info;
  info.parameters = kernel_.parameters;
  for (const Parameter& parameter : info.parameters)
    info.parameter_bytes = std::max(info.parameter_bytes, parameter.offset + parameter.bytes);
  info.static_shared_bytes = descriptor.shared_bytes;
  info.max_block_threads = kernel_.max_block_threads;
  info.register_count = kernel_.register_count;
  info.evidence = Evidence::published;
}

void ProgramBuilder::build_program() {
  describe_kernel();
  const std::span<const Statement> statements = program_.statements;
  // The first 256 bytes load the arguments for firmware that cannot preload them.
  const uint64_t entry_address = kernel_.code.begin + (kernel_.descriptor.argument_preload != 0 ? 256 : 0);
  const std::optional<size_t> entry = find_statement(statements, entry_address);
  if (!entry)
    throw_invalid_input("kernel {} has no instruction at its entry, {:#x}", kernel_.name, entry_address);
  program_.control_flow = ControlFlow(statements, *entry);
  locations_ = code_object_.locate_statements(statements);
  for (const Statement& statement : statements) {
    if (statement.mnemonic == "v_writelane_b32")
      spill_registers_.insert(statement.operands.at(0).first_register);
    waits_for_stores_ = waits_for_stores_ || is_store_wait(statement);
  }
  const auto modes = find_possible_modes(statements, program_.control_flow, get_initial_mode());

  location_index_ = program_.add_location(locations_[*entry]);
  initialize_registers();
  std::optional<WaitChecker> wait_checker;
  if (may_access_pending_load(statements, program_.control_flow, target_)) wait_checker.emplace(*this);
  if (*entry != 0) append_branch(*entry);
  flush_instructions();

  for (size_t index = 0; index < statements.size(); ++index) {
    program_.first_instructions.push_back(program_.instructions.size());
    if (modes[index].empty() || statements[index].is_issued_with_previous) continue;
    const bool is_dual = index + 1 < statements.size() && statements[index + 1].is_issued_with_previous;
    const std::span<const Statement> issued_statements = statements.subspan(index, is_dual ? 2 : 1);
    location_index_ = program_.add_location(locations_[index]);
    ordinal_ = program_.instructions.back().ordinal + 1;
    writes_global_memory_ = false;
    if (wait_checker) {
      for (const Statement& statement : issued_statements) {
        opcode_ = &statement;
        wait_checker->emit_check(*this, statement);
      }
      flush_instructions();
    }
    lower_for_modes(issued_statements, modes[index]);
  }
  program_.first_instructions.push_back(program_.instructions.size());

  opcode_ = &statements.back();
  append_instruction(execute_missing_end, {}, {}).changes_control_flow = true;
  flush_instructions();
  for (const uint32_t branch : branches_) {
    uint64_t& target = program_.instructions[branch].immediate;
    target = program_.first_instructions[target];
  }
  program_.finish_program();
}

void ProgramBuilder::lower_statement(const Statement& statement) {
  opcode_ = &statement;
  Decoder decoder(*this, statement);
  const std::optional<OpcodeEntry> entry = select_opcode_entry(statement);
  if (!entry) decoder.reject_statement(statement.mnemonic == ".long" ? "llvm-objdump cannot decode it" : "");
  if (statement.encoding == Statement::Encoding::dpp) decode_dpp(decoder);
  if (entry->scope == Scope::scalar) decoder.select_scalar_unit();
  for (int half = 0; half < (entry->scope == Scope::half ? program_.half_count : 1); ++half) {
    decoder.select_half(half);
    entry->decode(decoder);
    decoder.flush_destinations();
  }
  decoder.finish_statement();
}

// Statements that depend on the mode are lowered for each one, behind a test of the MODE register.
void ProgramBuilder::lower_for_modes(std::span<const Statement> statements, std::span<const uint32_t> modes) {
  for (const uint32_t mode : modes) {
    mode_ = mode;
    is_mode_read_ = false;
    for (const Statement& statement : statements) lower_statement(statement);
    preserve_overwritten_sources();
    if (!is_mode_read_ || modes.size() == 1) return flush_instructions();

    const size_t end_index = program_.instructions.size() + pending_instructions_.size() + 2;
    const Register is_selected = allocate_temporary(1);
    append_instruction(execute_test_equal, {is_selected}, {mode_row_}).immediate = mode;
    Instruction& skip = append_instruction(execute_branch, {}, {});
    skip.immediate = end_index;
    skip.guard = is_selected;
    skip.guard_inversion = kFullMask;
    skip.changes_control_flow = true;
    std::ranges::rotate(pending_instructions_, pending_instructions_.end() - 2);
    flush_instructions();
  }
}

// Redirects each read of a register that an earlier instruction of the statement writes to a copy of it.
void ProgramBuilder::preserve_overwritten_sources() {
  std::set<uint32_t> written_offsets;
  std::map<uint32_t, Register> copies;
  const auto redirect_read = [&](Register& row) {
    if (row.bits == 0 || !written_offsets.contains(row.offset)) return false;
    const auto [entry, is_new] = copies.try_emplace(row.offset);
    if (is_new) entry->second = allocate_temporary(static_cast<int>(row.bits));
    row = entry->second;
    return true;
  };
  for (Instruction& instruction : pending_instructions_) {
    std::vector<Register> sources(std::from_range, instruction.sources);
    if (std::ranges::count_if(sources, redirect_read) > 0)
      instruction.sources = program_.store_operands(sources);
    redirect_read(instruction.guard);
    for (const Register destination : instruction.destinations) {
      if (!temporary_offsets_.contains(destination.offset)) written_offsets.insert(destination.offset);
    }
  }
  for (const auto& [offset, copy] : copies)
    append_instruction(execute_copy, {copy}, {{offset, copy.bits}}, make_move_flow());
  std::ranges::rotate(pending_instructions_, pending_instructions_.end() - std::ssize(copies));
}

void ProgramBuilder::flush_instructions() {
  for (Instruction& instruction : pending_instructions_) {
    const bool targets_statement = instruction.execute == nullptr;
    if (targets_statement) {
      instruction.execute = execute_branch;
      branches_.push_back(program_.instructions.size());
    }
    program_.append_instruction(std::move(instruction), {.location_index = location_index_,
                                                         .writes_global_memory = writes_global_memory_});
  }
  pending_instructions_.clear();
  for (TemporaryPool& pool : temporary_pools_) pool.used_count = 0;
}

uint32_t ProgramBuilder::read_mode() {
  is_mode_read_ = true;
  return mode_;
}

Register ProgramBuilder::get_register_row(int id, int half) {
  Register& row = program_.register_rows.at(id).at(id < kScalarRegisterCount ? 0 : half);
  if (row.bits == 0) row = program_.allocate_row(32);
  return row;
}

Register ProgramBuilder::get_special_row(const SpecialRegister& definition, int half) {
  for (const SpecialRow& special : program_.special_rows) {
    if (special.definition == &definition && special.first_lane == half * kLaneCount) return special.row;
  }
  return program_.special_rows.emplace_back(program_.allocate_row(32), &definition, half * kLaneCount).row;
}

Register ProgramBuilder::allocate_temporary(int bits) {
  TemporaryPool& pool = temporary_pools_[bits == 64 ? 1 : 0];
  if (pool.used_count == pool.rows.size())
    temporary_offsets_.insert(pool.rows.emplace_back(program_.allocate_row(bits)).offset);
  return {pool.rows[pool.used_count++].offset, static_cast<uint32_t>(bits)};
}

Instruction& ProgramBuilder::append_instruction(Handler handler, const std::vector<Register>& destinations,
                                                const std::vector<Register>& sources, DataFlow flow) {
  return pending_instructions_.emplace_back(Instruction{.execute = handler,
                                                        .destinations = program_.store_operands(destinations),
                                                        .sources = program_.store_operands(sources),
                                                        .ordinal = ordinal_,
                                                        .statement = opcode_,
                                                        .flow = std::move(flow)});
}

// It has no handler until flush_instructions records it for linking.
Instruction& ProgramBuilder::append_branch(size_t target_statement) {
  Instruction& branch = append_instruction(nullptr, {}, {});
  branch.immediate = target_statement;
  branch.changes_control_flow = true;
  return branch;
}

}  // namespace lanecheck::emulator::amdgcn
