#include "reference/emulator/amdgcn/syntax.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>

namespace lanecheck::emulator::amdgcn {
namespace {

bool remove_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool remove_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

Operand make_scalar_operand(int first_register, int register_count) {
  return {.kind = Operand::Kind::sgpr, .first_register = first_register, .register_count = register_count};
}

// "v1", "s[4:7]", "vcc_lo"
bool parse_register(std::string_view text, Operand& operand) {
  struct RegisterFile {
    std::string_view prefix;
    Operand::Kind kind;
    int first_register;
    int register_count;
  };
  using enum Operand::Kind;
  constexpr auto kNamedRegisters = std::to_array<RegisterFile>({{"vcc", sgpr, kVcc, 2},
                                                                {"vcc_lo", sgpr, kVcc, 1},
                                                                {"vcc_hi", sgpr, kVcc + 1, 1},
                                                                {"exec", sgpr, kExec, 2},
                                                                {"exec_lo", sgpr, kExec, 1},
                                                                {"exec_hi", sgpr, kExec + 1, 1},
                                                                {"m0", sgpr, kM0, 1}});
  constexpr auto kFiles = std::to_array<RegisterFile>({{"v", vgpr, 0, kVectorRegisterCount},
                                                       {"a", agpr, 0, kVectorRegisterCount},
                                                       {"s", sgpr, 0, kVcc},
                                                       {"ttmp", sgpr, kFirstTrapRegister, 16}});
  const auto select_registers = [&](const RegisterFile& file, int64_t first, int64_t last) {
    if (first < 0 || last < first || last >= file.register_count) return false;
    operand.kind = file.kind;
    operand.first_register = file.first_register + static_cast<int>(first);
    operand.register_count = static_cast<int>(last - first) + 1;
    return true;
  };
  for (const RegisterFile& named : kNamedRegisters) {
    if (text == named.prefix) return select_registers(named, 0, named.register_count - 1);
  }
  for (const RegisterFile& file : kFiles) {
    if (!remove_prefix(text, file.prefix)) continue;
    if (remove_prefix(text, "[")) remove_suffix(text, "]");
    const size_t colon = text.find(':');
    return select_registers(file, parse_integer(text.substr(0, colon)).value_or(-1),
                            parse_integer(text.substr(colon + 1)).value_or(-1));
  }
  return false;
}

Operand parse_operand(std::string_view text) {
  Operand operand;
  const bool is_negative_number = text.size() > 1 && text[1] >= '0' && text[1] <= '9';
  operand.is_negated = (!is_negative_number && remove_prefix(text, "-")) ||
                       (remove_prefix(text, "neg(") && remove_suffix(text, ")"));
  operand.is_absolute = remove_prefix(text, "|") && remove_suffix(text, "|");
  operand.is_sign_extended = remove_prefix(text, "sext(") && remove_suffix(text, ")");
  if (remove_prefix(text, "lit(")) remove_suffix(text, ")");  // A literal that has an inline form.
  if (remove_suffix(text, ".l")) operand.part = Operand::Part::low;
  if (remove_suffix(text, ".h")) operand.part = Operand::Part::high;
  if (parse_register(text, operand)) return operand;
  if (const std::optional<int64_t> integer = parse_integer(text)) {
    operand.kind = Operand::Kind::integer;
    operand.integer = *integer;
  } else if (!text.empty() && std::from_chars(text.begin(), text.end(), operand.real).ptr == text.end()) {
    operand.kind = Operand::Kind::real;
  } else if (text == "off" || text == "null") {
    operand.kind = Operand::Kind::none;
  } else {
    operand.name = text;
  }
  return operand;
}

// Up to the next comma or space that is outside brackets.
std::string_view take_token(std::string_view& text) {
  size_t length = 0;
  for (int depth = 0; length < text.size() && (depth > 0 || (text[length] != ',' && text[length] != ' '));
       ++length) {
    if (text[length] == '(' || text[length] == '[') ++depth;
    if (text[length] == ')' || text[length] == ']') --depth;
  }
  return std::exchange(text, text.substr(length)).substr(0, length);
}

size_t count_destinations(const Statement& statement) {
  const std::string_view mnemonic = statement.mnemonic;
  if (statement.operands.empty()) return 0;
  if (mnemonic.starts_with("v_")) {
    const bool has_two = mnemonic.contains("_co_") || mnemonic.starts_with("v_div_scale") ||
                         mnemonic == "v_mad_u64_u32" || mnemonic == "v_mad_i64_i32" ||
                         mnemonic.contains("_swap_");
    return std::min<size_t>(has_two ? 2 : 1, statement.operands.size());
  }
  const bool only_reads =
      std::ranges::any_of(std::array{"s_cmp", "s_bitcmp", "s_setpc", "s_wait", "s_prefetch"},
                          [&](const char* prefix) { return mnemonic.starts_with(prefix); });
  const Operand& first = statement.operands[0];
  return !only_reads && (first.is_register() || first.kind == Operand::Kind::none) ? 1 : 0;
}

void add_implicit_operands(Statement& statement, int wave_size) {
  const int mask_word_count = wave_size / kLaneCount;
  std::vector<Operand>& operands = statement.operands;
  if (statement.mnemonic.starts_with("v_cmpx_")) {
    statement.destination_count = operands.size() == 3 ? 2 : 1;  // CDNA also writes a named destination.
    operands.insert(operands.begin() + static_cast<int>(statement.destination_count) - 1,
                    make_scalar_operand(kExec, mask_word_count));
  } else if (statement.mnemonic.starts_with("v_div_fmas") ||
             (statement.mnemonic == "v_cndmask_b32" && operands.size() == 3)) {
    operands.push_back(make_scalar_operand(kVcc, mask_word_count));
  }
}

Statement parse_statement(std::string_view text, int wave_size) {
  Statement statement{};
  std::string_view mnemonic = take_token(text);
  if (remove_suffix(mnemonic, "_dpp")) statement.encoding = Statement::Encoding::dpp;
  if (remove_suffix(mnemonic, "_sdwa")) statement.encoding = Statement::Encoding::sdwa;
  if (!remove_suffix(mnemonic, "_e32")) remove_suffix(mnemonic, "_e64");
  statement.mnemonic =
      remove_prefix(mnemonic, "v_dual_") ? "v_" + std::string(mnemonic) : std::string(mnemonic);
  if (statement.mnemonic == "<unknown>") statement.mnemonic = ".long";
  const bool has_only_options = mnemonic == "s_waitcnt";  // "vmcnt(1) lgkmcnt(0)"
  for (bool is_operand = !has_only_options;; is_operand = remove_prefix(text, ",")) {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    if (text.empty()) break;
    std::string_view token = take_token(text);
    if (is_operand) {
      statement.operands.push_back(parse_operand(token));
      continue;
    }
    if (token == "|") continue;  // Between the fields of s_delay_alu.
    if (has_only_options) remove_suffix(token, ")");
    const size_t separator = token.find(has_only_options ? '(' : ':');
    statement.options.push_back(
        {std::string(token.substr(0, separator)),
         std::string(separator != std::string_view::npos ? token.substr(separator + 1) : "")});
  }
  statement.destination_count = count_destinations(statement);
  add_implicit_operands(statement, wave_size);
  return statement;
}

}  // namespace

const Modifier* Statement::find_option(std::string_view name) const {
  const auto option = std::ranges::find(options, name, &Modifier::name);
  return option != options.end() ? &*option : nullptr;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  const bool is_negative = remove_prefix(text, "-");
  const int base = remove_prefix(text, "0x") ? 16 : 10;
  uint64_t magnitude = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), magnitude, base);
  if (error != std::errc{} || end != text.end()) return std::nullopt;
  return static_cast<int64_t>(is_negative ? -magnitude : magnitude);
}

// "\tv_mov_b32_e32 v0, s1    // 000000001B10: 7E000201"
std::vector<Statement> parse_listing(std::string_view listing, int wave_size) {
  std::vector<Statement> statements;
  for (const auto characters : std::views::split(listing, '\n')) {
    std::string_view line(characters);
    const size_t comment = line.find("// ");
    if (comment == std::string_view::npos || !line.starts_with('\t')) continue;
    uint64_t address = 0;
    uint32_t first_word = 0;
    const char* colon = std::from_chars(line.begin() + comment + 3, line.end(), address, 16).ptr;
    std::from_chars(colon + std::min<ptrdiff_t>(2, line.end() - colon), line.end(), first_word, 16);
    bool is_issued_with_previous = false;
    for (const auto operation : std::views::split(line.substr(1, comment - 1), std::string_view(" :: "))) {
      Statement& statement = statements.emplace_back(parse_statement(std::string_view(operation), wave_size));
      statement.address = address;
      statement.immediate_field = static_cast<uint16_t>(first_word);
      statement.is_issued_with_previous = std::exchange(is_issued_with_previous, true);
    }
  }
  return statements;
}

}  // namespace lanecheck::emulator::amdgcn
