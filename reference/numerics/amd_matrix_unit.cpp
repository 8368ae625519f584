// Each rule is written once, for one output, over a type Real. With double it is exact for all inputs. With
// float it gives the same bits for inputs of moderate magnitude, and vectorises twice as wide.
#include "reference/numerics/amd_matrix_unit.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "reference/numerics/convert.h"
#include "reference/numerics/mma_form.h"
#include "reference/numerics/rounded_arithmetic.h"

// clang cannot clone a flattened function.
#if defined(__x86_64__) && !defined(__clang__)
#define LANECHECK_MATRIX_CLONES [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define LANECHECK_MATRIX_CLONES
#endif

namespace lanecheck {
namespace {

// The published rules belong to instructions with at most 512 elements of A or B.
constexpr size_t kMaxFactorCount = 512;
constexpr size_t kMaxStepLength = 16;
constexpr double kMinNormalF32 = 0x1p-126;
constexpr float kDefaultNan = std::bit_cast<float>(0xffc00000);

// Below every grid spacing, with a finite reciprocal.
template <class Real>
constexpr Real kMinSpacing = sizeof(Real) == 4 ? 0x1p-120 : 0x1p-400;

// The largest power of two that is at most |value|, or zero for a subnormal.
template <class Real>
[[gnu::always_inline]] inline Real floor_to_power_of_two(Real value) {
  return std::bit_cast<Real>(std::bit_cast<FloatBits<Real>>(value) &
                             std::bit_cast<FloatBits<Real>>(std::numeric_limits<Real>::infinity()));
}

template <class Real>
[[gnu::always_inline]] inline Real invert_power_of_two(Real value) {
  return std::bit_cast<Real>(2 * std::bit_cast<FloatBits<Real>>(Real{1}) -
                             std::bit_cast<FloatBits<Real>>(value));
}

template <class Real>
[[gnu::always_inline]] inline Real select_larger(Real a, Real b) {
  return a > b ? a : b;
}

// Finite factors, each with the power of two of its exponent field, which is zero for a zero.
template <class Real>
struct FactorMatrix {
  alignas(64) std::array<Real, kMaxFactorCount> values;
  alignas(64) std::array<Real, kMaxFactorCount> scales;
};

// The products of one output from some k on.
template <class Real>
struct Products {
  const FactorMatrix<Real>& a;
  const FactorMatrix<Real>& b;
  size_t a_index;
  size_t b_index;
  size_t b_stride;
  size_t a_stride = 1;

  Real get_value(size_t k) const {
    return a.values[a_index + k * a_stride] * b.values[b_index + k * b_stride];
  }

  // Of `Count` products that are `Stride` apart. A product is not renormalised.
  template <size_t Count, size_t Stride = 1>
  [[gnu::always_inline]] Real compute_spacing(size_t first) const {
    Real scale = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < Count; ++i) {
      const size_t k = first + i * Stride;
      scale = select_larger(scale, a.scales[a_index + k * a_stride] * b.scales[b_index + k * b_stride]);
    }
    return scale * Real{0x1p-24};
  }
};

// count * spacing
template <class Real>
struct GroupSum {
  int32_t count;
  Real spacing;
};

// Rounds each product to 24 fraction bits below the largest exponent of the group, and adds them.
template <size_t Count, size_t Stride, Rounding Mode, class Real>
[[gnu::always_inline]] inline GroupSum<Real> sum_group(const Products<Real>& products, size_t first) {
  const Real spacing = products.template compute_spacing<Count, Stride>(first);
  const Real inverse = invert_power_of_two(select_larger(spacing, kMinSpacing<Real>));
  int32_t count = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < Count; ++i) {
    const Real scaled = products.get_value(first + i * Stride) * inverse;
    count += static_cast<int32_t>(Mode == Rounding::down ? std::floor(scaled) : scaled);
  }
  return {count, spacing};
}

