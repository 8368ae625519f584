#include "reference/emulator/ptx/fusion/candidates.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "reference/emulator/ptx/analysis/definitions.h"

namespace lanecheck::emulator::ptx {
namespace {

std::optional<Type> find_unrounded_type(const Statement& statement) {
  std::optional<Type> type;
  for (const std::string& modifier : statement.modifiers) {
    if (!type) type = find_type(modifier);
  }
  const bool is_rounded = std::ranges::any_of(std::array{"rn", "rz", "rm", "rp"},
                                              [&](const char* mode) { return statement.has_modifier(mode); });
  return type && type->is_float() && !is_rounded ? type : std::nullopt;
}

bool is_fusable_addition(const Statement& statement) {
  return (statement.mnemonic == "add" || statement.mnemonic == "sub") && statement.operands.size() == 3 &&
         find_unrounded_type(statement);
}

// Triton and inline PTX write a scalar as a vector of one element.
int get_scalar_symbol(const Operand& operand) {
  return operand.kind == Operand::Kind::vector && operand.elements.size() == 1 ? operand.elements[0].symbol
                                                                               : operand.symbol;
}

bool has_side_effects(const Statement& statement) {
  constexpr auto kPureMnemonics = std::to_array<std::string_view>(
      {"add",  "sub",  "mul", "fma", "mad",  "div",   "rcp", "neg", "abs", "min", "max", "mov", "cvt",
       "selp", "setp", "ex2", "lg2", "sqrt", "rsqrt", "and", "or",  "xor", "shl", "shr", "prmt"});
  return !has_destination(statement) || !std::ranges::contains(kPureMnemonics, statement.mnemonic);
}

std::vector<bool> find_live_statements(const Function& function) {
  std::vector<bool> is_symbol_live(function.symbols.size());
  std::fill_n(is_symbol_live.begin(), function.result_count, true);
  const auto mark_live = [&](int symbol) { is_symbol_live[symbol] = true; };
  std::vector<bool> is_statement_live(function.statements.size());
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t index = function.statements.size(); index-- > 0;) {
      if (is_statement_live[index]) continue;
      const Statement& statement = function.statements[index];
      bool is_live = has_side_effects(statement);
      if (!is_live)
        for_each_symbol(statement.operands[0],
                        [&](int symbol) { is_live = is_live || is_symbol_live[symbol]; });
      if (!is_live) continue;
      is_statement_live[index] = has_changed = true;
      if (statement.guard) for_each_symbol(*statement.guard, mark_live);
      for (const Operand& source : get_sources(statement)) for_each_symbol(source, mark_live);
    }
  }
  return is_statement_live;
}

// By statement: the number of its basic block.
std::vector<int> number_basic_blocks(const Function& function) {
  std::vector<int> numbers(function.statements.size() + 1);
  for (const auto& [index, statement] : std::views::enumerate(function.statements)) {
    if (statement.mnemonic != "bra" && statement.mnemonic != "brx" && statement.mnemonic != "call") continue;
    numbers[index + 1] = 1;
    const auto mark_label = [&](int symbol) {
      numbers[function.symbols[symbol].label_target.value_or(0)] = 1;
    };
    for (const Operand& operand : statement.operands) {
      for_each_symbol(operand, [&](int symbol) {
        mark_label(symbol);
        for (const Operand& target : function.symbols[symbol].branch_targets)
          for_each_symbol(target, mark_label);
      });
    }
  }
  std::partial_sum(numbers.begin(), numbers.end(), numbers.begin());
  return numbers;
}

// Follows each product through the registers that hold it, in the order of the text.
class ProductTracker {
 public:
  explicit ProductTracker(const Function& function)
      : function_(function),
        sole_definitions_(find_sole_definitions(function)),
        is_live_(find_live_statements(function)),
        block_numbers_(number_basic_blocks(function)),
        values_(function.symbols.size()) {}

  std::vector<Addition> find_additions() {
    for (size_t index = 0; index < function_.statements.size(); ++index) visit_statement(index);
    for (Addition& addition : additions_) predict_fusion(addition);
    return std::move(additions_);
  }

 private:
  struct Value {
    ProductUse product;
    size_t definition;
  };

  struct ProductUses {
    int addition_count = 0;
    bool stays_rounded = false;
  };

