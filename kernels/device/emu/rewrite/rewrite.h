#pragma once

#include <string>
#include <string_view>

namespace lanecheck {

// Replaces `<<<>>>`, `extern __shared__` and `__noinline__` in preprocessed CUDA or HIP, and preserves line
// numbers. Malformed constructs are left for the compiler to reject.
std::string rewrite_for_emulator(std::string_view source);

}  // namespace lanecheck