// Floors `sum` to a multiple of `spacing`, which is at least its own.
template <class Real>
[[gnu::always_inline]] inline int32_t align_group(GroupSum<Real> sum, Real spacing) {
  const auto shift = static_cast<int32_t>(
      (std::bit_cast<FloatBits<Real>>(spacing) - std::bit_cast<FloatBits<Real>>(sum.spacing)) >>
      (std::numeric_limits<Real>::digits - 1));
  return sum.count >> std::min(shift, 31);
}

// A step returns its sum before the rounding to the accumulator's type, unless Real is float.
template <bool IsFp8>
struct Cdna3Step {
  static constexpr size_t kLength = IsFp8 ? 16 : 8;

  template <class Real>
  [[gnu::always_inline]] static Real add_products(const Products<Real>& products, Real c,
                                                  Real /*min_c_scale*/) {
    GroupSum<Real> sum = sum_group<8, IsFp8 ? 2 : 1, Rounding::toward_zero>(products, 0);
    if constexpr (IsFp8) {
      const GroupSum<Real> odd_sum = sum_group<8, 2, Rounding::toward_zero>(products, 1);
      const Real spacing = select_larger(sum.spacing, odd_sum.spacing);
      sum = {align_group(sum, spacing) + align_group(odd_sum, spacing), spacing};
    }
    constexpr Real kMinScale = sizeof(Real) == 4 ? 0x1p-100 : kMinNormalF32;
    const Real c_scale = select_larger(floor_to_power_of_two(c), kMinScale);
    const Real common_scale = select_larger(sum.spacing * Real{0x1p24}, c_scale);
    const Real inverse = invert_power_of_two(common_scale);
    const bool drops_c = IsFp8 && c_scale < common_scale * Real{0x1p-25};
    const Real c_count = std::floor((drops_c ? 0 : c) * (inverse * Real{0x1p24}));
    // In units of 2^-32 of the common scale, which takes up to 38 bits.
    const double total = std::floor(sum.count * (double{sum.spacing} * inverse * 0x1p32)) + 256.0 * c_count;
    const double value = total * 0x1p-32 * common_scale;
    const double spacing = select_larger(floor_to_power_of_two(value), kMinNormalF32) * 0x1p-31;
    return static_cast<Real>(std::floor(value * invert_power_of_two(spacing)) * spacing + 0.0);
  }
};

// The grid on which RDNA adds the products to c.
template <class Real>
[[gnu::always_inline]] inline Real compute_rdna_spacing(Real product_spacing, Real c, Real min_c_scale) {
  return select_larger(product_spacing, select_larger(floor_to_power_of_two(c), min_c_scale) * Real{0x1p-26});
}

struct Rdna3Step {
  static constexpr size_t kLength = 2;

  template <class Real>
  [[gnu::always_inline]] static Real add_products(const Products<Real>& products, Real c, Real min_c_scale) {
    const Real spacing = compute_rdna_spacing(products.template compute_spacing<2>(0), c, min_c_scale);
    const Real inverse = std::copysign(invert_power_of_two(select_larger(spacing, kMinSpacing<Real>)), c);
    // A product whose sign opposes c's, even a zero, is negated in one's complement.
    const auto align_product = [&](size_t k) {
      const Real scaled = products.get_value(k) * inverse;
      return static_cast<int32_t>(scaled) -
             static_cast<int32_t>(std::bit_cast<FloatBits<Real>>(scaled) >> (8 * sizeof(Real) - 1));
    };
    const int32_t total = static_cast<int32_t>(c * inverse) + align_product(0) + align_product(1);
    return static_cast<Real>(total) * std::copysign(spacing, c) + 0;
  }
};

template <size_t GroupLength>
struct Rdna4Step {
  static constexpr size_t kLength = 2 * GroupLength;

