#include "reference/emulator/amdgcn/module.h"

#include <cstring>
#include <ranges>

#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/core/geometry.h"
#include "reference/emulator/engine/compiled_kernel.h"
#include "reference/error.h"

namespace lanecheck::emulator::amdgcn {

struct Module::State {
  State(std::string bytes, const Target& module_target, ModuleOptions module_options)
      : code_object(std::move(bytes), module_target),
        target(module_target),
        options(std::move(module_options)) {}

  CodeObject code_object;
  const Target& target;
  ModuleOptions options;
  std::mutex mutex;
  std::map<std::string, std::unique_ptr<Program>, std::less<>> programs;
};

namespace {

// hsa_kernel_dispatch_packet_t
struct DispatchPacket {
  uint16_t header;
  uint16_t dimension_count;
  std::array<uint16_t, 4> block_size;
  std::array<uint32_t, 3> grid_threads;
  uint32_t private_bytes;
  uint32_t shared_bytes;
  uint64_t kernel_object;
  uint64_t argument_address;
  std::array<uint64_t, 2> reserved_words;
};

const KernelDeclaration& find_kernel(const CodeObject& code_object, std::string_view name) {
  const auto kernel = code_object.get_kernels().find(name);
  require(kernel != code_object.get_kernels().end(), "the code object has no kernel {}", name);
  return kernel->second;
}

uint16_t count_dimensions(const LaunchConfig& config) {
  return config.grid.z > 1 || config.block.z > 1 ? 3 : config.grid.y > 1 || config.block.y > 1 ? 2 : 1;
}

// Offsets and remainders are 0, and there is no queue, heap or buffer for calls to the host.
uint64_t get_hidden_value(std::string_view kind, const LaunchConfig& config) {
  const auto values = std::to_array<std::pair<std::string_view, uint64_t>>({
      {"hidden_block_count_x", config.grid.x},
      {"hidden_block_count_y", config.grid.y},
      {"hidden_block_count_z", config.grid.z},
      {"hidden_group_size_x", config.block.x},
      {"hidden_group_size_y", config.block.y},
      {"hidden_group_size_z", config.block.z},
      {"hidden_grid_dims", count_dimensions(config)},
      {"hidden_dynamic_lds_size", config.dynamic_shared_bytes},
      {"hidden_shared_base", kSharedWindow >> 32},
      {"hidden_private_base", kLocalWindow >> 32},
  });
  for (const auto& [name, value] : values) {
    if (name == kind) return value;
  }
  return 0;
}

std::vector<std::byte> make_parameter_space(const KernelDeclaration& kernel, const Program& program,
                                            const LaunchConfig& config,
                                            std::span<const std::byte> arguments) {
  std::vector<std::byte> space(program.dispatch_packet_offset + sizeof(DispatchPacket));
  std::ranges::copy(arguments | std::views::take(kernel.argument_bytes), space.begin());
  for (const HiddenArgument& argument : kernel.hidden_arguments) {
    const uint64_t value = get_hidden_value(argument.kind, config);
    std::memcpy(&space[argument.offset], &value, std::min<uint64_t>(argument.bytes, sizeof value));
  }
  const Index3 block = config.block;
  const DispatchPacket packet{
      .header = 0,
      .dimension_count = count_dimensions(config),
      .block_size = {static_cast<uint16_t>(block.x), static_cast<uint16_t>(block.y),
                     static_cast<uint16_t>(block.z)},
      .grid_threads = {config.grid.x * block.x, config.grid.y * block.y, config.grid.z * block.z},
      .private_bytes = kernel.descriptor.private_bytes,
      .shared_bytes = static_cast<uint32_t>(kernel.descriptor.shared_bytes + config.dynamic_shared_bytes),
      .kernel_object = 0,
      .argument_address = kParameterWindow,
      .reserved_words = {}};
  std::memcpy(&space[program.dispatch_packet_offset], &packet, sizeof packet);
  return space;
}

}  // namespace

Module::Module(std::string code_object, const Target& target, ModuleOptions options)
    : state_(std::make_shared<State>(std::move(code_object), target, std::move(options))) {}

std::vector<std::string> Module::list_kernels() const {
  return state_->code_object.get_kernels() | std::views::keys | std::ranges::to<std::vector>();
}

std::vector<Parameter> Module::list_parameters(std::string_view kernel) const {
  return find_kernel(state_->code_object, kernel).parameters;
}

const KernelInfo& Module::load_kernel(std::string_view kernel) {
  const std::scoped_lock lock(state_->mutex);
  const KernelDeclaration& declaration = find_kernel(state_->code_object, kernel);
  std::unique_ptr<Program>& entry = state_->programs[declaration.name];
  if (!entry) {
    auto program = std::make_unique<Program>();
    program->statements =
        state_->code_object.disassemble_kernel(declaration, state_->options.cache_directory);
    ProgramBuilder(*program, state_->code_object, declaration, state_->target).build_program();
    entry = std::move(program);
  }
  return entry->info;
}

std::vector<std::string> Module::list_variables() const {
  return state_->code_object.get_variables() | std::views::keys | std::ranges::to<std::vector>();
}

std::span<std::byte> Module::get_variable(std::string_view name) {
  const auto variable = state_->code_object.get_variables().find(name);
  require(variable != state_->code_object.get_variables().end(), "the code object has no variable {}", name);
  return variable->second;
}

Launch Module::make_launch(EmulatedDevice& device, std::string_view kernel, LaunchConfig config,
                           std::span<const std::byte> arguments, LaunchOptions options) {
  load_kernel(kernel);
  const std::scoped_lock lock(state_->mutex);
  const Program& program = *state_->programs.find(kernel)->second;
  require(device.get_target().wave_size == state_->target.wave_size,
          "kernel {} is for {}, not for the device's {}", kernel, state_->target.name,
          device.get_target().name);
  require(count_elements(config.cluster) == 1, "kernel {}: {} has no clusters", kernel, state_->target.name);
  program.check_launch(config, arguments.size(), state_->target);
  auto compiled_kernel = std::make_shared<CompiledKernel>(
      std::shared_ptr<const Program>(state_, &program), state_->code_object.get_regions(),
      device.get_locations(), config,
      make_parameter_space(find_kernel(state_->code_object, kernel), program, config, arguments),
      std::move(options));
  return {config, compiled_kernel->get_location(0), compiled_kernel};
}

}  // namespace lanecheck::emulator::amdgcn
