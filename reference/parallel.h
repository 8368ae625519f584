// Parallel loops that propagate exceptions and can be cancelled.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>

namespace lanecheck {

// Not derived from InvalidInputError, so that handlers of invalid input let it pass.
struct CancelledError : std::exception {
  const char* what() const noexcept override { return "cancelled"; }
};

// While a scope exists, work on the constructing thread, and in the parallel loops that it starts, throws
// CancelledError once `is_cancelled` returns true. Scopes nest. Any thread may call `is_cancelled`.
class CancellationScope {
 public:
  explicit CancellationScope(std::function<bool()> is_cancelled);
  ~CancellationScope();
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;

 private:
  friend void throw_if_cancelled();

  std::function<bool()> is_cancelled_;
  const CancellationScope* parent_;
};

// A cancellation point, for serial loops that can run longer than a fraction of a second.
void throw_if_cancelled();

// Calls `body` for each index in [0, count), in any order, with a cancellation point before each. After an
// exception the remaining indices are skipped and the first exception is rethrown.
void run_in_parallel(int64_t count, const std::function<void(int64_t)>& body, bool use_threads = true);

}  // namespace lanecheck