  template <class Real>
  [[gnu::always_inline]] static Real add_products(const Products<Real>& products, Real c, Real min_c_scale) {
    const GroupSum<Real> first = sum_group<GroupLength, 1, Rounding::down>(products, 0);
    const GroupSum<Real> second = sum_group<GroupLength, 1, Rounding::down>(products, GroupLength);
    const Real spacing =
        select_larger(compute_rdna_spacing(select_larger(first.spacing, second.spacing), c, min_c_scale),
                      kMinSpacing<Real>);
    const bool drops_c = (std::abs(c) < spacing) & (spacing > min_c_scale);
    const auto c_count = static_cast<int32_t>(std::floor((drops_c ? 0 : c) * invert_power_of_two(spacing)));
    return static_cast<Real>(c_count + align_group(first, spacing) + align_group(second, spacing)) * spacing;
  }
};

// Returns `function(Step{})` for the step of a published rule.
template <class Function>
[[gnu::always_inline]] inline auto visit_step(const AmdMatrixForm& form, Function function) {
  const bool has_fp8 = is_fp8(form.a_type);
  if (form.rule == AmdMatrixRule::rdna3) return function(Rdna3Step{});
  if (form.rule == AmdMatrixRule::rdna4) return has_fp8 ? function(Rdna4Step<4>{}) : function(Rdna4Step<2>{});
  return has_fp8 ? function(Cdna3Step<true>{}) : function(Cdna3Step<false>{});
}

bool is_xf32(const AmdMatrixForm& form) {
  return form.rule == AmdMatrixRule::cdna3 && form.a_type == DType::f32;
}

float get_min_normal(DType type) {
  if (type == DType::f16 || type == DType::e5m2) return 0x1p-14F;
  if (type == DType::e5m2fnuz) return 0x1p-15F;
  if (type == DType::e4m3fn) return 0x1p-6F;
  return type == DType::e4m3fnuz ? 0x1p-7F : 0x1p-126F;
}

// The value that the unit reads.
float read_factor(const AmdMatrixForm& form, float value) {
  if (is_xf32(form)) return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & kTf32Mask);
  return form.rule == AmdMatrixRule::rdna3 ? flush_subnormal(value) : value;
}

template <class Real>
[[gnu::always_inline]] inline void set_factor(FactorMatrix<Real>& factors, size_t index, Real value,
                                              Real min_normal) {
  factors.values[index] = value;
  factors.scales[index] = value == 0 ? 0 : select_larger(floor_to_power_of_two(value), min_normal);
}

float truncate_to_bf16(float value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffff0000);
}

float round_to_accumulator(const AmdMatrixForm& form, double sum) {
  if (form.accumulator_type == DType::f16)
    return static_cast<float>(round_to(DType::f16, sum, form.overflow)) + 0;
  auto result = static_cast<float>(sum);
  if (form.rule == AmdMatrixRule::rdna3) result = flush_tiny_result(result, static_cast<float>(2 * sum));
  if (form.rule != AmdMatrixRule::cdna3) result += 0;
  return form.accumulator_type == DType::f32 ? result : truncate_to_bf16(result);
}

// One step of any inputs. A short step is padded with zeros.
float run_step(const AmdMatrixForm& form, std::span<const float> a, std::span<const float> b, float c) {
  FactorMatrix<double> a_factors;
  FactorMatrix<double> b_factors;
  // Finite terms cannot overflow a double, so this sum is infinite or NaN just when the result must be.
  double special = c;
  for (size_t k = 0; k < kMaxStepLength; ++k) {
    const double x = k < a.size() ? read_factor(form, a[k]) : 0;
    const double y = k < a.size() ? read_factor(form, b[k]) : 0;
    const bool overflows = form.rule == AmdMatrixRule::cdna3 && std::abs(x * y) >= 0x1p128;
    special += overflows ? x * y * std::numeric_limits<double>::infinity() : x * y;
    set_factor<double>(a_factors, k, x, get_min_normal(form.a_type));
    set_factor<double>(b_factors, k, y, get_min_normal(form.b_type));
  }
  if (!std::isfinite(special)) return static_cast<float>(special);
  const bool is_rdna3 = form.rule == AmdMatrixRule::rdna3;
  const double min_c_scale = form.accumulator_type == DType::f16 ? 0x1p-14 : is_rdna3 ? 0 : kMinNormalF32;
  return round_to_accumulator(form, visit_step(form, [&]<class Step>(Step) {
                                return Step::template add_products<double>({a_factors, b_factors, 0, 0, 1},
                                                                           is_rdna3 ? flush_subnormal(c) : c,
                                                                           min_c_scale);
                              }));
}

