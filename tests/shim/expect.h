// A plugin whose kernels contain assertions, and print the failed ones.
#pragma once

#include <lanecheck/plugin_helpers.h>

#define EXPECT(...) \
  if (!(__VA_ARGS__)) printf("failed: line %d in thread %d\n", __LINE__, static_cast<int>(threadIdx.x))

#define PRINT_KERNEL_NAME(name) \
  if (threadIdx.x + blockIdx.x == 0) printf("ran %s\n", name)

static lc_status plan_call(const lc_call* /*call*/, lc_answer* answer) {
  answer->workspace_bytes = 1024;
  return LC_OK;
}
