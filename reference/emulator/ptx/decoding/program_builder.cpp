#include "reference/emulator/ptx/decoding/program_builder.h"

#include <cxxabi.h>

#include <algorithm>
#include <ranges>

#include "reference/emulator/ptx/analysis/definitions.h"
#include "reference/emulator/ptx/decoding/special_registers.h"
#include "reference/emulator/ptx/instructions/instructions.h"
#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr size_t kMaxStatementCount = 2'000'000;
constexpr size_t kMaxCallDepth = 64;
constexpr uint64_t kMaxLocalBytes = 512 << 10;
constexpr uint64_t kMaxParameterBytes = 32764;
// The GPU reserves the first KiB of a block's shared memory.
constexpr Address kFirstSharedAddress = 1024;
// Arrays are kept apart, so that an overrun is found, while the addresses that descriptors can hold last.
constexpr Address kSharedGapBytes = 1024;
constexpr size_t kMaxSharedGapCount = 16;

uint64_t align_up(uint64_t value, uint64_t alignment) { return (value + alignment - 1) & -alignment; }

const OpcodeTable& get_opcode_table() {
  static const OpcodeTable table = [] {
    OpcodeTable opcodes;
    add_arithmetic_opcodes(opcodes);
    add_machine_opcodes(opcodes);
    add_matrix_opcodes(opcodes);
    return opcodes;
  }();
  return table;
}

// "tile" for the mangled name of kernel(float*)::tile.
std::string format_variable_name(const std::string& name) {
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      name.starts_with("_Z") ? abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr) : nullptr,
      std::free);
  const std::string_view full_name = demangled ? demangled.get() : name.c_str();
  return std::string(full_name.substr(full_name.rfind(':') + 1));
}

}  // namespace

std::vector<Parameter> lay_out_parameters(const Function& kernel) {
  std::vector<Parameter> parameters;
  uint64_t end = 0;
  for (const Symbol& symbol : kernel.symbols | std::views::take(kernel.parameter_count)) {
    parameters.push_back({align_up(end, symbol.alignment), symbol.bytes});
    end = parameters.back().offset + symbol.bytes;
    require(end <= kMaxParameterBytes, "the parameters of kernel {} exceed {} bytes", kernel.name,
            kMaxParameterBytes);
  }
  return parameters;
}

ProgramBuilder::ProgramBuilder(Program& program, const ModuleSyntax& module, VariableStore& variables,
                               const Target& target)
    : program_(program),
      module_(module),
      variables_(variables),
      target_(target),
      shared_end_(kFirstSharedAddress) {}

void ProgramBuilder::build_program() {
  static const Statement kExit{{"exit"}};
  KernelInfo& info = program_.info;
  info.parameters = lay_out_parameters(*program_.kernel);
  Frame frame = make_frame(*program_.kernel);
  for (const auto& [binding, parameter] : std::views::zip(frame.bindings, info.parameters)) {
    binding = {.space = StateSpace::parameter, .address = parameter.offset};
    info.parameter_bytes = parameter.offset + parameter.bytes;
  }
  decode_frame(std::move(frame));
  if (program_.locations.empty()) program_.locations.emplace_back();
  current_ = {&kExit};
  append_instruction(execute_exit, {}, {}, 0).changes_control_flow = true;
  lay_out_dynamic_shared();
  program_.finish_program();
}

ProgramBuilder::Frame ProgramBuilder::make_frame(const Function& function) const {
  return {&function, std::vector<Binding>(function.symbols.size()), find_sole_definitions(function),
          count_uses(function)};
}

void ProgramBuilder::decode_frame(Frame new_frame) {
  Frame& frame = frames_.emplace_back(std::move(new_frame));
  std::vector<uint32_t> first_instructions;
  for (const Statement& statement : frame.function->statements) {
    first_instructions.push_back(program_.instructions.size());
    decode_statement(statement);
    ++frame.statement_index;
  }
  first_instructions.push_back(program_.instructions.size());
  for (const Branch& branch : frame.branches)
    program_.instructions[branch.instruction].immediate = first_instructions[branch.target_statement];
  frames_.pop_back();
}

void ProgramBuilder::decode_statement(const Statement& statement) {
  require(++decoded_statement_count_ <= kMaxStatementCount,
          "kernel {} has more than {} instructions with its calls inlined", program_.name,
          kMaxStatementCount);
  const bool has_same_position = current_.statement != nullptr && !statement.positions.empty() &&
                                 current_.statement->positions == statement.positions;
  current_ = {.statement = &statement, .location_index = current_.location_index};
  if (!has_same_position) current_.location_index = program_.add_location(locate_statement(statement));
  if (statement.guard) {
    const Binding* guard = find_binding(*statement.guard);
    if (guard == nullptr || guard->row.bits != 1)
      Decoder(*this, statement).reject_statement("its guard is not a predicate");
    current_.guard = guard->row;
    current_.guard_inversion = statement.guard->is_negated ? kFullMask : 0;
  }
  const auto [first, last] = get_opcode_table().equal_range(statement.mnemonic);
  for (const auto& [mnemonic, decode] : std::ranges::subrange(first, last)) {
    Decoder decoder(*this, statement);
    if (!decode(decoder)) continue;
    return decoder.finish_statement();
  }
  Decoder(*this, statement).reject_statement();
}

