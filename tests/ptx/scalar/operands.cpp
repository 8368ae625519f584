#include "operands.h"

#include <algorithm>
#include <array>

namespace lanecheck::scalar_tests {
namespace {

uint64_t make_mask(uint64_t bits) { return bits >= 64 ? ~uint64_t{0} : (uint64_t{1} << bits) - 1; }

// 0 for a type that is not floating-point.
int get_fraction_bits(const std::string& type) {
  if (type == "bf16") return 7;
  if (type == "f16") return 10;
  if (type == "f32") return 23;
  return type == "f64" ? 52 : 0;
}

uint64_t get_float_edge(int bits, int fraction_bits, size_t index) {
  const uint64_t min_normal = uint64_t{1} << fraction_bits;
  const uint64_t infinity = make_mask(bits - 1) - (min_normal - 1);
  const uint64_t one = (infinity >> 1) & infinity;
  const std::array<uint64_t, kEdgeValueCount / 2> magnitudes{
      0,
      1,
      min_normal - 1,
      min_normal,
      min_normal + 1,
      one - min_normal,  // 0.5
      one - 1,
      one,
      one + 1,
      one + min_normal / 2,               // 1.5
      one + min_normal + min_normal / 4,  // 2.5
      infinity - min_normal,
      infinity - 1,
      infinity,
      infinity + 5,                        // A signalling NaN.
      infinity + min_normal / 4 * 3 + 2};  // A quiet NaN.
  return magnitudes[index / 2] | uint64_t{index % 2} << (bits - 1);
}

uint64_t get_integer_edge(int bits, size_t index) {
  const uint64_t half_range = uint64_t{1} << (bits / 2);
  const uint64_t max_signed = make_mask(bits - 1);
  const std::array<uint64_t, kEdgeValueCount / 2> values{
      0,         1,        2,         7,          31,
      127,       128,      255,       256,        32767,
      65520,     0x7fffff, 0x1000001, half_range, max_signed - 1,
      max_signed};
  return (index % 2 == 0 ? values[index / 2] : ~values[index / 2]) & make_mask(bits);
}

// Its low bits are often all clear or all set, which gives ties and their neighbours at every precision.
uint64_t draw_bit_pattern(int bits, Generator& generator) {
  const uint64_t value = generator() & make_mask(bits);
  const uint64_t low_bits = make_mask(generator() % (bits + 1));
  const std::array patterns{
      value, value, value & ~low_bits, value & ~low_bits, value | low_bits, (value & ~low_bits) | 1};
  return patterns[generator() % patterns.size()];
}

uint64_t draw_float(int bits, int fraction_bits, Generator& generator) {
  const auto bias = static_cast<int64_t>(make_mask(bits - fraction_bits - 2));
  // Where some format or integer type overflows or underflows, and where a product does.
  const std::array<int64_t, 19> boundaries{-149, -133, -126, -24, -16, -14,   -9,        -6,   7,       8,
                                           15,   23,   31,   63,  127, -bias, -bias / 2, bias, bias / 2};
  const int64_t boundary = boundaries[generator() % boundaries.size()];
  const int64_t centre = generator() % 2 == 0 || std::abs(boundary) > bias ? 0 : boundary;
  int64_t field = bias + centre + static_cast<int64_t>(generator() % 7) - 3;
  if (generator() % 8 == 0) field = static_cast<int64_t>(generator() % (2 * bias + 1));
  const uint64_t sign = generator() % 2;
  return sign << (bits - 1) |
         static_cast<uint64_t>(std::clamp<int64_t>(field, 0, 2 * bias)) << fraction_bits |
         draw_bit_pattern(fraction_bits, generator);
}

}  // namespace

int get_register_bits(const std::string& type) {
  if (type == "pred") return 1;
  if (type.ends_with("16")) return 16;
  return type.ends_with("64") ? 64 : 32;
}

uint64_t get_edge_value(const std::string& type, size_t index) {
  index %= kEdgeValueCount;
  if (type.ends_with("x2")) {
    const std::string element = type.substr(0, type.size() - 2);
    return get_edge_value(element, index) | get_edge_value(element, 5 * index + 3) << 16;
  }
  if (type == "bit_index") return index;
  if (type == "bit_offset") return static_cast<uint32_t>(index - 16);
  if (type == "count") {
    constexpr std::array<uint64_t, 8> kCounts{0, 15, 31, 63, 127, 254, 0x7ffffffe, 0xfffffffc};
    return kCounts[index / 4] + index % 4;
  }
  if (type == "pred") return index % 2;
  const int fraction_bits = get_fraction_bits(type);
  return fraction_bits == 0 ? get_integer_edge(get_register_bits(type), index)
                            : get_float_edge(get_register_bits(type), fraction_bits, index);
}

uint64_t draw_random_value(const std::string& type, Generator& generator) {
  if (type.ends_with("x2")) {
    const std::string element = type.substr(0, type.size() - 2);
    const uint64_t low = draw_random_value(element, generator);
    return low | draw_random_value(element, generator) << 16;
  }
  if (type == "bit_index") return generator() % 32;
  if (type == "bit_offset") return static_cast<uint32_t>(generator() % 41 - 20);
  if (type == "count") return generator() % 70;
  if (type == "pred") return generator() % 2;
  const int bits = get_register_bits(type);
  if (get_fraction_bits(type) != 0) return draw_float(bits, get_fraction_bits(type), generator);
  const int significant_bits = generator() % 2 == 0 ? bits : static_cast<int>(1 + generator() % bits);
  const uint64_t value = draw_bit_pattern(significant_bits, generator);
  return (generator() % 2 == 0 ? value : 0 - value) & make_mask(bits);
}

}  // namespace lanecheck::scalar_tests
