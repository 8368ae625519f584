#pragma once

#include <nanobind/nanobind.h>

namespace lanecheck {

// CapturedLaunch and CaptureWriter. Their arguments include types that lanecheck._ptx binds.
void bind_captures(nanobind::module_& module);

}  // namespace lanecheck
