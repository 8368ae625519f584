#pragma once

#include <exception>
#include <string>

namespace lanecheck::runtime {

// Calls `Function` with lc_runtime's error convention: returns null, or the message of its exception.
template <auto Function, class... Args>
const char* catch_to_error_string(Args... arguments) noexcept {
  static std::string message;
  try {
    Function(arguments...);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace lanecheck::runtime
