#include "reference/emulator/ptx/matrix/multiplication.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>

namespace lanecheck::emulator::ptx {
namespace {

constexpr size_t kMaxIntegerDepth = size_t{2} * kFragmentRowBytes;
using IntegerRows = std::array<std::array<int16_t, kMaxIntegerDepth>, kFragmentRowCount>;

// The rows of one or two fragments, which are `stride` apart. A missing one gives zeros.
LANECHECK_SIMD IntegerRows widen_integer_rows(std::span<const Fragment* const> fragments, size_t count,
                                              size_t stride, MatrixType type) {
  const int sign_bit = type == MatrixType::s8 ? 0x80 : 0;
  IntegerRows rows{};
  for (size_t i = 0; i < count; ++i) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(fragments[i * stride]);
    for (size_t row = 0; row < kFragmentRowCount; ++row) {
      for (size_t k = 0; k < kFragmentRowBytes; ++k)
        rows[row][i * kFragmentRowBytes + k] =
            static_cast<int16_t>((bytes[row * kFragmentRowBytes + k] ^ sign_bit) - sign_bit);
    }
  }
  return rows;
}

LANECHECK_SIMD void multiply_integers(const Multiplication& multiplication,
                                      const FragmentOperands& operands) {
  const size_t half_count = std::min<size_t>(operands.a.size(), 2);
  const size_t depth_count = operands.a.size() / half_count;
  std::array<IntegerRows, 2> a;
  for (size_t half = 0; half < half_count; ++half)
    a[half] = widen_integer_rows(operands.a.subspan(half), depth_count, half_count, multiplication.a_type);
  for (size_t tile = 0; tile * depth_count < operands.b.size(); ++tile) {
    const IntegerRows b =
        widen_integer_rows(operands.b.subspan(tile * depth_count), depth_count, 1, multiplication.b_type);
    const size_t first = tile * half_count * 2;
    std::array<Fragment, 4> results;
    for (size_t i = 0; i < half_count * 2; ++i) {
      for (size_t lane = 0; lane < kLaneCount; ++lane) {
        int32_t products = 0;
        for (size_t k = 0; k < kMaxIntegerDepth; ++k)
          products += a[i / 2][lane / 4][k] * b[lane % 4 * 2 + i % 2][k];
        const int64_t sum = int64_t{products} + static_cast<int32_t>((*operands.c[first + i])[lane]);
        results[i][lane] = static_cast<uint32_t>(
            multiplication.saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum);
      }
    }
    for (size_t i = 0; i < half_count * 2; ++i) *operands.d[first + i] = results[i];
  }
}

DType get_float_type(MatrixType type) {
  constexpr std::array kFactorTypes{DType::f16, DType::bf16, DType::f32, DType::e4m3fn, DType::e5m2};
  return type <= MatrixType::e5m2 ? kFactorTypes.at(std::to_underlying(type)) : DType::f32;
}

// The layouts are those of FragmentOperands.
MatrixOperation make_matrix_operation(const MatrixForm& form, int a_count, int b_count) {
  const int depth_count = a_count / 2;
  const int factor_bytes = static_cast<int>(lanecheck::get_element_bytes(form.a_type));
  MatrixOperation operation{2 * kFragmentRowCount,
                            b_count / depth_count * kFragmentRowCount,
                            depth_count * kFragmentRowBytes / factor_bytes,
                            form.a_type,
                            form.b_type,
                            form.accumulator_type};
  const auto locate_byte = [](int fragment, int row, int byte) {
    return MatrixOperation::Position{
        static_cast<uint8_t>(fragment),
        static_cast<uint8_t>(row % kFragmentRowCount * kFragmentRowWords + byte % kFragmentRowBytes / 4),
        static_cast<uint8_t>(byte % 4)};
  };
  for (int row = 0; row < operation.m; ++row) {
    for (int byte = 0; byte < depth_count * kFragmentRowBytes; byte += factor_bytes)
      operation.a.push_back(locate_byte(byte / kFragmentRowBytes * 2 + row / kFragmentRowCount, row, byte));
    for (int column = 0; column < operation.n; ++column) {
      const int half = column / kFragmentRowCount * 2 + row / kFragmentRowCount;
      MatrixOperation::Position position = form.accumulator_type == DType::f32
                                               ? locate_byte(half * 2 + column % 2, row, column / 2 * 4)
                                               : locate_byte(half, row, column * 2);
      operation.d.push_back(position);
      position.index += a_count + b_count;
      operation.c.push_back(position);
    }
  }
  for (int column = 0; column < operation.n; ++column) {
    for (int byte = 0; byte < depth_count * kFragmentRowBytes; byte += factor_bytes)
      operation.b.push_back(locate_byte(
          a_count + column / kFragmentRowCount * depth_count + byte / kFragmentRowBytes, column, byte));
  }
  return operation;
}

}  // namespace

