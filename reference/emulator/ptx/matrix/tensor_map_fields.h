// The bit fields of an encoded tensor map.
#pragma once

#include "reference/emulator/ptx/matrix/tensor_map.h"

namespace lanecheck::emulator::ptx {

// In the order of tensormap.replace's names in tensor_map_instructions.cpp.
enum class TensorMapField : uint8_t {
  address,
  rank,  // Its value is the rank minus 1.
  box_size,
  size,
  stride,
  element_stride,
  element_type,  // Its values are those of tensormap.replace, not the driver's.
  interleave,
  swizzle,
  out_of_bounds_fill,
};

// As tensormap.replace does: bits of `value` that the field lacks are dropped. `dimension` must be valid.
void replace_tensor_map_field(EncodedTensorMap& map, TensorMapField field, size_t dimension, uint64_t value);

}  // namespace lanecheck::emulator::ptx
