#include "reference/ops/paged_attention/oracle/vector_math.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include <hwy/aligned_allocator.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/ops/paged_attention/oracle/vector_math.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/simd-inl.h"
// After simd-inl.h, which selects the target.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

using attention_oracle::ProductForm;
using attention_oracle::StridedMatrix;

template <class T>
constexpr int64_t kLaneCount = hn::MaxLanes(hn::ScalableTag<T>());

// The columns of b that one pass over its depth multiplies.
template <class T>
constexpr int64_t kPanelWidth = 2 * kLaneCount<T>;

// `count` elements, aligned for any vector.
template <class T>
T* reserve_aligned(std::vector<T>& storage, int64_t count) {
  storage.resize(std::max<size_t>(storage.size(), count + HWY_ALIGNMENT / sizeof(T)));
  void* address = storage.data();
  size_t byte_count = storage.size() * sizeof(T);
  return static_cast<T*>(std::align(HWY_ALIGNMENT, count * sizeof(T), address, byte_count));
}

// Highway's shuffles differ by lane size, and its scalar target has none.
template <class T>
HWY_INLINE void transpose_4x4(const T* input, int64_t input_stride, T* output, int64_t output_stride) {
  using Quad [[gnu::vector_size(4 * sizeof(T))]] = T;
  Quad rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) std::memcpy(&rows[i], input + i * input_stride, sizeof(Quad));
  const Quad even_low = __builtin_shufflevector(rows[0], rows[1], 0, 4, 2, 6);
  const Quad odd_low = __builtin_shufflevector(rows[0], rows[1], 1, 5, 3, 7);
  const Quad even_high = __builtin_shufflevector(rows[2], rows[3], 0, 4, 2, 6);
  const Quad odd_high = __builtin_shufflevector(rows[2], rows[3], 1, 5, 3, 7);
  rows[0] = __builtin_shufflevector(even_low, even_high, 0, 1, 4, 5);
  rows[1] = __builtin_shufflevector(odd_low, odd_high, 0, 1, 4, 5);
  rows[2] = __builtin_shufflevector(even_low, even_high, 2, 3, 6, 7);
  rows[3] = __builtin_shufflevector(odd_low, odd_high, 2, 3, 6, 7);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) std::memcpy(output + i * output_stride, &rows[i], sizeof(Quad));
}

// Copies `width` columns of b, from `first_column` on, to a (depth, kPanelWidth) panel that is padded with
// zeros.
template <class T>
void pack_panel(StridedMatrix<const T> b, bool is_transposed, int64_t first_column, int64_t width, T* panel) {
  constexpr int64_t kWidth = kPanelWidth<T>;
  const int64_t depth = is_transposed ? b.column_count : b.row_count;
  const int64_t depth_stride = is_transposed ? 1 : b.row_stride;
  const int64_t column_stride = is_transposed ? b.row_stride : 1;
  const T* source = b.data + first_column * column_stride;
  if (width == kWidth && !is_transposed) {
    for (int64_t k = 0; k < depth; ++k)
      std::memcpy(panel + k * kWidth, source + k * depth_stride, kWidth * sizeof(T));
  } else if (width == kWidth && kWidth % 4 == 0 && depth % 4 == 0) {
    for (int64_t j = 0; j < kWidth; j += 4) {
      for (int64_t k = 0; k < depth; k += 4)
        transpose_4x4(source + j * column_stride + k, column_stride, panel + k * kWidth + j, kWidth);
    }
  } else {
    std::fill_n(panel, depth * kWidth, 0);
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t k = 0; k < depth; ++k)
        panel[k * kWidth + j] = source[j * column_stride + k * depth_stride];
    }
  }
}

template <int RowCount, int VectorCount, class T>
HWY_INLINE void multiply_panel(const T* a, int64_t a_stride, const T* panel, int64_t depth, T* c,
                               int64_t c_stride) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> sums[RowCount * VectorCount];
