#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace lanecheck {

// A progress bar on standard error, if that is a terminal. Thread-safe.
class Progress {
 public:
  Progress(std::string label, size_t total_count);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Counts one step, and prints `text` to standard output above the bar.
  void advance_step(const std::string& text = {});

 private:
  void draw_bar();
  void erase_bar() const;

  std::string label_;
  size_t total_count_;
  size_t completed_count_ = 0;
  bool is_visible_;
  std::chrono::steady_clock::time_point last_draw_time_;
  std::mutex mutex_;
};

}  // namespace lanecheck
