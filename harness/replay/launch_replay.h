// Runs a captured launch on the emulator. It starts no program, and the kernel reaches only memory that the
// replay owns.
#pragma once

#include <memory>
#include <set>
#include <span>

#include "harness/replay/captured_launch.h"
#include "reference/emulator/emulator.h"
#include "reference/emulator/ptx/module.h"

namespace lanecheck {

class LaunchReplay {
 public:
  // Both arguments must outlive it. Throws InvalidInputError for an invalid launch or unsupported code.
  LaunchReplay(const CapturedLaunch& launch, const Target& target, int thread_count);

  // Restores the memory that the launch began with, applies `modify_memory`, and runs the kernel.
  void run_launch(emulator::CaseSettings settings, emulator::ptx::LaunchOptions options,
                  const std::function<void()>& modify_memory = {});

  const CapturedLaunch& get_launch() const { return launch_; }
  // With the evidence of the latest run.
  const emulator::ptx::KernelInfo& get_kernel_info() const { return kernel_info_; }
  emulator::Emulator& get_emulator() { return emulator_; }

  // The current contents of a range that lies within one tensor or one captured range.
  std::span<std::byte> get_memory(uint64_t address, uint64_t bytes) const;
  std::span<std::byte> get_variable(const std::string& name) { return module_.get_variable(name); }
  // The indices of the pages that any run has accessed.
  const std::set<uint64_t>& get_accessed_pages() const { return accessed_pages_; }

 private:
  void reserve_memory();
  void restore_memory();
  emulator::PageState map_page(uint64_t address);

  struct Mapping {
    std::shared_ptr<std::byte> data;
    uint64_t bytes;
  };

  const CapturedLaunch& launch_;
  emulator::Emulator emulator_;
  emulator::ptx::Module module_;
  emulator::ptx::KernelInfo kernel_info_;
  std::map<uint64_t, Mapping> mappings_;  // By GPU address.
  std::set<uint64_t> accessed_pages_;
};

// In each large range, keeps only the pages that the GPU changed or that the emulator accesses. Changes
// nothing if the emulator cannot run the launch to its end.
void drop_unaccessed_pages(CapturedLaunch& launch, const Target& target);

// What ptxas decided for the kernel. Empty if that is unknown, or if the emulator refuses the kernel.
std::string read_fusion_record(emulator::engine::Module& module, const std::string& kernel);

}  // namespace lanecheck
