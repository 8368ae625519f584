// What the readers of all container formats share: element types, size limits and allocation.
#pragma once

#include <functional>
#include <string>

#include "reference/tensor/tensor.h"

namespace lanecheck {

// An element type as a file describes it.
struct StoredType {
  enum class Kind { named, signed_integer, unsigned_integer, opaque, float64 };

  Kind kind;
  int64_t size;
  DType named{};  // a floating-point type that the container format itself has
};

struct StoredTensor {
  std::string name;   // the operator's name for it
  std::string label;  // the quoted name in the file, for messages
  StoredType type;
  Shape shape;
  std::string declared_dtype;  // may be empty
  std::string dtype_location;  // where the user can declare it, for messages
};

// `read_elements` returns the stored bits, row-major and little-endian, as a type of the stored size.
Tensor decode_tensor(const StoredTensor& stored, const std::function<Tensor(DType)>& read_elements);

// Throws InvalidInputError if the tensor exceeds the size limit.
int64_t get_stored_bytes(const StoredTensor& stored);

// For the file itself, or for its tensors together, which compression can make far larger.
void require_file_within_limit(uint64_t byte_count);

// Returns a zeroed tensor that `fill` has written. In a large one, pages that `fill` skips use no memory.
Tensor fill_tensor(DType dtype, const Shape& shape, const std::function<void(const Tensor&)>& fill);

// Fills a tensor from consecutive calls of `read_next(destination, byte_count)`.
Tensor read_sequentially(DType dtype, const Shape& shape,
                         const std::function<void(std::byte*, int64_t)>& read_next);

[[noreturn]] void throw_mapping_error(int64_t byte_count, int error_number);

}  // namespace lanecheck
