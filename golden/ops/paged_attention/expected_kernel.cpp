#include "golden/ops/paged_attention/expected_kernel.h"

#include <bit>
#include <set>

#include "golden/ops/paged_attention/batch.h"

namespace lanecheck::attention_cases {
namespace {

struct AvailableKernels {
  bool xqa;
  bool flash;
  bool portable;
};

AvailableKernels find_available_kernels(const AttentionConfig& config, const Target& target) {
  const DType cache_type = config.cache_dtype;
  const int64_t head_dim = config.head_dim;
  const bool fits_matrix_unit = target.has_mma() && config.block_size % 16 == 0 &&
                                head_dim * get_element_bytes(cache_type) % 16 == 0 &&
                                (!is_fp8(cache_type) || cache_type == DType::e4m3fn);
  const int64_t requested_limit = config.shared_memory_limit;
  const int64_t limit = requested_limit > 0 ? std::min(requested_limit, target.shared_memory_bytes)
                                            : target.shared_memory_bytes;
  const int64_t width = std::bit_ceil<uint64_t>(std::max<int64_t>(head_dim, 64));
  const std::string& disabled = config.disable;
  return {.xqa = fits_matrix_unit && disabled != "xqa" && disabled != "decoder" &&
                 128 * width * get_element_bytes(cache_type) + 2816 <= limit,
          .flash = fits_matrix_unit && disabled != "flash" &&
                   128 * width * (get_element_bytes(cache_type) + 1) + 16 <= limit,
          .portable = 6400 <= limit};
}

// ONNX Runtime's table at the change that added XQA for head size 256, under its own names.
std::string select_ort_kernel(const AttentionConfig& config, const Target& target,
                              const AvailableKernels& available) {
  const Batch batch(config);
  const DType cache_type = config.cache_dtype;
  const int64_t head_dim = config.head_dim;
  const int64_t group_size = config.q_heads / config.kv_heads;
  const int64_t block_size = config.block_size;

  const bool is_decoder_enabled = config.disable != "decoder";
  const bool flash = available.flash && (is_quantized(cache_type) || block_size % (head_dim > 128  ? 64
                                                                                   : head_dim > 64 ? 128
                                                                                                   : 256) ==
                                                                         0);
  const bool meets_xqa_conditions = config.softcap == 0 && block_size % 128 == 0;
  const bool is_native_xqa = meets_xqa_conditions && config.metadata != 0 && cache_type == DType::f16 &&
                             head_dim == 256 && group_size == 6;
  const bool is_quantized_xqa =
      meets_xqa_conditions &&
      (cache_type == DType::int8 || (is_fp8(cache_type) && target.generation >= 89)) &&
      std::set<int64_t>{64, 128, 256}.contains(head_dim) &&
      std::set<int64_t>{4, 6, 8, 16, 32}.contains(group_size);
  const bool is_single_token =
      batch.count_new_tokens() == config.batch_size && batch.get_max_new_tokens() == 1;

  if (is_decoder_enabled && (is_native_xqa || is_quantized_xqa) && is_single_token && available.xqa)
    return "xqa";
  if (is_decoder_enabled && batch.count_new_tokens() <= config.batch_size &&
      (is_quantized(cache_type) || !flash))
    return "portable";
  return flash ? "flash" : "portable";
}

std::string select_fastest_kernel(const AttentionConfig& config, const AvailableKernels& available) {
  const int64_t token_count = Batch(config).count_new_tokens();
  if (available.xqa && (token_count <= 8 * config.batch_size || !available.flash)) return "xqa";
  return available.flash ? "flash" : "portable";
}

}  // namespace

std::string predict_kernel(const AttentionConfig& config, const Target& target) {
  const AvailableKernels available = find_available_kernels(config, target);
  std::string kernel = config.kernel;
  if (kernel == "auto")
    kernel = config.policy == "ort" ? select_ort_kernel(config, target, available)
                                    : select_fastest_kernel(config, available);
  const bool can_run = kernel == "xqa"     ? available.xqa
                       : kernel == "flash" ? available.flash
                                           : available.portable;
  return can_run ? kernel : "";
}

}  // namespace lanecheck::attention_cases
