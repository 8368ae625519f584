// A kernel that is compiled for the host.
#pragma once

#include "reference/emulator/core/kernel.h"
#include "reference/emulator/source/debug_info.h"
#include "reference/emulator/source/launch_api.h"

namespace lanecheck::emulator {

// The shared address space contains a DynamicSharedBuffer at 0, and the library's thread-local block here.
constexpr Address kStaticSharedBase = 1 << 24;

class SourceKernel final : public Kernel {
 public:
  explicit SourceKernel(SourceLaunch source_launch);

  std::unique_ptr<BlockExecutor> create_executor(BlockContext& block) const override;

  const SourceLaunch launch;
  const LibraryLayout* const library;  // Null unless the kernel is traced.
};

LocationId intern_location(LocationTable& locations, CallSite site);
LocationId intern_location(LocationTable& locations, const void* return_address);

}  // namespace lanecheck::emulator
