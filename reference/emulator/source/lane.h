// The state of one GPU thread, which runs on a fiber.
#pragma once

#include <array>
#include <csetjmp>
#include <vector>

#include "reference/emulator/core/events.h"
#include "reference/emulator/core/geometry.h"
#include "reference/emulator/source/kernel_api.h"

namespace lanecheck::emulator {

class SourceExecutor;
struct Wave;

struct CollectiveInstruction {
  const char* name;
  CollectiveKind kind;
  // Converts the operands of `lanes` into their results. Returns Collective::source_lanes.
  const LaneMask* (*execute)(Wave& wave, LaneMask lanes);
};

struct PendingCollective {
  const CollectiveInstruction* instruction;  // Null at a block barrier or an mbarrier.
  LaneMask mask;
  CallSite site;
  void* operands;  // On the lane's stack; the type depends on the instruction.
};

struct AsyncCopy {
  void* destination;
  std::array<unsigned char, 16> bytes;
  int group;
  CallSite site;
};

struct Lane {
  SourceExecutor* executor;
  Wave* wave;
  Index3 thread_index;
  int thread;  // Linear, within the block.
  int index;   // Within the wave.
  int committed_copy_groups;
  PendingCollective pending;
  std::vector<AsyncCopy> pending_copies;
  std::jmp_buf* exit_point;  // Of a traced lane.
  uintptr_t stack_top;       // 0 unless its accesses are being traced.

  template <class Operands>
  Operands& get_operands() const {
    return *static_cast<Operands*>(pending.operands);
  }
};

struct Wave {
  Lane* lanes;
  int index;
  LaneMask live_lanes;     // Launched and not exited.
  LaneMask waiting_lanes;  // At a collective.
  std::array<LaneMask, kMaxWaveSize> shuffle_sources;
};

// Null while host code runs. Compiler hooks and intrinsics have no parameter for it.
extern thread_local constinit Lane* running_lane;

// The shim declares these as threadIdx, blockIdx and so on. They describe the running lane.
extern "C" {
extern thread_local constinit Index3 lanecheck_thread_index;
extern thread_local constinit Index3 lanecheck_block_index;
extern thread_local constinit Index3 lanecheck_block_size;
extern thread_local constinit Index3 lanecheck_grid_size;
extern thread_local constinit int lanecheck_wave_size;
extern thread_local constinit unsigned char* lanecheck_dynamic_shared;
}

}  // namespace lanecheck::emulator
