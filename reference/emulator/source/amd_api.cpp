#include "reference/emulator/source/amd_api.h"

#include "reference/emulator/checkers/operands.h"
#include "reference/emulator/source/executor.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator {
namespace {

const Target& get_running_target() { return running_lane->executor->get_target(); }

bool is_fnuz_target() { return get_running_target().e4m3 == DType::e4m3fnuz; }

template <class Visitor>
auto visit_native_format(AmdFp8 format, CallSite site, Visitor visitor) {
  if (!has_amd_fp8_instructions()) {
    SourceExecutor& executor = *running_lane->executor;
    report_unsupported_instruction(executor.get_block(), executor.make_event(*running_lane, site),
                                   "AMD's FP8 builtin", "gfx942, gfx950 or gfx12");
  }
  if (is_fnuz_target()) return format == AmdFp8::fp8 ? visitor(E4M3FNUZ{}) : visitor(E5M2FNUZ{});
  return format == AmdFp8::fp8 ? visitor(E4M3FN{}) : visitor(E5M2{});
}

}  // namespace

uint8_t narrow_amd_fp8(AmdFp8 format, float value, CallSite site) {
  return visit_native_format(format, site, [&]<class Format>(Format) { return narrow<Format>(value).bits; });
}

float widen_amd_fp8(AmdFp8 format, uint8_t code, CallSite site) {
  return visit_native_format(format, site, [&]<class Format>(Format) { return widen(Format{code}); });
}

bool is_amd_target() { return running_lane != nullptr && get_running_target().vendor == Vendor::amd; }

bool has_amd_fp8_instructions() {
  if (!is_amd_target()) return false;
  const int generation = get_running_target().generation;
  return (generation >= 0x940 && generation < 0x1000) || generation >= 0x1170;
}

void check_hip_fp8_dialect(bool is_fnuz) {
  if (!has_amd_fp8_instructions() || is_fnuz == is_fnuz_target()) return;
  SourceExecutor& executor = *running_lane->executor;
  report_unsupported_instruction(executor.get_block(),
                                 executor.make_event(*running_lane, __builtin_return_address(0)),
                                 is_fnuz ? "HIP's conversion of FNUZ FP8" : "HIP's conversion of OCP FP8",
                                 is_fnuz ? "an OCP type there" : "an FNUZ type there");
}

}  // namespace lanecheck::emulator
