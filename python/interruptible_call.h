// Releases the GIL around C++ work, and lets Python's signal handlers cancel it.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "reference/numerics/float_mode.h"
#include "reference/parallel.h"

namespace lanecheck {

// While it exists, Python's signal handlers run at cancellation points. If one raises, as that of SIGINT
// does, its exception stays pending in the thread and the work is cancelled.
class SignalScope {
 private:
  using Clock = std::chrono::steady_clock;

  bool poll_signals() {
    constexpr auto kPollInterval = std::chrono::milliseconds(50);
    if (has_raised_ || std::this_thread::get_id() != thread_ || Clock::now() < next_poll_) return has_raised_;
    // In a forked child, the GIL may be held by a thread that was not copied.
    if (getpid() == process_) {
      const nanobind::gil_scoped_acquire gil;
      has_raised_ = PyErr_CheckSignals() != 0;
    }
    next_poll_ = Clock::now() + kPollInterval;
    return has_raised_;
  }

  std::thread::id thread_ = std::this_thread::get_id();
  pid_t process_ = getpid();
  Clock::time_point next_poll_ = Clock::now();
  std::atomic<bool> has_raised_ = false;
  CancellationScope scope_{[this] { return poll_signals(); }};
};

struct InterruptibleCall {
  nanobind::gil_scoped_release released;
  SignalScope signals;
  FloatModeScope float_mode;
};

}  // namespace lanecheck
