// Lanes as coroutines. Control passes directly from one lane to the next. A lane that never waits costs no
// context switch, because its fiber continues with the next lane.
#pragma once

#include "reference/emulator/source/lane.h"

namespace lanecheck::emulator {

// Runs the lanes that executor.pop_ready_lane() returns, until all have exited.
void run_lanes(SourceExecutor& executor);

// Runs other lanes until the running one, `lane`, is ready again.
void suspend_lane(const Lane& lane);

// Makes the running lane of a traced kernel exit immediately.
[[noreturn]] void terminate_lane();

}  // namespace lanecheck::emulator
