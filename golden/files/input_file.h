#pragma once

#include <filesystem>
#include <string>

#include "reference/process/file_descriptor.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

// A regular file that is open for reading. Errors are InvalidInputError, without the file's name.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  int get_descriptor() const { return descriptor_.get(); }
  uint64_t get_size() const { return size_; }
  bool contains(uint64_t offset, uint64_t byte_count) const {
    return offset <= size_ && byte_count <= size_ - offset;
  }

  void read_bytes(uint64_t offset, void* destination, uint64_t byte_count) const;
  std::string read_string(uint64_t offset, uint64_t byte_count) const;

  // Reads row-major, little-endian elements. A tensor of kMinPoolBytes or more is mapped copy-on-write if it
  // is aligned, so that only the pages in use are read, and the kernel may evict them.
  Tensor read_tensor(uint64_t offset, DType dtype, const Shape& shape) const;

 private:
  void require_range(uint64_t offset, uint64_t byte_count) const;

  FileDescriptor descriptor_;
  uint64_t size_ = 0;
};

}  // namespace lanecheck
