// The matrix unit's rule on a warp's fragments, vectorised over rows. B is broadcast, so it needs no
// transpose.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "reference/numerics/convert.h"
#include "reference/numerics/mma_form.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/numerics/mma_fragments.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/mma_step-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

constexpr size_t kFragmentRows = 8;
constexpr size_t kWordsPerRow = 4;
constexpr size_t kFragmentWords = kFragmentRows * kWordsPerRow;
constexpr size_t kMaxSliceCount = 4;

constexpr hn::CappedTag<float, kFragmentRows> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
constexpr size_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Integers = hn::Vec<decltype(kIntegers)>;
using Words = hn::Vec<decltype(kWords)>;
using Mask = hn::Mask<decltype(kFloats)>;

// Turns kLanes rows into one vector for each word of a row, with the rows in some fixed order, and back.
HWY_INLINE void transpose_rows(const uint32_t* input, uint32_t* output) {
#if HWY_TARGET == HWY_SCALAR
  std::copy_n(input, kWordsPerRow, output);
#else
  Words vectors[kWordsPerRow];
#pragma GCC unroll 4
  for (size_t i = 0; i < kWordsPerRow; ++i) vectors[i] = hn::LoadU(kWords, input + i * kLanes);
#pragma GCC unroll 2
  for (size_t i = 0; i < 2; ++i) {
    const auto interleave = [i](Words first, Words second) HWY_ATTR {
      return i == 0 ? hn::InterleaveLower(kWords, first, second) : hn::InterleaveUpper(kWords, first, second);
    };
    const Words even = interleave(vectors[0], vectors[2]);
    const Words odd = interleave(vectors[1], vectors[3]);
    hn::StoreU(hn::InterleaveLower(kWords, even, odd), kWords, output + 2 * i * kLanes);
    hn::StoreU(hn::InterleaveUpper(kWords, even, odd), kWords, output + (2 * i + 1) * kLanes);
  }
#endif
}

HWY_INLINE void transpose_fragment(const Fragment& input, Fragment& output) {
  for (size_t i = 0; i < kFragmentWords; i += kWordsPerRow * kLanes) transpose_rows(&input[i], &output[i]);
}

// Two factors from each word of a fragment: all of a 16-bit fragment, and half of an FP8 one. tf32 has only
// values[0]. Exponents are packed in pairs.
struct Slice {
  alignas(32) float values[2][kFragmentWords];
  alignas(32) uint32_t exponents[kFragmentWords];
};

HWY_INLINE Words pack_halves(Words low, Words high) {
  return hn::Or(hn::And(low, hn::Set(kWords, UINT16_MAX)), hn::ShiftLeft<16>(high));
}

HWY_INLINE Words pack_halves(Integers low, Integers high) {
  return pack_halves(hn::BitCast(kWords, low), hn::BitCast(kWords, high));
}

// Of the low 16 bits. A NaN gives any NaN.
HWY_INLINE Floats widen_f16(Words words) {
  const auto codes = hn::TruncateTo(CodeTag<F16, decltype(kFloats)>(), words);
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, decltype(kFloats)>(), codes));
#else
  return widen_lanes<F16>(kFloats, codes);
#endif
}

// Of the low 8 bits.
HWY_INLINE Floats widen_fp8(DType type, Words words) {
  const Words codes = hn::ShiftLeft<8>(words);
  if (type == DType::e5m2) return widen_f16(codes);
  // As f16, the fields of e4m3fn mean 2^-8 of its value.
  const Words magnitude = hn::And(codes, hn::Set(kWords, 0x7f00));
  const Words fields = hn::Sub(codes, hn::ShiftRight<1>(magnitude));
  const Words nan_bits = hn::VecFromMask(kWords, hn::Eq(magnitude, hn::Set(kWords, 0x7f00)));
  return hn::Mul(widen_f16(hn::Or(fields, nan_bits)), hn::Set(kFloats, 0x1p8F));
}

