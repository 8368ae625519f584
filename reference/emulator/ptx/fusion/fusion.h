// ptxas fuses a multiply and an add that have no rounding modifier. This makes its choices explicit.
#pragma once

#include "reference/emulator/ptx/program.h"

namespace lanecheck::emulator::ptx {

// Rewrites `program.functions`, and records in `program.info` how the choices were found.
void apply_fusion(Program& program, const ModuleSyntax& module, const Target& target,
                  const ModuleOptions& options);

}  // namespace lanecheck::emulator::ptx
