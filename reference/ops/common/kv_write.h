#pragma once

#include <functional>

#include "reference/ops/common/interval.h"
#include "reference/ops/common/scale_layout.h"
#include "reference/ops/parameter_table.h"

// The write of each token's K and V to its slot, for rope_cache and qk_norm_cache. See docs/forms.md.
namespace lanecheck {

struct QuantizationParameters {
  std::string scale_rounding;
  double min_scale;
  std::string tie_rounding;
};

ParameterTable<QuantizationParameters> make_quantization_parameters();

// The first three are inputs; the kernel computes the others.
enum class KvScaling { unit, per_tensor, per_head, per_token, per_block };

// The scales that a kernel computes for one cache.
struct ComputedScales {
  ScaleLayout layout{};
  float global_scale = 1;
};

struct KvWrite {
  KvLayout kv_layout{};
  SlotWrites writes;
  DType cache_type = DType::f32;
  KvScaling scaling = KvScaling::unit;
  std::vector<float> k_scales;  // one per KV head, unless they are computed
  std::vector<float> v_scales;
  ComputedScales computed_k_scales;
  ComputedScales computed_v_scales;

  // With per_block: the blocks that the call writes, and the slots before each one's first new token. Those
  // are requantised if the scale grows, so they follow `writes.slots` in the caches' footprints.
  std::vector<int64_t> written_blocks;
  std::vector<int64_t> requantized_slots;

  bool computes_scales() const { return scaling >= KvScaling::per_token; }
};

// Sets kv_layout and cache_type.
void read_kv_layout(ValidatedCall& call, std::string_view layout, DType activation, int64_t head_count,
                    int64_t head_dim, const Target& target, KvWrite& write);

// After `write.writes` is set: reads the scales, and adds the outputs. `unspecified_slots` may hold anything
// after the call.
void add_kv_outputs(ValidatedCall& call, const std::vector<int64_t>& unspecified_slots, KvWrite& write);

// Throws InvalidInputError for a parameter that has no effect on `write`.
void validate_quantization(ValidatedCall& call, const QuantizationParameters& parameters,
                           const KvWrite& write);

// A head of K or V, before it is stored.
using HeadReader = std::function<std::vector<Interval>(int64_t token, int64_t head)>;

// Fills in the bounds of one cache and its scales. Codes are bounded by the observed scales, if there are
// any.
void bound_kv_write(const ValidatedCall& call, const KvWrite& write, const QuantizationParameters& parameters,
                    CacheRole role, Narrowing activation, const HeadReader& read_head,
                    const Tensors& observed, Bounds& bounds);

}  // namespace lanecheck
