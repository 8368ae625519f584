#include "reference/emulator/ptx/matrix/bulk_transfer.h"

#include <algorithm>
#include <cmath>

#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::ptx {
namespace {

// Calls visit(memory, offset in the data, byte count) for all of `ranges`, and checks up to 32 at once.
template <class Visitor>
void visit_ranges(const BulkTransfer& transfer, const RangeList& ranges, AccessRequest request,
                  const Visitor& visit) {
  constexpr uint32_t kMaxPartBytes = 1 << 16;
  const std::byte* stored_values = request.stored_values;
  const size_t batch_size = ranges.range_bytes > kMaxPartBytes ? 1 : kLaneCount;
  request.issuing_lane = transfer.lane;
  Row<Address> addresses{};
  Row<std::byte*> pointers{};
  for (size_t first = 0; first < ranges.addresses.size(); first += batch_size) {
    const size_t count = std::min(batch_size, ranges.addresses.size() - first);
    for (uint32_t part_offset = 0; part_offset < ranges.range_bytes; part_offset += kMaxPartBytes) {
      const size_t data_offset = first * ranges.range_bytes + part_offset;
      request.bytes = std::min(kMaxPartBytes, ranges.range_bytes - part_offset);
      if (stored_values != nullptr) request.stored_values = stored_values + data_offset;
      for (size_t i = 0; i < count; ++i) addresses[i] = ranges.addresses[first + i] + part_offset;
      transfer.warp.resolve_access(transfer.instruction, request, kFullMask >> (kLaneCount - count),
                                   addresses, pointers);
      for (size_t i = 0; i < count; ++i) visit(pointers[i], data_offset + i * request.bytes, request.bytes);
    }
  }
}

}  // namespace

bool BulkReduction::is_valid() const {
  const bool is_word = !type.is_float() && (type.bits == 32 || type.bits == 64);
  const bool is_half = type == "f16" || type == "bf16";
  switch (operation) {
    case AtomicOperation::add:
      return (is_word && type != "s64") || is_half || type == "f32" || type == "f64";
    case AtomicOperation::minimum:
    case AtomicOperation::maximum:
      return is_word || is_half;
    case AtomicOperation::increment:
    case AtomicOperation::decrement:
      return type == "u32";
    case AtomicOperation::bit_and:
    case AtomicOperation::bit_or:
    case AtomicOperation::bit_xor:
      return is_word && type != "s64";
    default:
      return false;
  }
}

uint64_t BulkReduction::combine_values(uint64_t current, uint64_t operand) const {
  // An f64 NaN is not quieted.
  for (const uint64_t bits : {operand, current}) {
    if (std::isnan(std::bit_cast<double>(bits)) && type == "f64") return bits;
  }
  return combine_atomic_values(operation, make_atomic_type(type), current, operand, flushes_subnormals);
}

void BulkTransfer::read_ranges(const RangeList& ranges, std::byte* data, AsyncId async_id) const {
  visit_ranges(*this, ranges, {ranges.space, AccessKind::load, 0, kBulkAlignment, async_id},
               [&](const std::byte* memory, size_t offset, size_t bytes) {
                 std::memcpy(data + offset, memory, bytes);
               });
}

void BulkTransfer::write_ranges(const RangeList& ranges, const std::byte* data, AsyncId async_id,
                                const std::optional<BulkReduction>& reduction) const {
  if (!reduction) {
    visit_ranges(
        *this, ranges,
        {ranges.space, AccessKind::store, 0, kBulkAlignment, async_id, MemoryOrder::weak, data},
        [&](std::byte* memory, size_t offset, size_t bytes) { std::memcpy(memory, data + offset, bytes); });
    return;
  }
  const size_t element_bytes = reduction->type.bits / 8;
  visit_ranges(*this, ranges,
               {ranges.space, AccessKind::atomic, 0, kBulkAlignment, async_id, MemoryOrder::relaxed},
               [&](std::byte* memory, size_t offset, size_t bytes) {
                 for (size_t i = 0; i < bytes; i += element_bytes) {
                   uint64_t current = 0;
                   uint64_t operand = 0;
                   std::memcpy(&current, memory + i, element_bytes);
                   std::memcpy(&operand, data + offset + i, element_bytes);
                   current = reduction->combine_values(current, operand);
                   std::memcpy(memory + i, &current, element_bytes);
                 }
               });
  warp.executor.record_progress();
}

void BulkTransfer::abort_launch(FindingKind kind, const std::string& message) const {
  warp.report_violation(instruction, kind, WarpMask{1} << lane, message);
  warp.executor.stop_launch();
}

bool BulkTransfer::check_alignment(std::string_view operand, Address address, uint64_t alignment) const {
  if (address % alignment == 0) return true;
  abort_launch(FindingKind::misaligned_address,
               fmt::format("misaligned {}: its address is {} bytes past a multiple of {}", operand,
                           address % alignment, alignment));
  return false;
}

}  // namespace lanecheck::emulator::ptx
