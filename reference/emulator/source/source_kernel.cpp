#include "reference/emulator/source/source_kernel.h"

#include <bit>

#include "reference/emulator/source/executor.h"

namespace lanecheck::emulator {

SourceKernel::SourceKernel(SourceLaunch source_launch)
    : launch(std::move(source_launch)),
      library(launch.get_shared_anchor != nullptr ? &get_library_layout(launch.get_shared_anchor) : nullptr) {
  is_traced = library != nullptr;
  supports_threads = launch.fixed_dynamic_shared == nullptr;
  memory.shared_arrays.push_back({{kDynamicSharedMarginBytes, launch.config.dynamic_shared_bytes},
                                  "dynamic shared memory",
                                  /*is_static=*/false});
  if (!is_traced) return;
  memory.variables = library->writable_segments;
  memory.constants = library->read_only_segments;
  for (const ThreadLocalVariable& variable : library->thread_local_variables) {
    // Other thread-local variables, such as those of a statically linked C++ runtime, are not shared memory.
    if (variable.offset % kSharedArraySpacing != 0) continue;
    memory.shared_arrays.push_back({{kStaticSharedBase + variable.offset, variable.bytes},
                                    "__shared__ " + variable.name,
                                    /*is_static=*/true});
  }
  has_shared_symbols = !library->thread_local_variables.empty();
  if (!has_shared_symbols) {
    memory.shared_arrays.push_back(
        {{kStaticSharedBase, library->thread_local_bytes}, "static shared memory", /*is_static=*/false});
  }
}

std::unique_ptr<BlockExecutor> SourceKernel::create_executor(BlockContext& block) const {
  return std::make_unique<SourceExecutor>(*this, block);
}

// A std::source_location is a pointer to constant data, so its key differs from that of any instruction.
LocationId intern_location(LocationTable& locations, CallSite site) {
  return locations.intern(std::bit_cast<uintptr_t>(site), [site] {
    return SourceLocation{site.file_name(), static_cast<int>(site.line()), static_cast<int>(site.column())};
  });
}

LocationId intern_location(LocationTable& locations, const void* return_address) {
  return locations.intern(std::bit_cast<uintptr_t>(return_address),
                          [return_address] { return find_source_location(return_address); });
}

}  // namespace lanecheck::emulator
