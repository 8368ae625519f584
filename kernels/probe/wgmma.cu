// Runs wgmma m64n8 on each tile, for `lanecheck probe`. Compiled for sm_90a only.
// A row of `tiles` holds the registers of A and then those of C, each as (warp, register, lane), and then B
// as it lies in shared memory. The results replace C.
#include <map>

#include "kernels/common/call.h"
#include "kernels/device/device.h"

namespace lanecheck::kernels {
namespace {

enum class FactorType { f16, bf16, tf32, e4m3, e5m2 };

constexpr int kWarpgroupSize = 128;
constexpr int kOperandWordCount = 4 * kWarpgroupSize;
constexpr int kSharedWordCount = 64;

__global__ void multiply_tiles(FactorType type, uint32_t* tiles) {
  __shared__ __align__(128) uint32_t b[kSharedWordCount];
  uint32_t* tile = tiles + blockIdx.x * (2 * kOperandWordCount + kSharedWordCount);
  if (threadIdx.x < kSharedWordCount) b[threadIdx.x] = tile[2 * kOperandWordCount + threadIdx.x];
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  const uint32_t* a = tile + threadIdx.x / 32 * 128 + threadIdx.x % 32;
  auto* c = reinterpret_cast<float*>(tile + kOperandWordCount + threadIdx.x / 32 * 128 + threadIdx.x % 32);
  // No swizzle, and 128 bytes between the two halves of the depth.
  const uint64_t descriptor = (__cvta_generic_to_shared(b) >> 4 & 0x3fff) | uint64_t{128 / 16} << 16;
#define LANECHECK_RUN_WGMMA(form, transpose_operand)                       \
  asm volatile(                                                            \
      "wgmma.fence.sync.aligned;\n"                                        \
      "wgmma.mma_async.sync.aligned.m64n8" form                            \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1" transpose_operand \
      ";\n"                                                                \
      "wgmma.commit_group.sync.aligned;\n"                                 \
      "wgmma.wait_group.sync.aligned 0;"                                   \
      : "+f"(c[0]), "+f"(c[32]), "+f"(c[64]), "+f"(c[96])                  \
      : "r"(a[0]), "r"(a[32]), "r"(a[64]), "r"(a[96]), "l"(descriptor)     \
      : "memory")
  if (type == FactorType::f16) LANECHECK_RUN_WGMMA("k16.f32.f16.f16", ", 0");
  if (type == FactorType::bf16) LANECHECK_RUN_WGMMA("k16.f32.bf16.bf16", ", 0");
  if (type == FactorType::tf32) LANECHECK_RUN_WGMMA("k8.f32.tf32.tf32", "");
  if (type == FactorType::e4m3) LANECHECK_RUN_WGMMA("k32.f32.e4m3.e4m3", "");
  if (type == FactorType::e5m2) LANECHECK_RUN_WGMMA("k32.f32.e5m2.e5m2", "");
#undef LANECHECK_RUN_WGMMA
}

}  // namespace

Plan plan_wgmma_probe(const Arguments& call) {
  static const std::map<std::string, FactorType> kTypes{{"f16", FactorType::f16},
                                                        {"bf16", FactorType::bf16},
                                                        {"f32", FactorType::tf32},
                                                        {"e4m3fn", FactorType::e4m3},
                                                        {"e5m2", FactorType::e5m2}};
  return {[tiles = call.get_output("tiles"), type = kTypes.at(call.get_string("type")),
           stream = call.get_stream()] {
    device::launch(multiply_tiles,
                   {.grid = dim3(tiles.shape[0]), .block = dim3(kWarpgroupSize), .stream = stream}, type,
                   static_cast<uint32_t*>(tiles.data));
    return "wgmma_probe";
  }};
}

}  // namespace lanecheck::kernels
