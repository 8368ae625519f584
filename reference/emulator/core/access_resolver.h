// Decides whether an access is in bounds, and where it lies on the host.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "reference/emulator/core/direct_mapped_cache.h"
#include "reference/emulator/core/kernel.h"

namespace lanecheck::emulator {

// One for each thread of a run.
class AccessResolver {
 public:
  AccessResolver(const Kernel& kernel, GlobalMemory& memory, uint64_t blocks_per_group);

  ResolvedAccess resolve_lane(const MemoryAccess& access, int lane);
  bool is_allocated(Address global_address);

  // The offset of a shared address within its block.
  Address get_shared_offset(Address address) const;
  // The array that contains the offset, or else the nearest one.
  const SharedArray& find_shared_array(Address offset) const;

 private:
  ResolvedAccess resolve_global(const MemoryAccess& access, Address address);
  ResolvedAccess resolve_shared(const MemoryAccess& access, Address address) const;
  const MappedTensor* find_tensor(const MemoryAccess& access, Address address, Region& region);
  bool is_written(const MappedTensor& tensor);
  PageState map_pages(Address address, uint64_t bytes);

  const Kernel& kernel_;
  GlobalMemory& memory_;
  const uint64_t blocks_per_group_;
  DirectMappedCache<PageState> page_states_;
  std::vector<std::optional<bool>> written_tensors_;
  // By location. Spares a search of all tensors for an access with no origin.
  std::array<const MappedTensor*, 256> recent_tensors_{};
};

}  // namespace lanecheck::emulator
