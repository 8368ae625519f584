// The additions that ptxas may fuse, and the rules that it usually follows.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "reference/emulator/ptx/syntax/syntax.h"

namespace lanecheck::emulator::ptx {

// Which operand's product is fused. The values are the characters of a fusion record.
enum class FusedOperand : char { none = '0', first = '1', second = '2' };

// An operand that is a product, perhaps copied or negated.
struct ProductUse {
  size_t statement;
  bool is_negated;
};

struct Addition {
  size_t statement;
  Type type;
  std::array<std::optional<ProductUse>, 2> products;
  bool is_live;  // Its result can reach memory or control flow.
  FusedOperand prediction = FusedOperand::none;
};

// An unrounded multiply, or an approximate division or reciprocal, whose last step is one.
bool is_fusable_product(const Statement& statement);
// Every unrounded add and sub, in order.
std::vector<Addition> find_additions(const Function& function);

}  // namespace lanecheck::emulator::ptx
