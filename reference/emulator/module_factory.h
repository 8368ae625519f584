#pragma once

#include <memory>
#include <string>
#include <utility>

#include "reference/emulator/amdgcn/module.h"
#include "reference/emulator/ptx/module.h"

namespace lanecheck::emulator {

// `code` is PTX for an NVIDIA target, and a code object for an AMD target.
inline std::unique_ptr<engine::Module> create_module(std::string code, const Target& target,
                                                     engine::ModuleOptions options) {
  if (target.vendor == Vendor::amd)
    return std::make_unique<amdgcn::Module>(std::move(code), target, std::move(options));
  return std::make_unique<ptx::Module>(std::move(code), target, std::move(options));
}

}  // namespace lanecheck::emulator
