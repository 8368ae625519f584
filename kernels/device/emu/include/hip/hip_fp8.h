#pragma once

#include <hip/hip_bf16.h>

#include "kernels/device/emu/fp8_types.h"
#include "reference/emulator/source/amd_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are HIP's names.
enum __hip_saturation_t { __HIP_NOSAT, __HIP_SATFINITE };
enum __hip_fp8_interpretation_t { __HIP_E4M3, __HIP_E5M2, __HIP_E4M3_FNUZ, __HIP_E5M2_FNUZ };

namespace lanecheck::device {

// HIP converts floats with the target's FP8 instructions if it has any, and everything else in software.
struct HipFp8Converter {
  template <class Format, std::floating_point Real>
  static uint8_t narrow(Real value, bool saturate) {
    const bool uses_instruction = check_dialect<Format>() && std::is_same_v<Real, float>;
    if (saturate && std::isfinite(value)) return round_to_code<Format::kFormat>(value, Overflow::saturate);
    // The software conversion tests for overflow before it rounds.
    const float max_value = lanecheck::widen(Format{static_cast<uint8_t>(Format::kFormat.get_max_code())});
    if (!uses_instruction && std::abs(value) > max_value) value *= INFINITY;
    return round_to_code<Format::kFormat>(value, Overflow::ieee);
  }

  // amd_hip_fp8.h clamps a copy of the pair and passes the original to the instruction.
  template <class Format>
  static uint16_t narrow_pair(float2 pair, bool saturate) {
    saturate = saturate && !emulator::has_amd_fp8_instructions();
    return pack_fp8_codes(narrow<Format>(pair.x, saturate), narrow<Format>(pair.y, saturate));
  }

  template <class Format>
  static float widen(uint8_t code) {
    check_dialect<Format>();
    return lanecheck::widen(Format{code});
  }

 private:
  // Returns whether the target has FP8 instructions.
  template <class Format>
  static bool check_dialect() {
    emulator::check_hip_fp8_dialect(std::is_same_v<Format, E4M3FNUZ> || std::is_same_v<Format, E5M2FNUZ>);
    return emulator::has_amd_fp8_instructions();
  }
};

template <class Visitor>
auto visit_fp8_format(__hip_fp8_interpretation_t format, Visitor visitor) {
  if (format == __HIP_E4M3) return visitor(E4M3FN{});
  if (format == __HIP_E5M2) return visitor(E5M2{});
  return format == __HIP_E4M3_FNUZ ? visitor(E4M3FNUZ{}) : visitor(E5M2FNUZ{});
}

}  // namespace lanecheck::device

LANECHECK_FP8_CONVERSIONS(__hip_, lanecheck::device::HipFp8Converter)
LANECHECK_FP8_TYPES(__hip_, e4m3, E4M3FN, lanecheck::device::HipFp8Converter)
LANECHECK_FP8_TYPES(__hip_, e5m2, E5M2, lanecheck::device::HipFp8Converter)
LANECHECK_FP8_TYPES(__hip_, e4m3_fnuz, E4M3FNUZ, lanecheck::device::HipFp8Converter)
LANECHECK_FP8_TYPES(__hip_, e5m2_fnuz, E5M2FNUZ, lanecheck::device::HipFp8Converter)
// NOLINTEND(bugprone-reserved-identifier)
