#include "reference/emulator/ptx/syntax/syntax.h"

#include <algorithm>
#include <array>

namespace lanecheck::emulator::ptx {

std::optional<Type> find_type(std::string_view name) {
  using enum Type::Kind;
  static constexpr auto kTypes = std::to_array<Type>({kPredicateType,
                                                      {"b8", untyped, 8},
                                                      {"b16", untyped, 16},
                                                      {"b32", untyped, 32},
                                                      {"b64", untyped, 64},
                                                      {"b128", untyped, 128},
                                                      {"u8", unsigned_integer, 8},
                                                      {"u16", unsigned_integer, 16},
                                                      {"u32", unsigned_integer, 32},
                                                      {"u64", unsigned_integer, 64},
                                                      {"u16x2", unsigned_integer, 32},
                                                      {"s8", signed_integer, 8},
                                                      {"s16", signed_integer, 16},
                                                      {"s32", signed_integer, 32},
                                                      {"s64", signed_integer, 64},
                                                      {"s16x2", signed_integer, 32},
                                                      {"f16", floating_point, 16},
                                                      {"f16x2", floating_point, 32},
                                                      {"bf16", floating_point, 16},
                                                      {"bf16x2", floating_point, 32},
                                                      {"tf32", floating_point, 32},
                                                      {"f32", floating_point, 32},
                                                      {"f64", floating_point, 64},
                                                      {"e4m3", floating_point, 8},
                                                      {"e5m2", floating_point, 8},
                                                      {"e4m3x2", floating_point, 16},
                                                      {"e5m2x2", floating_point, 16}});
  const auto type = std::ranges::find(kTypes, name, &Type::name);
  return type != kTypes.end() ? std::optional(*type) : std::nullopt;
}

Type get_untyped(int bits) {
  return {bits == 64 ? "b64" : bits == 16 ? "b16" : "b32", Type::Kind::untyped, bits};
}

}  // namespace lanecheck::emulator::ptx
