// Reports reads of shared memory that the block has not written, and of global memory that still holds the
// pattern that the host filled it with.
#include <algorithm>
#include <cstring>
#include <utility>

#include "reference/emulator/checkers/checkers.h"
#include "reference/emulator/core/block_context.h"
#include "reference/emulator/core/page_map.h"
#include "reference/emulator/core/simd.h"

namespace lanecheck::emulator {
namespace {

// Real data can contain any shorter part of the pattern, so only whole aligned words count.
constexpr uint64_t kPatternBytes = sizeof kUninitialisedPattern;
// A tensor's first or last word may be partial.
constexpr int64_t kMinPartialPatternBytes = 4;

// A filter. It may read beyond a tensor, but not beyond an aligned vector that the tensor overlaps.
[[gnu::no_sanitize_address]] bool may_read_pattern(const MemoryAccess& access) {
  using HalfWords [[gnu::vector_size(16), gnu::may_alias]] = int32_t;
  constexpr auto kLowHalf = static_cast<int32_t>(kUninitialisedPattern);
  constexpr auto kHighHalf = static_cast<int32_t>(kUninitialisedPattern >> 32);
  const HalfWords pattern{kLowHalf, kHighHalf, kLowHalf, kHighHalf};
  HalfWords matches{};
  for (const auto [lane, lane_count] : LaneRuns(access, access.possibly_uninitialised_lanes)) {
    const std::byte* begin = access.host_pointers[lane];
    const std::byte* end = begin + lane_count * access.bytes;
    for (begin -= reinterpret_cast<uintptr_t>(begin) % sizeof pattern; begin < end; begin += sizeof pattern)
      matches |= *reinterpret_cast<const HalfWords*>(begin) == pattern;
  }
  return (matches[0] | matches[1] | matches[2] | matches[3]) != 0;
}

bool is_in_pattern_word(const MappedTensor& tensor, const std::byte* byte) {
  const std::byte* word = byte - std::bit_cast<uintptr_t>(byte) % kPatternBytes;
  const std::byte* begin = std::max<const std::byte*>(word, tensor.get_host_pointer(tensor.address));
  const std::byte* end =
      std::min<const std::byte*>(word + kPatternBytes, tensor.get_host_pointer(tensor.get_end_address()));
  return end - begin >= kMinPartialPatternBytes && std::all_of(begin, end, [](const std::byte& value) {
           return value == get_uninitialised_byte(&value);
         });
}

void report_uninitialised_read(BlockContext& block, const MemoryAccess& access, int lane, uint64_t offset) {
  if (!block.record_undefined_value(access.location)) return;
  const Address address = access.addresses[lane] + offset;
  const FindingKind kind = access.space == AddressSpace::shared ? FindingKind::uninitialised_shared_read
                                                                : FindingKind::uninitialised_global_read;
  block.report_access_violation(kind, access, lane, address, [&] {
    return fmt::format("{} of uninitialised {}", get_access_name(access.kind),
                       block.format_address(access, address));
  });
}

[[gnu::noinline]] void check_global_read(BlockContext& block, const MemoryAccess& access) {
  const bool is_poisoned = block.get_launch().settings.poison != nullptr;
  // Overwriting the pattern must wait until every lane has been tested.
  std::vector<std::span<std::byte>> atomic_operands;
  for_each_lane(access.possibly_uninitialised_lanes, [&](int lane) {
    std::byte* memory = access.host_pointers[lane];
    const MappedTensor& tensor = *block.find_tensor(access, access.addresses[lane]);
    bool is_reported = false;
    for (uint64_t offset = 0, count = 0; offset < access.bytes; offset += count) {
      count = std::min(access.bytes - offset,
                       kPatternBytes - std::bit_cast<uintptr_t>(memory + offset) % kPatternBytes);
      if (!is_in_pattern_word(tensor, memory + offset)) continue;
      if (!std::exchange(is_reported, true)) report_uninitialised_read(block, access, lane, offset);
      if (is_poisoned && access.kind == AccessKind::load) block.poison_load(access, lane, offset, count);
      if (is_poisoned && access.kind == AccessKind::atomic)
        atomic_operands.emplace_back(memory + offset, count);
    }
  });
  for (const std::span<std::byte> operand : atomic_operands)
    std::ranges::fill(operand, block.get_poison_byte(access.location));
}

constexpr int kSpannedLaneCount = 32;

// The smallest region that contains what the kSpannedLaneCount lanes from `first_lane` access.
LANECHECK_VECTOR_CLONES Region find_spanned_region(const MemoryAccess& access, int first_lane) {
  Uint64Vector lowest = ~Uint64Vector{};
  Uint64Vector highest{};
  for (int lane = 0; lane < kSpannedLaneCount; lane += kVectorLength) {
    Uint64Vector addresses;
    std::memcpy(&addresses, access.addresses + first_lane + lane, sizeof addresses);
    lowest = addresses < lowest ? addresses : lowest;
    highest = addresses > highest ? addresses : highest;
  }
  const Address begin = std::min({lowest[0], lowest[1], lowest[2], lowest[3]});
  return {begin, std::max({highest[0], highest[1], highest[2], highest[3]}) + access.bytes - begin};
}

class InitialisationChecker final : public Observer {
  bool observes_accesses(AddressSpace /*space*/, bool /*is_writable*/) const override { return true; }

