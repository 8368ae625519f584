// Reports accesses outside tensors and shared arrays, and shared memory beyond the target's limit.
#include "reference/emulator/checkers/checkers.h"
#include "reference/emulator/core/block_context.h"
#include "reference/emulator/core/launch_limits.h"

namespace lanecheck::emulator {
namespace {

// "starts 8 bytes past the end of q, at q[4,0,4]"
std::string format_outside_tensor(const BlockContext& block, const MemoryAccess& access, int lane,
                                  const ResolvedAccess& resolved) {
  const Address address = resolved.fault_address;
  const MappedTensor* tensor = block.find_tensor(access, address);
  std::string text =
      fmt::format("{} {}", address == access.addresses[lane] ? "starts" : "extends to an address",
                  tensor != nullptr ? tensor->format_position(address) : "in no tensor");
  if (!block.get_launch().kernel->is_compiled)
    return resolved.is_accessible ? text : text + ", outside device memory";
  if (tensor != nullptr)
    text += fmt::format(", at {}[{}] of shape [{}]", tensor->name,
                        fmt::join(tensor->locate_element(address).index, ","), fmt::join(tensor->shape, ","));
  if (const MappedTensor* other = block.get_launch().memory.get_tensors().find_by_address(address, false))
    text += ", which is " + other->format_element(other->get_element_index(address));
  return text;
}

std::string format_fault(const BlockContext& block, const MemoryAccess& access, int lane,
                         const ResolvedAccess& resolved) {
  if (resolved.fault == AccessFault::outside_tensor)
    return format_outside_tensor(block, access, lane, resolved);
  const Address address = resolved.fault_address;
  const std::string element = block.format_address(access, address);
  if (resolved.fault == AccessFault::outside_shared_array)
    return fmt::format("at {}, which has {} bytes", element, block.find_shared_array(address).bytes);
  return fmt::format("at {}, {}", element,
                     resolved.fault == AccessFault::unused_page ? "in a page that the case does not use"
                                                                : "which is read-only");
}

class BoundsChecker final : public Observer {
  void handle_invalid_access(BlockContext& block, const MemoryAccess& access, int lane,
                             const ResolvedAccess& resolved) override {
    block.report_access_violation(FindingKind::out_of_bounds, access, lane, resolved.fault_address, [&] {
      return fmt::format("invalid {}-byte {} {}", access.bytes, get_access_name(access.kind),
                         format_fault(block, access, lane, resolved));
    });
  }

  // Only the arrays that a launch accesses are known to belong to it, so `static_bytes` is a lower bound.
  void handle_shared_array_use(BlockContext& block, const WaveEvent& event, const SharedArray& array,
                               uint64_t static_bytes) override {
    const LaunchContext& launch = block.get_launch();
    if (const auto message = find_exceeded_limit(launch.config, launch.target, static_bytes)) {
      block.report_violation(FindingKind::launch_limit_exceeded, event,
                             [&] { return fmt::format("with {}, {}", array.name, *message); });
    }
  }
};

}  // namespace

std::unique_ptr<Observer> create_bounds_checker() { return std::make_unique<BoundsChecker>(); }

}  // namespace lanecheck::emulator
