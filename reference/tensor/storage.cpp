#include "reference/tensor/storage.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <new>

namespace lanecheck {

std::shared_ptr<std::byte> allocate_storage(int64_t byte_count, bool is_sparse) {
  constexpr int64_t kMinAnonymousMappingBytes = 4 << 20;
  if (byte_count < kMinAnonymousMappingBytes) {
    void* memory = std::calloc(byte_count + 1, 1);
    if (memory == nullptr) throw std::bad_alloc();
    return {static_cast<std::byte*>(memory), std::free};
  }
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (is_sparse ? MAP_NORESERVE : 0);
  void* memory = mmap(nullptr, byte_count, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, byte_count, is_sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [byte_count](std::byte* mapped) { munmap(mapped, byte_count); }};
}

void copy_nonzero_pages(std::byte* destination, const std::byte* source, int64_t byte_count) {
  static constexpr std::array<std::byte, 4096> kZeroPage{};
  for (int64_t offset = 0; offset < byte_count; offset += std::ssize(kZeroPage)) {
    const int64_t count = std::min<int64_t>(std::ssize(kZeroPage), byte_count - offset);
    if (std::memcmp(source + offset, kZeroPage.data(), count) != 0)
      std::memcpy(destination + offset, source + offset, count);
  }
}

}  // namespace lanecheck