  void handle_block_begin(BlockContext& /*block*/) override {
    written_bytes_.clear();
    written_pages_.clear();
  }

  void handle_access(BlockContext& block, const MemoryAccess& access) override {
    if (access.space == AddressSpace::shared) return check_shared_access(block, access);
    if (access.kind != AccessKind::store && access.possibly_uninitialised_lanes != 0 &&
        may_read_pattern(access))
      check_global_read(block, access);
  }

  // Tiles are soon written completely, and then a wave's access needs no test by lane.
  bool spans_written_pages(const MemoryAccess& access) {
    const int first_lane = find_first_lane(access.lanes);
    if (access.lanes >> first_lane != make_lane_mask(kSpannedLaneCount)) return false;
    const Region region = find_spanned_region(access, first_lane);
    const uint64_t first_page = region.begin / kShadowPageBytes;
    const uint64_t page_count = (region.begin + region.bytes - 1) / kShadowPageBytes - first_page + 1;
    bool is_written = true;
    for_each_mask_word(first_page, page_count, [&](uint64_t mask_index, uint64_t word_index, uint64_t bits) {
      uint64_t& word = written_pages_.get_page(mask_index)[word_index];
      for (uint64_t unknown = bits & ~word; is_written && unknown != 0; unknown &= unknown - 1) {
        const int bit = std::countr_zero(unknown);
        const ByteMask& mask =
            written_bytes_.get_page((mask_index * kMaskWordCount + word_index) * kBytesPerMaskWord + bit);
        is_written = std::ranges::all_of(mask, [](uint64_t byte_bits) { return byte_bits == UINT64_MAX; });
        if (is_written) word |= uint64_t{1} << bit;
      }
    });
    return is_written;
  }

  void check_shared_access(BlockContext& block, const MemoryAccess& access) {
    if (spans_written_pages(access)) return;
    if (access.kind != AccessKind::store) {
      uint64_t unwritten_bits = 0;
      for_each_word(access, [&](uint64_t word, uint64_t bits) { unwritten_bits |= bits & ~word; });
      if (unwritten_bits != 0) [[unlikely]]
        for_each_lane(access.lanes, [&](int lane) { check_shared_read(block, access, lane); });
    }
    if (access.kind != AccessKind::load)
      for_each_word(access, [](uint64_t& word, uint64_t bits) { word |= bits; });
  }

  template <class Visitor>
  [[gnu::flatten]] void for_each_word(const MemoryAccess& access, Visitor visitor) {
    const uint64_t bytes = access.bytes;
    const Address* addresses = access.addresses;
    PageCursor cursor(written_bytes_);
    for (const auto [lane, lane_count] : LaneRuns(access, access.lanes)) {
      for_each_mask_word(addresses[lane], lane_count * bytes,
                         [&](uint64_t page_index, uint64_t word, uint64_t bits) {
                           visitor(cursor.get_page(page_index)[word], bits);
                         });
    }
  }

  [[gnu::noinline]] void check_shared_read(BlockContext& block, const MemoryAccess& access, int lane) {
    std::byte* memory = nullptr;
    std::byte poison{};
    for_each_mask_word(
        access.addresses[lane], access.bytes, [&](uint64_t page_index, uint64_t word, uint64_t bits) {
          const uint64_t word_offset =
              page_index * kShadowPageBytes + word * kBytesPerMaskWord - access.addresses[lane];
          for_each_lane(bits & ~written_bytes_.get_page(page_index)[word], [&](int bit) {
            if (memory == nullptr) {
              report_uninitialised_read(block, access, lane, word_offset + bit);
              memory = block.get_host_pointer(access, lane);
              poison = block.get_poison_byte(access.location);
            }
            // Otherwise the lane would read the previous block's value, which is often the right one.
            memory[word_offset + bit] = poison;
          });
        });
  }

  PageMap<ByteMask> written_bytes_;  // Of shared memory, by the current group.
  PageMap<ByteMask> written_pages_;  // One bit for each page that is known to be written completely.
};

}  // namespace

std::unique_ptr<Observer> create_initialisation_checker() {
  return std::make_unique<InitialisationChecker>();
}

}  // namespace lanecheck::emulator
