// The host's rounding direction and treatment of subnormals, which belong to a thread.
#pragma once

#include <cfenv>

namespace lanecheck {

// Sets this thread's mode while it exists. Our arithmetic needs the default, but a user's process may flush
// subnormals: see torch.set_flush_denormal, and -ffast-math. OpenMP's threads may be the user's too.
class FloatModeScope {
 public:
  explicit FloatModeScope(const femode_t* mode = FE_DFL_MODE) {
    fegetmode(&previous_mode_);
    fesetmode(mode);
  }
  ~FloatModeScope() { fesetmode(&previous_mode_); }
  FloatModeScope(const FloatModeScope&) = delete;
  FloatModeScope& operator=(const FloatModeScope&) = delete;

  const femode_t& get_previous_mode() const { return previous_mode_; }

 private:
  femode_t previous_mode_{};
};

}  // namespace lanecheck