HWY_INLINE Integers compute_exponents(Floats values, int min_exponent) {
  const Integers exponents = compute_factor_exponents(kIntegers, kF32Format, hn::BitCast(kIntegers, values));
  return hn::IfThenElse(hn::Eq(exponents, hn::Set(kIntegers, kZeroExponent)), exponents,
                        hn::Max(exponents, hn::Set(kIntegers, min_exponent)));
}

#if HWY_TARGET == HWY_SCALAR
HWY_INLINE Integers extend_low_half(Words pairs) {
  return hn::ShiftRight<16>(hn::BitCast(kIntegers, hn::ShiftLeft<16>(pairs)));
}
#endif

// Applies `operation` to signed 16-bit lanes.
template <class Operation, class... Operands>
HWY_INLINE Words apply_to_halves(Operation operation, Operands... pairs) {
#if HWY_TARGET == HWY_SCALAR
  return pack_halves(operation(kIntegers, extend_low_half(pairs)...),
                     operation(kIntegers, extend_low_half(hn::ShiftRight<16>(pairs))...));
#else
  const hn::Repartition<int16_t, decltype(kWords)> halves;
  return hn::BitCast(kWords, operation(halves, hn::BitCast(halves, pairs)...));
#endif
}

HWY_INLINE Words add_halves(Words first, Words second) {
  return apply_to_halves([](auto, auto x, auto y) HWY_ATTR { return hn::Add(x, y); }, first, second);
}

HWY_INLINE Words select_larger_halves(Words first, Words second) {
  return apply_to_halves([](auto, auto x, auto y) HWY_ATTR { return hn::Max(x, y); }, first, second);
}

HWY_INLINE Integers get_larger_half(Words pairs) {
  return hn::ShiftRight<16>(hn::BitCast(kIntegers, select_larger_halves(pairs, hn::ShiftLeft<16>(pairs))));
}

template <class T>
HWY_INLINE void decode_16_bit_fragment(const Fragment& fragment, Slice& slice) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kFragmentWords; i += kLanes) {
    const Words words = hn::LoadU(kWords, &fragment[i]);
    if constexpr (std::is_same_v<T, F16>) {
      hn::Store(widen_f16(words), kFloats, slice.values[0] + i);
      hn::Store(widen_f16(hn::ShiftRight<16>(words)), kFloats, slice.values[1] + i);
    } else {
      hn::Store(hn::BitCast(kFloats, hn::ShiftLeft<16>(words)), kFloats, slice.values[0] + i);
      hn::Store(hn::BitCast(kFloats, hn::AndNot(hn::Set(kWords, UINT16_MAX), words)), kFloats,
                slice.values[1] + i);
    }
    const auto compute = [](auto tag, auto codes)
                             HWY_ATTR { return compute_factor_exponents(tag, T::kFormat, codes); };
    hn::Store(apply_to_halves(compute, words), kWords, slice.exponents + i);
  }
}

void decode_tf32_fragment(const Fragment& fragment, Slice& slice) {
  for (size_t i = 0; i < kFragmentWords; i += kLanes) {
    const Words codes = hn::And(hn::LoadU(kWords, &fragment[i]), hn::Set(kWords, kTf32Mask));
    const Integers exponents = compute_factor_exponents(kIntegers, kF32Format, hn::BitCast(kIntegers, codes));
    hn::Store(hn::BitCast(kFloats, codes), kFloats, slice.values[0] + i);
    hn::Store(pack_halves(exponents, exponents), kWords, slice.exponents + i);
  }
}