  std::optional<ProductUse> find_product(int symbol, size_t use) const {
    if (symbol == Operand::kNoSymbol) return std::nullopt;
    const std::optional<Value>& value = values_[symbol];
    if (!value ||
        (sole_definitions_[symbol] == nullptr && block_numbers_[value->definition] != block_numbers_[use]))
      return std::nullopt;
    return value->product;
  }

  // Any use but an addition in the product's block keeps it rounded.
  void mark_rounded(const Operand& operand) {
    for_each_symbol(operand, [&](int symbol) {
      if (const std::optional<Value>& value = values_[symbol])
        uses_[value->product.statement].stays_rounded = true;
    });
  }

  void visit_addition(size_t index, Type type) {
    const Statement& statement = function_.statements[index];
    Addition& addition = additions_.emplace_back(Addition{index, type, {}, is_live_[index]});
    for (auto [operand, product] : std::views::zip(get_sources(statement), addition.products)) {
      product = find_product(get_scalar_symbol(operand), index);
      const Statement* multiply = product ? &function_.statements[product->statement] : nullptr;
      if (multiply != nullptr && !multiply->has_modifier(type.name)) product.reset();
      if (!addition.is_live) continue;
      if (product && block_numbers_[product->statement] == block_numbers_[index] &&
          multiply->has_modifier("ftz") == statement.has_modifier("ftz")) {
        ++uses_[product->statement].addition_count;
      } else {
        mark_rounded(operand);
      }
    }
  }

  void visit_statement(size_t index) {
    const Statement& statement = function_.statements[index];
    const int destination = has_destination(statement) && !statement.guard
                                ? get_scalar_symbol(statement.operands[0])
                                : Operand::kNoSymbol;
    const bool is_negation = statement.mnemonic == "neg" && find_unrounded_type(statement);
    std::optional<ProductUse> result;
    if ((is_negation || statement.mnemonic == "mov") && statement.operands.size() == 2 &&
        destination != Operand::kNoSymbol)
      result = find_product(get_scalar_symbol(statement.operands[1]), index);
    if (result) {
      result->is_negated ^= is_negation;
    } else if (const std::optional<Type> type = find_unrounded_type(statement);
               type && is_fusable_addition(statement)) {
      visit_addition(index, *type);
    } else {
      if (is_live_[index])
        std::ranges::for_each(get_sources(statement), [&](const Operand& source) { mark_rounded(source); });
      if (is_fusable_product(statement)) result = {index, false};
    }
    if (has_destination(statement))
      for_each_symbol(statement.operands[0], [&](int symbol) { values_[symbol].reset(); });
    if (!result || destination == Operand::kNoSymbol) return;
    values_[destination] = {*result, index};
    // A register with several definitions carries the product to another block.
    if (sole_definitions_[destination] == nullptr && statement.mnemonic == "mov")
      uses_[result->statement].stays_rounded = true;
  }

  // Of two products, one with a single use is fused, or else the first. The other stays rounded everywhere.
  void predict_fusion(Addition& addition) {
    std::array<ProductUses*, 2> candidates{};
    for (auto [product, candidate] : std::views::zip(addition.products, candidates)) {
      if (product && !uses_[product->statement].stays_rounded) candidate = &uses_[product->statement];
    }
    auto [first, second] = candidates;
    if (!addition.is_live || (first == nullptr && second == nullptr)) return;
    const bool fuses_second =
        first == nullptr || (second != nullptr && first->addition_count > 1 && second->addition_count == 1);
    addition.prediction = fuses_second ? FusedOperand::second : FusedOperand::first;
    if (ProductUses* other = fuses_second ? first : second) other->stays_rounded = true;
  }

  const Function& function_;
  std::vector<const Statement*> sole_definitions_;
  std::vector<bool> is_live_;
  std::vector<int> block_numbers_;
  std::vector<std::optional<Value>> values_;  // By symbol.
  std::map<size_t, ProductUses> uses_;        // By the product's statement.
  std::vector<Addition> additions_;
};

}  // namespace

bool is_fusable_product(const Statement& statement) {
  const std::string& mnemonic = statement.mnemonic;
  if ((mnemonic != "mul" && mnemonic != "div" && mnemonic != "rcp") || statement.has_modifier("sat") ||
      !find_unrounded_type(statement))
    return false;
  if (mnemonic == "rcp") return statement.operands.size() == 2 && !statement.has_modifier("ftz");
  return statement.operands.size() == 3;
}

std::vector<Addition> find_additions(const Function& function) {
  return ProductTracker(function).find_additions();
}

}  // namespace lanecheck::emulator::ptx
