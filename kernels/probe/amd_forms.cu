// A plugin that runs one form of amd_forms.h in every lane. `registers` is (lanes, kRegisterCount), and the
// results replace the accumulators. It is no part of the HIP backend, whose code `inspect` checks for these
// very instructions.
#include <hip/hip_runtime.h>

#include "kernels/plugin_helpers.h"
#include "kernels/probe/amd_forms.h"

namespace lanecheck::amd_probe {
namespace {

#if defined(__gfx942__)
[[maybe_unused]] constexpr uint32_t kTarget = kGfx942;
#elif defined(__gfx950__)
[[maybe_unused]] constexpr uint32_t kTarget = kGfx950;
#elif defined(__GFX11__)
[[maybe_unused]] constexpr uint32_t kTarget = kGfx11;
#elif defined(__GFX12__)
[[maybe_unused]] constexpr uint32_t kTarget = kGfx12;
#else
[[maybe_unused]] constexpr uint32_t kTarget = 0;
#endif

constexpr int kBlockSize = 64;
using Registers [[clang::ext_vector_type(kAccumulatorCount)]] = uint32_t;

// The compiler inserts no wait states or counter waits within or after inline assembly.
#define LANECHECK_RUN_NAMED(targets, source_type, result_type, result_count, name, code) \
  if constexpr (((targets) & kTarget) != 0) {                                            \
    if (form_index == 0) {                                                               \
      asm volatile("s_nop 7\n" code "\ns_waitcnt 0\ns_nop 7\ns_nop 7\ns_nop 7\ns_nop 7"  \
                   : "+{v[16:31]}"(accumulators)                                         \
                   : "{v[32:47]}"(sources)                                               \
                   : "vcc");                                                             \
    }                                                                                    \
  }                                                                                      \
  --form_index;
#define LANECHECK_RUN_FORM(targets, source_type, result_type, result_count, code) \
  LANECHECK_RUN_NAMED(targets, source_type, result_type, result_count, code, code)

__global__ void run_form([[maybe_unused]] int form_index, Registers* registers) {
  Registers* lane_registers = registers + 2 * (blockIdx.x * kBlockSize + threadIdx.x);
  Registers accumulators = lane_registers[0];
  [[maybe_unused]] const Registers sources = lane_registers[1];
#ifdef __HIP_DEVICE_COMPILE__
  LANECHECK_AMD_FORMS(LANECHECK_RUN_FORM, LANECHECK_RUN_NAMED)
#endif
  lane_registers[0] = accumulators;
}

lc_status plan_form(const lc_call* /*call*/, lc_answer* /*answer*/) { return LC_OK; }

lc_status launch_form(const lc_call* call, lc_answer* /*answer*/) {
  const lc_tensor* registers = lc_output(call, "registers");
  run_form<<<registers->shape[0] / kBlockSize, kBlockSize, 0, static_cast<hipStream_t>(call->stream)>>>(
      static_cast<int>(lc_parameter(call, "form")->number), static_cast<Registers*>(registers->data));
  return LC_OK;
}

}  // namespace
}  // namespace lanecheck::amd_probe

LC_DEFINE_PLUGIN(lanecheck::amd_probe::plan_form, lanecheck::amd_probe::launch_form)