size_t get_step_length(const AmdMatrixForm& form) {
  return is_xf32(form) ? 4 : visit_step(form, []<class Step>(Step) { return Step::kLength; });
}

bool has_published_steps(const AmdMatrixForm& form) {
  return form.rule != AmdMatrixRule::fma_chain && form.rule != AmdMatrixRule::single_rounding;
}

constexpr size_t kVectorWidth = 16;
// Within these limits no float of a step overflows or underflows.
constexpr float kMaxModerateFactor = 0x1p32F;
constexpr float kMaxModerateAccumulator = 0x1p80F;

[[gnu::always_inline]] inline bool is_moderate(float value, float limit) {
  return ((std::abs(value) <= limit) & (std::abs(value) >= 1 / limit)) | (value == 0);
}

[[gnu::always_inline]] inline bool are_all_moderate(const float* values, size_t count, float limit) {
  uint32_t is_any_extreme = 0;
  for (size_t i = 0; i < count; ++i) is_any_extreme |= is_moderate(values[i], limit) ? 0 : 1;
  return is_any_extreme == 0;
}

// Replaces the factors that are not moderate by zero.
[[gnu::always_inline]] inline void set_factors(FactorMatrix<float>& factors, DType type, const float* values,
                                               size_t count) {
  const float min_normal = get_min_normal(type);
  for (size_t i = 0; i < count; ++i)
    set_factor(factors, i, is_moderate(values[i], kMaxModerateFactor) ? values[i] : 0, min_normal);
}

// `c` must be moderate. An output is wrong if one of its factors is not.
LANECHECK_MATRIX_CLONES [[gnu::flatten]] void accumulate_moderate_steps(const AmdMatrixForm& form, size_t m,
                                                                        size_t n, size_t k, const float* a,
                                                                        const float* b, float* __restrict c) {
  FactorMatrix<float> a_factors;
  FactorMatrix<float> b_factors;
  set_factors(a_factors, form.a_type, a, m * k);
  set_factors(b_factors, form.b_type, b, k * n);
  // Decode attention pads its few queries with zeros, in rows of A or in columns of B. Under every rule, zero
  // products leave a moderate c unchanged, but for turning -0 into +0.
  constexpr size_t kGroupWidth = 8;
  const auto merge_bits = [](const float* scales, size_t count) {
    uint32_t bits = 0;
    for (size_t i = 0; i < count; ++i) bits |= std::bit_cast<uint32_t>(scales[i]);
    return bits;
  };
  std::array<size_t, kMaxAmdMatrixWidth> nonzero_rows;
  size_t nonzero_row_count = 0;
  for (size_t row = 0; row < m; ++row) {
    if (merge_bits(&a_factors.scales[row * k], k) != 0) nonzero_rows[nonzero_row_count++] = row;
  }
  visit_step(form, [&]<class Step>(Step) {
    for (size_t column = 0; column < n; column += kGroupWidth) {
      uint32_t column_bits = 0;
      for (size_t i = 0; i < k && column_bits == 0; ++i)
        column_bits = merge_bits(&b_factors.scales[i * n + column], kGroupWidth);
      if (column_bits == 0) continue;
      for (size_t first = 0; first < k; first += Step::kLength) {
        for (const size_t row : std::span(nonzero_rows).first(nonzero_row_count)) {
          float* const sums = c + row * n + column;
#pragma GCC unroll 1
          for (size_t j = 0; j < kGroupWidth; ++j) {
            sums[j] = Step::template add_products<float>(
                {a_factors, b_factors, row * k + first, first * n + column + j, n}, sums[j], 0);
          }
        }
      }
    }
  });
  for (size_t i = 0; i < m * n; ++i) c[i] += 0;
}

