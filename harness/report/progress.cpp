#include "harness/report/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

namespace lanecheck {

using std::chrono::steady_clock;

Progress::Progress(std::string label, size_t total_count)
    : label_(std::move(label)),
      total_count_(total_count),
      is_visible_(total_count > 1 && isatty(STDERR_FILENO) != 0) {
  std::fflush(stdout);
  draw_bar();
}

Progress::~Progress() { erase_bar(); }

void Progress::advance_step(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  ++completed_count_;
  if (!text.empty()) {
    erase_bar();
    fmt::print("{}", text);
    std::fflush(stdout);
  }
  if (!text.empty() || completed_count_ == total_count_ ||
      steady_clock::now() - last_draw_time_ > std::chrono::milliseconds(50))
    draw_bar();
}

void Progress::draw_bar() {
  constexpr size_t kWidth = 40;
  if (is_visible_)
    fmt::print(stderr, "\r{} [{:<{}}] {}/{}", label_,
               std::string(completed_count_ * kWidth / total_count_, '#'), kWidth, completed_count_,
               total_count_);
  last_draw_time_ = steady_clock::now();
}

void Progress::erase_bar() const {
  if (is_visible_) std::fputs("\r\033[K", stderr);
}

}  // namespace lanecheck
