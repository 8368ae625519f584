#include "golden/files/stored_tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "golden/cases/case_generator.h"
#include "reference/error.h"
#include "reference/ops/params.h"
#include "reference/parallel.h"
#include "reference/tensor/storage.h"

namespace lanecheck {
namespace {

DType resolve_dtype(const StoredTensor& stored) {
  using enum StoredType::Kind;
  const StoredType& type = stored.type;
  if (!stored.declared_dtype.empty()) {
    const std::optional<DType> dtype = find_dtype(normalize_type_name(stored.declared_dtype));
    require(dtype.has_value(), "{} has dtype {:?}, which is not a known type", stored.label,
            stored.declared_dtype);
    require(type.kind == named ? *dtype == type.named : get_element_bytes(*dtype) == type.size,
            "{} has dtype {:?}, but is not stored as that type or as {}-bit integers", stored.label,
            stored.declared_dtype, 8 * get_element_bytes(*dtype));
    return *dtype;
  }
  if (type.kind == named) return type.named;
  // NumPy has f16 itself, so the only 16-bit type that is stored as opaque is ml_dtypes' bfloat16.
  if (type.kind == opaque && type.size == 2) return DType::bf16;
  if (type.kind != opaque) {
    if (type.size == 1) return type.kind == signed_integer ? DType::int8 : DType::uint8;
    if (type.size == 4 || type.size == 8) return type.size == 4 ? DType::int32 : DType::int64;
  }
  require(type.size <= 2, "{} has {}-bit elements, which no operator takes", stored.label, 8 * type.size);
  throw_invalid_input(
      "{} holds raw {}-bit values; add {}, such as {}", stored.label, 8 * type.size, stored.dtype_location,
      type.size == 1 ? R"("e4m3fn" or "e5m2")" : R"("bf16" or "f16", or store indices as int32)");
}

// The file's operator may not be known yet.
bool is_index_name(const std::string& name) {
  return std::ranges::any_of(get_all_generators(), [&](const CaseGenerator* generator) {
    const TensorDeclaration* declaration = generator->get_operator().find_tensor(name);
    return declaration != nullptr && declaration->role == TensorRole::index;
  });
}

// In any other tensor, 8-bit and 16-bit integers are the bits of a quantized or floating-point type.
bool has_narrow_indices(const StoredTensor& stored) {
  using enum StoredType::Kind;
  return (stored.type.kind == signed_integer || stored.type.kind == unsigned_integer) &&
         (stored.type.size == 1 || stored.type.size == 2) && is_index_name(stored.name) &&
         (stored.declared_dtype.empty() || stored.declared_dtype.contains("int"));
}

Tensor widen_indices(const Tensor& narrow, bool is_signed) {
  const uint64_t sign_bit = is_signed ? uint64_t{1} << (8 * narrow.get_element_size() - 1) : 0;
  Tensor wide(DType::int32, narrow.get_shape());
  for (int64_t i = 0; i < wide.size(); ++i) wide.set_bits(i, (narrow.get_bits(i) ^ sign_bit) - sign_bit);
  return wide;
}

}  // namespace

Tensor decode_tensor(const StoredTensor& stored, const std::function<Tensor(DType)>& read_elements) {
  if (stored.type.kind == StoredType::Kind::float64) {
    // A scale that was a Python float is f64. Narrowing an array would hide the kernel's actual input.
    require(count_elements(stored.shape) == 1, "{} is f64; store it in the type that the kernel saw",
            stored.label);
    const double value = *read_elements(DType::int64).get_data<double>();
    return Tensor::make_from_floats(DType::f32, stored.shape, {static_cast<float>(value)});
  }
  if (has_narrow_indices(stored)) {
    return widen_indices(read_elements(stored.type.size == 1 ? DType::int8 : DType::f16),
                         stored.type.kind == StoredType::Kind::signed_integer);
  }
  return read_elements(resolve_dtype(stored));
}

int64_t get_stored_bytes(const StoredTensor& stored) {
  constexpr int64_t kMaxTensorBytes = int64_t{64} << 30;
  // An empty axis does not exempt the others, whose product is a stride.
  int64_t byte_count = stored.type.size;
  for (const int64_t dim : stored.shape) {
    require(dim >= 0, "{} has shape {}, with a negative size", stored.label, format_shape(stored.shape));
    require(!__builtin_mul_overflow(byte_count, std::max<int64_t>(dim, 1), &byte_count) &&
                byte_count <= kMaxTensorBytes,
            "{} has shape {}, over the limit of {} GiB", stored.label, format_shape(stored.shape),
            kMaxTensorBytes >> 30);
  }
  return count_elements(stored.shape) * stored.type.size;
}

void require_file_within_limit(uint64_t byte_count) {
  constexpr uint64_t kMaxFileBytes = uint64_t{128} << 30;
  require(byte_count <= kMaxFileBytes, "the file holds {} bytes or more, over the limit of {} GiB",
          byte_count, kMaxFileBytes >> 30);
}

Tensor fill_tensor(DType dtype, const Shape& shape, const std::function<void(const Tensor&)>& fill) {
  const int64_t byte_count = count_elements(shape) * get_element_bytes(dtype);
  const bool is_pool = byte_count >= kMinPoolBytes;
  Tensor tensor;
  try {
    tensor = Tensor::wrap_storage(dtype, shape, allocate_storage(byte_count, is_pool));
  } catch (const std::bad_alloc&) {
    throw_mapping_error(byte_count, ENOMEM);
  }
  fill(tensor);
  // From now on, reading a skipped range maps the shared huge zero page, with 512 times fewer page faults.
  if (is_pool) madvise(tensor.get_address(0), byte_count, MADV_HUGEPAGE);
  return tensor;
}

Tensor read_sequentially(DType dtype, const Shape& shape,
                         const std::function<void(std::byte*, int64_t)>& read_next) {
  return fill_tensor(dtype, shape, [&](const Tensor& tensor) {
    if (tensor.get_byte_count() < kMinPoolBytes)
      return read_next(tensor.get_address(0), tensor.get_byte_count());
    std::vector<std::byte> block(1 << 20);
    for (int64_t offset = 0; offset < tensor.get_byte_count(); offset += std::ssize(block)) {
      throw_if_cancelled();
      const int64_t count = std::min<int64_t>(std::ssize(block), tensor.get_byte_count() - offset);
      read_next(block.data(), count);
      copy_nonzero_pages(tensor.get_address(0) + offset, block.data(), count);
    }
  });
}

void throw_mapping_error(int64_t byte_count, int error_number) {
  throw EnvironmentError(fmt::format(
      "cannot map a tensor of {} bytes: {}", byte_count,
      error_number == ENOMEM ? "out of memory or address space; ulimit -v and -d count unused pages too"
                             : std::generic_category().message(error_number)));
}

}  // namespace lanecheck
