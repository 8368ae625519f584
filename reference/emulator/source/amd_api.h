// What the HIP shim needs to know about the target, and AMD's FP8 conversion instructions as its manuals
// define them: they use the target's dialect, round to nearest even and do not saturate.
#pragma once

#include "reference/emulator/source/kernel_api.h"

namespace lanecheck::emulator {

enum class AmdFp8 { fp8, bf8 };  // E4M3 and E5M2

uint8_t narrow_amd_fp8(AmdFp8 format, float value, CallSite site);
float widen_amd_fp8(AmdFp8 format, uint8_t code, CallSite site);

// Both are false in host code.
bool is_amd_target();
bool has_amd_fp8_instructions();
// On a target with FP8 instructions, HIP supports only their dialect. Reports the other at the caller's line.
void check_hip_fp8_dialect(bool is_fnuz);

}  // namespace lanecheck::emulator
