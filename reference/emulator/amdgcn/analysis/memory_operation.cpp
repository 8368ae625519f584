#include "reference/emulator/amdgcn/analysis/memory_operation.h"

#include <ranges>

namespace lanecheck::emulator::amdgcn {
namespace {

template <class Value>
using WordTable = std::initializer_list<std::pair<std::string_view, Value>>;

template <class Value>
bool assign_by_word(Value& field, std::string_view word, WordTable<std::type_identity_t<Value>> table) {
  for (const auto& [name, value] : table) {
    if (name != word) continue;
    field = value;
    return true;
  }
  return false;
}

bool apply_atomic_word(MemoryOperation& operation, std::string_view word) {
  using enum AtomicOperation;
  using Kind = AtomicType::Kind;
  if (word == "smin" || word == "smax") operation.atomic_kind = Kind::signed_integer;
  const bool is_type = assign_by_word(operation.atomic_kind, word,
                                      {{"i32", Kind::signed_integer},
                                       {"i64", Kind::signed_integer},
                                       {"f16", Kind::f16},
                                       {"bf16", Kind::bf16},
                                       {"f32", Kind::f32},
                                       {"f64", Kind::f64}});
  if (word == "x2" || word == "u64" || word == "i64" || word == "f64") operation.bytes = 8;
  if (assign_by_word(operation.atomic_operation, word,
                     {{"add", add},
                      {"sub", subtract},
                      {"min", minimum},
                      {"smin", minimum},
                      {"umin", minimum},
                      {"max", maximum},
                      {"smax", maximum},
                      {"umax", maximum},
                      {"and", bit_and},
                      {"or", bit_or},
                      {"xor", bit_xor},
                      {"inc", increment},
                      {"dec", decrement},
                      {"swap", exchange},
                      {"wrxchg", exchange},
                      {"storexchg", exchange},
                      {"cmpswap", compare_and_swap},
                      {"cmpst", compare_and_swap},
                      {"cmpstore", compare_and_swap}})) {
    operation.kind = AccessKind::atomic;
    return true;
  }
  return is_type || word == "atomic" || word == "pk" || word == "num" || word == "rtn" || word == "x2" ||
         word == "u32" || word == "u64";
}

// Returns false for a word of the mnemonic that has no supported meaning.
bool apply_word(MemoryOperation& operation, std::string_view word) {
  if (word.starts_with("write") || word == "store") operation.kind = AccessKind::store;
  if (word == "sbyte" || word == "sshort" || word == "i8" || word == "i16") operation.is_signed = true;
  if (operation.transposed_bits < 0)
    return assign_by_word(operation.transposed_bits, word, {{"b8", 8}, {"b16", 16}});
  return word == "load" || word == "read" || word == "store" || word == "write" ||
         assign_by_word(operation.bytes, word,
                        {{"byte", 1},     {"ubyte", 1},    {"sbyte", 1},     {"b8", 1},       {"u8", 1},
                         {"i8", 1},       {"short", 2},    {"ushort", 2},    {"sshort", 2},   {"b16", 2},
                         {"u16", 2},      {"i16", 2},      {"dword", 4},     {"b32", 4},      {"dwordx2", 8},
                         {"b64", 8},      {"dwordx3", 12}, {"b96", 12},      {"dwordx4", 16}, {"b128", 16},
                         {"dwordx8", 32}, {"b256", 32},    {"dwordx16", 64}, {"b512", 64}}) ||
         assign_by_word(operation.offset_scale, word,
                        {{"read2", 1},
                         {"write2", 1},
                         {"2addr", 1},
                         {"read2st64", 64},
                         {"write2st64", 64},
                         {"stride64", 64}}) ||
         assign_by_word(operation.part, word, {{"d16", Operand::Part::low}, {"hi", Operand::Part::high}}) ||
         assign_by_word(operation.loads_into_shared, word, {{"lds", true}}) ||
         (operation.unit == MemoryOperation::Unit::shared &&
          assign_by_word(operation.transposed_bits, word, {{"tr", -1}})) ||
         apply_atomic_word(operation, word);
}

// Returns false if the statement has other operands than the operation needs.
bool assign_operands(MemoryOperation& operation, const Statement& statement) {
  using Unit = MemoryOperation::Unit;
  const bool is_load = operation.kind == AccessKind::load;
  const bool is_atomic = operation.kind == AccessKind::atomic;
  std::vector<const Operand**> fields;
  if (is_load && !operation.loads_into_shared) fields.push_back(&operation.destination);
  if (operation.unit == Unit::buffer && !is_load) fields.push_back(operation.data.data());
  if (operation.unit != Unit::scalar) fields.push_back(&operation.vector_address);
  if (operation.unit != Unit::buffer && !is_load) fields.push_back(operation.data.data());
  if (operation.unit == Unit::shared && !is_load &&
      (is_atomic ? operation.atomic_operation == AtomicOperation::compare_and_swap
                 : operation.offset_scale != 0))
    fields.push_back(&operation.data[1]);
  if (operation.unit != Unit::shared && operation.unit != Unit::flat)
    fields.push_back(&operation.scalar_address);
  if (operation.unit == Unit::scalar || operation.unit == Unit::buffer)
    fields.push_back(&operation.scalar_offset);
  if (is_atomic && statement.operands.size() > fields.size())
    fields.insert(fields.begin(), &operation.destination);
  if (statement.operands.size() != fields.size()) return false;
  for (const auto& [field, operand] : std::views::zip(fields, statement.operands))
    *field = operand.kind != Operand::Kind::none ? &operand : nullptr;

  const Modifier* hint = statement.find_option("th");
  if (operation.unit == Unit::buffer && is_atomic &&
      (statement.find_option("glc") != nullptr || statement.find_option("sc0") != nullptr ||
       (hint != nullptr && hint->value.ends_with("RETURN"))))
    operation.destination = operation.data[0];
  return is_load || operation.data[0] != nullptr;
}

}  // namespace

std::optional<MemoryOperation> describe_memory_operation(const Statement& statement) {
  using Unit = MemoryOperation::Unit;
  const std::string_view mnemonic = statement.mnemonic;
  const size_t separator = mnemonic.find('_');
  MemoryOperation operation{Unit::scalar};
  if (!mnemonic.starts_with("s_load_") && !assign_by_word(operation.unit, mnemonic.substr(0, separator),
                                                          {{"global", Unit::global},
                                                           {"flat", Unit::flat},
                                                           {"scratch", Unit::scratch},
                                                           {"buffer", Unit::buffer},
                                                           {"ds", Unit::shared}}))
    return std::nullopt;
  operation.loads_into_shared = statement.find_option("lds") != nullptr;
  for (const auto word : std::views::split(mnemonic.substr(separator + 1), '_')) {
    if (!apply_word(operation, std::string_view(word))) return std::nullopt;
  }
  if (operation.kind == AccessKind::atomic &&
      (operation.offset_scale != 0 || (operation.atomic_kind >= AtomicType::Kind::f16 &&
                                       operation.atomic_operation > AtomicOperation::maximum)))
    return std::nullopt;
  return assign_operands(operation, statement) ? std::optional(operation) : std::nullopt;
}

}  // namespace lanecheck::emulator::amdgcn
