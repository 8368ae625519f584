#pragma once

#include <string_view>

#include "reference/emulator/engine/program.h"

namespace lanecheck::emulator::ptx {

using namespace engine;

// Null if `name` is none, or a clock.
const SpecialRegister* find_special_register(std::string_view name);
bool is_clock_register(std::string_view name);

}  // namespace lanecheck::emulator::ptx
