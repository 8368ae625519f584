#pragma once

#include <tuple>
#include <utility>

#include "kernels/device/launch_shape.h"
#include "reference/emulator/source/launch_api.h"

namespace lanecheck::device {

template <class... Parameters>
bool fits(void (* /*kernel*/)(Parameters...), int threads, size_t shared_bytes) {
  return threads > 0 &&
         emulator::is_within_limits({dim3(1), dim3(threads), shared_bytes, /*shared_opt_in=*/true});
}

#if defined(LANECHECK_TRACED)
[[gnu::visibility("hidden")]] inline __shared__ char shared_anchor;
[[gnu::visibility("hidden")]] inline const void* get_shared_anchor() { return &shared_anchor; }
#endif

// Submits `launch` with a body in which each lane calls `kernel` with its own copy of the arguments.
template <class Kernel, class... Parameters>
void submit_kernel(emulator::SourceLaunch launch, Kernel kernel, std::tuple<Parameters...> arguments) {
#if defined(LANECHECK_TRACED)
  launch.get_shared_anchor = get_shared_anchor;
  launch.body = [kernel, arguments] {
    auto [lane_kernel, lane_arguments] = std::pair(kernel, arguments);
    emulator::begin_tracing();
    std::apply(lane_kernel, lane_arguments);
  };
#else
  launch.body = [kernel, arguments] { std::apply(kernel, arguments); };
#endif
  emulator::submit_launch(std::move(launch));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, Arguments&&... arguments) {
  emulator::check_stream(shape.stream, shape.site);
  submit_kernel(
      {.config = {shape.grid, shape.block, shape.shared_bytes, /*shared_opt_in=*/true}, .site = shape.site},
      kernel, std::tuple<Parameters...>(std::forward<Arguments>(arguments)...));
}

inline unsigned char* dynamic_shared() { return dynamic_shared_begin; }

// Emulated launches never overlap.
inline void wait_for_previous_launch() {}
inline void allow_next_launch() {}

}  // namespace lanecheck::device
