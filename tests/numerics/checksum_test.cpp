#include "reference/numerics/checksum.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <map>
#include <numeric>
#include <sstream>
#include <vector>

#include "reference/error.h"
#include "reference/numerics/special_functions.h"
#include "tests/numerics/support.h"

namespace lanecheck {
namespace {

using RecordedChecksums = std::map<UnaryUnit, std::vector<uint64_t>>;

RecordedChecksums read_checksum_file(const char* path) {
  std::ifstream file(path);
  std::vector<UnaryUnit> columns;
  RecordedChecksums recording;
  for (std::string line; std::getline(file, line);) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream fields(line);
    std::string field;
    fields >> field;
    if (columns.empty()) {
      while (fields >> field) {
        const auto units = get_all_unary_units();
        const auto unit = std::ranges::find(units, field, [](UnaryUnit known) { return get_name(known); });
        REQUIRE((unit != units.end()));
        columns.push_back(*unit);
      }
    } else {
      for (const UnaryUnit unit : columns) {
        fields >> field;
        recording[unit].push_back(std::stoull(field, nullptr, 16));
      }
    }
  }
  return recording;
}

// The GPU's checksums by unit and bucket.
RecordedChecksums read_recording() {
  RecordedChecksums recording = read_checksum_file(LANECHECK_TEST_DATA "/h100/checksums.csv");
  recording.merge(read_checksum_file(LANECHECK_TEST_DATA "/h100/function_checksums.csv"));
  REQUIRE(recording.size() == 16);
  for (const auto& column : recording) REQUIRE(column.second.size() == kBucketCount);
  return recording;
}

uint64_t compute_scalar_checksum(UnaryUnit unit, int bucket) {
  uint64_t sum = 0;
  for (uint64_t fraction = 0; fraction < kBucketSize; fraction += get_input_step(unit)) {
    sum += apply_unary_unit(unit, bucket * kBucketSize + fraction) * (2 * fraction + 1);
  }
  return sum;
}

void check_buckets(UnaryUnit unit, const std::vector<uint64_t>& recorded, const std::vector<int>& buckets,
                   uint64_t (*checksum)(UnaryUnit, int)) {
  std::vector<uint64_t> computed(buckets.size());
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < buckets.size(); ++i) computed[i] = checksum(unit, buckets[i]);
  for (size_t i = 0; i < buckets.size(); ++i) {
    INFO(fmt::format("{}, bucket {}", get_name(unit), buckets[i]));
    CHECK(computed[i] == recorded[buckets[i]]);
  }
}

std::vector<int> list_all_buckets() {
  std::vector<int> buckets(kBucketCount);
  std::ranges::iota(buckets, 0);
  return buckets;
}

// The buckets where a unit changes behaviour. Adding 256 to a bucket makes it negative.
std::vector<int> list_boundary_buckets(UnaryUnit unit) {
  if (get_input_step(unit) > 1) return list_all_buckets();
  switch (unit) {
    case UnaryUnit::sqrt:
      return {126, 127, 255};
    case UnaryUnit::lg2:
      return {1, 126, 127, 128};
    case UnaryUnit::sin:
    case UnaryUnit::cos:
      return {127, 256 + 129, 151};
    case UnaryUnit::tanh:
      return {118, 119, 120, 121, 122, 123, 124, 125, 126, 127, 128, 256 + 129, 130};
    case UnaryUnit::ex2:
      return {104, 126, 127, 133, 134, 255, 256 + 103, 256 + 104, 256 + 126, 256 + 133, 256 + 134, 511};
    case UnaryUnit::rcp:
      return {0, 1, 127, 252, 253, 255, 256, 256 + 128, 256 + 253, 511};
    case UnaryUnit::rsqrt:
      return {0, 1, 126, 127, 254, 255, 256, 256 + 127, 511};
    case UnaryUnit::e4m3fn:
      return {117, 120, 135, 255, 256 + 116, 256 + 121, 256 + 136, 511};
    case UnaryUnit::e5m2:
      return {110, 112, 142, 255, 256 + 109, 256 + 113, 256 + 143, 511};
    case UnaryUnit::f16:
      return {102, 112, 142, 255, 256 + 101, 256 + 113, 256 + 143, 511};
    default:
      return {0, 127, 254, 255, 256, 256 + 1, 256 + 254, 511};
  }
}

// Only conversions have vector code beside their scalar definition.
bool is_conversion(UnaryUnit unit) { return find_dtype(get_name(unit)).has_value(); }

TEST_CASE("sampled buckets have the GPU's checksums") {
  for (const auto& [unit, recorded] : read_recording()) {
    check_buckets(unit, recorded, list_boundary_buckets(unit), compute_bucket_checksum);
    if (is_conversion(unit)) check_buckets(unit, recorded, {256 + 126, 127}, compute_scalar_checksum);
  }
}

TEST_CASE("exhaustive" * doctest::skip() * doctest::description("all 2^32 inputs of every recorded unit")) {
  const std::vector<int> buckets = list_all_buckets();
  for (const auto& column : read_recording()) {
    const auto check_all_buckets = [&](auto checksum) {
      check_buckets(column.first, column.second, buckets, checksum);
    };
    if (is_conversion(column.first)) {
      check_all_buckets(compute_scalar_checksum);
      for_each_simd_target([&] { check_all_buckets(compute_bucket_checksum); });
    } else {
      check_all_buckets(compute_bucket_checksum);
    }
  }
}

