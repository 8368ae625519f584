// A rope_cache plugin that only transfers: it copies q to q_out and clears k_out. With the environment
// variable EXTRA_BYTE, the fill is one byte too long.
#include <hip/hip_runtime.h>

#include <cstdlib>

#include "kernels/plugin_helpers.h"

// The backend amdgcn rejects a plugin without device code.
__global__ void do_nothing() {}

static lc_status plan(const lc_call* /*call*/, lc_answer* /*answer*/) { return LC_OK; }

static lc_status launch(const lc_call* call, lc_answer* /*answer*/) {
  const auto count_bytes = [](const lc_tensor* tensor) { return tensor->shape[0] * tensor->strides[0] * 2; };
  const auto stream = static_cast<hipStream_t>(call->stream);
  const lc_tensor* q_out = lc_output(call, "q_out");
  const lc_tensor* k_out = lc_output(call, "k_out");
  const int extra_bytes = std::getenv("EXTRA_BYTE") != nullptr ? 1 : 0;
  const bool has_succeeded =
      hipMemcpyAsync(q_out->data, lc_input(call, "q")->data, count_bytes(q_out), hipMemcpyDeviceToDevice,
                     stream) == hipSuccess &&
      hipMemsetAsync(k_out->data, 0, count_bytes(k_out) + extra_bytes, stream) == hipSuccess;
  return has_succeeded ? LC_OK : LC_FAILED;
}

LC_DEFINE_PLUGIN(plan, launch)
