// Compares the inputs that a kernel used for one element with those on which the oracle depends.
#pragma once

#include <functional>

#include "golden/files/golden_store.h"
#include "harness/worker/shadow_protocol.h"

namespace lanecheck {

// The recorded call with other inputs, for bounds that admit no rounding to a format narrower than f32.
std::unique_ptr<ValidatedCall> validate_unrounded_call(const RecordedCall& recorded_call,
                                                       const Tensors& inputs);

// Returns null if the kernel did not compute with that element.
using UseFinder = std::function<const TracedInput*(const std::string& input, int64_t index)>;

// `index` counts the output's written elements. Returns a sentence, or nothing if it finds no difference.
std::string compare_dependencies(const RecordedCall& recorded_call, const Output& output, int64_t index,
                                 const UseFinder& find_use);

}  // namespace lanecheck