// Bytes `first_byte` and the next of each word.
void decode_fp8_fragment(DType type, int min_exponent, const Fragment& fragment, int first_byte,
                         Slice& slice) {
  for (size_t i = 0; i < kFragmentWords; i += kLanes) {
    const Words words = hn::ShiftRightSame(hn::LoadU(kWords, &fragment[i]), 8 * first_byte);
    const Floats low = widen_fp8(type, words);
    const Floats high = widen_fp8(type, hn::ShiftRight<8>(words));
    hn::Store(low, kFloats, slice.values[0] + i);
    hn::Store(high, kFloats, slice.values[1] + i);
    hn::Store(pack_halves(compute_exponents(low, min_exponent), compute_exponents(high, min_exponent)),
              kWords, slice.exponents + i);
  }
}

// How an instruction's slices form steps.
struct Schedule {
  MatrixForm native_form;
  StepRule rule;
  bool widens_to_f16;
  size_t fragment_count;  // In the depth.
  size_t slice_count;
  size_t slices_per_step;
  size_t values_per_word;  // Of a slice.

  Schedule(const MatrixForm& form, size_t depth_fragment_count)
      : native_form(form.get_native_form()),
        rule(native_form.get_step_rule()),
        widens_to_f16(form.widens_to_f16()),
        fragment_count(depth_fragment_count),
        slice_count(is_fp8(form.a_type) ? 2 * fragment_count : fragment_count),
        values_per_word(form.a_type == DType::f32 ? 1 : 2) {
    const size_t native_count = rule.product_count / kWordsPerRow >> (values_per_word - 1);
    slices_per_step = widens_to_f16 ? fragment_count : std::min(slice_count, native_count);
  }
};

// Decodes fragment `index` of the depth into its slices.
HWY_INLINE void decode_fragment(const Schedule& schedule, DType type, const Fragment& fragment, size_t index,
                                Slice* slices) {
  if (type == DType::bf16) return decode_16_bit_fragment<BF16>(fragment, slices[index]);
  if (type == DType::f16) return decode_16_bit_fragment<F16>(fragment, slices[index]);
  if (type == DType::f32) return decode_tf32_fragment(fragment, slices[index]);
  const bool is_widened = schedule.widens_to_f16;
  const int min_exponent =
      (type == DType::e5m2 || is_widened ? F16::kFormat : E4M3FN::kFormat).get_min_exponent();
  for (int half = 0; half < 2; ++half) {
    decode_fp8_fragment(type, min_exponent, fragment, 2 * half,
                        slices[is_widened ? half * schedule.fragment_count + index : 2 * index + half]);
  }
}

// The largest exponent, or sentinel, in the four vectors from `offset` of every slice.
HWY_INLINE Integers find_max_exponents(const Schedule& schedule, const Slice* slices, size_t offset) {
  Words pairs = hn::Load(kWords, slices->exponents + offset);
  for (size_t slice = 0; slice < schedule.slice_count; ++slice) {
#pragma GCC unroll 4
    for (size_t word = 0; word < kWordsPerRow; ++word)
      pairs = select_larger_halves(pairs, hn::Load(kWords, slices[slice].exponents + offset + word * kLanes));
  }
  return get_larger_half(pairs);
}

// kLanes rows of A. Word w of the rows is the vector at `offset` + w * kLanes of a transposed slice.
struct RowVector {
  const Slice* slices;
  size_t offset;
  Mask has_nan;
  bool has_only_padding;  // Every row is zero or has a NaN.

  HWY_INLINE void classify_rows(const Schedule& schedule) {
    const Integers largest = find_max_exponents(schedule, slices, offset);
    has_nan = hn::FirstN(kFloats, 0);
    if (!hn::AllFalse(kIntegers, hn::Eq(largest, hn::Set(kIntegers, kNonFiniteExponent)))) {
      for (size_t slice = 0; slice < schedule.slice_count; ++slice) {
        for (size_t i = 0; i < schedule.values_per_word * kWordsPerRow; ++i) {
          const float* values = slices[slice].values[i / kWordsPerRow] + offset + i % kWordsPerRow * kLanes;
          has_nan = hn::Or(has_nan, hn::IsNaN(hn::Load(kFloats, values)));
        }
      }
    }
    const Mask is_zero = hn::RebindMask(kFloats, hn::Eq(largest, hn::Set(kIntegers, kZeroExponent)));
    has_only_padding = hn::AllTrue(kFloats, hn::Or(has_nan, is_zero));
  }
};

