#include "reference/emulator/ptx/fusion/fusion.h"

#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <fstream>
#include <ranges>

#include "fusion_digest.h"
#include "reference/emulator/ptx/fusion/machine_code.h"
#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

// By function.
using AdditionLists = std::vector<std::vector<Addition>>;

// A record is "ptxas:" or "predicted:", then one FusedOperand per addition.
std::string make_record(const std::deque<Function>& functions, const AdditionLists& lists,
                        const MachineCode* code) {
  std::string choices;
  bool is_complete = code != nullptr;
  size_t first_line = 1;
  for (const auto& [function, additions] : std::views::zip(functions, lists)) {
    for (const Addition& addition : additions) {
      const auto choice = code != nullptr ? code->find_fused_operand(addition, first_line) : std::nullopt;
      is_complete = is_complete && choice;
      choices += std::to_underlying(choice.value_or(addition.prediction));
    }
    first_line += function.statements.size();
  }
  return fmt::format("{}:{}", get_name(is_complete ? FusionSource::ptxas : FusionSource::predicted), choices);
}

bool is_record_valid(std::string_view record, const AdditionLists& lists) {
  if (!record.starts_with("ptxas:") && !record.starts_with("predicted:")) return false;
  size_t offset = record.find(':') + 1;
  for (const Addition& addition : lists | std::views::join) {
    const int choice = offset < record.size() ? record[offset++] - '0' : -1;
    if (choice < 0 || choice > 2 || (choice > 0 && !addition.products.at(choice - 1))) return false;
  }
  return offset == record.size();
}

std::string read_record_from_ptxas(const std::deque<Function>& functions, const AdditionLists& lists,
                                   const ModuleSyntax& module, const Target& target,
                                   const ModuleOptions& options) {
  namespace fs = std::filesystem;
  const std::string text = number_statements(module, functions);
  const std::string architecture =
      fmt::format("sm_{}{}", target.generation, module.target.ends_with('a') ? "a" : "");
  std::error_code error;  // A cache that cannot be written only costs time.
  const std::string key =
      fmt::format("{} {} {} {} {}\n{}", LANECHECK_FUSION_DIGEST, architecture, options.ptxas.string(),
                  fs::file_size(options.ptxas, error), fmt::join(options.ptxas_options, " "), text);
  const XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  const fs::path path =
      options.cache_directory / fmt::format("fusion-{:016x}{:016x}", hash.high64, hash.low64);
  std::string record;
  if (!options.cache_directory.empty() && std::ifstream(path) >> record && is_record_valid(record, lists))
    return record;

  const std::optional<std::string> disassembly = disassemble_ptx(text, architecture, options);
  if (!disassembly) return make_record(functions, lists, nullptr);
  const MachineCode code(*disassembly);
  record = make_record(functions, lists, &code);
  if (!options.cache_directory.empty()) {
    fs::create_directories(options.cache_directory, error);
    std::ofstream(path) << record;  // A reader rejects a record that is only partly written.
  }
  return record;
}

class FusionRewriter {
 public:
  explicit FusionRewriter(Function& function) : function_(function) {}

  void fuse_addition(const Addition& addition, size_t product_side, ProductUse product) {
    const auto [first_factor, second_factor] = save_factors(product.statement, addition.type);
    Statement& statement = function_.statements[addition.statement];
    const bool is_subtraction = statement.mnemonic == "sub";
    const auto negate_if = [&](bool is_negated, const Operand& operand) {
      if (!is_negated) return operand;
      Operand negated = declare_register(addition.type);
      insert_statement(addition.statement, "neg", {std::string(addition.type.name)}, {negated, operand});
      return negated;
    };
    statement.operands = {
        statement.operands[0],
        negate_if(product.is_negated != (is_subtraction && product_side == 1), first_factor), second_factor,
        negate_if(is_subtraction && product_side == 0, statement.operands[2 - product_side])};
    statement.mnemonic = "fma";
    statement.modifiers.insert(statement.modifiers.begin(), "rn");
  }

