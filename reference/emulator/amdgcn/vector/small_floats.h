// The formats that mnemonics call fp8, bf8 and fp4.
#pragma once

#include "reference/targets/target.h"

namespace lanecheck::emulator::amdgcn {

// `type` is e4m3fn or e5m2 for the FP8 format of that shape in the target's dialect, or any other type.
inline DType select_fp8_dialect(const Target& target, DType type) {
  if (type == DType::e4m3fn) return target.e4m3;
  return type == DType::e5m2 && target.e4m3 == DType::e4m3fnuz ? DType::e5m2fnuz : type;
}

}  // namespace lanecheck::emulator::amdgcn
