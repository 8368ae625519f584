#include "golden/files/hdf5_helper/lzf_filter.h"

#include <lzf.h>

namespace lanecheck {
namespace {

// h5py gives a chunk's size as the filter's third value. Returning 0 fails the read.
size_t decompress_lzf(unsigned /*flags*/, size_t value_count, const unsigned* values, size_t stored_bytes,
                      size_t* capacity, void** buffer) {
  if (value_count < 3 || values[2] == 0) return 0;
  void* chunk = H5allocate_memory(values[2], false);
  if (chunk == nullptr || lzf_decompress(*buffer, stored_bytes, chunk, values[2]) != values[2]) {
    H5free_memory(chunk);
    return 0;
  }
  H5free_memory(*buffer);
  *buffer = chunk;
  return *capacity = values[2];
}

}  // namespace

void register_lzf_filter() {
  const H5Z_class2_t filter{H5Z_CLASS_T_VERS, kLzfFilter, 0, 1, "lzf", nullptr, nullptr, decompress_lzf};
  H5Zregister(&filter);
}

}  // namespace lanecheck