SourceLocation ProgramBuilder::locate_statement(const Statement& statement) const {
  std::vector<SourceLocation> chain;
  for (const SourcePosition& position : statement.positions) {
    const auto file = module_.files.find(position.file);
    if (file != module_.files.end() && position.line > 0) chain.push_back({file->second, position.line});
  }
  if (chain.empty()) return {"PTX", statement.ptx_line};
  return select_kernel_location(std::move(chain));
}

uint64_t ProgramBuilder::allocate_local(const Symbol& symbol) {
  const uint64_t address = align_up(program_.local_bytes, symbol.alignment);
  program_.local_bytes = address + symbol.bytes;
  require(program_.local_bytes <= kMaxLocalBytes, "kernel {} needs more than {} bytes of local memory",
          program_.name, kMaxLocalBytes);
  return address;
}

Binding ProgramBuilder::bind_shared_array(const Symbol& symbol) {
  if (symbol.bytes == 0) {
    dynamic_shared_alignment_ = std::max(dynamic_shared_alignment_, symbol.alignment);
    return {.space = StateSpace::shared, .is_dynamic_shared = true};
  }
  const Address address = align_up(shared_end_, symbol.alignment);
  auto& arrays = program_.static_shared_arrays;
  arrays.push_back({{address, symbol.bytes}, "__shared__ " + format_variable_name(symbol.name), false});
  shared_end_ = address + symbol.bytes + (arrays.size() <= kMaxSharedGapCount ? kSharedGapBytes : 0);
  uint64_t& total_bytes = program_.info.static_shared_bytes;
  total_bytes = align_up(total_bytes, symbol.alignment) + symbol.bytes;
  require(std::cmp_less_equal(total_bytes, target_.shared_memory_bytes),
          "kernel {} has {} bytes of static shared memory; the limit on {} is {}", program_.name, total_bytes,
          target_.name, target_.shared_memory_bytes);
  return {.space = StateSpace::shared, .address = address};
}

void ProgramBuilder::lay_out_dynamic_shared() {
  // Despite the gaps, it is no better aligned than on a GPU, where it follows the static arrays directly.
  const uint64_t period = std::max(dynamic_shared_alignment_, kSharedGapBytes);
  program_.dynamic_shared_offset =
      align_up(shared_end_, period) +
      align_up(program_.info.static_shared_bytes, dynamic_shared_alignment_) % period;
  for (const size_t index : dynamic_shared_constants_)
    program_.constants[index].value += program_.dynamic_shared_offset;
}

Binding ProgramBuilder::bind_symbol(const Symbol& symbol, const std::string& qualified_name) {
  switch (symbol.space) {
    case StateSpace::generic:
      return {};
    case StateSpace::registers:
      require(symbol.type.bits <= 64, "register {} of kernel {} has 128 bits, which is not supported",
              symbol.name, program_.name);
      return {.space = symbol.space, .row = allocate_row(symbol.type.bits)};
    case StateSpace::local:
    case StateSpace::parameter:  // Of a call.
      return {.space = StateSpace::local, .address = allocate_local(symbol)};
    default:
      break;
  }
  const auto [entry, is_new] = static_bindings_.try_emplace(qualified_name);
  if (is_new && symbol.space == StateSpace::shared) {
    entry->second = bind_shared_array(symbol);
  } else if (is_new) {
    const std::byte* memory = variables_.add_variable(qualified_name, symbol).data();
    entry->second = {.space = symbol.space, .address = reinterpret_cast<Address>(memory)};
  }
  return entry->second;
}

const Binding* ProgramBuilder::find_binding(const Operand& name) {
  if (name.kind != Operand::Kind::name) return nullptr;
  if (name.symbol == Operand::kNoSymbol) {
    const auto variable = module_.variables.find(name.name);
    if (variable == module_.variables.end()) return nullptr;
    if (!static_bindings_.contains(name.name))
      static_bindings_[name.name] = bind_symbol(variable->second, name.name);
    return &static_bindings_[name.name];
  }
  Frame& frame = frames_.back();
  Binding& binding = frame.bindings[name.symbol];
  if (binding.space == StateSpace::generic) {
    binding = bind_symbol(frame.function->symbols[name.symbol],
                          fmt::format("{} {}", frame.function->name, name.symbol));
  }
  return binding.space != StateSpace::generic ? &binding : nullptr;
}

const Operand& ProgramBuilder::find_copied_operand(const Operand& operand) const {
  return follow_copies(frames_.back().definitions, operand);
}

bool ProgramBuilder::is_read(const Operand& operand) const {
  bool has_use = false;
  for_each_symbol(operand, [&](int symbol) { has_use = has_use || frames_.back().use_counts[symbol] > 0; });
  return has_use;
}

