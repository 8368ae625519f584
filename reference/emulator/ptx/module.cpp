#include "reference/emulator/ptx/module.h"

#include <algorithm>
#include <charconv>
#include <mutex>
#include <ranges>

#include "reference/emulator/core/geometry.h"
#include "reference/emulator/engine/compiled_kernel.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/fusion/fusion.h"
#include "reference/error.h"

namespace lanecheck::emulator::ptx {

struct Module::State {
  ModuleSyntax syntax;
  const Target& target;
  ModuleOptions options;
  VariableStore variables{syntax};
  std::mutex mutex{};
  std::map<std::string, Program, std::less<>> programs{};
};

namespace {

void check_target(const ModuleSyntax& syntax, const Target& target) {
  require(target.has_mma() && target.generation <= 90, "PTX runs on targets sm80 to sm90, not on {}",
          target.name);
  const std::string_view name = syntax.target;
  require(name.starts_with("sm_"), "the PTX module has no .target directive that names an architecture");
  int generation = 0;
  const char* suffix = std::from_chars(name.begin() + 3, name.end(), generation).ptr;
  const bool is_compatible =
      suffix == name.end() ? generation <= target.generation : generation == target.generation;
  require(is_compatible, "the PTX module is for {}, which target {} cannot run", name, target.name);
}

const Function& find_kernel(const ModuleSyntax& syntax, std::string_view name) {
  const auto function = syntax.functions.find(name);
  require(
      function != syntax.functions.end() && function->second.is_kernel && function->second.body_begin != 0,
      "the PTX module has no kernel {}", name);
  return function->second;
}

// The kernel, then every function that it can call.
std::deque<Function> parse_call_graph(const ModuleSyntax& syntax, const Function& kernel) {
  std::deque<Function> functions{parse_function_body(syntax, kernel)};
  for (size_t index = 0; index < functions.size(); ++index) {
    for (const Statement& statement : functions[index].statements) {
      if (statement.mnemonic != "call") continue;
      for (const Operand& operand : statement.operands) {
        const auto callee = syntax.functions.find(operand.name);
        if (callee != syntax.functions.end() && callee->second.body_begin != 0 &&
            !std::ranges::contains(functions, operand.name, &Function::name))
          functions.push_back(parse_function_body(syntax, callee->second));
      }
    }
  }
  return functions;
}

std::optional<Index3> find_required_size(const Function& kernel, std::string_view directive) {
  const auto entry = kernel.directives.find(directive);
  if (entry == kernel.directives.end()) return std::nullopt;
  std::vector<uint64_t> sizes = entry->second;
  sizes.resize(3, 1);
  return Index3{static_cast<unsigned>(sizes[0]), static_cast<unsigned>(sizes[1]),
                static_cast<unsigned>(sizes[2])};
}

}  // namespace

Module::Module(std::string text, const Target& target, ModuleOptions options) {
  ModuleSyntax syntax = parse_module(std::move(text));
  check_target(syntax, target);
  state_ = std::make_shared<State>(std::move(syntax), target, std::move(options));
}

std::vector<std::string> Module::list_kernels() const {
  std::vector<std::string> names;
  for (const auto& [name, function] : state_->syntax.functions) {
    if (function.is_kernel) names.push_back(name);
  }
  return names;
}

std::vector<Parameter> Module::list_parameters(std::string_view kernel) const {
  return lay_out_parameters(find_kernel(state_->syntax, kernel));
}

const KernelInfo& Module::load_kernel(std::string_view kernel) {
  const std::scoped_lock lock(state_->mutex);
  const Function& declaration = find_kernel(state_->syntax, kernel);
  const auto [entry, is_new] = state_->programs.try_emplace(declaration.name);
  Program& program = entry->second;
  if (!is_new) return program.info;
  try {
    program.name = declaration.name;
    program.functions = parse_call_graph(state_->syntax, declaration);
    program.kernel = &program.functions.front();
    apply_fusion(program, state_->syntax, state_->target, state_->options);
    ProgramBuilder(program, state_->syntax, state_->variables, state_->target).build_program();
  } catch (...) {
    state_->programs.erase(entry);
    throw;
  }
  for (const char* directive : {"maxntid", "reqntid"}) {
    if (const auto size = find_required_size(declaration, directive))
      program.info.max_block_threads = count_elements(*size);
  }
  program.required_block_threads = find_required_size(declaration, "reqntid").transform(count_elements);
  return program.info;
}

std::vector<std::string> Module::list_variables() const {
  std::vector<std::string> names;
  const std::scoped_lock lock(state_->mutex);
  for (const std::string& name : state_->syntax.variables | std::views::keys) {
    if (state_->variables.find_variable(name) != nullptr) names.push_back(name);
  }
  return names;
}

std::span<std::byte> Module::get_variable(std::string_view name) {
  const std::scoped_lock lock(state_->mutex);
  const std::span<std::byte>* variable = state_->variables.find_variable(name);
  if (variable == nullptr) throw_invalid_input("the PTX module has no variable {}", name);
  return *variable;
}

Launch Module::make_launch(EmulatedDevice& device, std::string_view kernel, LaunchConfig config,
                           std::span<const std::byte> arguments, LaunchOptions options) {
  load_kernel(kernel);
  const std::scoped_lock lock(state_->mutex);
  const Program& program = state_->programs.find(kernel)->second;
  config.cluster = find_required_size(*program.kernel, "reqnctapercluster").value_or(config.cluster);
  program.check_launch(config, arguments.size(), state_->target);
  auto compiled_kernel = std::make_shared<CompiledKernel>(
      std::shared_ptr<const Program>(state_, &program), state_->variables.get_regions(),
      device.get_locations(), config, arguments, std::move(options));
  return {config, compiled_kernel->get_location(0), compiled_kernel};
}

}  // namespace lanecheck::emulator::ptx
