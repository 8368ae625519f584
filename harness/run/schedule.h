#pragma once

#include <functional>

#include "golden/cases/case.h"

namespace lanecheck {

// Calls process_case(case index, thread index) for every case. Small cases run concurrently on up to
// `thread_count` threads. Large ones then run sequentially, each with all threads, which bounds peak memory.
// The first exception stops the run and is rethrown.
void for_each_case(const std::vector<Case>& cases, int thread_count,
                   const std::function<void(size_t, int)>& process_case);

}  // namespace lanecheck
