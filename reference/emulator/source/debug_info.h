// Line tables, symbols and segments of the libraries that this process has loaded. Thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "reference/emulator/core/locations.h"
#include "reference/emulator/core/memory.h"

namespace lanecheck::emulator {

// The line of the kernel's own file that led to the call that returns to `return_address`.
SourceLocation find_source_location(const void* return_address);

struct ThreadLocalVariable {
  std::string name;  // Unqualified.
  uint64_t offset;   // In the library's thread-local block.
  uint64_t bytes;
};

struct LibraryLayout {
  std::vector<Region> read_only_segments;
  std::vector<Region> writable_segments;
  uint64_t thread_local_bytes = 0;
  uint64_t anchor_offset = 0;                               // In the thread-local block.
  std::vector<ThreadLocalVariable> thread_local_variables;  // By offset. Empty if the library is stripped.
};

// `get_anchor` returns the address of a thread-local variable of the library, which must never be unloaded.
const LibraryLayout& get_library_layout(const void* (*get_anchor)());

}  // namespace lanecheck::emulator
