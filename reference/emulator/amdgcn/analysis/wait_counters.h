// Reports a register that an instruction accesses before an s_waitcnt has awaited the load into it. A static
// analysis clears compiled kernels, so that only a kernel with a suspect path is checked as it runs.
#pragma once

#include "reference/emulator/amdgcn/analysis/control_flow.h"
#include "reference/emulator/amdgcn/decoder.h"

namespace lanecheck::emulator::amdgcn {

bool may_access_pending_load(std::span<const Statement> statements, const ControlFlow& control_flow,
                             const Target& target);

class WaitChecker {
 public:
  // Appends the instruction that resets a wave's counters.
  explicit WaitChecker(ProgramBuilder& builder);

  // Appends the instruction that checks a statement, and then counts it.
  void emit_check(ProgramBuilder& builder, const Statement& statement) const;

 private:
  uint32_t state_offset_;  // In the register file.
};

}  // namespace lanecheck::emulator::amdgcn
