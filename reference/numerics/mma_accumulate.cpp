// The matrix unit's rule on row-major matrices, vectorised over columns. A vector of outputs with a step that
// is not moderate goes to compute_dot_product.

#include <algorithm>
#include <cstdint>

#include "reference/error.h"
#include "reference/numerics/matrix_unit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/numerics/mma_accumulate.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/mma_step-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

// Rows of a that share one decoding of b.
constexpr int kRowBlock = 32;

template <int Rows, int Width>
struct Factors {
  HWY_ALIGN float values[Rows][Width];
  HWY_ALIGN int16_t exponents[Rows][Width];
  const uint16_t* codes;
  int64_t stride;
};

using RowFactors = Factors<kRowBlock, kMmaDepth>;
template <int Width>
using ColumnFactors = Factors<kMmaDepth, Width>;

template <class T, int Rows, int Width>
HWY_INLINE void decode_as(const uint16_t* codes, int64_t stride, int rows, Factors<Rows, Width>& out) {
  const hn::CappedTag<float, Width> df;
  const hn::CappedTag<int16_t, Width> de;
  const hn::RebindToUnsigned<decltype(de)> dc;
  out.codes = codes;
  out.stride = stride;
  for (int row = 0; row < rows; ++row, codes += stride) {
#pragma GCC unroll 4
    for (size_t j = 0; j < Width; j += hn::Lanes(df)) {
      hn::Store(load_widened<T>(df, codes + j), df, out.values[row] + j);
    }
#pragma GCC unroll 2
    for (size_t j = 0; j < Width; j += hn::Lanes(de)) {
      const auto exponent =
          compute_factor_exponents(de, T::kFormat, hn::BitCast(de, hn::LoadU(dc, codes + j)));
      hn::Store(exponent, de, out.exponents[row] + j);
    }
  }
}

template <int Rows, int Width>
HWY_INLINE void decode(DType type, const uint16_t* codes, int64_t stride, int rows,
                       Factors<Rows, Width>& out) {
  if (type == DType::f16) {
    decode_as<F16>(codes, stride, rows, out);
  } else {
    decode_as<BF16>(codes, stride, rows, out);
  }
}

#if HWY_TARGET != HWY_SCALAR
// Shuffles work inside blocks of this many codes.
constexpr size_t kBlock = 8;

// Block i of the vector comes from row kBlock * i.
template <class D>
HWY_INLINE hn::Vec<D> load_blocks(D d, const uint16_t* in, int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == kBlock) {
    return hn::LoadU(d, in);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, in + hn::Lanes(half) * stride, stride),
                       load_blocks(half, in, stride));
  }
}

// Lanes(d) rows of kBlock codes become kBlock rows, by three perfect shuffles.
template <class D>
HWY_INLINE void transpose_blocks(D d, const uint16_t* in, int64_t in_stride, uint16_t* out,
                                 int64_t out_stride) {
  hn::Vec<D> rows[kBlock];
#pragma GCC unroll 8
  for (size_t i = 0; i < kBlock; ++i) rows[i] = load_blocks(d, in + i * in_stride, in_stride);
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    hn::Vec<D> next[kBlock];
#pragma GCC unroll 4
    for (size_t i = 0; i < kBlock / 2; ++i) {
      next[2 * i] = hn::InterleaveLower(d, rows[i], rows[i + kBlock / 2]);
      next[2 * i + 1] = hn::InterleaveUpper(d, rows[i], rows[i + kBlock / 2]);
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < kBlock; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < kBlock; ++i) hn::Store(rows[i], d, out + i * out_stride);
}
#endif

template <int Width>
HWY_INLINE void transpose(const uint16_t* in, int64_t stride, uint16_t (&out)[kMmaDepth][Width]) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (Width >= kBlock) {
    const hn::CappedTag<uint16_t, Width> d;
    for (size_t j = 0; j < Width; j += hn::Lanes(d)) {
      for (size_t k = 0; k < kMmaDepth; k += kBlock) {
        transpose_blocks(d, in + j * stride + k, stride, out[k] + j, Width);
      }
    }
    return;
  }
#endif
  for (int j = 0; j < Width; ++j) {
    for (int k = 0; k < kMmaDepth; ++k) out[k][j] = in[j * stride + k];
  }
}

// For each column, the largest exponent among the row's products [first, first + Count).
template <int Count, int Width>
HWY_INLINE void compute_max_exponents(const int16_t* a, const ColumnFactors<Width>& b, int first,
                                      int16_t* out) {
  constexpr hn::CappedTag<int16_t, Width> kTag;
  constexpr size_t kLanes = hn::MaxLanes(kTag);
  constexpr size_t kVectors = Width / kLanes;
  hn::Vec<decltype(kTag)> largest[kVectors];
#pragma GCC unroll 16
  for (int k = 0; k < Count; ++k) {
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      const auto exponent =
          hn::Add(hn::Set(kTag, a[first + k]), hn::Load(kTag, b.exponents[first + k] + v * kLanes));
      largest[v] = k == 0 ? exponent : hn::Max(largest[v], exponent);
    }
  }
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) hn::Store(largest[v], kTag, out + v * kLanes);
}

HWY_NOINLINE void run_scalar_step(MatrixUnit unit, DType type, const uint16_t* a, const uint16_t* b,
                                  int64_t b_stride, float* c, size_t columns) {
  const size_t count = get_16_bit_rule(unit).product_count;
  uint32_t row[kMmaDepth];
  std::copy_n(a, count, row);
  for (size_t j = 0; j < columns; ++j) {
    uint32_t column[kMmaDepth];
    for (size_t k = 0; k < count; ++k) column[k] = b[k * b_stride + j];
    c[j] = compute_dot_product(unit, type, {row, count}, {column, count}, c[j]);
  }
}

