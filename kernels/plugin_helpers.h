/* Conveniences for writing a plugin in C, C++, CUDA or HIP. See docs/plugins.md. */
#ifndef LANECHECK_PLUGIN_HELPERS_H
#define LANECHECK_PLUGIN_HELPERS_H

#include <stdio.h>
#include <string.h>

#include "plugin.h"

/* NOLINTBEGIN(modernize-use-nullptr): this is C too. */
static inline const lc_tensor* lc_tensor_named(const lc_tensor* tensors, int32_t count, const char* name) {
  for (int32_t i = 0; i < count; ++i) {
    if (strcmp(tensors[i].name, name) == 0) return &tensors[i];
  }
  return NULL;
}

/* These three return NULL if the call has no such name. */
static inline const lc_tensor* lc_input(const lc_call* call, const char* name) {
  return lc_tensor_named(call->inputs, call->input_count, name);
}

static inline const lc_tensor* lc_output(const lc_call* call, const char* name) {
  return lc_tensor_named(call->outputs, call->output_count, name);
}

static inline const lc_param* lc_parameter(const lc_call* call, const char* name) {
  for (int32_t i = 0; i < call->param_count; ++i) {
    if (strcmp(call->params[i].name, name) == 0) return &call->params[i];
  }
  return NULL;
}

static inline int lc_parameter_is(const lc_call* call, const char* name, const char* text) {
  const lc_param* parameter = lc_parameter(call, name);
  return parameter != NULL && parameter->text != NULL && strcmp(parameter->text, text) == 0;
}
/* NOLINTEND(modernize-use-nullptr) */

/* Writes a text field of an lc_answer. */
#define LC_SET(field, text) snprintf(field, sizeof(field), "%s", text)

static inline lc_status lc_unsupported(lc_answer* answer, const char* reason) {
  LC_SET(answer->message, reason);
  return LC_UNSUPPORTED;
}

#if defined(LANECHECK_EMULATOR)
#define LC_BACKEND "emu"
#elif defined(__HIPCC__)
#include <hip/hip_runtime.h>
#define LC_BACKEND "hip"
#define LC_GPU(name) hip##name
#elif defined(__CUDACC__)
#define LC_BACKEND "cuda"
#define LC_GPU(name) cuda##name
#endif

#ifdef LC_BACKEND
/* A plugin with a static CUDA runtime has a last error of its own, which the harness cannot see. */
static inline lc_status lc_with_last_error(lc_status status, lc_answer* answer) {
#ifdef LC_GPU
  const LC_GPU(Error_t) error = LC_GPU(GetLastError)();
  if (status == LC_OK && error != LC_GPU(Success)) {
    LC_SET(answer->message, LC_GPU(GetErrorString)(error));
    return LC_FAILED;
  }
#endif
  (void)answer;
  return status;
}

/* In one .cu or .hip file: exports the two functions of lc_plugin, for the backend being built. */
#define LC_DEFINE_PLUGIN(plan, launch)                                                 \
  static lc_status lc_checked_launch(const lc_call* call, lc_answer* answer) {         \
    return lc_with_last_error(launch(call, answer), answer);                           \
  }                                                                                    \
  const lc_plugin* lanecheck_plugin(void) {                                            \
    static const lc_plugin plugin = {LC_VERSION, LC_BACKEND, plan, lc_checked_launch}; \
    return &plugin;                                                                    \
  }
#endif

#endif
