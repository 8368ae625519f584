#include "reference/numerics/convert.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "reference/error.h"
#include "tests/numerics/support.h"

namespace lanecheck {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr uint32_t kNone = 0;

// A format as its manual gives it, sharing nothing with minifloat.h.
struct FormatSpecification {
  DType type;
  int fraction_bits;
  int bias;
  uint32_t sign;
  uint32_t max_code;
  uint32_t infinity;
  uint32_t nan;
  double max_value;
};

constexpr std::array<FormatSpecification, 6> kSpecifications{
    {{DType::f16, 10, 15, 0x8000, 0x7bff, 0x7c00, 0x7fff, 65504},
     {DType::bf16, 7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fff, 0x1.fep127},
     {DType::e4m3fn, 3, 7, 0x80, 0x7e, kNone, 0x7f, 448},
     {DType::e5m2, 2, 15, 0x80, 0x7b, 0x7c, 0x7f, 57344},
     {DType::e4m3fnuz, 3, 8, 0x80, 0x7f, kNone, 0x80, 240},
     {DType::e5m2fnuz, 2, 16, 0x80, 0x7f, kNone, 0x80, 57344}}};

// Rounds by searching the list of all values.
struct ReferenceConverter {
  explicit ReferenceConverter(const FormatSpecification& description) : specification(description) {
    const uint32_t per_binade = 1U << specification.fraction_bits;
    for (uint32_t code = 0; code <= specification.max_code + 1; ++code) {
      const int field = static_cast<int>(code / per_binade);
      const double fraction = static_cast<double>(code % per_binade) / per_binade;
      values.push_back(field == 0 ? std::ldexp(fraction, 1 - specification.bias)
                                  : std::ldexp(1 + fraction, field - specification.bias));
    }
  }

  uint32_t find_nearest_code(double x, Overflow overflow) const {
    if (std::isnan(x)) return specification.nan;
    const double magnitude = std::min(std::abs(x), values.back());
    auto code = static_cast<uint32_t>(std::ranges::lower_bound(values, magnitude) - values.begin());
    if (code > 0) {
      const double midpoint = (values[code - 1] + values[code]) / 2;
      if (magnitude < midpoint || (magnitude == midpoint && code % 2 == 1)) --code;
    }
    if (code > specification.max_code) {
      if (overflow == Overflow::ieee && specification.infinity == kNone) return specification.nan;
      code = overflow == Overflow::ieee ? specification.infinity : specification.max_code;
    }
    if (code == 0 && specification.nan == specification.sign) return 0;
    return std::signbit(x) ? code + specification.sign : code;
  }

  float decode_value(uint32_t code) const {
    const uint32_t magnitude = code % specification.sign;
    const bool is_infinite = specification.infinity != kNone && magnitude == specification.infinity;
    if (code == specification.nan || (magnitude > specification.max_code && !is_infinite)) {
      return make_float(specification.type == DType::bf16 ? code << 16 : 0x7fffffff);
    }
    return static_cast<float>((code == magnitude ? 1 : -1) * (is_infinite ? kInfinity : values[magnitude]));
  }

  // Every value and every tie with the neighbours that Real has, and the extremes, in both signs.
  template <class Real>
  std::vector<Real> make_test_inputs() const {
    using Limits = std::numeric_limits<Real>;
    std::vector<Real> inputs{Limits::denorm_min(), Limits::min(),       Limits::max(),
                             Limits::infinity(),   Limits::quiet_NaN(), Limits::signaling_NaN()};
    for (uint32_t code = 0; code <= specification.max_code; ++code) {
      for (const double point : {values[code], (values[code] + values[code + 1]) / 2}) {
        const auto x = static_cast<Real>(point);
        inputs.insert(inputs.end(), {std::nextafter(x, Real{0}), x, std::nextafter(x, Limits::infinity())});
      }
    }
    for (int exponent = Limits::min_exponent - Limits::digits; exponent < Limits::max_exponent; ++exponent) {
      inputs.insert(inputs.end(), {std::ldexp(Real{1}, exponent), std::ldexp(Real{1.3F}, exponent)});
    }
    for (size_t i = inputs.size(); i-- > 0;) inputs.push_back(-inputs[i]);
    return inputs;
  }