// One step of one row, over the products from `first` on.
template <MatrixUnit Unit, int Width>
HWY_INLINE void step_row(DType type, const RowFactors& a, int row, const ColumnFactors<Width>& b, int first,
                         const int16_t* product_exponents, float* c) {
  constexpr StepRule kRule = get_16_bit_rule(Unit);
  const hn::CappedTag<float, Width> df;
  const hn::RebindToSigned<decltype(df)> di;
  const hn::Rebind<int16_t, decltype(df)> de;
  constexpr size_t kLanes = hn::MaxLanes(decltype(df)());
  constexpr size_t kVectors = Width / kLanes;

  VectorStep<hn::CappedTag<float, Width>> steps[kVectors];
#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) {
    steps[v].template begin_sum<float>(kRule, hn::LoadU(df, c + v * kLanes),
                                       hn::PromoteTo(di, hn::Load(de, product_exponents + v * kLanes)));
  }

#pragma GCC unroll 2
  for (int k = first; k < first + kRule.product_count; ++k) {
    const auto factor = hn::Set(df, a.values[row][k]);
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v)
      steps[v].add_product(factor, hn::Load(df, b.values[k] + v * kLanes));
  }

#pragma GCC unroll 4
  for (size_t v = 0; v < kVectors; ++v) {
    float* out = c + v * kLanes;
    if (HWY_UNLIKELY(!hn::AllFalse(di, steps[v].find_extreme_lanes()))) {
      run_scalar_step(Unit, type, a.codes + row * a.stride + first, b.codes + first * b.stride + v * kLanes,
                      b.stride, out, kLanes);
      continue;
    }
    hn::StoreU(steps[v].template compute_result<float>(kRule, hn::LoadU(df, out)), df, out);
  }
}

template <MatrixUnit Unit, int Width>
HWY_INLINE void step_rows(DType type, const RowFactors& a, int rows, const ColumnFactors<Width>& b, float* c,
                          int64_t c_stride) {
  constexpr int kCount = get_16_bit_rule(Unit).product_count;
  HWY_ALIGN int16_t exponents[kRowBlock][Width];
  for (int first = 0; first < kMmaDepth; first += kCount) {
    for (int row = 0; row < rows; ++row)
      compute_max_exponents<kCount>(a.exponents[row], b, first, exponents[row]);
    for (int row = 0; row < rows; ++row)
      step_row<Unit>(type, a, row, b, first, exponents[row], c + row * c_stride);
  }
}

// kMmaDepth products for `rows` rows and Width columns.
template <int Width>
HWY_NOINLINE void step_panel(MatrixUnit unit, DType type, const RowFactors& a, int rows, const uint16_t* b,
                             int64_t b_stride, bool b_transposed, float* c, int64_t c_stride) {
  HWY_ALIGN uint16_t upright[kMmaDepth][Width];
  if (b_transposed) {
    transpose(b, b_stride, upright);
    b = upright[0];
    b_stride = Width;
  }
  ColumnFactors<Width> columns;
  decode(type, b, b_stride, kMmaDepth, columns);

  if (unit == MatrixUnit::sm90) {
    step_rows<MatrixUnit::sm90>(type, a, rows, columns, c, c_stride);
  } else {
    step_rows<MatrixUnit::sm80>(type, a, rows, columns, c, c_stride);
  }
}

void accumulate(MatrixUnit unit, DType type, int m, int n, int k, const uint16_t* a, int64_t a_stride,
                const uint16_t* b, int64_t b_stride, bool b_transposed, float* c, int64_t c_stride) {
  require(type == DType::f16 || type == DType::bf16, "accumulate_mma takes f16 or bf16, not {}",
          get_name(type));
  require(k % kMmaDepth == 0, "the matrix unit needs a depth that is a multiple of {}, not {}", kMmaDepth, k);
  const int64_t depth_stride = b_transposed ? 1 : b_stride;
  const int64_t column_stride = b_transposed ? b_stride : 1;
  RowFactors factors;
  for (int row = 0; row < m; row += kRowBlock) {
    const int rows = std::min(kRowBlock, m - row);
    for (int depth = 0; depth < k; depth += kMmaDepth) {
      decode(type, a + row * a_stride + depth, a_stride, rows, factors);
      int column = 0;
      const auto step_panels = [&]<int Width>() {
        for (; column + Width <= n; column += Width) {
          step_panel<Width>(unit, type, factors, rows, b + depth * depth_stride + column * column_stride,
                            b_stride, b_transposed, c + row * c_stride + column, c_stride);
        }
      };
      step_panels.operator()<32>();
      step_panels.operator()<8>();
      step_panels.operator()<1>();
    }
  }
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(accumulate);

void accumulate_mma(MatrixUnit unit, DType type, int m, int n, int k, const uint16_t* a, int64_t a_stride,
                    const uint16_t* b, int64_t b_stride, float* c, int64_t c_stride) {
  HWY_DYNAMIC_DISPATCH(accumulate)(unit, type, m, n, k, a, a_stride, b, b_stride, false, c, c_stride);
}

void accumulate_mma_transposed(MatrixUnit unit, DType type, int m, int n, int k, const uint16_t* a,
                               int64_t a_stride, const uint16_t* b, int64_t b_stride, float* c,
                               int64_t c_stride) {
  HWY_DYNAMIC_DISPATCH(accumulate)(unit, type, m, n, k, a, a_stride, b, b_stride, true, c, c_stride);
}

}  // namespace lanecheck
#endif