// One step of RDNA on pairs of 16-bit factors, with an f32 result. Returns false, having changed nothing,
// unless all inputs are moderate.
LANECHECK_MATRIX_CLONES [[gnu::flatten]] bool try_accumulate_pairs(const AmdMatrixForm& form, const float* a,
                                                                   const float* b, float* __restrict c) {
  constexpr size_t kLanes = kAmdDotLaneCount;
  if (!are_all_moderate(a, 2 * kLanes, kMaxModerateFactor) ||
      !are_all_moderate(b, 2 * kLanes, kMaxModerateFactor) ||
      !are_all_moderate(c, kLanes, kMaxModerateAccumulator)) {
    return false;
  }
  FactorMatrix<float> a_factors;
  FactorMatrix<float> b_factors;
  const float min_normal = get_min_normal(form.a_type);
  const auto transpose_factors = [&](FactorMatrix<float>& factors, const float* values) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
      for (size_t k = 0; k < 4; ++k)
        set_factor(factors, k * kLanes + lane, k < 2 ? values[2 * lane + k] : 0, min_normal);
    }
  };
  transpose_factors(a_factors, a);
  transpose_factors(b_factors, b);
  const auto run_steps = [&]<class Step>(Step) {
    for (size_t lane = 0; lane < kLanes; ++lane)
      c[lane] =
          Step::template add_products<float>({a_factors, b_factors, lane, lane, kLanes, kLanes}, c[lane], 0);
  };
  form.rule == AmdMatrixRule::rdna3 ? run_steps(Rdna3Step{}) : run_steps(Rdna4Step<2>{});
  return true;
}

template <class Real>
[[gnu::always_inline]] inline void accumulate_in_order(size_t m, size_t n, size_t k, const float* a,
                                                       const float* b, float* __restrict c) {
  for (size_t row = 0; row < m; ++row) {
    for (size_t column = 0; column < n; column += kVectorWidth) {
      float* const results = c + row * n + column;
      std::array<Real, kVectorWidth> sums;
      std::copy_n(results, kVectorWidth, sums.begin());
      for (size_t i = 0; i < k; ++i) {
#pragma GCC unroll 1
        for (size_t j = 0; j < kVectorWidth; ++j)
          sums[j] = std::fma(Real{a[row * k + i]}, Real{b[i * n + column + j]}, sums[j]);
      }
      for (size_t j = 0; j < kVectorWidth; ++j)
        results[j] = std::isnan(sums[j]) ? kDefaultNan : static_cast<float>(sums[j]);
    }
  }
}

LANECHECK_MATRIX_CLONES void accumulate_without_steps(AmdMatrixRule rule, size_t m, size_t n, size_t k,
                                                      const float* a, const float* b, float* c) {
  if (rule == AmdMatrixRule::fma_chain) return accumulate_in_order<float>(m, n, k, a, b, c);
  accumulate_in_order<double>(m, n, k, a, b, c);
}

// Bit i is set if row or column i of `factors` has a value that is not moderate, or a NaN.
struct ExtremeVectors {
  ExtremeVectors(const float* factors, size_t row_count, size_t column_count, bool is_by_row) {
    if (are_all_moderate(factors, row_count * column_count, kMaxModerateFactor)) return;
    for (size_t row = 0; row < row_count; ++row) {
      for (size_t column = 0; column < column_count; ++column) {
        const float value = factors[row * column_count + column];
        const uint32_t bit = 1U << (is_by_row ? row : column);
        if (!is_moderate(value, kMaxModerateFactor)) has_extreme |= bit;
        if (std::isnan(value)) has_nan |= bit;
      }
    }
  }

  uint32_t has_extreme = 0;
  uint32_t has_nan = 0;
};

}  // namespace

