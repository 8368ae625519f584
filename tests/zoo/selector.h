// Included ahead of every patched kernel source.
#pragma once

#include <cstdlib>

namespace lanecheck::zoo {

inline const int kSelected = [] {
  const char* number = std::getenv("LANECHECK_FAULT");
  return number != nullptr ? static_cast<int>(std::strtol(number, nullptr, 10)) : 0;
}();

// The traced emulator must not take this for one of the kernel's loads.
[[gnu::no_sanitize("thread"), gnu::const]] inline bool is_selected(int number) { return kSelected == number; }

}  // namespace lanecheck::zoo
