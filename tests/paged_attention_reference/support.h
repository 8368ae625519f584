#pragma once

#include <functional>

#include "harness/verdict/result.h"
#include "reference/ops/paged_attention/spec.h"

namespace lanecheck::test {

// A call in ONNX Runtime's form, with unit-normal data, shuffled pages and NaN in the slots not in use.
struct AttentionCallBuilder {
  DType type = DType::f16;
  int64_t q_heads = 4;
  int64_t kv_heads = 2;
  int64_t head_dim = 32;
  int64_t block_size = 16;
  std::vector<int64_t> past_lengths{37, 5};
  std::vector<int64_t> new_token_counts{1, 3};
  bool appends_rows = false;
  uint64_t seed = 1;

  Call build_call() const;
};

Tensor make_integers(const std::vector<int64_t>& values);
Tensor make_floats(DType type, const Shape& shape, const std::vector<float>& values);
Tensor make_random_normal(uint64_t seed, DType type, const Shape& shape, float deviation = 1, float mean = 0);
void set_element(const Tensor& tensor, int64_t index, double value);
// A new tensor of function(flat index, value). Quantised types saturate.
Tensor map_elements(const Tensor& tensor, DType type, const std::function<double(int64_t, double)>& function);

// Turns the caches into codes of `type`, with one scale each or one per channel.
void quantize_caches(Call& call, DType type, bool is_per_channel);
void add_prologue(Call& call, int64_t pair_count);

PagedAttention validate_attention(const Call& call);
// The flat index of a position's first channel in the caches.
int64_t get_cache_index(const Call& call, int64_t sequence, int64_t position, int64_t kv_head = 0);

std::vector<double> compute_exact_values(const Call& call, const std::string& output = "output");
void check_close(const std::vector<double>& a, const std::vector<double>& b);
Tensors run_recipe(const Call& call, const std::string& recipe);

// Judged by the bound alone.
Result compute_bound_verdict(const Call& call, const Tensors& written);
bool is_bounded(const Call& call, const Tensors& written);

}  // namespace lanecheck::test
