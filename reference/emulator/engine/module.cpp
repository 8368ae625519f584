#include "reference/emulator/engine/module.h"

#include <algorithm>
#include <array>
#include <utility>

#include "reference/error.h"

namespace lanecheck::emulator::engine {

std::string_view get_name(FusionSource source) {
  return std::array{"explicit", "ptxas", "predicted"}.at(std::to_underlying(source));
}

void KernelInfo::lower_evidence(Evidence opcode_evidence, std::string opcode) {
  if (opcode_evidence == Evidence::measured) return;
  evidence = std::min(evidence, opcode_evidence);
  if (!std::ranges::contains(unmeasured_opcodes, opcode)) unmeasured_opcodes.push_back(std::move(opcode));
}

Module::Module() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("x86-64-v3"))
    throw EnvironmentError("running compiled kernels needs a processor with AVX2 and FMA");
#endif
}

}  // namespace lanecheck::emulator::engine