#pragma GCC unroll 12
  for (auto& sum : sums) sum = hn::Zero(d);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, panel += kPanelWidth<T>) {
#pragma GCC unroll 12
    for (int i = 0; i < RowCount * VectorCount; ++i)
      sums[i] = fused_mul_add(hn::Set(d, a[i / VectorCount * a_stride + k]),
                              hn::Load(d, panel + i % VectorCount * kLaneCount<T>), sums[i]);
  }
#pragma GCC unroll 12
  for (int i = 0; i < RowCount * VectorCount; ++i)
    hn::Store(sums[i], d, c + i / VectorCount * c_stride + i % VectorCount * kLaneCount<T>);
}

// Multiplies RowCount rows at a time from `row` on, and returns the first row that is left.
template <int RowCount, class T>
HWY_NOINLINE int64_t multiply_rows(StridedMatrix<const T> a, int64_t row, const T* panels,
                                   StridedMatrix<T> c) {
  const int64_t depth = a.column_count;
  for (; row + RowCount <= a.row_count; row += RowCount) {
    const T* factors = a.data + row * a.row_stride;
    T* sums = c.data + row * c.row_stride;
    int64_t j = 0;
    for (; j + kLaneCount<T> < c.column_count; j += kPanelWidth<T>)
      multiply_panel<RowCount, 2>(factors, a.row_stride, panels + j * depth, depth, sums + j, c.row_stride);
    if (j < c.column_count)
      multiply_panel<RowCount, 1>(factors, a.row_stride, panels + j * depth, depth, sums + j, c.row_stride);
  }
  return row;
}

template <class T>
StridedMatrix<const T> multiply_typed(StridedMatrix<const T> a, StridedMatrix<const T> b, ProductForm form) {
  constexpr int64_t kWidth = kPanelWidth<T>;
  const int64_t depth = a.column_count;
  const int64_t column_count = form.transposes_b ? b.row_count : b.column_count;
  const int64_t padded_count = (column_count + kWidth - 1) / kWidth * kWidth;
  thread_local std::vector<T> storage;
  T* panels = reserve_aligned(storage, (depth + a.row_count) * padded_count);
  for (int64_t j = 0; j < column_count; j += kWidth)
    pack_panel(b, form.transposes_b, j, std::min(kWidth, column_count - j), panels + j * depth);

  const StridedMatrix<T> c{panels + depth * padded_count, a.row_count, column_count, padded_count};
  // Six rows of two vectors, with their operands, fill AVX2's registers.
  int64_t row = multiply_rows<6>(a, 0, panels, c);
  row = multiply_rows<4>(a, row, panels, c);
  multiply_rows<1>(a, row, panels, c);
  return {c.data, c.row_count, c.column_count, c.row_stride};
}

template <class T>
void store_typed(StridedMatrix<const T> product, ProductForm form, StridedMatrix<double> destination) {
  for (int64_t row = 0; row < product.row_count; ++row) {
    const T* input = product.data + row * product.row_stride;
    double* output = destination.data + row * destination.row_stride;
    // NOLINTNEXTLINE(bugprone-branch-clone): it does not compare the bodies of OpenMP loops
    if (form.accumulates) {
#pragma omp simd
      for (int64_t j = 0; j < product.column_count; ++j) output[j] += input[j];
    } else {
#pragma omp simd
      for (int64_t j = 0; j < product.column_count; ++j) output[j] = input[j];
    }
  }
}

// Highway dispatches no templates.
StridedMatrix<const float> multiply_f32(StridedMatrix<const float> a, StridedMatrix<const float> b,
                                        ProductForm form) {
  return multiply_typed(a, b, form);
}
StridedMatrix<const double> multiply_f64(StridedMatrix<const double> a, StridedMatrix<const double> b,
                                         ProductForm form) {
  return multiply_typed(a, b, form);
}
void store_f32(StridedMatrix<const float> product, ProductForm form, StridedMatrix<double> destination) {
  store_typed(product, form, destination);
}
void store_f64(StridedMatrix<const double> product, ProductForm form, StridedMatrix<double> destination) {
  store_typed(product, form, destination);
}

