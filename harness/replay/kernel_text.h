// Phrases about compiled kernels, for messages.
#pragma once

#include <string>

#include "reference/emulator/engine/module.h"

namespace lanecheck {

// "ops::scale" for "_ZN3ops5scaleIfEEvPT_". Template arguments and parameters are left out.
std::string format_symbol_name(const std::string& symbol);

// Why a GPU may give other bits than the emulator. Empty if `info.is_exact()`.
std::string format_inexact_reason(const emulator::engine::KernelInfo& info);

}  // namespace lanecheck
