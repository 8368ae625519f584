// A program bound to the arguments of one launch.
#pragma once

#include <chrono>
#include <mutex>

#include "reference/emulator/core/kernel.h"
#include "reference/emulator/engine/program.h"
#include "reference/emulator/engine/shadow/shadow.h"

namespace lanecheck::emulator::engine {

class CompiledKernel final : public Kernel {
 public:
  CompiledKernel(std::shared_ptr<const Program> decoded_program, KernelMemory module_memory,
                 LocationTable& location_table, const LaunchConfig& config,
                 std::span<const std::byte> argument_bytes, LaunchOptions launch_options);

  std::unique_ptr<BlockExecutor> create_executor(BlockContext& block) const override;
  void prepare_launch(const TensorMap& tensors) const override;
  bool may_write(const MappedTensor& tensor) const override;
  bool request_rerun(const FindingList& findings) const override;

  // The instruction gave a value whose bits or later uses on a GPU depend on the vendor's compiler.
  void report_unspecified_result(const Opcode& opcode) const;

  LocationId get_location(uint32_t instruction_index) const {
    return locations_[program->instruction_infos[instruction_index].location_index];
  }

  const std::shared_ptr<const Program> program;
  const std::vector<std::byte> arguments;
  const LaunchOptions options;
  const int shadow_launch_index;

  // Of the current run of the grid.
  mutable std::vector<const MappedTensor*> origins;  // By instruction; see MemoryAccess::origin.
  mutable bool tracks_addresses = false;
  mutable std::chrono::steady_clock::time_point start_time;
  mutable std::array<uint32_t, 2> grid_workspace{};

 private:
  std::vector<LocationId> locations_;
  mutable std::mutex launch_info_mutex_;
};

}  // namespace lanecheck::emulator::engine