float compute_amd_dot_product(const AmdMatrixForm& form, std::span<const float> a, std::span<const float> b,
                              float c) {
  if (form.rule == AmdMatrixRule::fma_chain) {
    for (size_t k = 0; k < a.size(); ++k) c = std::fma(a[k], b[k], c);
  } else if (form.rule == AmdMatrixRule::single_rounding) {
    double sum = c;
    for (size_t k = 0; k < a.size(); ++k) sum += double{a[k]} * b[k];
    c = static_cast<float>(sum);
  } else {
    const size_t step_length = get_step_length(form);
    for (size_t first = 0; first < a.size(); first += step_length) {
      const size_t count = std::min(step_length, a.size() - first);
      c = run_step(form, a.subspan(first, count), b.subspan(first, count), c);
    }
  }
  return std::isnan(c) ? kDefaultNan : c;
}

void accumulate_amd_dot_products(const AmdMatrixForm& form, size_t k, const float* a, const float* b,
                                 float* c) {
  const bool is_rdna = form.rule == AmdMatrixRule::rdna3 || form.rule == AmdMatrixRule::rdna4;
  if (is_rdna && k == 2 && form.accumulator_type != DType::f16 && try_accumulate_pairs(form, a, b, c)) {
    if (form.accumulator_type == DType::bf16) std::transform(c, c + kAmdDotLaneCount, c, truncate_to_bf16);
    return;
  }
  for (size_t lane = 0; lane < kAmdDotLaneCount; ++lane)
    c[lane] = compute_amd_dot_product(form, {a + lane * k, k}, {b + lane * k, k}, c[lane]);
}

void accumulate_amd_matrix(const AmdMatrixForm& form, size_t m, size_t n, size_t k, const float* a,
                           const float* b, float* c) {
  const bool has_whole_vectors = n % kVectorWidth == 0;
  if (has_whole_vectors && !has_published_steps(form))
    return accumulate_without_steps(form.rule, m, n, k, a, b, c);

  const bool is_vectorised = has_whole_vectors && form.accumulator_type == DType::f32 && !is_xf32(form) &&
                             k % get_step_length(form) == 0 && std::max(m, n) * k <= kMaxFactorCount;
  const ExtremeVectors rows(a, m, k, true);
  const ExtremeVectors columns(b, k, n, false);
  if (is_vectorised && rows.has_extreme == 0 && columns.has_extreme == 0 &&
      are_all_moderate(c, m * n, kMaxModerateAccumulator)) {
    return accumulate_moderate_steps(form, m, n, k, a, b, c);
  }

  std::array<float, kMaxAmdMatrixWidth * kMaxAmdMatrixWidth> addends;
  std::copy_n(c, m * n, addends.begin());
  if (is_vectorised) {
    std::replace_if(
        c, c + m * n, [](float value) { return !is_moderate(value, kMaxModerateAccumulator); }, 0.0F);
    accumulate_moderate_steps(form, m, n, k, a, b, c);
  }
  std::array<float, kMaxAmdMatrixDepth> column_factors;
  for (size_t column = 0; column < n; ++column) {
    for (size_t i = 0; i < k; ++i) column_factors[i] = b[i * n + column];
    for (size_t row = 0; row < m; ++row) {
      const float addend = addends[row * n + column];
      const auto is_selected = [&](uint32_t row_bits, uint32_t column_bits) {
        return ((row_bits >> row | column_bits >> column) & 1) != 0;
      };
      // Attention pads its tiles with uninitialised rows, so NaN is frequent. xf32 may truncate one to
      // infinity.
      if (is_vectorised && (std::isnan(addend) || is_selected(rows.has_nan, columns.has_nan))) {
        c[row * n + column] = kDefaultNan;
      } else if (!is_vectorised || is_selected(rows.has_extreme, columns.has_extreme) ||
                 !is_moderate(addend, kMaxModerateAccumulator)) {
        c[row * n + column] =
            compute_amd_dot_product(form, {a + row * k, k}, {column_factors.data(), k}, addend);
      }
    }
  }
}

}  // namespace lanecheck
