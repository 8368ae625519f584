// atom and red.
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

bool decode_atomic(Decoder& decoder) {
  if (decoder.get_statement().has_modifier("async")) return false;
  const size_t address_index = decoder.get_statement().mnemonic == "atom" ? 1 : 0;
  const MemoryOrder order = take_memory_order(decoder, MemoryOrder::relaxed);
  const StateSpace space = decoder.take_state_space();
  const std::optional<AtomicOperation> choice = take_atomic_operation(decoder);
  if (!choice) decoder.reject_statement("it has no operation");
  const AtomicOperation operation = *choice;
  const bool has_replacement = operation == AtomicOperation::compare_and_swap;
  decoder.take_modifier("noftz");
  take_cache_hints(decoder, address_index + 2);
  const size_t element_count = take_vector_size(decoder);
  const Type type = decoder.take_type();
  const bool is_half = type.name.contains("f16");
  decoder.require_supported(
      type.bits >= 16 && type.bits <= 64 && (element_count == 1 || type.is_float()) &&
      (!type.is_float() || operation <= (is_half ? AtomicOperation::maximum : AtomicOperation::add)));

  const AddressOperand address = decoder.decode_address(address_index);
  std::vector<Register> sources = decoder.decode_sources(address_index + 1, type, element_count);
  sources.insert(sources.begin(), address.base);
  if (has_replacement) sources.push_back(decoder.decode_source(address_index + 2, type));
  const bool is_result_used = address_index == 1 && decoder.get_builder().is_read(decoder.get_operand(0));
  const auto bytes = static_cast<uint32_t>(element_count * type.bits / 8);
  const AccessRequest request{
      .space = space, .kind = AccessKind::atomic, .bytes = bytes, .alignment = bytes, .order = order};
  Instruction& atomic = decoder.emit_instruction(
      execute_atomic,
      is_result_used ? decoder.decode_destinations(0, type, element_count) : std::vector<Register>{}, sources,
      address.offset);
  atomic.details = std::make_shared<AtomicUpdate>(request, operation, make_atomic_type(type), element_count);
  atomic.changes_control_flow = is_result_used;
  declare_access(decoder, request, address.base);
  if (is_result_used || operation >= AtomicOperation::exchange ||
      (type.is_float() && operation == AtomicOperation::add))
    decoder.get_builder().get_program().info.depends_on_schedule = true;
  return true;
}

}  // namespace

std::optional<AtomicOperation> take_atomic_operation(Decoder& decoder) {
  return decoder.take_choice({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"})
      .transform([](size_t index) { return static_cast<AtomicOperation>(index); });
}

AtomicType make_atomic_type(Type type) {
  using enum AtomicType::Kind;
  if (!type.is_float()) return {type.is_signed() ? signed_integer : unsigned_integer, type.bits};
  if (type.name.contains("f16")) return {type.name.starts_with("bf16") ? bf16 : f16, type.bits};
  return {type.bits == 64 ? f64 : f32, type.bits};
}

void add_atomic_opcodes(OpcodeTable& table) {
  table.insert({{"atom", decode_atomic}, {"red", decode_atomic}});
}

}  // namespace lanecheck::emulator::ptx
