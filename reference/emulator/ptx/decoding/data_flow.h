// Derives an instruction's DataFlow from its statement. The matrix products describe their own.
#pragma once

#include "reference/emulator/ptx/decoder.h"

namespace lanecheck::emulator::ptx {

// `instruction` is one of those that `statement` decodes to.
DataFlow describe_data_flow(const Statement& statement, const Instruction& instruction);

}  // namespace lanecheck::emulator::ptx
