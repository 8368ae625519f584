#include "reference/numerics/matrix_unit.h"

#include <H5Cpp.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <vector>

#include "reference/error.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/mma_form.h"
#include "tests/numerics/support.h"

namespace lanecheck {
namespace {

// c (m, n) + a (m, k) * b (k, n), densely stored.
struct MatmulOperands {
  DType type;
  int m, n, k;
  std::vector<uint16_t> a, b;
  std::vector<float> c;
  MatrixUnit unit = MatrixUnit::sm90;
};

std::vector<float> compute_scalar_reference(const MatmulOperands& p) {
  std::vector<float> d = p.c;
  for (int j = 0; j < p.n; ++j) {
    std::vector<uint32_t> column(p.k);
    for (int k = 0; k < p.k; ++k) column[k] = p.b[k * p.n + j];
    for (int i = 0; i < p.m; ++i) {
      const std::vector<uint32_t> row(&p.a[i * p.k], &p.a[i * p.k] + p.k);
      d[i * p.n + j] = compute_dot_product(p.unit, p.type, row, column, d[i * p.n + j]);
    }
  }
  return d;
}

constexpr int kPadding = 3;

// Rows become kPadding elements longer, so that a wrong stride or a stray write shows.
template <class T>
std::vector<T> pad_rows(const std::vector<T>& dense, int columns) {
  std::vector<T> out(dense.size() / columns * (columns + kPadding), T{0x3c01});
  for (size_t i = 0; i < dense.size(); ++i) out[i + i / columns * kPadding] = dense[i];
  return out;
}

void check_fast_versions(const MatmulOperands& p, const std::vector<float>& d) {
  INFO(fmt::format("{}, m {}, n {}, k {}", get_name(p.type), p.m, p.n, p.k));
  std::vector<uint16_t> turned(p.b.size());
  for (size_t i = 0; i < p.b.size(); ++i) turned[i % p.n * p.k + i / p.n] = p.b[i];
  const auto a = pad_rows(p.a, p.k);
  const auto b = pad_rows(p.b, p.n);
  const auto b_transposed = pad_rows(turned, p.k);
  const auto expected = pad_rows(d, p.n);
  const int k_stride = p.k + kPadding;
  const int n_stride = p.n + kPadding;
  for_each_simd_target([&] {
    auto c = pad_rows(p.c, p.n);
    accumulate_mma(p.unit, p.type, p.m, p.n, p.k, a.data(), k_stride, b.data(), n_stride, c.data(), n_stride);
    require_same_bits(c, expected);

    INFO("transposed");
    c = pad_rows(p.c, p.n);
    accumulate_mma_transposed(p.unit, p.type, p.m, p.n, p.k, a.data(), k_stride, b_transposed.data(),
                              k_stride, c.data(), n_stride);
    require_same_bits(c, expected);
  });
}

// The dataset's bits, unconverted.
template <class T>
std::vector<T> read_raw(const H5::Group& group, const char* name) {
  const H5::DataSet dataset = group.openDataSet(name);
  REQUIRE(dataset.getDataType().getSize() == sizeof(T));
  std::vector<T> values(dataset.getSpace().getSimpleExtentNpoints());
  dataset.read(values.data(), dataset.getDataType());
  return values;
}

template <class T>
std::vector<T> get_tile(const std::vector<T>& tiles, size_t index, size_t size) {
  return {tiles.begin() + index * size, tiles.begin() + (index + 1) * size};
}

TEST_CASE("every version gives the H100's recorded tiles") {
  const H5::H5File file(LANECHECK_TEST_DATA "/h100/mma.h5", H5F_ACC_RDONLY);
  for (const DType type : {DType::f16, DType::bf16}) {
    const H5::Group group = file.openGroup(std::string(get_name(type)));
    const auto a = read_raw<uint16_t>(group, "a");
    const auto b = read_raw<uint16_t>(group, "b");
    const auto c = read_raw<float>(group, "c");
    const auto d = read_raw<float>(group, "d");
    const size_t tiles = d.size() / 128;
    REQUIRE(tiles >= 100);
    for (size_t tile = 0; tile < tiles; ++tile) {
      CAPTURE(tile);
      const MatmulOperands problem{
          type, 16, 8, 16, get_tile(a, tile, 256), get_tile(b, tile, 128), get_tile(c, tile, 128)};
      const auto recorded = get_tile(d, tile, 128);
      require_same_bits(compute_scalar_reference(problem), recorded);
      check_fast_versions(problem, recorded);
    }
  }
}

// Values near 2^centre, with exponents up to `exponent_range` away.
struct OperandDistribution {
  int centre;
  int exponent_range;
  int zeros_per_mille;
  int specials_per_mille;
  bool is_near_power_of_two;  // positive and just below a power of two, which makes the largest sums

