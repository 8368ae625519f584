#pragma once

#include <functional>

#include "harness/diagnosis/launch_context.h"
#include "harness/verdict/verdict.h"

namespace lanecheck {

// Sets the diagnosis of a mismatch in `result`, and the location of each difference. Any other verdict
// is ignored. `launch` is null for outputs that were recorded elsewhere.
// See docs/diagnosis.md.
void diagnose_mismatch(const PassCriteria& criteria, const KernelOutputs& outputs,
                       const LaunchContext* launch, Result& result);

// The same for a kernel that crashed or failed to launch, and so has no outputs.
void diagnose_failure(const Operator& op, const LaunchContext& launch, Result& result);

// Calls `find_cause`, which diagnoses `result`, and interrupts it after `seconds`. A cause that was still
// unknown then stays so, with a text that names the limit.
void run_timed_diagnosis(double seconds, Result& result, const std::function<void()>& find_cause);

}  // namespace lanecheck