  void apply_insertions() {
    std::vector<Statement> statements;
    std::vector<size_t> new_indices;
    for (auto [index, statement] : std::views::enumerate(function_.statements)) {
      new_indices.push_back(statements.size());
      if (const auto entry = insertions_.find(index); entry != insertions_.end())
        statements.append_range(entry->second);
      statements.push_back(std::move(statement));
    }
    new_indices.push_back(statements.size());
    function_.statements = std::move(statements);
    for (Symbol& symbol : function_.symbols) {
      if (symbol.label_target) symbol.label_target = new_indices[*symbol.label_target];
    }
  }

 private:
  Operand declare_register(Type type) {
    function_.symbols.push_back({.name = "factor", .type = type});
    return {.symbol = static_cast<int>(function_.symbols.size()) - 1};
  }

  void insert_statement(size_t index, std::string mnemonic, std::vector<std::string> modifiers,
                        std::vector<Operand> operands) {
    const Statement& next = function_.statements[index];
    insertions_[index].push_back({{std::move(mnemonic), std::move(modifiers)},
                                  std::move(operands),
                                  {},
                                  next.positions,
                                  next.ptx_line});
  }

  // The product's operands may change before the addition.
  std::array<Operand, 2> save_factors(size_t index, Type type) {
    const auto [entry, is_new] = factors_.try_emplace(index);
    if (!is_new) return entry->second;
    entry->second = {declare_register(type), declare_register(type)};
    const Statement& product = function_.statements[index];
    const auto sources = std::span(product.operands).subspan(1);
    if (product.mnemonic == "mul") {
      for (const auto& [factor, source] : std::views::zip(entry->second, sources))
        insert_statement(index, "mov", {std::string(get_untyped(type.bits).name)}, {factor, source});
    } else {
      std::vector<std::string> modifiers{product.mnemonic};
      modifiers.append_range(product.modifiers);
      std::vector<Operand> operands(entry->second.begin(), entry->second.end());
      operands.append_range(sources);
      insert_statement(index, "lanecheck_factors", std::move(modifiers), std::move(operands));
    }
    return entry->second;
  }

  Function& function_;
  std::map<size_t, std::vector<Statement>> insertions_;  // By the statement that follows them.
  std::map<size_t, std::array<Operand, 2>> factors_;
};

}  // namespace

void apply_fusion(Program& program, const ModuleSyntax& module, const Target& target,
                  const ModuleOptions& options) {
  const auto has_product = [](const Function& function) {
    return std::ranges::any_of(function.statements, is_fusable_product);
  };
  if (!options.allows_fusion || std::ranges::none_of(program.functions, has_product)) return;
  AdditionLists lists;
  for (const Function& function : program.functions) lists.push_back(find_additions(function));
  if (std::ranges::all_of(lists, &std::vector<Addition>::empty)) return;

  std::string& record = program.info.fusion_record;
  const auto stored_record = options.fusion_records.find(program.name);
  if (stored_record != options.fusion_records.end() && !stored_record->second.empty()) {
    record = stored_record->second;
    require(is_record_valid(record, lists), "the fusion record of kernel {} does not match its code",
            program.name);
  } else if (options.ptxas.empty() || options.nvdisasm.empty()) {
    record = make_record(program.functions, lists, nullptr);
  } else {
    record = read_record_from_ptxas(program.functions, lists, module, target, options);
  }
  program.info.fusion = record.starts_with("ptxas:") ? FusionSource::ptxas : FusionSource::predicted;

  size_t offset = record.find(':') + 1;
  for (auto [function, additions] : std::views::zip(program.functions, lists)) {
    FusionRewriter rewriter(function);
    for (const Addition& addition : additions) {
      const auto choice = static_cast<FusedOperand>(record[offset++]);
      const size_t side = choice == FusedOperand::second ? 1 : 0;
      const std::optional<ProductUse>& product = addition.products.at(side);
      if (choice != FusedOperand::none && product) rewriter.fuse_addition(addition, side, *product);
    }
    rewriter.apply_insertions();
  }
}

}  // namespace lanecheck::emulator::ptx
