// A kernel's machine code, lowered to the engine's instructions.
#pragma once

#include <mutex>

#include "reference/emulator/amdgcn/analysis/control_flow.h"
#include "reference/emulator/engine/program.h"

namespace lanecheck::emulator::amdgcn {

struct AddressAnalysis;

class Program final : public engine::Program {
 public:
  std::vector<const MappedTensor*> find_origins(std::span<const std::byte> arguments,
                                                const TensorMap& tensors) const override;
  std::unique_ptr<AddressTracker> create_address_tracker(size_t warp_count) const override;

  int half_count = 1;
  std::vector<Statement> statements;
  ControlFlow control_flow;
  Opcode prologue{"prologue"};               // Of the instructions that initialise the registers.
  std::vector<uint32_t> first_instructions;  // By statement, and then the end of the last.
  // By register id and half. A scalar register has only the first. 0 bits if the kernel does not use it.
  std::array<std::array<Register, 2>, kRegisterCount> register_rows{};

  // The initial scalar registers that hold the address of the arguments, and words of the arguments.
  std::optional<int> argument_pointer_register;
  std::map<int, uint64_t> preloaded_offsets;
  uint64_t dispatch_packet_offset = 0;  // It follows the arguments in the parameter space.

 private:
  // The caller holds `analysis_mutex_`.
  AddressAnalysis& get_address_analysis() const;

  mutable std::mutex analysis_mutex_;
  mutable std::shared_ptr<AddressAnalysis> address_analysis_;
};

}  // namespace lanecheck::emulator::amdgcn
