#include "reference/emulator/checkers/operands.h"

namespace lanecheck::emulator {
namespace {

std::string format_misalignment(std::string_view operand, Address address, uint64_t alignment) {
  return fmt::format("misaligned {}: requires {}-byte alignment, but the address modulo {} is {}", operand,
                     alignment, alignment, address % alignment);
}

}  // namespace

void report_invalid_shuffle_width(BlockContext& block, const WaveEvent& event, int width) {
  Finding* finding = block.report_violation(FindingKind::bad_shuffle_width, event, [&] {
    return fmt::format("shuffle width {} is not a power of two up to {}", width, block.get_wave_size());
  });
  if (finding != nullptr) finding->shuffle_width = width;
}

void report_misaligned_operand(BlockContext& block, const WaveEvent& event, std::string_view operand,
                               Address address, uint64_t alignment) {
  block.report_violation(FindingKind::misaligned_address, event,
                         [&] { return format_misalignment(operand, address, alignment); });
}

void report_misaligned_access(BlockContext& block, const WaveEvent& event, AddressSpace space,
                              Address address, uint64_t alignment) {
  const TensorMap& tensors = block.get_launch().memory.get_tensors();
  const MappedTensor* tensor =
      space == AddressSpace::global ? tensors.find_by_address(address, false) : nullptr;
  if (space == AddressSpace::global && tensor == nullptr) return;
  Finding* finding = block.report_violation(FindingKind::misaligned_address, event, [&] {
    return format_misalignment("access to " + block.format_address(space, address, AccessKind::load), address,
                               alignment);
  });
  if (finding != nullptr && tensor != nullptr) finding->element = tensor->locate_element(address);
}

void report_unsupported_instruction(BlockContext& block, const WaveEvent& event, std::string_view instruction,
                                    std::string_view requirement) {
  block.report_violation(FindingKind::instruction_not_on_target, event, [&] {
    return fmt::format("{} is not supported on {}; it requires {}", instruction,
                       block.get_launch().target.name, requirement);
  });
}

}  // namespace lanecheck::emulator
