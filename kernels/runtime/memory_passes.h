// Kernels that sweep device memory. Addresses and sizes are multiples of 16.
#pragma once

#include <cstdint>

namespace lanecheck::runtime {

void enqueue_fill(void* memory, int64_t bytes, uint16_t pattern, void* stream);

// Lowers `*first_change`, in device memory, to the byte offset of the first 16-bit word that is not
// `pattern`.
void enqueue_scan(const void* memory, int64_t bytes, uint16_t pattern, unsigned long long* first_change,
                  void* stream);

// Reads all of `source` and writes all of `destination`, as fast as memory allows.
void enqueue_stream_bytes(const void* source, int64_t read_bytes, void* destination, int64_t write_bytes,
                          void* stream);

}  // namespace lanecheck::runtime
