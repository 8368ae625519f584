#include "harness/interpose/runtime/transfer_kernel.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "reference/emulator/core/block_context.h"

namespace lanecheck::interpose {
namespace {

using emulator::AccessKind;
using emulator::kMaxWaveSize;
using emulator::LaneMask;

constexpr size_t kTransferBlockBytes = 1 << 16;

size_t count_row_blocks(const Transfer& transfer) {
  return (transfer.row_bytes - 1) / kTransferBlockBytes + 1;
}

// A block is one wave, whose lanes take consecutive bytes of a part of one row.
class TransferExecutor final : public emulator::BlockExecutor {
 public:
  TransferExecutor(emulator::BlockContext& block, const Transfer& transfer, emulator::LocationId location)
      : block_(block), transfer_(transfer), location_(location) {}

  void run_block() override {
    const size_t row = block_.get_index().x / count_row_blocks(transfer_);
    const size_t begin = block_.get_index().x % count_row_blocks(transfer_) * kTransferBlockBytes;
    const size_t end = std::min(begin + kTransferBlockBytes, transfer_.row_bytes);
    const size_t wave_size = block_.get_wave_size();
    for (size_t offset = begin; offset < end && !block_.is_aborted(); offset += wave_size) {
      const LaneMask lanes = emulator::kAllLanes >> (kMaxWaveSize - std::min(wave_size, end - offset));
      values_.fill(std::byte{transfer_.source != nullptr ? emulator::kPoisonByte : transfer_.fill_value});
      if (transfer_.source != nullptr)
        access_bytes(AccessKind::load, lanes, transfer_.source + row * transfer_.source_pitch + offset);
      access_bytes(AccessKind::store, lanes,
                   transfer_.destination + row * transfer_.destination_pitch + offset);
    }
  }

  std::byte* get_host_pointer(emulator::AddressSpace /*space*/, emulator::Address /*address*/) override {
    return nullptr;  // It has no shared memory.
  }

 private:
  void access_bytes(AccessKind kind, LaneMask lanes, const std::byte* start) {
    std::array<emulator::Address, kMaxWaveSize> addresses{};
    std::ranges::iota(addresses, reinterpret_cast<uintptr_t>(start));
    std::array<std::byte*, kMaxWaveSize> pointers{};
    const bool is_store = kind == AccessKind::store;
    const LaneMask permitted = block_.check_access({{0, lanes, location_},
                                                    emulator::AddressSpace::global,
                                                    kind,
                                                    1,
                                                    addresses.data(),
                                                    is_store ? values_.data() : nullptr},
                                                   pointers.data());
    emulator::for_each_lane(permitted, [&](int lane) {
      if (is_store) {
        *pointers[lane] = values_[lane];
      } else {
        values_[lane] = *pointers[lane];
      }
    });
  }

  emulator::BlockContext& block_;
  const Transfer& transfer_;
  emulator::LocationId location_;
  std::array<std::byte, kMaxWaveSize> values_{};
};

class TransferKernel final : public emulator::Kernel {
 public:
  TransferKernel(const Transfer& transfer, emulator::LocationId location)
      : transfer_(transfer), location_(location) {}

  std::unique_ptr<emulator::BlockExecutor> create_executor(emulator::BlockContext& block) const override {
    return std::make_unique<TransferExecutor>(block, transfer_, location_);
  }

 private:
  Transfer transfer_;
  emulator::LocationId location_;
};

}  // namespace

emulator::Launch make_transfer_launch(emulator::EmulatedDevice& device, const Transfer& transfer,
                                      bool is_checked) {
  const emulator::LocationId location =
      device.get_locations().intern(reinterpret_cast<uintptr_t>(&make_transfer_launch), [] {
        return emulator::SourceLocation{fmt::format("{0}Memcpy or {0}Memset", kRuntimeNames.prefix), 1};
      });
  auto kernel = std::make_shared<TransferKernel>(transfer, location);
  kernel->is_compiled = true;
  kernel->is_checked = is_checked;
  kernel->has_strong_accesses = false;
  return {{.grid = {static_cast<unsigned>(transfer.row_count * count_row_blocks(transfer)), 1, 1},
           .block = {static_cast<unsigned>(device.get_target().wave_size), 1, 1}},
          location,
          std::move(kernel)};
}

}  // namespace lanecheck::interpose