  uint32_t draw_code(DType type, std::mt19937& random) const {
    const float sign = is_near_power_of_two || random() % 2 == 0 ? 1 : -1;
    const int lot = static_cast<int>(random() % 1000);
    if (lot < zeros_per_mille) return narrow_bits(type, sign * 0);
    if (lot < zeros_per_mille + specials_per_mille) {
      return narrow_bits(type, random() % 4 ? sign * INFINITY : NAN);
    }
    const float significand = 2 - static_cast<float>(random()) * (is_near_power_of_two ? 0x1p-36F : 0x1p-32F);
    const int exponent = centre - exponent_range + static_cast<int>(random() % (2 * exponent_range + 1));
    return narrow_bits(type, std::ldexp(sign * significand, exponent), Overflow::saturate);
  }
};

MatmulOperands make_random_problem(DType type, int m, int n, int k, std::mt19937& random) {
  const auto pick = [&](std::initializer_list<int> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto centre = [&] {
    return type == DType::f16 ? pick({0, 0, -22, -14, 15})
                              : pick({0, 0, -128, -70, -63, -50, 59, 61, 64, 126});
  };
  OperandDistribution population{0, pick({0, 0, 1, 4, 20, 130}), pick({0, 0, 100, 900}), pick({0, 0, 0, 5}),
                                 random() % 4 == 0};
  const int a_centre = centre();
  const int b_centre = centre();
  MatmulOperands p{type, m, n, k, {}, {}, {}};
  population.centre = a_centre;
  for (int i = 0; i < m * k; ++i) p.a.push_back(population.draw_code(type, random));
  population.centre = b_centre;
  for (int i = 0; i < k * n; ++i) p.b.push_back(population.draw_code(type, random));
  population.centre = a_centre + b_centre + pick({0, 0, 0, -24, 5, 24, -110});
  population.zeros_per_mille = pick({0, 500, 1000});
  for (int i = 0; i < m * n; ++i) p.c.push_back(make_float(population.draw_code(DType::f32, random)));
  return p;
}

TEST_CASE("the fast versions equal the plain one on any shape and over the whole range") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 1500; ++trial) {
    CAPTURE(trial);
    const DType type = trial % 3 == 0 ? DType::f16 : DType::bf16;
    const int m = trial % 50 == 0 ? 35 : 1 + trial % 7;
    MatmulOperands problem =
        make_random_problem(type, m, 1 + trial % 83, kMmaDepth * (1 + trial % 4), random);
    for (const MatrixUnit unit : {MatrixUnit::sm80, MatrixUnit::sm90}) {
      problem.unit = unit;
      check_fast_versions(problem, compute_scalar_reference(problem));
    }
  }
}

// Fragments for 16 x 16 results, and their elements as codes.
class FragmentProblem {
 public:
  FragmentProblem(const MatrixForm& form, size_t depth_count, std::mt19937& random)
      : form_(form), depth_count_(depth_count), c_count_(form.accumulator_type == DType::f16 ? 4 : 8) {
    const auto choose = [&](std::initializer_list<int> choices) {
      return choices.begin()[random() % choices.size()];
    };
    const bool has_wide_range = form.a_type == DType::bf16 || form.a_type == DType::f32;
    const int centre = has_wide_range ? choose({0, 0, -66, -50, 60, 63}) : choose({0, 0, -12, -7, 7});
    OperandDistribution population{centre, choose({0, 1, 4, 20}), choose({0, 0, 100, 900}),
                                   choose({0, 0, 0, 10}), random() % 4 == 0};
    for (size_t i = 0; i < 4 * depth_count + c_count_; ++i) {
      const DType type = i < 2 * depth_count   ? form.a_type
                         : i < 4 * depth_count ? form.b_type
                                               : form.accumulator_type;
      if (i == 4 * depth_count) population.centre = 2 * centre + choose({0, 0, -12, 5, 24});
      for (uint32_t& word : fragments_.emplace_back()) {
        for (int64_t shift = 0; shift < 32; shift += 8 * get_element_bytes(type))
          word |= population.draw_code(type, random) << shift;
      }
    }
    // Rows 8 to 15 become padding.
    const uint32_t padding = random() % 2 == 0 ? 0 : UINT32_MAX;
    if (random() % 4 != 0) return;
    for (size_t i = 0; i < depth_count; ++i) fragments_[2 * i + 1].fill(padding);
    if (random() % 2 != 0) return;
    for (Fragment& c : std::span(fragments_).last(c_count_)) c.fill(0x80000000);
  }

