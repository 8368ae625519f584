// Where LLVM's binary utilities are.
#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

namespace lanecheck {

constexpr std::string_view kLlvmInstallHint =
    "install llvm-22, or set LLVM_BIN to the tools of LLVM 22 or later";

// The command that runs a tool such as "llvm-objdump".
inline std::string get_llvm_command(const std::string& tool) {
  const char* directory = std::getenv("LLVM_BIN");
  return directory != nullptr ? directory + ("/" + tool) : tool + "-22";
}

}  // namespace lanecheck
