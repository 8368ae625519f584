// Runs one conversion or special function over buckets of 2^23 inputs, for `lanecheck probe`.
// The output `results` is (buckets, threads, 2): a thread's part of its bucket's checksum, and its first
// result.
#include <map>

#include "kernels/common/call.h"
#include "kernels/device/device.h"
#include "kernels/probe/nvidia_functions.h"

namespace lanecheck::kernels {
namespace {

enum class Unit { ex2, rcp, rsqrt, f16, bf16, fp8, nvidia_function };

struct UnitSelection {
  Unit unit;
  lc_dtype fp8 = LC_F32;
  NvidiaFunction function = {};
};

constexpr uint32_t kBucketBits = 23;
constexpr uint32_t kInvalidCode = 0x100;

__device__ bool widens_to(lc_dtype fp8, uint32_t code, float value) {
  const float expected = fp8 == LC_E4M3FN     ? device::software_widen_fp8<LC_E4M3FN>(code)
                         : fp8 == LC_E5M2     ? device::software_widen_fp8<LC_E5M2>(code)
                         : fp8 == LC_E4M3FNUZ ? device::software_widen_fp8<LC_E4M3FNUZ>(code)
                                              : device::software_widen_fp8<LC_E5M2FNUZ>(code);
  return expected == expected ? __float_as_uint(value) == __float_as_uint(expected) : value != value;
}

// GPUs differ in which NaN they give, so each is replaced by the H100's.
__device__ uint32_t evaluate_unit(UnitSelection selection, float x) {
  const auto [unit, fp8, function] = selection;
  if (unit == Unit::nvidia_function) return evaluate_nvidia_function(function, x);
  if (unit == Unit::fp8) {
    const uint16_t code = device::pack_fp8x2(fp8, x, 0) & 0xff;
    const float value = device::unpack_fp8x2(fp8, code).x;
    // Only the code is reported, so invalidate it if the other half of a pair, or widening, disagrees.
    const float2 widened = device::unpack_fp8x2(fp8, device::pack_fp8x2(fp8, 0, x));
    if (!widens_to(fp8, code, value) || !widens_to(fp8, code, widened.y)) return kInvalidCode;
    return value == value || fp8 == LC_E4M3FNUZ || fp8 == LC_E5M2FNUZ ? code : 0x7f;
  }
  if (unit == Unit::f16 || unit == Unit::bf16) {
    const uint16_t code = unit == Unit::f16 ? device::pack_f16x2(x, 0) : device::pack_bf16x2(x, 0);
    const float value = unit == Unit::f16 ? device::f16_to_float(code) : device::bf16_to_float(code);
    return value == value ? code : 0x7fff;
  }
  const float y = unit == Unit::ex2   ? device::approximate_ex2(x)
                  : unit == Unit::rcp ? device::approximate_rcp(x)
                                      : device::approximate_rsqrt(x);
  return y == y ? __float_as_uint(y) : 0x7fffffff;
}

__global__ void probe(UnitSelection selection, uint32_t bucket_step, uint32_t input_step, uint64_t* results) {
  const uint32_t first = blockIdx.x * bucket_step << kBucketBits;
  uint64_t checksum = 0;
  for (uint32_t m = threadIdx.x * input_step; m < 1U << kBucketBits; m += blockDim.x * input_step) {
    checksum += evaluate_unit(selection, __uint_as_float(first + m)) * uint64_t{2 * m + 1};
  }
  uint64_t* thread_results = results + 2 * (blockIdx.x * blockDim.x + threadIdx.x);
  thread_results[0] = checksum;
  thread_results[1] = evaluate_unit(selection, __uint_as_float(first + threadIdx.x));
}

}  // namespace

Plan plan_probe(const Arguments& call) {
  const auto select_function = [](NvidiaFunction function) {
    return UnitSelection{Unit::nvidia_function, LC_F32, function};
  };
  static const std::map<std::string, UnitSelection> kUnits{
      {"ex2", {Unit::ex2}},
      {"rcp", {Unit::rcp}},
      {"rsqrt", {Unit::rsqrt}},
      {"f16", {Unit::f16}},
      {"bf16", {Unit::bf16}},
      {"e4m3fn", {Unit::fp8, LC_E4M3FN}},
      {"e5m2", {Unit::fp8, LC_E5M2}},
      {"e4m3fnuz", {Unit::fp8, LC_E4M3FNUZ}},
      {"e5m2fnuz", {Unit::fp8, LC_E5M2FNUZ}},
      {"sqrt", select_function(NvidiaFunction::sqrt)},
      {"lg2", select_function(NvidiaFunction::lg2)},
      {"sin", select_function(NvidiaFunction::sin)},
      {"cos", select_function(NvidiaFunction::cos)},
      {"tanh", select_function(NvidiaFunction::tanh)},
      {"ex2_f16", select_function(NvidiaFunction::ex2_f16)},
      {"ex2_bf16", select_function(NvidiaFunction::ex2_bf16)},
      {"tanh_f16", select_function(NvidiaFunction::tanh_f16)},
      {"tanh_bf16", select_function(NvidiaFunction::tanh_bf16)}};
  const lc_tensor& results = call.get_output("results");
  return {[results, unit = kUnits.at(call.get_string("unit")), step = call.get_integer("bucket_step"),
           input_step = call.get_integer("input_step"), stream = call.get_stream()] {
    device::launch(probe, {.grid = dim3(results.shape[0]), .block = dim3(results.shape[1]), .stream = stream},
                   unit, static_cast<uint32_t>(step), static_cast<uint32_t>(input_step),
                   static_cast<uint64_t*>(results.data));
    return "probe";
  }};
}

}  // namespace lanecheck::kernels
