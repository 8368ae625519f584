// printf and assert, which PTX calls as vprintf and __assertfail.
#include <algorithm>
#include <cctype>
#include <cstdio>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr size_t kMaxStringBytes = 4096;

// Reads one thread's memory, with checks. A call's operands are the local addresses of its .param variables.
struct ThreadMemory {
  Warp& warp;
  const Instruction& instruction;
  int lane;

  template <class T>
  T read_value(Address address) const {
    T value;
    std::memcpy(static_cast<void*>(&value),
                warp.resolve_range(instruction, {StateSpace::generic, AccessKind::load, sizeof value, 1},
                                   lane, address),
                sizeof value);
    return value;
  }

  template <class T>
  T read_argument(size_t index) const {
    return read_value<T>(kLocalWindow + warp.read_lane(instruction.sources[index], lane));
  }

  std::string read_string(Address address) const {
    if (address == 0) return "(null)";
    std::string text;
    while (text.size() < kMaxStringBytes) {
      const char character = read_value<char>(address + text.size());
      if (character == '\0') break;
      text += character;
    }
    return text;
  }
};

// The values that follow the format are packed, each aligned to its size.
class PrintfFormatter {
 public:
  PrintfFormatter(const ThreadMemory& memory, Address values) : memory_(memory), next_value_(values) {}

  std::string format_text(std::string_view format) {
    std::string text;
    while (!format.empty()) {
      const size_t start = std::min(format.find('%'), format.size());
      const size_t modifier = std::min(format.find_first_not_of("-+ #0123456789.", start + 1), format.size());
      const size_t conversion = format.find_first_not_of("hlz", modifier);
      if (conversion == std::string_view::npos) return text.append(format);
      text += format.substr(0, start);
      text += format_value(std::string(format.substr(start, modifier - start)),
                           format.substr(modifier, conversion - modifier), format[conversion]);
      format.remove_prefix(conversion + 1);
    }
    return text;
  }

  int get_value_count() const { return value_count_; }

 private:
  template <class T>
  T take_value() {
    ++value_count_;
    next_value_ += -next_value_ % sizeof(T) + sizeof(T);
    return memory_.read_value<T>(next_value_ - sizeof(T));
  }

  // Only the conversions below reach snprintf, each with a value of its own type.
  std::string format_value(const std::string& prefix, std::string_view length, char conversion) {
    std::array<char, kMaxStringBytes> buffer{};
    // A width or precision of thousands would take long to format.
    const bool has_long_field = !std::ranges::search_n(prefix, 4, true, {}, [](char character) {
                                   return std::isdigit(character) != 0;
                                 }).empty();
    const auto print_value = [&](const char* modifier, auto value) {
      if (!has_long_field)
        std::snprintf(buffer.data(), buffer.size(), (prefix + modifier + conversion).c_str(), value);
      return std::string(buffer.data());
    };
    const bool is_integer = std::string_view("diouxX").contains(conversion);
    if (is_integer && (length.contains('l') || length.contains('z')))
      return print_value("ll", take_value<long long>());
    if (is_integer || conversion == 'c')
      return print_value(is_integer && length == "h" ? "h" : "", take_value<int>());
    if (std::string_view("aAeEfFgG").contains(conversion)) return print_value("", take_value<double>());
    if (conversion == 's') return print_value("", memory_.read_string(take_value<Address>()).c_str());
    if (conversion == 'p') return print_value("", take_value<const void*>());
    return conversion == '%' ? "%" : prefix + std::string(length) + conversion;
  }

  const ThreadMemory& memory_;
  Address next_value_;
  int value_count_ = 0;
};

void execute_printf(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  for_each_lane(lanes, [&](int lane) {
    const ThreadMemory memory{warp, instruction, lane};
    PrintfFormatter formatter(memory, memory.read_argument<Address>(1));
    warp.executor.context.print_text(
        formatter.format_text(memory.read_string(memory.read_argument<Address>(0))));
    if (instruction.sources.size() < 3) return;
    const int32_t result = formatter.get_value_count();
    std::memcpy(warp.resolve_range(instruction, {StateSpace::local, AccessKind::store, sizeof result, 1},
                                   lane, warp.read_lane(instruction.sources[2], lane)),
                &result, sizeof result);
  });
}

void execute_assert(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const ThreadMemory memory{warp, instruction, find_first_lane(lanes)};
  warp.report_violation(
      instruction, FindingKind::assertion_failed, lanes,
      fmt::format("assertion '{}' failed at {}:{}", memory.read_string(memory.read_argument<Address>(0)),
                  memory.read_string(memory.read_argument<Address>(1)), memory.read_argument<uint32_t>(2)));
  warp.executor.stop_launch();
}

}  // namespace

bool decode_system_call(Decoder& decoder, std::string_view name, std::span<const Operand> results,
                        std::span<const Operand> arguments) {
  const bool is_printf = name == "vprintf" && arguments.size() == 2;
  if (!is_printf && !(name == "__assertfail" && arguments.size() == 5)) return false;
  std::vector<Register> addresses;
  for (const std::span<const Operand> operands : {arguments, results}) {
    for (const Operand& operand : operands) {
      const Binding* binding = decoder.get_builder().find_binding(operand);
      decoder.require_supported(binding != nullptr && binding->space == StateSpace::local,
                                "an operand is not a .param variable");
      addresses.push_back(decoder.make_constant(binding->address, 64));
    }
  }
  decoder.emit_instruction(is_printf ? execute_printf : execute_assert, {}, addresses).changes_control_flow =
      !is_printf;
  return true;
}

}  // namespace lanecheck::emulator::ptx
