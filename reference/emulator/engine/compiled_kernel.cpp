#include "reference/emulator/engine/compiled_kernel.h"

#include <algorithm>
#include <ranges>

#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::engine {

CompiledKernel::CompiledKernel(std::shared_ptr<const Program> decoded_program, KernelMemory module_memory,
                               LocationTable& location_table, const LaunchConfig& config,
                               std::span<const std::byte> argument_bytes, LaunchOptions launch_options)
    : program(std::move(decoded_program)),
      arguments(argument_bytes.begin(), argument_bytes.end()),
      options(std::move(launch_options)),
      shadow_launch_index(options.shadow != nullptr ? options.shadow->launch_count++ : 0) {
  is_compiled = true;
  is_checked = options.is_checked && options.shadow == nullptr;
  has_strong_accesses = program->has_strong_accesses;
  supports_threads = options.shadow == nullptr || !has_strong_accesses;
  needs_undo_log = program->has_speculative_origins;
  if (options.shadow != nullptr) tags = &options.shadow->global_tags;
  print_text = options.print_text;
  memory = std::move(module_memory);
  memory.shared_arrays = program->static_shared_arrays;
  memory.shared_arrays.push_back(
      {{program->dynamic_shared_offset, config.dynamic_shared_bytes}, "dynamic shared memory", false});
  if (has_strong_accesses)
    memory.variables.push_back({reinterpret_cast<Address>(grid_workspace.data()), sizeof grid_workspace});
  for (const auto& [index, location] : std::views::enumerate(program->locations))
    locations_.push_back(
        location_table.intern(program->location_key + index, [location] { return location; }));
}

std::unique_ptr<BlockExecutor> CompiledKernel::create_executor(BlockContext& block) const {
  return std::make_unique<GroupExecutor>(*this, block);
}

// Tracking overflow is slow. A wrapped index is out of bounds unless the right one needs 32 bits, so the
// first run tracks it only if a tensor is that large.
void CompiledKernel::prepare_launch(const TensorMap& tensors) const {
  origins = program->find_origins(arguments, tensors);
  start_time = std::chrono::steady_clock::now();
  const auto is_large = [](const MappedTensor& tensor) {
    return tensor.get_end_address() - tensor.address > INT32_MAX;
  };
  if (is_checked && std::ranges::any_of(tensors.list_tensors(), is_large)) tracks_addresses = true;
}

bool CompiledKernel::request_rerun(const FindingList& findings) const {
  if (tracks_addresses || (!is_checked && !program->has_speculative_origins)) return false;
  tracks_addresses =
      std::ranges::contains(findings.get_findings(), FindingKind::out_of_bounds, &Finding::kind);
  return tracks_addresses;
}

void CompiledKernel::report_unspecified_result(const Opcode& opcode) const {
  if (options.launch_info == nullptr) return;
  const std::scoped_lock lock(launch_info_mutex_);
  options.launch_info->lower_evidence(Evidence::assumed, opcode.format_opcode());
}

bool CompiledKernel::may_write(const MappedTensor& tensor) const {
  if (tracks_addresses && program->has_speculative_origins) return true;
  for (const auto& [info, origin] : std::views::zip(program->instruction_infos, origins)) {
    if (info.writes_global_memory && (origin == nullptr || origin == &tensor)) return true;
  }
  return false;
}

}  // namespace lanecheck::emulator::engine