MatrixShape take_matrix_shape(Decoder& decoder) {
  const std::string name(decoder.take_prefixed("m").value_or(""));
  MatrixShape shape{};
  int length = 0;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the field widths exclude overflow.
  const int count = std::sscanf(name.c_str(), "m%3zun%3zuk%3zu%n", &shape.m, &shape.n, &shape.k, &length);
  decoder.require_supported(count == 3 && std::cmp_equal(length, name.size()), "it has no shape");
  return shape;
}

MatrixType take_matrix_type(Decoder& decoder) {
  decoder.require_supported(!decoder.take_choice({"s4", "u4", "b1"}),
                            "types narrower than a byte are not implemented");
  const std::optional<size_t> index =
      decoder.take_choice({"f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8", "f64", "f32", "s32"});
  if (!index) decoder.reject_statement("its types are not implemented");
  return static_cast<MatrixType>(*index);
}

size_t get_element_bytes(MatrixType type) {
  return std::array<size_t, 10>{2, 2, 4, 1, 1, 1, 1, 8, 4, 4}.at(std::to_underlying(type));
}

Type get_register_type(MatrixType type) { return get_untyped(type == MatrixType::f64 ? 64 : 32); }

size_t count_registers(MatrixType type, size_t element_count) {
  return element_count * get_element_bytes(type) * 8 / get_register_type(type).bits / kLaneCount;
}

void Multiplication::decode_arithmetic(Decoder& decoder, MatrixInstruction instruction) {
  using enum MatrixType;
  const auto are_factors_among = [&](MatrixType first, MatrixType second) {
    return (a_type == first || a_type == second) && (b_type == first || b_type == second);
  };
  const bool has_fp8 = are_factors_among(e4m3, e5m2);
  const bool allows_f16 = has_fp8 || are_factors_among(f16, f16);
  const bool allows_f32 = allows_f16 || are_factors_among(bf16, bf16) || are_factors_among(tf32, tf32);
  decoder.require_supported((accumulator_type == f16 && allows_f16) ||
                                (accumulator_type == f32 && allows_f32) ||
                                (accumulator_type == s32 && are_factors_among(s8, u8)) ||
                                (accumulator_type == f64 && are_factors_among(f64, f64)),
                            "its types do not go together");
  require_generation(decoder, has_fp8 ? 89 : 80);
  if (accumulator_type == s32) {
    saturates = decoder.take_modifier("satfinite");
    return;
  }
  const Target& target = decoder.get_target();
  form = {target.get_matrix_unit(), instruction, get_float_type(a_type), get_float_type(b_type),
          get_float_type(accumulator_type)};
  // The published recordings of FP8 come from sm89 and sm100, with f32 accumulators.
  const bool is_published = !has_fp8 || (accumulator_type == f32 && target.generation <= 100);
  decoder.lower_evidence(target.matrix_unit == Evidence::published && !is_published ? Evidence::assumed
                                                                                    : target.matrix_unit);
}

DataFlow Multiplication::describe_flow(size_t a_count, size_t b_count, bool is_negated,
                                       bool has_condition) const {
  if (accumulator_type == MatrixType::s32 || accumulator_type == MatrixType::f64) return {};
  using Key = std::tuple<DType, DType, DType, size_t, size_t, bool, bool>;
  static std::map<Key, std::shared_ptr<const MatrixOperation>> operations;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  auto& shared_operation = operations[{form.a_type, form.b_type, form.accumulator_type, a_count, b_count,
                                       is_negated, has_condition}];
  if (!shared_operation) {
    MatrixOperation operation =
        make_matrix_operation(form, static_cast<int>(a_count), static_cast<int>(b_count));
    operation.is_product_negated = is_negated;
    if (has_condition) operation.c_condition = operation.c.back().index + 1;
    shared_operation = std::make_shared<const MatrixOperation>(std::move(operation));
  }
  return {.kind = FlowKind::matrix, .matrix = shared_operation};
}

void Multiplication::multiply_operands(const FragmentOperands& operands) const {
  if (accumulator_type == MatrixType::s32) return multiply_integers(*this, operands);
  multiply_fragments(form, operands);
}

}  // namespace lanecheck::emulator::ptx
