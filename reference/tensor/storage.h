// Zero-initialized memory for tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace lanecheck {

// A tensor of at least this size is treated as a cache pool, most of whose pages may be unused.
constexpr int64_t kMinPoolBytes = int64_t{64} << 20;

// With `is_sparse`, the storage may exceed physical memory, and only the pages that are written use any.
std::shared_ptr<std::byte> allocate_storage(int64_t byte_count, bool is_sparse);

// memcpy into zeroed memory that leaves a page unallocated if its source is all zero.
void copy_nonzero_pages(std::byte* destination, const std::byte* source, int64_t byte_count);

}  // namespace lanecheck
