#include "reference/emulator/ptx/decoding/data_flow.h"

#include <algorithm>
#include <map>

#include "reference/emulator/engine/handlers.h"

namespace lanecheck::emulator::ptx {
namespace {

struct ElementFormat {
  DType type;
  uint8_t count;

  FloatOperand get_element(size_t operand_index, uint8_t element_index) const {
    return {static_cast<uint8_t>(operand_index), type,
            static_cast<uint8_t>(element_index * get_traits(type).bit_width / 8)};
  }
};

// Of f32 and the narrower floating-point types.
std::optional<ElementFormat> find_element_format(Type type) {
  static const std::map<std::string_view, ElementFormat> formats{
      {"f32", {DType::f32, 1}},       {"tf32", {DType::f32, 1}},   {"f16", {DType::f16, 1}},
      {"f16x2", {DType::f16, 2}},     {"bf16", {DType::bf16, 1}},  {"bf16x2", {DType::bf16, 2}},
      {"e4m3x2", {DType::e4m3fn, 2}}, {"e5m2x2", {DType::e5m2, 2}}};
  const auto entry = formats.find(type.name);
  return entry != formats.end() ? std::optional(entry->second) : std::nullopt;
}

FloatOperation get_float_operation(std::string_view mnemonic) {
  using enum FloatOperation;
  static const std::map<std::string_view, FloatOperation> operations{
      {"add", add},          {"sub", add},     {"mul", multiply}, {"fma", multiply_add},
      {"mad", multiply_add}, {"min", minimum}, {"max", maximum},  {"ex2", exp2},
      {"tanh", tanh},        {"neg", convert}, {"abs", convert},  {"setp", compare}};
  const auto entry = operations.find(mnemonic);
  return entry != operations.end() ? entry->second : other;
}

bool has_any_modifier(const Statement& statement, std::initializer_list<std::string_view> modifiers) {
  return std::ranges::find_first_of(statement.modifiers, modifiers) != statement.modifiers.end();
}

// Adds the statement's rounding mode and clamps.
DataFlow finish_narrow_flow(const Statement& statement, NarrowOperation operation) {
  if (statement.has_modifier("rz")) operation.rounding = Rounding::toward_zero;
  if (statement.has_modifier("rm")) operation.rounding = Rounding::down;
  if (statement.has_modifier("rp")) operation.rounding = Rounding::up;
  if (has_any_modifier(statement, {"sat", "relu"})) operation.minimum = 0;
  if (statement.has_modifier("sat")) operation.maximum = 1;
  operation.saturates = statement.has_modifier("satfinite");
  return make_narrow_flow(std::move(operation));
}

DataFlow describe_conversion(const Statement& statement, const Instruction& instruction, Type to, Type from) {
  if (!to.is_float() && !from.is_float())
    return statement.has_modifier("sat") ? DataFlow{} : make_move_flow();
  const std::optional<ElementFormat> result = find_element_format(to);
  const std::optional<ElementFormat> source =
      from == "s32" ? ElementFormat{DType::int32, 1} : find_element_format(from);
  const bool is_narrowing = result && to != "f32";
  if (!is_narrowing && from == "f32") return make_f32_flow();
  if (!result || (!is_narrowing && !from.is_float()) ||
      has_any_modifier(statement, {"rni", "rzi", "rmi", "rpi"}))
    return {};
  // Kernels convert integers of 16 bits or fewer to dequantise codes, which is exact.
  if (!source) return {is_narrowing && from.bits > 16 ? FlowKind::opaque_rounding : FlowKind::opaque};
  NarrowOperation operation{FloatOperation::convert, {}};
  for (uint8_t element = 0; element < result->count; ++element) {
    // The first of two sources gives the upper element.
    const FloatOperand operand = instruction.sources.size() == 2 ? source->get_element(1 - element, 0)
                                                                 : source->get_element(0, element);
    operation.elements.push_back({result->get_element(0, element), {operand}});
  }
  return finish_narrow_flow(statement, std::move(operation));
}

DataFlow describe_narrow_arithmetic(const Statement& statement, const Instruction& instruction,
                                    ElementFormat format) {
  NarrowOperation operation{get_float_operation(statement.mnemonic), {}};
  const bool is_comparison = operation.operation == FloatOperation::compare;
  if (operation.operation == FloatOperation::other || statement.has_modifier("xorsign") ||
      (is_comparison && (instruction.sources.size() != 2 || instruction.destinations.size() != format.count)))
    return {};
  for (uint8_t element = 0; element < format.count; ++element) {
    std::vector<FloatOperand> sources(instruction.sources.size());
    for (size_t index = 0; index < sources.size(); ++index)
      sources[index] = format.get_element(index, element);
    sources.back().is_negated = statement.mnemonic == "sub" || statement.mnemonic == "neg";
    sources.back().is_absolute = statement.mnemonic == "abs";
    operation.elements.push_back(
        {is_comparison ? FloatOperand{element, DType::f32} : format.get_element(0, element),
         std::move(sources)});
  }
  // In the order of their sets of relations.
  constexpr std::array kOperators{"lt",  "eq",  "le",  "gt",  "ne",  "ge",  "num",
                                  "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
  for (uint32_t index = 0; is_comparison && index < kOperators.size(); ++index) {
    if (statement.has_modifier(kOperators.at(index))) operation.relations = index + 1;
  }
  return finish_narrow_flow(statement, std::move(operation));
}

std::optional<DataFlow> find_movement(const Statement& statement, const Instruction& instruction) {
  static const std::map<std::string_view, DataFlow> flows{
      {"mov", make_move_flow()},
      {"movmatrix", make_move_flow()},
      {"ld", make_move_flow(0b1)},
      {"ldu", make_move_flow(0b1)},
      {"ldmatrix", make_move_flow(0b1)},
      {"shfl", make_move_flow(0b1110)},
      {"prmt", make_move_flow(0b100)},
      {"shl", make_move_flow(0, 0b10)},
      {"shr", make_move_flow(0, 0b10)},
      {"shf", make_move_flow(0, 0b100)},
      {"bfe", make_move_flow(0, 0b110)},
      {"bfi", make_move_flow(0, 0b1100)},
      {"selp", {.kind = FlowKind::select, .control_sources = 0b100}},
      {"and", {FlowKind::bitwise_and}},
      {"or", {FlowKind::bitwise_or}},
      {"xor", {FlowKind::bitwise_or}}};
  const std::string& mnemonic = statement.mnemonic;
  if (const auto entry = flows.find(mnemonic); entry != flows.end()) return entry->second;
  if (mnemonic == "st") return statement.has_modifier("async") ? DataFlow{} : make_move_flow(0b1);
  if (mnemonic == "stmatrix") return make_move_flow(uint64_t{1} << (instruction.sources.size() - 1));
  if (mnemonic == "wmma") return statement.has_modifier("mma") ? DataFlow{} : make_move_flow(0b11);
  if (mnemonic == "mma" || mnemonic == "wgmma") return DataFlow{};
  if (mnemonic != "cp") return std::nullopt;
  const bool is_copy = !instruction.sources.empty() && !has_any_modifier(statement, {"reduce", "mbarrier"});
  return is_copy ? make_move_flow((uint64_t{1} << instruction.sources.size()) - 1) : DataFlow{};
}

}  // namespace

DataFlow describe_data_flow(const Statement& statement, const Instruction& instruction) {
  // Any statement may need these, to convert an operand.
  if (instruction.execute == execute_test_equal) return {};
  if (instruction.execute == execute_copy) return make_move_flow();
  if (std::optional<DataFlow> flow = find_movement(statement, instruction)) return *std::move(flow);

  std::vector<Type> types;
  for (const std::string& modifier : statement.modifiers) {
    if (const std::optional<Type> type = find_type(modifier)) types.push_back(*type);
  }
  if (statement.mnemonic == "cvt" && !statement.has_modifier("pack"))
    return describe_conversion(statement, instruction, types.at(0), types.at(1));
  const std::optional<ElementFormat> format =
      types.empty() ? std::nullopt : find_element_format(types.back());
  if (!format || instruction.sources.empty() || statement.mnemonic == "slct" ||
      statement.has_modifier("async"))
    return {};
  if (statement.mnemonic == "atom" || statement.mnemonic == "red") {
    if (!statement.has_modifier("add")) return {};
    return {.kind = FlowKind::float_atomic_add, .atomic_type = format->type, .control_sources = 0b1};
  }
  if (format->type == DType::f32) return make_f32_flow(get_float_operation(statement.mnemonic));
  return describe_narrow_arithmetic(statement, instruction, *format);
}

}  // namespace lanecheck::emulator::ptx
