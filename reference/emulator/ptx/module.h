// The public interface of the PTX front end.
#pragma once

#include "reference/emulator/engine/module.h"

namespace lanecheck::emulator::ptx {

using namespace engine;

class Module final : public engine::Module {
 public:
  // `target` must outlive the module.
  Module(std::string text, const Target& target, ModuleOptions options = {});

  std::vector<std::string> list_kernels() const override;
  std::vector<Parameter> list_parameters(std::string_view kernel) const override;
  const KernelInfo& load_kernel(std::string_view kernel) override;
  std::vector<std::string> list_variables() const override;
  std::span<std::byte> get_variable(std::string_view name) override;
  Launch make_launch(EmulatedDevice& device, std::string_view kernel, LaunchConfig config,
                     std::span<const std::byte> arguments, LaunchOptions options = {}) override;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace lanecheck::emulator::ptx