double find_vector_maximum(const double* values, int64_t count, double initial) {
  const hn::ScalableTag<double> d;
  auto maxima = hn::Set(d, initial);
  int64_t i = 0;
  for (; i + kLaneCount<double> <= count; i += kLaneCount<double>) {
    const auto x = hn::LoadU(d, values + i);
    maxima = hn::IfThenElse(hn::Gt(x, maxima), x, maxima);
  }
  double maximum = hn::GetLane(hn::MaxOfLanes(d, maxima));
  for (; i < count; ++i) maximum = std::max(maximum, values[i]);
  return maximum;
}

// Highway's functions convert to integers, so they get neither NaN nor an argument outside their range.
void exponentiate_vectors(const double* values, int64_t count, double maximum, double* powers) {
  for_each_vector<double>(count, [=](auto d, int64_t i) HWY_ATTR {
    const auto x = hn::Sub(hn::LoadU(d, values + i), hn::Set(d, maximum));
    const auto is_nonzero = hn::Gt(x, hn::Set(d, -746));
    const auto power = hn::IfThenElseZero(is_nonzero, hn::Exp(d, hn::IfThenElseZero(is_nonzero, x)));
    hn::StoreU(hn::IfThenElse(hn::Eq(x, x), power, x), d, powers + i);
  });
}

void apply_expm1_to_vectors(double* values, int64_t count) {
  for_each_vector<double>(count, [=](auto d, int64_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, values + i);
    const auto is_in_range = hn::Le(x, hn::Set(d, 700));
    const auto power = hn::Expm1(d, hn::IfThenElseZero(is_in_range, x));
    hn::StoreU(hn::IfThenElse(is_in_range, power, hn::Add(x, hn::Set(d, INFINITY))), d, values + i);
  });
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(multiply_f32);
HWY_EXPORT(multiply_f64);
HWY_EXPORT(store_f32);
HWY_EXPORT(store_f64);
HWY_EXPORT(find_vector_maximum);
HWY_EXPORT(exponentiate_vectors);
HWY_EXPORT(apply_expm1_to_vectors);

namespace attention_oracle {

StridedMatrix<const float> multiply_strided(StridedMatrix<const float> a, StridedMatrix<const float> b,
                                            ProductForm form) {
  return HWY_DYNAMIC_DISPATCH(multiply_f32)(a, b, form);
}

StridedMatrix<const double> multiply_strided(StridedMatrix<const double> a, StridedMatrix<const double> b,
                                             ProductForm form) {
  return HWY_DYNAMIC_DISPATCH(multiply_f64)(a, b, form);
}

void store_product(StridedMatrix<const float> product, ProductForm form, StridedMatrix<double> destination) {
  HWY_DYNAMIC_DISPATCH(store_f32)(product, form, destination);
}

void store_product(StridedMatrix<const double> product, ProductForm form, StridedMatrix<double> destination) {
  HWY_DYNAMIC_DISPATCH(store_f64)(product, form, destination);
}

double find_maximum(std::span<const double> values, double initial) {
  return HWY_DYNAMIC_DISPATCH(find_vector_maximum)(values.data(), std::ssize(values), initial);
}

void exponentiate_differences(std::span<const double> values, double maximum, double* powers) {
  HWY_DYNAMIC_DISPATCH(exponentiate_vectors)(values.data(), std::ssize(values), maximum, powers);
}

void apply_expm1(std::span<double> values) {
  HWY_DYNAMIC_DISPATCH(apply_expm1_to_vectors)(values.data(), std::ssize(values));
}

}  // namespace attention_oracle
}  // namespace lanecheck
#endif