  std::vector<float> compute_expected() const {
    std::vector<float> d = read_accumulators(fragments_);
    for (size_t row = 0; row < 16; ++row) {
      for (size_t column = 0; column < 16; ++column) {
        d[row * 16 + column] = compute_dot_product(
            form_, read_factors(form_.a_type, row / 8, 2, row % 8),
            read_factors(form_.b_type, (2 + column / 8) * depth_count_, 1, column % 8), d[row * 16 + column]);
      }
    }
    return d;
  }

  std::vector<float> compute_actual() const {
    std::vector<Fragment> fragments = fragments_;
    std::vector<Fragment*> pointers(fragments.size());
    for (size_t i = 0; i < fragments.size(); ++i) pointers[i] = &fragments[i];
    const std::span all(pointers);
    multiply_fragments(form_, {all.first(2 * depth_count_), all.subspan(2 * depth_count_, 2 * depth_count_),
                               all.last(c_count_), all.last(c_count_)});
    return read_accumulators(fragments);
  }

 private:
  std::vector<uint32_t> read_factors(DType type, size_t first_fragment, size_t fragment_stride,
                                     size_t row) const {
    const int64_t bits = 8 * get_element_bytes(type);
    std::vector<uint32_t> codes;
    for (size_t word = 0; word < 4 * depth_count_; ++word) {
      for (int64_t shift = 0; shift < 32; shift += bits)
        codes.push_back(fragments_[first_fragment + word / 4 * fragment_stride][4 * row + word % 4] >> shift &
                        UINT32_MAX >> (32 - bits));
    }
    return codes;
  }

  std::vector<float> read_accumulators(const std::vector<Fragment>& fragments) const {
    std::vector<float> values;
    for (size_t row = 0; row < 16; ++row) {
      for (size_t column = 0; column < 16; ++column) {
        const size_t element = column / 8 * 4 + row / 8 * 2 + column % 2;
        const uint32_t word =
            fragments[4 * depth_count_ + element * c_count_ / 8][row % 8 * 4 + column % 8 / 2];
        values.push_back(widen_bits(form_.accumulator_type, c_count_ == 8 ? word : word >> column % 2 * 16));
      }
    }
    return values;
  }

