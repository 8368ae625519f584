#include "reference/emulator/engine/program.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "reference/emulator/core/geometry.h"
#include "reference/emulator/core/launch_limits.h"
#include "reference/emulator/engine/warp.h"
#include "reference/error.h"

namespace lanecheck::emulator::engine {
namespace {

constexpr size_t kMaxInstructionCount = 2'000'000;
constexpr uint32_t kMaxRegisterBytes = 128 << 20;

// Above every host address, which the source front end uses as keys.
uint64_t reserve_location_keys(size_t count) {
  static std::atomic<uint64_t> next_key = uint64_t{1} << 63;
  return next_key.fetch_add(count);
}

// Those whose first mention is a use or a guarded definition.
std::vector<Register> find_undefined_rows(const Program& program) {
  std::vector<bool> is_mentioned(program.register_bytes / sizeof(Row<uint32_t>));
  std::vector<Register> rows;
  const auto add_mention = [&](Register row, bool is_definition) {
    const size_t index = row.offset / sizeof(Row<uint32_t>);
    if (!is_mentioned[index] && !is_definition) rows.push_back(row);
    is_mentioned[index] = true;
  };
  for (const ConstantRow& constant : program.constants) add_mention(constant.row, true);
  for (const SpecialRow& special : program.special_rows) add_mention(special.row, true);
  for (const Instruction& instruction : program.instructions) {
    const bool is_guarded = instruction.guard.bits != 0;
    if (is_guarded) add_mention(instruction.guard, false);
    for (const Register source : instruction.sources) add_mention(source, false);
    for (const Register destination : instruction.destinations) add_mention(destination, !is_guarded);
  }
  return rows;
}

bool is_toolchain_file(std::string_view path) {
  return std::ranges::any_of(std::array{"-linux/include/", "/include/crt/", "/triton/language/",
                                        "/include/c++/", "/include/hip/", "/lib/clang/"},
                             [&](const char* directory) { return path.contains(directory); });
}

}  // namespace

unsigned get_cluster_rank(const LaunchConfig& config, Index3 block) {
  const Index3 size = config.cluster;
  return (block.z % size.z * size.y + block.y % size.y) * size.x + block.x % size.x;
}

Register Program::allocate_row(int bits) {
  const Register row{register_bytes, static_cast<uint32_t>(bits)};
  register_bytes += kLaneCount * (bits == 64 ? 8 : 4);
  require(register_bytes <= kMaxRegisterBytes, "kernel {} has too many registers", name);
  return row;
}

Register Program::make_constant(ConstantRow::Kind kind, uint64_t value, int bits, bool is_signed) {
  const auto [entry, is_new] = constant_rows_.try_emplace({kind, value, bits, is_signed});
  if (is_new) entry->second = constants.emplace_back(allocate_row(bits), kind, value, is_signed).row;
  return entry->second;
}

std::span<const Register> Program::store_operands(std::span<const Register> operands) {
  if (operands.empty()) return {};
  const std::span copy(std::pmr::polymorphic_allocator<Register>(&operand_storage_).allocate(operands.size()),
                       operands.size());
  std::ranges::uninitialized_copy(operands, copy);
  return copy;
}

Instruction& Program::append_instruction(Instruction instruction, InstructionInfo instruction_info) {
  require(instructions.size() < kMaxInstructionCount, "kernel {} has more than {} instructions", name,
          kMaxInstructionCount);
  instruction.index = instructions.size();
  instruction_infos.push_back(instruction_info);
  return instructions.emplace_back(std::move(instruction));
}

uint32_t Program::add_location(SourceLocation location) {
  const auto [entry, is_new] = location_indices_.try_emplace(
      {location.path, location.line, location.inlined_location}, locations.size());
  if (is_new) locations.push_back(std::move(location));
  return entry->second;
}

void Program::finish_program() {
  undefined_rows = find_undefined_rows(*this);
  local_bytes = (local_bytes + 15) / 16 * 16;
  location_key = reserve_location_keys(locations.size());
}

void Program::check_launch(const LaunchConfig& config, size_t argument_bytes, const Target& target) const {
  require(argument_bytes >= info.parameter_bytes, "kernel {} takes {} bytes of arguments, not {}", name,
          info.parameter_bytes, argument_bytes);
  const uint64_t thread_count = count_elements(config.block);
  const uint64_t required_count = required_block_threads.value_or(thread_count);
  require(thread_count == required_count, "kernel {} requires {} threads per block, not {}", name,
          required_count, thread_count);
  // The device reports the limits that need no knowledge of the kernel.
  if (find_exceeded_limit(config, target)) return;
  require(thread_count <= info.max_block_threads,
          "the launch bounds of kernel {} allow {} threads per block, not {}", name, info.max_block_threads,
          thread_count);
  if (const auto message = find_exceeded_limit(config, target, info.static_shared_bytes))
    throw_invalid_input("kernel {}: {}", name, *message);
}

SourceLocation select_kernel_location(std::vector<SourceLocation> chain) {
  SourceLocation outermost = chain.back();
  std::erase_if(chain, [](const SourceLocation& location) { return is_toolchain_file(location.path); });
  if (chain.empty()) return outermost;
  SourceLocation location = *std::ranges::find(chain, chain.back().path, &SourceLocation::path);
  if (chain.front().path != location.path) location.inlined_location = chain.front().format_brief();
  return location;
}

}  // namespace lanecheck::emulator::engine
