// Turns a warp's addresses in any state space into checked host pointers.
#include <algorithm>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/engine/shadow/tag_tracker.h"

namespace lanecheck::emulator::engine {
namespace {

// The bitwise or of the addresses of `lanes`.
[[gnu::always_inline]] inline Address combine_addresses(const Row<Address>& addresses, WarpMask lanes) {
  Address bits = 0;
  if (lanes == kFullMask) {
    for (const Address address : addresses) bits |= address;
  } else {
    for (; lanes != 0; lanes &= lanes - 1) bits |= addresses[std::countr_zero(lanes)];
  }
  return bits;
}

StateSpace find_window_space(Address address) {
  switch (address & ~kWindowOffsetMask) {
    case kSharedWindow:
      return StateSpace::shared;
    case kLocalWindow:
      return StateSpace::local;
    case kParameterWindow:
      return StateSpace::parameter;
    default:
      return StateSpace::global;
  }
}

void redirect_lanes(Warp& warp, const Instruction& instruction, WarpMask lanes, uint32_t bytes,
                    Row<std::byte*>& pointers) {
  const std::byte poison =
      warp.executor.context.get_poison_byte(warp.make_event(instruction, lanes).location);
  std::byte* scratch = warp.executor.get_scratch_memory(bytes, poison);
  for_each_lane(lanes, [&](int lane) { pointers[lane] = scratch; });
}

// The table that has `row` at `offset_bytes`. Only the elements of `row` may be accessed through it.
template <class T>
T* extend_backward(T* row, size_t offset_bytes) {
  return row != nullptr ? std::bit_cast<T*>(std::bit_cast<uintptr_t>(row) - offset_bytes) : nullptr;
}

// `access` counts its lanes from `first_lane`, whereas the core counts them across the wave.
[[gnu::always_inline]] inline WarpMask check_row_access(BlockContext& context, MemoryAccess& access,
                                                        int first_lane, std::byte** pointers) {
  if (first_lane != 0) {
    access.lanes <<= first_lane;
    access.addresses = extend_backward(access.addresses, first_lane * sizeof(Address));
    access.stored_values = extend_backward(access.stored_values, first_lane * access.bytes);
    pointers = extend_backward(pointers, first_lane * sizeof(std::byte*));
  }
  return static_cast<WarpMask>(context.check_access(access, pointers) >> first_lane);
}

WarpMask attribute_lanes(const AccessRequest& request, WarpMask lanes) {
  return request.issuing_lane ? WarpMask{1} << *request.issuing_lane : lanes;
}

[[gnu::noinline]] WarpMask report_misalignment(Warp& warp, const Instruction& instruction,
                                               const AccessRequest& request, StateSpace space, WarpMask lanes,
                                               const Row<Address>& addresses) {
  WarpMask misaligned_lanes = 0;
  for_each_lane(lanes, [&](int lane) {
    misaligned_lanes |= WarpMask{addresses[lane] % request.alignment != 0} << lane;
  });
  const Address address = addresses[find_first_lane(misaligned_lanes)];
  BlockContext& context = warp.executor.context;
  const WaveEvent event = warp.make_event(instruction, attribute_lanes(request, misaligned_lanes));
  const MappedTensor* tensor = space == StateSpace::global
                                   ? context.get_launch().memory.get_tensors().find_by_address(address, false)
                                   : nullptr;
  Finding* finding = context.report_violation(FindingKind::misaligned_address, event, [&] {
    std::string target = fmt::format("address {:#x}", address);
    if (space == StateSpace::shared)
      target = context.format_address(AddressSpace::shared, warp.translate_shared(address), request.kind);
    if (tensor != nullptr) target = context.format_address(AddressSpace::global, address, request.kind);
    return fmt::format("misaligned {}-byte {} at {}: its address is {} bytes past a multiple of {}",
                       request.bytes, get_access_name(request.kind), target, address % request.alignment,
                       request.alignment);
  });
  if (finding != nullptr && tensor != nullptr) finding->element = tensor->locate_element(address);
  return misaligned_lanes;
}

}  // namespace

LANECHECK_SIMD Row<Address> Warp::compute_addresses(const AddressOperand& operand) const {
  Row<Address> addresses;
  if (operand.base.bits == 64) {
    const Row<uint64_t>& bases = get_row<uint64_t>(operand.base);
    for (int lane = 0; lane < kLaneCount; ++lane) addresses[lane] = bases[lane] + operand.offset;
  } else {
    const Row<uint32_t>& bases = get_row(operand.base);
    const auto offset = static_cast<uint32_t>(operand.offset);
    for (int lane = 0; lane < kLaneCount; ++lane) addresses[lane] = bases[lane] + offset;
  }
  return addresses;
}

Address Warp::translate_shared(Address address) const {
  const Address rank = (address & UINT32_MAX) >> kSharedRankShift;
  const std::vector<Block*>& cluster_blocks = block.cluster->blocks;
  // An address that names no block is reported as far past the end of this one's memory.
  if (rank >= cluster_blocks.size())
    return static_cast<Address>(block.group_rank) << kSharedRankShift | kSharedOffsetMask / 2;
  return static_cast<Address>(cluster_blocks[rank]->group_rank) << kSharedRankShift |
         (address & kSharedOffsetMask);
}

LANECHECK_SIMD void Warp::resolve_access(const Instruction& instruction, const AccessRequest& request,
                                         WarpMask lanes, const Row<Address>& addresses,
                                         Row<std::byte*>& pointers) {
  if (is_replaying) [[unlikely]]
    return executor.tag_tracker->replay_access(request, lanes, pointers);
  if (request.space != StateSpace::generic || combine_addresses(addresses, lanes) < kSharedWindow)
    return resolve_in_space(instruction, request,
                            request.space == StateSpace::generic ? StateSpace::global : request.space, lanes,
                            addresses, pointers);
  Row<Address> offsets;
  while (lanes != 0) {
    const StateSpace space = find_window_space(addresses[find_first_lane(lanes)]);
    WarpMask space_lanes = 0;
    for_each_lane(lanes, [&](int lane) {
      if (find_window_space(addresses[lane]) != space) return;
      space_lanes |= WarpMask{1} << lane;
      offsets[lane] = space == StateSpace::global ? addresses[lane] : addresses[lane] & kWindowOffsetMask;
    });
    resolve_in_space(instruction, request, space, space_lanes, offsets, pointers);
    lanes &= ~space_lanes;
  }
}

LANECHECK_SIMD void Warp::resolve_in_space(const Instruction& instruction, const AccessRequest& request,
                                           StateSpace space, WarpMask lanes, const Row<Address>& addresses,
                                           Row<std::byte*>& pointers) {
  WarpMask permitted_lanes = lanes;
  if ((combine_addresses(addresses, lanes) & (request.alignment - 1)) != 0) [[unlikely]]
    permitted_lanes &= ~report_misalignment(*this, instruction, request, space, lanes, addresses);
  if (space == StateSpace::local || space == StateSpace::parameter) {
    permitted_lanes = resolve_private(instruction, request, space, permitted_lanes, addresses, pointers);
  } else if (permitted_lanes != 0) {
    MemoryAccess access{{index, permitted_lanes, executor.kernel.get_location(instruction.index)},
                        AddressSpace::global,
                        request.kind,
                        request.bytes,
                        addresses.data(),
                        request.stored_values};
    access.async_id = request.async_id;
    access.order = request.order;
    access.issuing_lane = request.issuing_lane.value_or(-1);
    if (space == StateSpace::shared) {
      permitted_lanes = resolve_shared(access, instruction.first_lane, addresses, pointers);
    } else {
      // A wait loop may broadcast its flag through shared memory, so only these stores are progress.
      if (request.kind == AccessKind::store) executor.record_progress();
      access.origin = executor.origins[instruction.index];
      permitted_lanes = check_row_access(executor.context, access, instruction.first_lane, pointers.data());
    }
  }
  if (permitted_lanes != lanes) [[unlikely]]
    redirect_lanes(*this, instruction, lanes & ~permitted_lanes, request.bytes, pointers);
  if (executor.tag_tracker && lanes != 0) [[unlikely]]
    executor.tag_tracker->record_access(request, space, lanes, pointers);
}

LANECHECK_SIMD WarpMask Warp::resolve_shared(MemoryAccess& access, int first_lane,
                                             const Row<Address>& addresses, Row<std::byte*>& pointers) {
  access.space = AddressSpace::shared;
  const auto lanes = static_cast<WarpMask>(access.lanes);
  if (executor.blocks.size() == 1 && combine_addresses(addresses, lanes) <= kSharedOffsetMask) [[likely]] {
    const auto base = reinterpret_cast<Address>(block.shared_memory.data());
    for (int lane = 0; lane < kLaneCount; ++lane)
      pointers[lane] =
          (lanes >> lane & 1) != 0 ? std::bit_cast<std::byte*>(base + addresses[lane]) : pointers[lane];
    return check_row_access(executor.context, access, first_lane, nullptr);
  }
  Row<Address> translated{};
  for_each_lane(lanes, [&](int lane) { translated[lane] = translate_shared(addresses[lane]); });
  for_each_lane(lanes, [&](int lane) {
    const Block& owner = executor.blocks[translated[lane] >> kSharedRankShift];
    if (owner.live_warp_count != 0) return;
    executor.context.report_violation(
        FindingKind::out_of_bounds, select_lane(access, first_lane + access.get_performing_lane(lane)), [&] {
          return fmt::format("invalid {} in the shared memory of the cluster's block {}, which has exited",
                             get_access_name(access.kind), owner.cluster_rank);
        });
  });
  access.addresses = translated.data();
  const auto permitted_lanes = check_row_access(executor.context, access, first_lane, nullptr);
  access.addresses = nullptr;
  for_each_lane(permitted_lanes, [&](int lane) {
    pointers[lane] = executor.get_host_pointer(AddressSpace::shared, translated[lane]);
  });
  return permitted_lanes;
}

WarpMask Warp::resolve_private(const Instruction& instruction, const AccessRequest& request, StateSpace space,
                               WarpMask lanes, const Row<Address>& addresses, Row<std::byte*>& pointers) {
  const bool is_local = space == StateSpace::local;
  const std::vector<std::byte>& arguments = executor.kernel.arguments;
  const Region region{0, is_local ? executor.program.local_bytes : arguments.size()};
  const bool is_kind_permitted = is_local || request.kind == AccessKind::load;
  WarpMask invalid_lanes = 0;
  for_each_lane(lanes, [&](int lane) {
    if (!is_kind_permitted || !region.contains(addresses[lane], request.bytes)) {
      invalid_lanes |= WarpMask{1} << lane;
    } else {
      std::byte* base =
          is_local
              ? local_memory + (instruction.first_lane + request.issuing_lane.value_or(lane)) * region.bytes
              : const_cast<std::byte*>(arguments.data());
      pointers[lane] = base + addresses[lane];
    }
  });
  if (invalid_lanes != 0) {
    report_violation(
        instruction, FindingKind::out_of_bounds, attribute_lanes(request, invalid_lanes),
        fmt::format("invalid {}-byte {} at byte {} of {}, which has {} bytes", request.bytes,
                    get_access_name(request.kind),
                    static_cast<int64_t>(addresses[find_first_lane(invalid_lanes)]),
                    is_local ? "the thread's local memory" : "the read-only parameter space", region.bytes));
  }
  return lanes & ~invalid_lanes;
}

std::byte* Warp::resolve_range(const Instruction& instruction, const AccessRequest& request, int lane,
                               Address address) {
  Row<Address> addresses{address};
  Row<std::byte*> pointers{};
  AccessRequest range_request = request;
  range_request.issuing_lane = lane;
  resolve_access(instruction, range_request, 1, addresses, pointers);
  return pointers[0];
}

}  // namespace lanecheck::emulator::engine