  MatrixForm form_;
  size_t depth_count_;
  size_t c_count_;
  std::vector<Fragment> fragments_;  // A, B and C.
};

TEST_CASE("multiply_fragments equals the plain definition in every form") {
  using enum DType;
  constexpr std::array<std::array<DType, 3>, 8> kTypes{{{f16, f16, f32},
                                                        {f16, f16, f16},
                                                        {bf16, bf16, f32},
                                                        {f32, f32, f32},
                                                        {e4m3fn, e4m3fn, f32},
                                                        {e5m2, e4m3fn, f32},
                                                        {e4m3fn, e5m2, f16},
                                                        {e5m2, e5m2, f16}}};
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (size_t trial = 0; trial < 1200; ++trial) {
    CAPTURE(trial);
    const auto [a_type, b_type, accumulator_type] = kTypes[trial % kTypes.size()];
    const size_t variant = trial / kTypes.size() % 3;
    const MatrixForm form{variant == 0 ? MatrixUnit::sm89 : MatrixUnit::sm90,
                          variant == 2 ? MatrixInstruction::wgmma : MatrixInstruction::mma, a_type, b_type,
                          accumulator_type};
    const FragmentProblem problem(form, 1 + random() % 2, random);
    const std::vector<float> expected = problem.compute_expected();
    for_each_simd_target([&] { require_same_bits(problem.compute_actual(), expected); });
  }
}

// Holds every version to one worked dot product, whose missing factors are zero.
void check_dot(DType type, const std::vector<float>& a, const std::vector<float>& b, float c, float expected,
               MatrixUnit unit = MatrixUnit::sm90) {
  constexpr int kColumns = 32 + 8 + 1;
  MatmulOperands p{type,
                   1,
                   kColumns,
                   kMmaDepth,
                   std::vector<uint16_t>(kMmaDepth),
                   std::vector<uint16_t>(size_t{kMmaDepth} * kColumns),
                   std::vector<float>(kColumns, c),
                   unit};
  for (size_t k = 0; k < a.size(); ++k) {
    p.a[k] = narrow_bits(type, a[k]);
    std::fill_n(&p.b[k * kColumns], kColumns, narrow_bits(type, b[k]));
  }
  const std::vector<float> d(kColumns, expected);
  require_same_bits(compute_scalar_reference(p), d);
  check_fast_versions(p, d);
}

TEST_CASE("worked cases of the matrix unit") {
  const float nan = make_float(0x7fffffff);
  SUBCASE("a sum beyond 32 bits does not wrap") {
    const std::vector<float> a(kMmaDepth, 2 - 0x1p-10F);
    const std::vector<float> negated(kMmaDepth, -a[0]);
    constexpr float kSum = 65.4375F + 0x1p-16F;
    check_dot(DType::f16, a, a, 1.5F, kSum);
    check_dot(DType::f16, a, negated, -1.5F, -kSum);
  }
  SUBCASE("underflow from below zero gives +0") {
    check_dot(DType::bf16, {-0x1p-75F}, {0x1p-75F}, -0.0F, 0.0F);
  }
  SUBCASE("zero is always +0") {
    check_dot(DType::f16, std::vector<float>(kMmaDepth, -0.0F), std::vector<float>(kMmaDepth, 1), -0.0F,
              0.0F);
    check_dot(DType::f16, {-2}, {3}, 6, 0.0F);
  }
  SUBCASE("subnormals are kept") {
    check_dot(DType::bf16, {-0x1.8p-75F}, {0x1p-74F}, 0, -0x1p-149F);
    check_dot(DType::f16, {}, {}, 0x1p-149F, 0x1p-149F);
  }
  SUBCASE("terms are truncated before they are added") {
    check_dot(DType::f16, {1, 0x1p-13F, 0x1p-13F}, {1, 0x1p-12F, 0x1p-13F}, -1, 0x1p-25F);
  }
  SUBCASE("a zero product does not set the alignment") {
    check_dot(DType::bf16, {0}, {0x1p127F}, 0x1p-40F, 0x1p-40F);
  }
  SUBCASE("only the final sum overflows") {
    check_dot(DType::bf16, {-0x1p64F}, {0x1p64F}, 0, -INFINITY);
    check_dot(DType::bf16, {0x1p64F}, {0x1p64F}, -0x1p127F, 0x1p127F);
    check_dot(DType::bf16, {0x1p127F}, {0x1p127F}, -INFINITY, -INFINITY);
  }
  SUBCASE("infinities and NaN follow IEEE") {
    check_dot(DType::f16, {INFINITY}, {-0x1p-24F}, 1, -INFINITY);
    check_dot(DType::f16, {INFINITY}, {0}, 1, nan);
    check_dot(DType::bf16, {INFINITY}, {1}, -INFINITY, nan);
    check_dot(DType::bf16, {1}, {1}, make_float(0xffc00001), nan);
  }
}

// `count` factors that are zero except at the given indices.
std::vector<float> make_factors(size_t count, const std::map<size_t, float>& values) {
  std::vector<float> factors(count);
  for (const auto& [index, value] : values) factors.at(index) = value;
  return factors;
}

TEST_CASE("sm80 and sm89 take 8 products a step, keep 24 bits and have the exponent floor -132") {
  for (const MatrixUnit unit : {MatrixUnit::sm80, MatrixUnit::sm89, MatrixUnit::sm90}) {
    const bool is_sm90 = unit == MatrixUnit::sm90;
    check_dot(DType::f16, {1, 0x1p-13F}, {1, 0x1p-12F}, -1, is_sm90 ? 0x1p-25F : 0, unit);
    check_dot(DType::f16, {1, 0x1p-12F}, {1, 0x1p-12F}, -1, 0x1p-24F, unit);
    // The first 8 products cancel c, so a second step starts from a smaller exponent.
    const std::vector<float> split = make_factors(kMmaDepth, {{0, 1}, {8, 0x1p-14F}});
    check_dot(DType::f16, split, split, -1, is_sm90 ? 0 : 0x1p-28F, unit);
    // The second product is below the last bit of sm80's floor, 2^-156, and above sm90's, 2^-158.
    check_dot(DType::bf16, {0x1p-74F, -0x1p-78F}, {0x1p-74F, 0x1p-79F}, 0, is_sm90 ? 0x1p-149F : 0x1p-148F,
              unit);
  }
}

float square_and_sum(MatrixUnit unit, DType type, const std::vector<float>& factors, float c,
                     MatrixInstruction instruction = MatrixInstruction::mma) {
  std::vector<uint32_t> codes(factors.size());
  std::ranges::transform(factors, codes.begin(), [&](float factor) { return narrow_bits(type, factor); });
  return compute_dot_product(unit, type, codes, codes, c, instruction);
}

TEST_CASE("tf32 ignores the low 13 bits, and takes half as many products a step") {
  CHECK(square_and_sum(MatrixUnit::sm90, DType::f32, {1 + 0x1.8p-11F}, 0) == 1);
  const std::vector<float> split = make_factors(8, {{0, 1}, {4, 0x1p-14F}});
  CHECK(square_and_sum(MatrixUnit::sm80, DType::f32, split, -1) == 0x1p-28F);
  CHECK(square_and_sum(MatrixUnit::sm90, DType::f32, split, -1) == 0);
}

TEST_CASE("FP8 keeps 13 bits on sm89 and in wgmma, and goes through f16 in sm90's mma") {
  using enum MatrixInstruction;
  for (const DType type : {DType::e4m3fn, DType::e5m2}) {
    CHECK(square_and_sum(MatrixUnit::sm89, type, {1, 0x1p-6F, 0x1p-7F}, 0) == 1 + 0x1p-12F);
    CHECK(square_and_sum(MatrixUnit::sm90, type, {1, 0x1p-6F, 0x1p-7F}, 0, wgmma) == 1 + 0x1p-12F);
    CHECK(square_and_sum(MatrixUnit::sm90, type, {1, 0x1p-6F, 0x1p-7F}, 0) == 1 + 0x1p-12F + 0x1p-14F);
    const std::vector<float> split = make_factors(32, {{0, 1}, {16, 0x1p-7F}});
    CHECK(square_and_sum(MatrixUnit::sm89, type, split, -1) == 0x1p-14F);
    CHECK(square_and_sum(MatrixUnit::sm90, type, split, -1, wgmma) == 0);
    // c is added last, rounding to nearest.
    CHECK(square_and_sum(MatrixUnit::sm90, type, {1, 1, 1}, 0x1p25F) == 0x1p25F + 4);
  }
}

TEST_CASE("the matrix unit refuses forms that it lacks, and partial steps") {
  constexpr MatrixUnit kUnit = MatrixUnit::sm80;
  const std::array<uint16_t, kMmaDepth> zeros{};
  float c = 0;
  CHECK_THROWS_WITH_AS(square_and_sum(kUnit, DType::int8, {1}, c), doctest::Contains("int8"),
                       InvalidInputError);
  CHECK_THROWS_WITH_AS(square_and_sum(kUnit, DType::e4m3fn, {1}, c), doctest::Contains("sm80"),
                       InvalidInputError);
  CHECK_THROWS_AS(square_and_sum(kUnit, DType::f16, {1}, c, MatrixInstruction::wgmma), InvalidInputError);
  CHECK_THROWS_AS(accumulate_mma(kUnit, DType::int8, 1, 1, 16, zeros.data(), 16, zeros.data(), 1, &c, 1),
                  InvalidInputError);
  CHECK_THROWS_AS(accumulate_mma(kUnit, DType::f16, 1, 1, 8, zeros.data(), 8, zeros.data(), 1, &c, 1),
                  InvalidInputError);
}

}  // namespace
}  // namespace lanecheck