HWY_INLINE Floats make_nan() { return hn::BitCast(kFloats, hn::Set(kWords, kF32Format.get_nan_code())); }

// Attention pads its few queries with rows of zeros or NaN. Returns false, having changed nothing, unless
// that makes every result zero or NaN.
HWY_INLINE bool sum_padding(const Schedule& schedule, const RowVector& a, const Slice* b, Floats* sums) {
  if (!a.has_only_padding) return false;
  Mask is_trivial = hn::FirstN(kFloats, kLanes);
  for (size_t offset = 0; offset < kFragmentWords; offset += kWordsPerRow * kLanes) {
    const auto is_finite =
        hn::Lt(find_max_exponents(schedule, b, offset), hn::Set(kIntegers, kNonFiniteExponent));
    is_trivial = hn::And(is_trivial, hn::RebindMask(kFloats, is_finite));
  }
#pragma GCC unroll 8
  for (size_t j = 0; j < kFragmentRows; ++j) {
    is_trivial = hn::And(is_trivial, hn::Or(a.has_nan, hn::Eq(sums[j], hn::Zero(kFloats))));
  }
  if (!hn::AllTrue(kFloats, is_trivial)) return false;
  std::fill_n(sums, kFragmentRows, hn::IfThenElseZero(a.has_nan, make_nan()));
  return true;
}

// Replaces the `lanes` of `results` by compute_dot_product's, for the step from `first_slice`.
HWY_NOINLINE Floats compute_scalar_step(const Schedule& schedule, const RowVector& a, const Slice* b,
                                        size_t column, size_t first_slice, Floats c, Mask lanes,
                                        Floats results) {
  float outputs[kLanes];
  int32_t is_selected[kLanes];
  hn::StoreU(hn::IfThenElse(lanes, c, results), kFloats, outputs);
  hn::StoreU(hn::BitCast(kIntegers, hn::VecFromMask(kFloats, lanes)), kIntegers, is_selected);
  const MatrixForm& form = schedule.native_form;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    if (is_selected[lane] == 0) continue;
    uint32_t a_codes[kMaxSliceCount * 2 * kWordsPerRow];
    uint32_t b_codes[kMaxSliceCount * 2 * kWordsPerRow];
    size_t count = 0;
    for (size_t slice = first_slice; slice < first_slice + schedule.slices_per_step; ++slice) {
      for (size_t i = 0; i < schedule.values_per_word * kWordsPerRow; ++i, ++count) {
        const size_t word = i % kWordsPerRow;
        a_codes[count] = narrow_bits(
            form.a_type, a.slices[slice].values[i / kWordsPerRow][a.offset + word * kLanes + lane]);
        b_codes[count] =
            narrow_bits(form.b_type, b[slice].values[i / kWordsPerRow][column * kWordsPerRow + word]);
      }
    }
    outputs[lane] = compute_dot_product(form, {a_codes, count}, {b_codes, count}, outputs[lane]);
  }
  return hn::LoadU(kFloats, outputs);
}

// The largest exponent among the products of the step from `first_slice`, for each of 8 columns.
HWY_INLINE void find_product_exponents(const Schedule& schedule, const RowVector& a, const Slice* b,
                                       size_t first_slice, Integers* exponents) {
  Words pairs[kFragmentRows];
#pragma GCC unroll 8
  for (Words& pair : pairs) pair = hn::Set(kWords, 0x80008000);
  size_t slice = first_slice;
  do {
#pragma GCC unroll 1
    for (size_t word = 0; word < kWordsPerRow; ++word) {
      const Words a_pairs = hn::Load(kWords, a.slices[slice].exponents + a.offset + word * kLanes);
#pragma GCC unroll 8
      for (size_t j = 0; j < kFragmentRows; ++j)
        pairs[j] = select_larger_halves(
            pairs[j], add_halves(a_pairs, hn::Set(kWords, b[slice].exponents[j * kWordsPerRow + word])));
    }
  } while (++slice < first_slice + schedule.slices_per_step);
#pragma GCC unroll 8
  for (size_t j = 0; j < kFragmentRows; ++j) exponents[j] = get_larger_half(pairs[j]);
}

