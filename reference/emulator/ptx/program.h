// A decoded PTX kernel, with the functions that it calls inlined.
#pragma once

#include <deque>

#include "reference/emulator/engine/program.h"
#include "reference/emulator/ptx/module.h"
#include "reference/emulator/ptx/syntax/syntax.h"

namespace lanecheck::emulator::ptx {

class Program final : public engine::Program {
 public:
  std::vector<const MappedTensor*> find_origins(std::span<const std::byte> arguments,
                                                const TensorMap& tensors) const override;
  std::unique_ptr<AddressTracker> create_address_tracker(size_t warp_count) const override;

  const Function* kernel = nullptr;
  std::deque<Function> functions;  // Instructions point into them.
};

}  // namespace lanecheck::emulator::ptx