Register ProgramBuilder::resolve_name(Decoder& decoder, const Operand& name, int bits) {
  const Type type = get_untyped(bits == 64 ? 64 : 32);
  if (const Binding* binding = find_binding(name)) {
    if (binding->space == StateSpace::registers) {
      decoder.require_supported(name.value == 0, "a register has an offset");
      return binding->row;
    }
    if (binding->is_dynamic_shared) {
      dynamic_shared_constants_.push_back(program_.constants.size());
      return program_.constants
          .emplace_back(allocate_row(type.bits), ConstantRow::Kind::shared_address, name.value)
          .row;
    }
    const bool is_shared = binding->space == StateSpace::shared;
    return make_constant(is_shared ? ConstantRow::Kind::shared_address : ConstantRow::Kind::literal,
                         binding->address + name.value, type);
  }
  if (is_clock_register(name.name)) {
    program_.info.depends_on_schedule = true;
    const Register row = allocate_row(type.bits);
    append_instruction(execute_read_clock, {&row, 1}, {}, 0);
    return row;
  }
  const SpecialRegister* definition = find_special_register(name.name);
  if (definition == nullptr) {
    decoder.reject_statement(module_.functions.contains(name.name)
                                 ? "function pointers are not supported"
                                 : fmt::format("{} is not a known register or variable", name.name));
  }
  if (definition->depends_on_schedule) program_.info.depends_on_schedule = true;
  for (const SpecialRow& special : program_.special_rows) {
    if (special.definition == definition && std::cmp_equal(special.row.bits, type.bits)) return special.row;
  }
  return program_.special_rows.emplace_back(allocate_row(type.bits), definition).row;
}

Instruction& ProgramBuilder::append_instruction(Handler handler, std::span<const Register> destinations,
                                                std::span<const Register> sources, uint64_t immediate) {
  return program_.append_instruction({.execute = handler,
                                      .destinations = program_.store_operands(destinations),
                                      .sources = program_.store_operands(sources),
                                      .immediate = immediate,
                                      .guard = current_.guard,
                                      .guard_inversion = current_.guard_inversion,
                                      .ordinal = static_cast<uint32_t>(program_.instructions.size()),
                                      .statement = current_.statement},
                                     {current_.location_index});
}

void ProgramBuilder::append_branch(size_t target_statement) {
  Instruction& branch = append_instruction(execute_branch, {}, {}, 0);
  branch.changes_control_flow = true;
  frames_.back().branches.push_back({branch.index, target_statement});
}

void ProgramBuilder::emit_branch(Decoder& decoder, const Operand& label, Register condition) {
  const std::optional<size_t> target = label.symbol != Operand::kNoSymbol
                                           ? frames_.back().function->symbols[label.symbol].label_target
                                           : std::nullopt;
  if (!target) decoder.reject_statement("its target is not a label");
  append_branch(*target);
  if (condition.bits != 0) program_.instructions.back().guard = condition;
}

std::span<const Register> ProgramBuilder::get_tile_rows(size_t count) {
  while (tile_rows_.size() < count) tile_rows_.push_back(allocate_row(32));
  return tile_rows_;
}

void ProgramBuilder::emit_return() { append_branch(frames_.back().function->statements.size()); }

const std::vector<Operand>& ProgramBuilder::get_branch_targets(Decoder& decoder, const Operand& list) const {
  decoder.require_supported(list.symbol != Operand::kNoSymbol, "its targets are not declared");
  return frames_.back().function->symbols[list.symbol].branch_targets;
}

bool ProgramBuilder::inline_call(Decoder& decoder, const std::string& name, std::span<const Operand> results,
                                 std::span<const Operand> arguments) {
  const auto callee = std::ranges::find(program_.functions, name, &Function::name);
  if (callee == program_.functions.end()) return false;
  decoder.require_supported(
      frames_.size() < kMaxCallDepth && !std::ranges::contains(frames_, &*callee, &Frame::function),
      "recursion is not supported");
  decoder.require_supported(
      results.size() == callee->result_count && arguments.size() == callee->parameter_count,
      "its operands do not match the function's parameters");
  if (current_.guard.bits != 0) {
    current_.guard_inversion = ~current_.guard_inversion;
    append_branch(frames_.back().statement_index + 1);
    current_.guard = {};
  }
  Frame frame = make_frame(*callee);
  for (size_t index = 0; index < results.size() + arguments.size(); ++index) {
    const bool is_result = index < results.size();
    const Operand& operand = is_result ? results[index] : arguments[index - results.size()];
    const Symbol& formal = callee->symbols[index];
    const Binding* actual = find_binding(operand);
    if (formal.space == StateSpace::parameter) {
      decoder.require_supported(actual != nullptr && actual->space == StateSpace::local,
                                "an operand is not a .param variable");
      frame.bindings[index] = *actual;
    } else if (is_result) {
      frame.bindings[index] = {formal.space, decoder.decode_destination(operand, formal.type)};
    } else {
      const Register source = decoder.decode_source(operand, formal.type);
      frame.bindings[index] = {formal.space, allocate_row(formal.type.bits)};
      decoder.emit_instruction(execute_copy, {frame.bindings[index].row}, {source});
    }
  }
  const StatementState call_state = current_;
  decode_frame(std::move(frame));
  current_ = call_state;
  return true;
}

}  // namespace lanecheck::emulator::ptx