// Corrects the `is_extreme` lanes of one column's results.
HWY_INLINE Floats correct_results(const Schedule& schedule, const RowVector& a, const Slice* b, size_t column,
                                  size_t first_slice, Integers product_exponents, Floats c, Mask is_extreme,
                                  Floats results) {
  // Masked attention makes these two cases frequent.
  const auto has_finite_products = hn::Lt(product_exponents, hn::Set(kIntegers, kNonFiniteExponent / 2));
  const Mask keeps_c = hn::And(hn::IsInf(c), hn::RebindMask(kFloats, has_finite_products));
  const Mask is_nan = hn::Or(a.has_nan, hn::IsNaN(c));
  results = hn::IfThenElse(is_nan, make_nan(), hn::IfThenElse(keeps_c, c, results));
  const Mask lanes = hn::AndNot(hn::Or(is_nan, keeps_c), is_extreme);
  return hn::AllFalse(kFloats, lanes)
             ? results
             : compute_scalar_step(schedule, a, b, column, first_slice, c, lanes, results);
}

// Runs the step from `first_slice` on the sums of 8 columns.
template <class Accumulator>
HWY_INLINE void run_step(const Schedule& schedule, const RowVector& a, const Slice* b, size_t first_slice,
                         Floats* sums) {
  const StepRule rule = schedule.rule;
  Integers product_exponents[kFragmentRows];
  find_product_exponents(schedule, a, b, first_slice, product_exponents);
  VectorStep<std::remove_const_t<decltype(kFloats)>> steps[kFragmentRows];
#pragma GCC unroll 8
  for (size_t j = 0; j < kFragmentRows; ++j)
    steps[j].template begin_sum<Accumulator>(rule, sums[j], product_exponents[j]);

  for (size_t slice = first_slice; slice < first_slice + schedule.slices_per_step; ++slice) {
    for (size_t plane = 0; plane < schedule.values_per_word; ++plane) {
#pragma GCC unroll 1
      for (size_t word = 0; word < kWordsPerRow; ++word) {
        const Floats factors = hn::Load(kFloats, a.slices[slice].values[plane] + a.offset + word * kLanes);
#pragma GCC unroll 8
        for (size_t j = 0; j < kFragmentRows; ++j)
          steps[j].add_product(factors, hn::Set(kFloats, b[slice].values[plane][j * kWordsPerRow + word]));
      }
    }
  }

#pragma GCC unroll 8
  for (size_t j = 0; j < kFragmentRows; ++j) {
    Floats results = steps[j].template compute_result<Accumulator>(rule, sums[j]);
    const Mask is_extreme = hn::RebindMask(kFloats, steps[j].find_extreme_lanes());
    if (HWY_UNLIKELY(!hn::AllFalse(kFloats, is_extreme)))
      results =
          correct_results(schedule, a, b, j, first_slice, product_exponents[j], sums[j], is_extreme, results);
    sums[j] = results;
  }
}

