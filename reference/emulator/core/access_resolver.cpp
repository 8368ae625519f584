#include "reference/emulator/core/access_resolver.h"

#include <algorithm>
#include <bit>

namespace lanecheck::emulator {
namespace {

const Region* find_region(const std::vector<Region>& regions, Address address, uint64_t bytes) {
  for (const Region& region : regions) {
    if (region.contains(address, bytes)) return &region;
  }
  return nullptr;
}

uint64_t get_host_offset(const MappedTensor& tensor) {
  return std::bit_cast<Address>(tensor.get_host_pointer(tensor.address)) - tensor.address;
}

}  // namespace

AccessResolver::AccessResolver(const Kernel& kernel, GlobalMemory& memory, uint64_t blocks_per_group)
    : kernel_(kernel),
      memory_(memory),
      blocks_per_group_(blocks_per_group),
      written_tensors_(memory.get_tensors().list_tensors().size()) {}

ResolvedAccess AccessResolver::resolve_lane(const MemoryAccess& access, int lane) {
  return access.space == AddressSpace::shared ? resolve_shared(access, access.addresses[lane])
                                              : resolve_global(access, access.addresses[lane]);
}

ResolvedAccess AccessResolver::resolve_global(const MemoryAccess& access, Address address) {
  const bool is_load = access.kind == AccessKind::load;
  if (access.origin == nullptr) {
    const KernelMemory& module = kernel_.memory;
    if (const Region* constant = is_load ? find_region(module.constants, address, access.bytes) : nullptr)
      return {.region = *constant, .is_constant = true};
    if (const Region* variable = find_region(module.variables, address, access.bytes))
      return {.region = *variable, .is_writable = true};
  }
  const bool has_page_table = memory_.has_page_table();
  const PageState page_state = has_page_table ? map_pages(address, access.bytes) : PageState::in_use;
  const auto make_fault = [&](AccessFault fault, Address fault_address) {
    return ResolvedAccess{fault, fault_address, has_page_table && page_state != PageState::unallocated};
  };
  ResolvedAccess resolved;
  // An access may continue into an adjacent tensor.
  for (Address next = address; next - address < access.bytes;) {
    Region region;
    const MappedTensor* tensor = find_tensor(access, next, region);
    if (tensor == nullptr || (next != address && get_host_offset(*tensor) != resolved.host_offset))
      return make_fault(AccessFault::outside_tensor, next);
    if (page_state != PageState::in_use) return make_fault(AccessFault::unused_page, next);
    if (!is_load && !tensor->is_writable && !memory_.get_tensors().find_by_address(next, true)->is_writable)
      return make_fault(AccessFault::read_only_tensor, next);
    resolved.region = next == address ? region : Region{address, access.bytes};
    resolved.tensor = tensor;
    resolved.host_offset = get_host_offset(*tensor);
    resolved.is_writable = resolved.is_writable || !is_load || is_written(*tensor);
    next = region.begin + region.bytes;
  }
  if (has_page_table) {
    const Address begin = std::max(resolved.region.begin, address / kPageBytes * kPageBytes);
    const Address end = std::min(resolved.region.begin + resolved.region.bytes,
                                 (address + access.bytes + kPageBytes - 1) / kPageBytes * kPageBytes);
    resolved.region = {begin, end - begin};
  }
  return resolved;
}

const MappedTensor* AccessResolver::find_tensor(const MemoryAccess& access, Address address, Region& region) {
  const MappedTensor*& recent = recent_tensors_[access.location % recent_tensors_.size()];
  if (const MappedTensor* candidate = access.origin != nullptr ? access.origin : recent) {
    region = candidate->find_contiguous_region(address);
    if (region.bytes != 0) return candidate;
    if (access.origin != nullptr) return nullptr;
  }
  recent = memory_.get_tensors().find_by_address(address, /*prefer_writable=*/true);
  if (recent != nullptr) region = recent->find_contiguous_region(address);
  return recent;
}

// Through the tensor itself or through another that overlaps it.
bool AccessResolver::is_written(const MappedTensor& tensor) {
  const std::span<const MappedTensor> tensors = memory_.get_tensors().list_tensors();
  std::optional<bool>& result = written_tensors_[&tensor - tensors.data()];
  if (!result) [[unlikely]] {
    const auto overlaps = [&](const MappedTensor& other) {
      return other.address < tensor.get_end_address() && tensor.address < other.get_end_address();
    };
    result = std::ranges::any_of(
                 tensors, [&](const MappedTensor& other) { return overlaps(other) && other.is_writable; }) &&
             std::ranges::any_of(tensors, [&](const MappedTensor& other) {
               return overlaps(other) && kernel_.may_write(other);
             });
  }
  return *result;
}

ResolvedAccess AccessResolver::resolve_shared(const MemoryAccess& access, Address address) const {
  const Address offset = get_shared_offset(address);
  const SharedArray& array = find_shared_array(offset);
  if (!array.contains(offset, access.bytes))
    return {AccessFault::outside_shared_array, address, /*is_accessible=*/false};
  return {
      .region = {array.begin + (address - offset), array.bytes}, .shared_array = &array, .is_writable = true};
}

Address AccessResolver::get_shared_offset(Address address) const {
  const bool has_rank = kernel_.is_compiled && address >> kSharedRankShift < blocks_per_group_;
  return has_rank ? address % (Address{1} << kSharedRankShift) : address;
}

const SharedArray& AccessResolver::find_shared_array(Address offset) const {
  static const SharedArray kNoArray{{}, "shared memory", false};
  const std::vector<SharedArray>& arrays = kernel_.memory.shared_arrays;
  if (arrays.empty()) return kNoArray;
  const auto next = std::ranges::upper_bound(arrays, offset, {}, &SharedArray::begin);
  if (next == arrays.begin()) return *next;
  const SharedArray& previous = *std::prev(next);
  const bool is_next_nearer = next != arrays.end() && !previous.contains(offset, 1) &&
                              next->begin - offset < offset - previous.begin - previous.bytes;
  return is_next_nearer ? *next : previous;
}

PageState AccessResolver::map_pages(Address address, uint64_t bytes) {
  PageState worst_state = PageState::in_use;
  const uint64_t last_page = (address + bytes - 1) / kPageBytes;
  for (uint64_t page = address / kPageBytes; worst_state != PageState::unallocated; ++page) {
    worst_state = std::max(worst_state, page_states_.get(page, [&] { return memory_.map_page(page); }));
    if (page == last_page) break;
  }
  return worst_state;
}

bool AccessResolver::is_allocated(Address global_address) {
  return find_region(kernel_.memory.constants, global_address, 1) != nullptr ||
         find_region(kernel_.memory.variables, global_address, 1) != nullptr ||
         (memory_.has_page_table() ? map_pages(global_address, 1) != PageState::unallocated
                                   : memory_.get_tensors().find_by_address(global_address, false) != nullptr);
}

}  // namespace lanecheck::emulator
