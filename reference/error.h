#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace lanecheck {

// The user's input is invalid. The message is one line that names the cause.
struct InvalidInputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The machine lacks a requested device, program or library.
struct EnvironmentError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void throw_invalid_input(fmt::format_string<Args...> message, Args&&... args) {
  throw InvalidInputError(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw_invalid_input(message, std::forward<Args>(args)...);
}

}  // namespace lanecheck
