// Extracts PTX from the containers that nvcc embeds in programs.
#pragma once

#include <string>
#include <vector>

#include "reference/targets/target.h"

namespace lanecheck::interpose {

struct CodeImage {
  std::string code;      // PTX, or an AMD code object, to which the other members do not apply.
  int architecture = 0;  // 90 for compute_90 and compute_90a.
  bool allows_fusion = true;
  std::vector<std::string> ptxas_options{};  // Those that affect optimisation.
};

// `wrapper` is the argument of __cudaRegisterFatBinary. Selects the PTX that is most specific to `target`.
// Throws InvalidInputError, whose message says how to compile, if there is none.
CodeImage extract_ptx(const void* wrapper, const Target& target);

}  // namespace lanecheck::interpose
