#pragma once

#include <functional>

#include "harness/explain/elements.h"

namespace lanecheck {

// The `candidates` that could not be shown to have no effect. changes_output(subset) runs the kernel with
// those input elements poisoned, and returns whether the output element changed.
std::vector<int64_t> find_influential_elements(
    std::vector<int64_t> candidates, const Shape& shape,
    const std::function<bool(const std::vector<int64_t>&)>& changes_output);

}  // namespace lanecheck