  FormatSpecification specification;
  std::vector<double> values;  // by code, and last the value that an unbounded exponent would give next
};

static_assert(narrow<E4M3FN>(464.0F).bits == 0x7e && widen(F16{0x0001}) == 0x1p-24F, "usable in constants");

TEST_CASE("every code widens to the manual's value") {
  for (const FormatSpecification& specification : kSpecifications) {
    const ReferenceConverter converter(specification);
    CHECK(converter.values[specification.max_code] == specification.max_value);
    CHECK(get_max_finite(specification.type) == specification.max_value);
    for (uint32_t code = 0; code < 2 * specification.sign; ++code) {
      INFO(fmt::format("{} {:#x}", get_name(specification.type), code));
      REQUIRE(get_bits(widen_bits(specification.type, code)) == get_bits(converter.decode_value(code)));
    }
  }
}

TEST_CASE("narrowing finds the nearest value, from f32 and straight from f64") {
  for (const FormatSpecification& specification : kSpecifications) {
    const ReferenceConverter converter(specification);
    for (const Overflow overflow : {Overflow::ieee, Overflow::saturate}) {
      INFO(fmt::format("{}, saturating: {}", get_name(specification.type), overflow == Overflow::saturate));
      for (const float x : converter.make_test_inputs<float>()) {
        INFO(fmt::format("{:a}", x));
        REQUIRE(narrow_bits(specification.type, x, overflow) == converter.find_nearest_code(x, overflow));
      }
      for (const double x : converter.make_test_inputs<double>()) {
        INFO(fmt::format("{:a}", x));
        const double expected = converter.decode_value(converter.find_nearest_code(x, overflow));
        REQUIRE(get_bits(round_to(specification.type, x, overflow)) == get_bits(expected));
      }
    }
  }
}

TEST_CASE("get_ulp is the gap to the next value up") {
  for (const FormatSpecification& specification : kSpecifications) {
    const ReferenceConverter converter(specification);
    for (uint32_t code = 0; code <= specification.max_code; ++code) {
      const double low = converter.values[code];
      const double high = converter.values[code + 1];
      INFO(fmt::format("{} {:#x}", get_name(specification.type), code));
      REQUIRE(get_ulp(specification.type, low) == high - low);
      REQUIRE(get_ulp(specification.type, -std::nextafter(high, 0)) == high - low);
    }
  }
  CHECK(get_ulp(DType::f32, 1) == 0x1p-23);
  CHECK(get_ulp(DType::f32, 0) == 0x1p-149);
  CHECK(get_ulp(DType::f16, -kInfinity) == kInfinity);
  CHECK(get_ulp(DType::int8, 100) == 1);
}

TEST_CASE("f32 rounds as the host does") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int i = 0; i < 100000; ++i) {
    const uint32_t bits = random() & 0xff7fffff;
    const double tie = (double{make_float(bits)} + make_float(bits + 1)) / 2;
    for (const double x : {std::nextafter(tie, -kInfinity), tie, std::nextafter(tie, kInfinity)}) {
      INFO(fmt::format("{:a}", x));
      REQUIRE(get_bits(round_to(DType::f32, x)) == get_bits(double{static_cast<float>(x)}));
    }
  }
  constexpr double kMaxFinite = 0x1.fffffep127;
  CHECK(get_max_finite(DType::f32) == kMaxFinite);
  CHECK(round_to(DType::f32, 0x1.fffffefp127) == kMaxFinite);
  CHECK(round_to(DType::f32, 0x1.ffffffp127) == kInfinity);
  CHECK(round_to(DType::f32, -1e300, Overflow::saturate) == -kMaxFinite);
  CHECK(narrow_bits(DType::f32, make_float(0xff800000), Overflow::saturate) == 0xff7fffff);
  CHECK(narrow_bits(DType::f32, make_float(0xffc00123)) == 0xffc00123);
}

TEST_CASE("int8 rounds to nearest even, clamps, and turns NaN into zero") {
  for (int eighths = -1100; eighths <= 1100; ++eighths) {
    const float x = eighths / 8.0F;
    const int expected = std::clamp(static_cast<int>(std::nearbyint(x)), -128, 127);
    CAPTURE(x);
    REQUIRE(narrow_bits(DType::int8, x) == (expected & 0xff));
    REQUIRE(widen_bits(DType::int8, expected & 0xff) == expected);
    REQUIRE(get_bits(round_to(DType::int8, x)) == get_bits(static_cast<double>(expected)));
  }
  CHECK(narrow_bits(DType::int8, std::nanf("")) == 0);
  CHECK(round_to(DType::int8, -kInfinity) == -128);
  CHECK(round_to(DType::int8, std::nextafter(0.5, 1)) == 1);
  CHECK(get_max_finite(DType::int8) == 127);
}

TEST_CASE("other types are refused by name") {
  CHECK_THROWS_WITH_AS(widen_bits(DType::int32, 0), doctest::Contains("int32"), InvalidInputError);
  CHECK_THROWS_WITH_AS(narrow_bits(DType::uint8, 0), doctest::Contains("uint8"), InvalidInputError);
}

}  // namespace
}  // namespace lanecheck
