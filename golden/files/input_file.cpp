#include "golden/files/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "golden/files/stored_tensor.h"
#include "reference/error.h"
#include "reference/tensor/storage.h"

namespace lanecheck {

// Without O_NONBLOCK, opening a FIFO would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)) {
  struct stat status{};
  if (!descriptor_.is_open() || fstat(descriptor_.get(), &status) != 0) {
    const int error_number = errno;
    require(error_number != ENOENT, "no such file");
    throw_invalid_input("cannot be opened: {}", std::generic_category().message(error_number));
  }
  require(!S_ISDIR(status.st_mode), "is a directory; pass one case file");
  require(S_ISREG(status.st_mode), "is a {}, but a case file needs random access; save it as a regular file",
          S_ISFIFO(status.st_mode) ? "pipe" : "device");
  size_ = status.st_size;
}

void InputFile::require_range(uint64_t offset, uint64_t byte_count) const {
  require(contains(offset, byte_count),
          "the file is truncated or damaged: it has {} bytes, but {} are expected at offset {}", size_,
          byte_count, offset);
}

void InputFile::read_bytes(uint64_t offset, void* destination, uint64_t byte_count) const {
  require_range(offset, byte_count);
  for (uint64_t transferred_bytes = 0; transferred_bytes < byte_count;) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(descriptor_.get(), static_cast<char*>(destination) + transferred_bytes,
              byte_count - transferred_bytes, static_cast<off_t>(offset + transferred_bytes)));
    if (count < 0) throw_invalid_input("cannot be read: {}", std::generic_category().message(errno));
    require(count > 0, "the file was truncated while it was being read");
    transferred_bytes += count;
  }
}

std::string InputFile::read_string(uint64_t offset, uint64_t byte_count) const {
  require_range(offset, byte_count);
  std::string text(byte_count, '\0');
  read_bytes(offset, text.data(), byte_count);
  return text;
}

Tensor InputFile::read_tensor(uint64_t offset, DType dtype, const Shape& shape) const {
  const int64_t byte_count = count_elements(shape) * get_element_bytes(dtype);
  require_range(offset, byte_count);
  if (byte_count < kMinPoolBytes || offset % get_element_bytes(dtype) != 0) {
    return read_sequentially(dtype, shape, [&](std::byte* destination, int64_t count) {
      read_bytes(offset, destination, count);
      offset += count;
    });
  }
  const uint64_t page_offset = offset % getpagesize();
  const uint64_t mapped_bytes = page_offset + byte_count;
  void* mapping = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                       descriptor_.get(), static_cast<off_t>(offset - page_offset));
  if (mapping == MAP_FAILED) throw_mapping_error(byte_count, errno);
  return Tensor::wrap_storage(dtype, shape,
                              {static_cast<std::byte*>(mapping) + page_offset,
                               [=](std::byte* /*data*/) { munmap(mapping, mapped_bytes); }});
}

}  // namespace lanecheck
