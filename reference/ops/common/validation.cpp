#include "reference/ops/common/validation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "reference/error.h"
#include "reference/ops/common/value_checks.h"

namespace lanecheck {
namespace {

// The sentence to append to a type error if `tensor` seems to have been converted to f32 from one of `types`.
std::string make_widening_hint(const Tensor& tensor, const DTypes& types) {
  const auto original = std::ranges::find_if(
      types, [&](DType type) { return get_traits(type).bit_width == 16 && is_widened_from(type, tensor); });
  const auto has_nonzero_value = [&](const Range& range) {
    return std::any_of(tensor.get_data<float>() + range.begin, tensor.get_data<float>() + range.end,
                       [](float value) { return value != 0; });
  };
  if (original == types.end() || std::ranges::none_of(tensor.get_resident_ranges(), has_nonzero_value))
    return {};
  return fmt::format(
      ". Its values are all representable in {0}: if it was converted when saved, as by tensor.float(), pass "
      "it in {0}",
      get_name(*original));
}

}  // namespace

Tensor InputReader::read_input(const std::string& name, const DTypes& types) const {
  require(has_input(name), "input {} is missing", name);
  const Tensor& tensor = call_.get_inputs().at(name);
  if (std::ranges::contains(types, tensor.get_dtype())) return tensor;
  const auto allowed_names = types | std::views::transform([](DType type) { return get_name(type); });
  throw_invalid_input("{} has type {}; it must be {}{}", name, get_name(tensor.get_dtype()),
                      fmt::join(allowed_names, " or "), make_widening_hint(tensor, types));
}

Tensor InputReader::read_input(const std::string& name, const DTypes& types, const Shape& pattern) const {
  Tensor tensor = read_input(name, types);
  require_shape(name, tensor, pattern);
  return tensor;
}

Tensor InputReader::read_cache(const std::string& name, DType activation, const DTypes& quantized_types,
                               const Target& target) {
  DTypes types{activation};
  types.append_range(quantized_types);
  if (std::ranges::contains(quantized_types, target.e4m3)) types.push_back(DType::uint8);
  const Tensor cache = read_input(name, types);
  if (cache.get_dtype() == DType::uint8) call_.set_input_dtype(name, target.e4m3);
  return call_.get_inputs().at(name);
}

std::pair<Tensor, Tensor> InputReader::read_kv_caches(const std::pair<std::string, std::string>& names,
                                                      DType activation, int64_t head_count, int64_t head_dim,
                                                      const Target& target) {
  require(has_input(names.first), "input {} is missing", names.first);
  const Tensor keys = call_.get_inputs().at(names.first);
  const int64_t row_width = keys.get_rank() == 2 ? head_count * head_dim : head_dim;
  const bool is_fp4 = keys.get_dtype() == DType::e2m1 ||
                      (keys.get_dtype() == DType::uint8 && keys.get_rank() >= 2 && keys.get_rank() <= 4 &&
                       2 * keys.get_dim(-1) == row_width && head_dim % 2 == 0);
  if (is_fp4) call_.add_form("fp4_cache");
  const auto read_one_cache = [&](const std::string& name) {
    if (name.empty()) return Tensor();
    if (!is_fp4) return read_cache(name, activation, kCacheCodeTypes, target);
    const Tensor cache = read_input(name, {keys.get_dtype()});
    require_shape(name, cache, Shape(keys.get_rank(), kAnySize));
    call_.set_input_dtype(name, DType::e2m1);
    return call_.get_inputs().at(name);
  };
  return {read_one_cache(names.first), read_one_cache(names.second)};
}

void InputReader::require_absent(const std::vector<std::string>& names, std::string_view reason) const {
  for (const std::string& name : names) require(!has_input(name), "{} is given, but {}", name, reason);
}

void require_shape(const std::string& name, const Tensor& tensor, const Shape& pattern) {
  const auto matches_dim = [](int64_t dim, int64_t expected_dim) {
    return expected_dim == kAnySize || dim == expected_dim;
  };
  if (std::ranges::equal(tensor.get_shape(), pattern, matches_dim)) return;
  std::vector<std::string> dims;
  for (const int64_t dim : pattern) dims.push_back(dim == kAnySize ? "any" : std::to_string(dim));
  throw_invalid_input("{} has shape {}; it must be ({})", name, format_shape(tensor.get_shape()),
                      fmt::join(dims, ", "));
}

std::vector<int64_t> read_positions(const Tensor& positions, int64_t row_count) {
  std::vector<int64_t> values(positions.size());
  for (int64_t token = 0; token < positions.size(); ++token) {
    values[token] = positions.get_integer(token);
    require(values[token] >= 0 && values[token] < row_count,
            "positions[{}] is {}, outside the table's {} rows", token, values[token], row_count);
  }
  return values;
}

SlotWrites read_slot_writes(const std::string& name, const Tensor& mapping, int64_t capacity,
                            int64_t padding_slot) {
  SlotWrites writes;
  std::unordered_map<int64_t, int64_t> token_by_slot(mapping.size());
  for (int64_t token = 0; token < mapping.size(); ++token) {
    const int64_t slot = mapping.get_integer(token);
    const bool is_skipped = slot < 0 || slot == padding_slot;
    writes.row_of_token.push_back(is_skipped ? -1 : writes.count_rows());
    if (is_skipped) continue;
    require(slot < capacity, "{}[{}] is {}, past the cache's {} slots", name, token, slot, capacity);
    const int64_t first_token = token_by_slot.try_emplace(slot, token).first->second;
    require(first_token == token, "{} assigns slot {} to both token {} and token {}", name, slot, first_token,
            token);
    writes.slots.push_back(slot);
  }
  return writes;
}

}  // namespace lanecheck