TEST_CASE("the FNUZ units, which the H100 lacks, saturate") {
  for (const UnaryUnit unit : {UnaryUnit::e4m3fnuz, UnaryUnit::e5m2fnuz}) {
    CHECK(apply_unary_unit(unit, get_bits(-1e9F)) == 0xff);
    CHECK(compute_bucket_checksum(unit, 200) == uint64_t{0x7f} * kBucketSize * kBucketSize);
    CHECK(compute_bucket_checksum(unit, 256 + 120) == compute_scalar_checksum(unit, 256 + 120));
  }
}

// The weights sum to 2^46, so a result that is constant over a bucket counts by its low 18 bits only.
TEST_CASE("special functions at the extremes, which a checksum cannot distinguish") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kSubnormal = 0x1p-130F;
  struct Row {
    float input, ex2, rcp, rsqrt;
  };
  const float nan = make_float(0x7fffffff);
  for (const Row& row :
       {Row{0.0F, 1, kInfinity, kInfinity}, Row{-0.0F, 1, -kInfinity, -kInfinity},
        Row{kSubnormal, 1, kInfinity, kInfinity}, Row{-kSubnormal, 1, -kInfinity, -kInfinity},
        Row{0x1p-100F, 1, 0x1p100F, 0x1p50F}, Row{-0x1p-100F, 1, -0x1p100F, nan}, Row{1, 2, 1, 1},
        Row{-4, 0.0625F, -0.25F, nan}, Row{256, kInfinity, 0x1p-8F, 0x1p-4F}, Row{-128, 0, -0x1p-7F, nan},
        Row{0x1p126F, kInfinity, 0x1p-126F, 0x1p-63F}, Row{-0x1p127F, 0, -0.0F, nan},
        Row{kInfinity, kInfinity, 0, 0}, Row{-kInfinity, 0, -0.0F, nan},
        Row{make_float(0xff800001), nan, nan, nan}}) {
    CAPTURE(row.input);
    CHECK(get_bits(approximate_ex2(row.input)) == get_bits(row.ex2));
    CHECK(get_bits(approximate_rcp(row.input)) == get_bits(row.rcp));
    CHECK(get_bits(approximate_rsqrt(row.input)) == get_bits(row.rsqrt));
  }
}

TEST_CASE("sqrt, lg2, sin, cos and tanh at zeros, subnormals and infinities") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  struct Row {
    float input, sqrt, lg2, sin, cos, tanh;
  };
  const float nan = make_float(0x7fffffff);
  for (const Row& row :
       {Row{0.0F, 0, -kInfinity, 0, 1, 0}, Row{-0.0F, -0.0F, -kInfinity, -0.0F, 1, -0.0F},
        Row{-0x1p-130F, -0.0F, -kInfinity, -0.0F, 1, -0x1p-130F},
        Row{kInfinity, kInfinity, kInfinity, nan, nan, 1}, Row{-kInfinity, nan, nan, nan, nan, -1}}) {
    CAPTURE(row.input);
    CHECK(get_bits(approximate_sqrt(row.input)) == get_bits(row.sqrt));
    CHECK(get_bits(approximate_lg2(row.input)) == get_bits(row.lg2));
    CHECK(get_bits(approximate_sin(row.input)) == get_bits(row.sin));
    CHECK(get_bits(approximate_cos(row.input)) == get_bits(row.cos));
    CHECK(get_bits(approximate_tanh(row.input)) == get_bits(row.tanh));
  }
}

// A checksum also cannot detect a sign or an exponent that is wrong throughout a bucket.
TEST_CASE("special functions are near the true values in every binade") {
  for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 65521) {
    const float x = make_float(bits);
    if (!std::isnormal(x)) continue;
    const auto check = [x](float actual, double exact, double tolerance = 0x1p-21) {
      if (!std::isnormal(static_cast<float>(exact)) || std::abs(actual / exact - 1) <= tolerance) return;
      FAIL(fmt::format("at {:a}: {:a}, but the true value is {:a}", x, actual, exact));
    };
    check(approximate_ex2(x), std::exp2(double{x}));
    check(approximate_rcp(x), 1 / double{x});
    check(approximate_rsqrt(x), 1 / std::sqrt(double{x}));
    check(approximate_sqrt(x), std::sqrt(double{x}));
    check(approximate_tanh(x), std::tanh(double{x}), 0x1p-16);
    // These have absolute errors, so they are compared away from their zeros.
    if (std::abs(x - 1) > 0.5) check(approximate_lg2(x), std::log2(double{x}));
    if (std::abs(x) < 8) {
      check(approximate_sin(x) + 2, std::sin(double{x}) + 2, 0x1p-19);
      check(approximate_cos(x) + 2, std::cos(double{x}) + 2, 0x1p-19);
    }
  }
}

TEST_CASE("a bucket out of range is refused") {
  CHECK_THROWS_AS(compute_bucket_checksum(UnaryUnit::ex2, kBucketCount), InvalidInputError);
  CHECK_THROWS_AS(compute_bucket_checksum(UnaryUnit::ex2, -1), InvalidInputError);
}

}  // namespace
}  // namespace lanecheck
