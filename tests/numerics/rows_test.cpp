#include "reference/numerics/rows.h"

#include <fmt/format.h>

#include <cstring>
#include <vector>

#include "reference/numerics/convert.h"
#include "tests/numerics/support.h"

namespace lanecheck {
namespace {

constexpr uint8_t kGuardByte = 0xa5;
constexpr float kGuardValue = 1.2345678F;

// Every high half, over low halves that reach the ties of each format and their neighbours.
std::vector<float> make_test_inputs() {
  std::vector<float> inputs;
  for (const uint32_t low : {0x0000, 0x0001, 0x0fff, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x6000, 0x7fff,
                             0x8000, 0x8001, 0xc000, 0xefff, 0xf000, 0xffff}) {
    // An odd multiplier visits them all, and puts unlike values in neighbouring lanes.
    for (uint32_t i = 0; i <= 0xffff; ++i) inputs.push_back(make_float((i * 40503) << 16 | low));
  }
  return inputs;
}

// Codes start at `offset` in a buffer that has guard bytes on both sides.
void check_narrow(DType type, const std::vector<float>& in, int64_t n, int offset, Overflow overflow) {
  const int64_t element_bytes = get_element_bytes(type);
  std::vector<uint8_t> expected(offset + (n + 16) * element_bytes, kGuardByte);
  for (int64_t i = 0; i < n; ++i) {
    const uint32_t code = narrow_bits(type, in[offset + i], overflow);
    std::memcpy(&expected[offset + i * element_bytes], &code, element_bytes);
  }
  for_each_simd_target([&] {
    std::vector<uint8_t> out(expected.size(), kGuardByte);
    narrow_row(type, &in[offset], &out[offset], n, overflow);
    for (size_t i = 0; i < out.size(); ++i) {
      if (out[i] == expected[i]) continue;
      FAIL(fmt::format("byte {} is {:#x}, not {:#x}", i - offset, out[i], expected[i]));
    }
  });
}

void check_widen(DType type, int64_t n, int offset) {
  const int64_t element_bytes = get_element_bytes(type);
  std::vector<uint8_t> in(offset + n * element_bytes);
  std::vector<float> expected(offset + n + 16, kGuardValue);
  for (int64_t i = 0; i < n; ++i) {
    const uint32_t code = (i + 1) * 2654435761U;
    std::memcpy(&in[offset + i * element_bytes], &code, element_bytes);
    expected[offset + i] = widen_bits(type, code);
  }
  for_each_simd_target([&] {
    std::vector<float> out(expected.size(), kGuardValue);
    widen_row(type, in.data() + offset, &out[offset], n);
    require_same_bits(out, expected);
  });
}

void check_round(DType type, const std::vector<float>& in, int64_t n, int offset) {
  std::vector<float> initial_values(offset + n + 16, kGuardValue);
  std::vector<float> expected = initial_values;
  for (int64_t i = offset; i < offset + n; ++i) {
    initial_values[i] = in[i];
    expected[i] = widen_bits(type, narrow_bits(type, in[i]));
  }
  for_each_simd_target([&] {
    std::vector<float> values = initial_values;
    round_row(type, &values[offset], n);
    require_same_bits(values, expected);
  });
}

void check_rows(const std::vector<float>& in, int64_t n, int offset) {
  for (const DType type : kConvertibleTypes) {
    INFO(fmt::format("{}, {} values at offset {}", get_name(type), n, offset));
    check_narrow(type, in, n, offset, Overflow::ieee);
    check_narrow(type, in, n, offset, Overflow::saturate);
    check_widen(type, n, offset);
    check_round(type, in, n, offset);
  }
}

TEST_CASE("rows have the scalar bits for every code, tie and special value") {
  const std::vector<float> in = make_test_inputs();
  check_rows(in, std::ssize(in), 0);
}

TEST_CASE("rows of any length and alignment write their elements and nothing else") {
  const std::vector<float> in = make_test_inputs();
  for (int n = 0; n <= 130; ++n) check_rows(in, n, n % 7);
}

}  // namespace
}  // namespace lanecheck
