// Compiles only if hip_abi.h, and what HIP shares with cuda_abi.h, agree with HIP's headers.
#include <hip/hip_runtime_api.h>

#include "harness/interpose/hip_abi.h"

namespace lanecheck::interpose {

#define ASSERT_SAME_OFFSET(member, hip_member) \
  static_assert(offsetof(Declared, member) == offsetof(Hip, hip_member))

constexpr hipError_t hipErrorSymbolNotFound = hipErrorNotFound;
constexpr hipError_t hipErrorLaunchTimeout = hipErrorLaunchTimeOut;
#define ASSERT_SAME_CODE(name, value, description) static_assert(hipError##name == (value));
LANECHECK_CUDA_ERRORS(ASSERT_SAME_CODE)

#define ASSERT_SAME_ATTRIBUTE(name, value, cuda_value) static_assert(hipDeviceAttribute##name == (value));
LANECHECK_HIP_ATTRIBUTES(ASSERT_SAME_ATTRIBUTE)

static_assert(kMaxDynamicSharedAttribute == hipFuncAttributeMaxDynamicSharedMemorySize);
static_assert(static_cast<int>(CopyKind::inferred) == hipMemcpyDefault);
static_assert(static_cast<int>(MemoryType::managed) == hipMemoryTypeManaged);
static_assert(static_cast<int>(CaptureStatus::invalidated) == hipStreamCaptureStatusInvalidated);
static_assert(sizeof(HipPointerAttributes) == sizeof(hipPointerAttribute_t));

namespace function_attributes {
using Declared = HipFunctionAttributes;
using Hip = hipFuncAttributes;
static_assert(sizeof(Declared) == sizeof(Hip));
ASSERT_SAME_OFFSET(max_dynamic_shared_bytes, maxDynamicSharedSizeBytes);
ASSERT_SAME_OFFSET(max_block_threads, maxThreadsPerBlock);
ASSERT_SAME_OFFSET(static_shared_bytes, sharedSizeBytes);
}  // namespace function_attributes

namespace device_properties {
using Declared = HipDeviceProperties;
using Hip = hipDeviceProp_t;
static_assert(sizeof(Declared) == sizeof(Hip));
ASSERT_SAME_OFFSET(global_bytes, totalGlobalMem);
ASSERT_SAME_OFFSET(major, major);
ASSERT_SAME_OFFSET(multiprocessor_count, multiProcessorCount);
ASSERT_SAME_OFFSET(has_concurrent_kernels, concurrentKernels);
ASSERT_SAME_OFFSET(has_unified_addressing, unifiedAddressing);
ASSERT_SAME_OFFSET(max_multiprocessor_threads, maxThreadsPerMultiProcessor);
ASSERT_SAME_OFFSET(multiprocessor_shared_bytes, sharedMemPerMultiprocessor);
ASSERT_SAME_OFFSET(has_cooperative_launch, cooperativeLaunch);
ASSERT_SAME_OFFSET(opt_in_shared_bytes, sharedMemPerBlockOptin);
ASSERT_SAME_OFFSET(max_multiprocessor_blocks, maxBlocksPerMultiProcessor);
ASSERT_SAME_OFFSET(architecture_name, gcnArchName);
ASSERT_SAME_OFFSET(max_multiprocessor_shared_bytes, maxSharedMemoryPerMultiProcessor);
}  // namespace device_properties

}  // namespace lanecheck::interpose
