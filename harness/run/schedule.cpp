#include "harness/run/schedule.h"

#include <omp.h>

#include <atomic>

namespace lanecheck {

void for_each_case(const std::vector<Case>& cases, int thread_count,
                   const std::function<void(size_t, int)>& process_case) {
  constexpr int64_t kLargeBytes = 128 << 20;
  std::vector<size_t> small_indices;
  std::vector<size_t> large_indices;
  for (size_t i = 0; i < cases.size(); ++i)
    (cases.size() > 1 && cases[i].estimate_bytes() < kLargeBytes ? small_indices : large_indices)
        .push_back(i);

  std::atomic_flag has_failed;
  std::exception_ptr first_exception;
#pragma omp parallel for schedule(dynamic) num_threads(thread_count)
  for (const size_t index : small_indices) {
    try {
      if (!has_failed.test()) process_case(index, omp_get_thread_num());
    } catch (...) {
      if (!has_failed.test_and_set()) first_exception = std::current_exception();
    }
  }
  if (first_exception) std::rethrow_exception(first_exception);
  for (const size_t index : large_indices) process_case(index, 0);
}

}  // namespace lanecheck