// Updates the accumulators of a vector of rows in 8 columns. `c` holds transposed fragments.
template <class Accumulator>
HWY_NOINLINE void multiply_rows(const Schedule& schedule, const RowVector& a, const Slice* b, Fragment* c) {
  constexpr bool kIsF16 = std::is_same_v<Accumulator, F16>;
  Floats addends[kFragmentRows];
  Floats sums[kFragmentRows];
#pragma GCC unroll 8
  for (size_t j = 0; j < kFragmentRows; ++j) {
    const Words words = hn::LoadU(kWords, &c[kIsF16 ? 0 : j % 2][a.offset + j / 2 * kLanes]);
    addends[j] =
        kIsF16 ? widen_f16(j % 2 == 0 ? words : hn::ShiftRight<16>(words)) : hn::BitCast(kFloats, words);
    sums[j] = schedule.widens_to_f16 ? hn::Zero(kFloats) : addends[j];
  }
  if (!sum_padding(schedule, a, b, sums)) {
    for (size_t slice = 0; slice < schedule.slice_count; slice += schedule.slices_per_step)
      run_step<Accumulator>(schedule, a, b, slice, sums);
  }
  if (schedule.widens_to_f16) {
    for (size_t j = 0; j < kFragmentRows; ++j)
      sums[j] = detail::canonicalise_nans(kFloats, hn::Add(sums[j], addends[j]));
  }
#pragma GCC unroll 4
  for (size_t word = 0; word < kWordsPerRow; ++word) {
    const size_t index = a.offset + word * kLanes;
    if constexpr (kIsF16) {
      const Words low = hn::PromoteTo(kWords, narrow_lanes<F16>(kFloats, sums[2 * word]));
      const Words high = hn::PromoteTo(kWords, narrow_lanes<F16>(kFloats, sums[2 * word + 1]));
      hn::StoreU(pack_halves(low, high), kWords, &c[0][index]);
    } else {
      hn::StoreU(hn::BitCast(kWords, sums[2 * word]), kWords, &c[0][index]);
      hn::StoreU(hn::BitCast(kWords, sums[2 * word + 1]), kWords, &c[1][index]);
    }
  }
}

void multiply_tiles(const MatrixForm& form, const FragmentOperands& operands) {
  const Schedule schedule(form, operands.a.size() / 2);
  Slice a[2][kMaxSliceCount];
  for (size_t i = 0; i < operands.a.size(); ++i) {
    alignas(32) Fragment transposed;
    transpose_fragment(*operands.a[i], transposed);
    decode_fragment(schedule, form.a_type, transposed, i / 2, a[i % 2]);
  }
  constexpr size_t kVectorsPerFragment = kFragmentRows / kLanes;
  RowVector rows[2 * kVectorsPerFragment];
  for (size_t i = 0; i < std::size(rows); ++i) {
    rows[i].slices = a[i / kVectorsPerFragment];
    rows[i].offset = i % kVectorsPerFragment * kWordsPerRow * kLanes;
    rows[i].classify_rows(schedule);
  }

  const bool is_f16 = form.accumulator_type == DType::f16;
  const size_t c_count = is_f16 ? 2 : 4;
  for (size_t tile = 0; tile * c_count < operands.c.size(); ++tile) {
    Slice b[kMaxSliceCount];
    for (size_t i = 0; i < schedule.fragment_count; ++i)
      decode_fragment(schedule, form.b_type, *operands.b[tile * schedule.fragment_count + i], i, b);
    alignas(32) Fragment c[4];
    for (size_t i = 0; i < c_count; ++i) transpose_fragment(*operands.c[tile * c_count + i], c[i]);
    for (size_t i = 0; i < std::size(rows); ++i) {
      if (is_f16) {
        multiply_rows<F16>(schedule, rows[i], b, c + i / kVectorsPerFragment);
      } else {
        multiply_rows<float>(schedule, rows[i], b, c + i / kVectorsPerFragment * 2);
      }
    }
    for (size_t i = 0; i < c_count; ++i) transpose_fragment(c[i], *operands.d[tile * c_count + i]);
  }
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(multiply_tiles);

void multiply_fragments(const MatrixForm& form, const FragmentOperands& operands) {
  HWY_DYNAMIC_DISPATCH(multiply_tiles)(form, operands);
}

}  // namespace lanecheck
#endif
