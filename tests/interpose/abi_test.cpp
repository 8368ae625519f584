// Compiles only if cuda_abi.h agrees with the CUDA Toolkit's headers.
#include <cuda_runtime_api.h>

#include "harness/interpose/cuda_abi.h"

namespace lanecheck::interpose {

#define ASSERT_SAME_OFFSET(member, toolkit_member) \
  static_assert(offsetof(Declared, member) == offsetof(Toolkit, toolkit_member))

#define ASSERT_SAME_CODE(name, value, description) static_assert(cudaError##name == (value));
LANECHECK_CUDA_ERRORS(ASSERT_SAME_CODE)

static_assert(kMaxDynamicSharedAttribute == cudaFuncAttributeMaxDynamicSharedMemorySize);
static_assert(LaunchAttribute::kClusterDimension == cudaLaunchAttributeClusterDimension);
static_assert(sizeof(LaunchAttribute) == sizeof(cudaLaunchAttribute));
static_assert(offsetof(LaunchAttribute, cluster) == offsetof(cudaLaunchAttribute, val));
static_assert(offsetof(ExtendedLaunchConfig, attribute_count) == offsetof(cudaLaunchConfig_t, numAttrs));
static_assert(sizeof(PointerAttributes) == sizeof(cudaPointerAttributes));

namespace function_attributes {
using Declared = FunctionAttributes;
using Toolkit = cudaFuncAttributes;
static_assert(sizeof(Declared) == sizeof(Toolkit));
ASSERT_SAME_OFFSET(max_block_threads, maxThreadsPerBlock);
ASSERT_SAME_OFFSET(ptx_architecture, ptxVersion);
ASSERT_SAME_OFFSET(max_dynamic_shared_bytes, maxDynamicSharedSizeBytes);
}  // namespace function_attributes

namespace device_properties {
using Declared = DeviceProperties;
using Toolkit = cudaDeviceProp;
static_assert(sizeof(Declared) == sizeof(Toolkit));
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
ASSERT_SAME_OFFSET(reserved_shared_bytes, reservedSharedMemPerBlock);
ASSERT_SAME_OFFSET(has_cluster_launch, clusterLaunch);
}  // namespace device_properties

}  // namespace lanecheck::interpose
