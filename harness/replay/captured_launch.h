// One kernel launch with everything that is needed to repeat it. See docs/captures.md.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "reference/emulator/core/types.h"

namespace lanecheck {

// What an argument points to. Tensors may overlap.
struct CapturedTensor {
  std::string name;
  uint64_t address = 0;  // On the GPU.
  std::string
      dtype{};  // A name that get_name(DType) gives, or empty. It only selects how values are printed.
  int64_t element_bytes = 1;
  std::vector<int64_t> shape{};
  std::vector<int64_t> strides{};  // In elements, and not negative.

  // From `address` to the end of the last element. Throws InvalidInputError if it is too large.
  uint64_t get_span_bytes() const;
};

struct CapturedBytes {
  std::string before;
  std::string after{};  // Of the same size, or empty if the contents are unknown or not comparable.
};

struct CapturedLaunch {
  std::string code;  // PTX.
  std::string kernel;
  bool allows_fusion = true;
  std::string fusion_record{};  // Empty if ptxas's decisions are unknown, or if there are none.
  emulator::LaunchConfig config{};
  std::string arguments{};  // Packed as Module::list_parameters() says.
  std::vector<CapturedTensor> tensors{};
  std::map<uint64_t, CapturedBytes> memory{};        // By GPU address. The ranges do not overlap.
  std::map<std::string, CapturedBytes> variables{};  // __device__ and __constant__, by name.
  std::string gpu_error{};                           // Not empty if the launch failed on the GPU.
};

// Throws InvalidInputError unless every size and address is in range and consistent.
void validate_launch(const CapturedLaunch& launch);

}  // namespace lanecheck
