#include "reference/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <utility>

#include "reference/numerics/float_mode.h"

namespace lanecheck {
namespace {

thread_local const CancellationScope* current_scope = nullptr;

// A forked child would wait forever for the threads of its parent's OpenMP pool. The pool restarts on demand.
// libgomp frees the pool for either kind of pause. LLVM's runtime, which conda installs under libgomp's name,
// handles fork itself, and a hard pause would deadlock on the lock that its own handler holds.
[[maybe_unused]] const int fork_handler_status =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

CancellationScope::CancellationScope(std::function<bool()> is_cancelled)
    : is_cancelled_(std::move(is_cancelled)), parent_(std::exchange(current_scope, this)) {}

CancellationScope::~CancellationScope() { current_scope = parent_; }

void throw_if_cancelled() {
  for (const CancellationScope* scope = current_scope; scope != nullptr; scope = scope->parent_) {
    if (scope->is_cancelled_()) throw CancelledError();
  }
}

void run_in_parallel(int64_t count, const std::function<void(int64_t)>& body, bool use_threads) {
  const CancellationScope* const caller_scope = current_scope;
  std::atomic_flag has_failed;
  std::exception_ptr first_exception;
#pragma omp parallel if (use_threads && count > 1)
  {
    const FloatModeScope float_mode;
    const CancellationScope* const previous_scope = std::exchange(current_scope, caller_scope);
#pragma omp for schedule(dynamic) nowait
    for (int64_t index = 0; index < count; ++index) {
      if (has_failed.test()) continue;
      try {
        throw_if_cancelled();
        body(index);
      } catch (...) {
        if (!has_failed.test_and_set()) first_exception = std::current_exception();
      }
    }
    current_scope = previous_scope;
  }
  if (first_exception) std::rethrow_exception(first_exception);
}

}  // namespace lanecheck
