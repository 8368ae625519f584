#pragma once

#include <nanobind/nanobind.h>

namespace lanecheck::emulator {

// UnroundedRun, ValueTrace and their results.
void bind_shadows(nanobind::module_& module);

}  // namespace lanecheck::emulator
