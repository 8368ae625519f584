#include <algorithm>

#include "kernels/qk_norm_cache/params.h"

namespace lanecheck::kernels {
namespace {

using qk_norm::kHeadDim;

// The heads of a chunk share their gains, angles and most address arithmetic, but are computed one after
// another. So chunks grow only while they leave every multiprocessor enough lanes.
uint32_t choose_max_chunk_heads(const lc_tensor& qkv, const lc_device& gpu) {
  constexpr int64_t kMinElementsPerMultiprocessor = 12288;
  constexpr int64_t kMaxChunkHeads = 4;  // Prefetching more than this is slower.
  const int64_t element_count = qkv.shape[0] * qkv.shape[1];
  return std::clamp<int64_t>(element_count / (kMinElementsPerMultiprocessor * gpu.multiprocessors), 1,
                             kMaxChunkHeads);
}

// The tensors of one part of qkv.
struct PartNames {
  const char* weight;
  const char* out;
  const char* cache;
  const char* slots;
  const char* scales;
};

constexpr PartNames kPartNames[qk_norm::kPartCount]{
    {"q_weight", "q_out", "", "", ""},
    {"k_weight", "", "key_cache", "slot_mapping", "k_scale"},
    {"", "", "value_cache", "slot_mapping", "v_scale"},
    {"index_q_weight", "index_q_out", "", "", ""},
    {"index_k_weight", "", "index_cache", "index_slot_mapping", ""},
};

qk_norm::Scales make_scales(const lc_tensor& scales, int64_t block_size) {
  auto* data = static_cast<uint32_t*>(scales.data);
  if (scales.rank == 2) return {data, block_size * scales.strides[1], scales.strides[0], scales.strides[1]};
  return {data, scales.strides[0], scales.strides[1], scales.strides[2]};
}

qk_norm::Part make_part(const Arguments& call, const PartNames& names, uint32_t first_head, uint32_t heads) {
  qk_norm::Part part;
  const lc_tensor* weight = call.find_input(names.weight);
  const lc_tensor* cache = call.find_output(names.cache);
  if (heads == 0 || (weight == nullptr && cache == nullptr)) return part;
  part.first_head = first_head;
  part.head_count = heads;
  if (weight != nullptr) part.weight = static_cast<const uint16_t*>(weight->data);

  if (cache != nullptr) {
    require_supported(cache->rank > 2, "the index cache must be (blocks, S, D)");
    const lc_tensor* part_slots = call.find_input(names.slots);
    part.slots = Indices::from_tensor(part_slots != nullptr ? *part_slots : call.get_input("slot_mapping"));
    part.cache =
        PagedCache::from_tensor(*cache, call.get_string("layout"), weight == nullptr, call.get_device());
    if (const lc_tensor* scales = call.find_output(names.scales))
      part.scales = make_scales(*scales, part.cache.block_size.get_value());
  } else {
    part.slots = Indices::from_tensor(call.get_input("positions"));
    const lc_tensor* separate_output = call.find_output(names.out);
    const lc_tensor& out = separate_output != nullptr ? *separate_output : call.get_output("qkv");
    part.out = static_cast<uint16_t*>(out.data) + (separate_output != nullptr ? 0 : first_head * kHeadDim);
    part.out_stride = out.strides[0];
  }
  return part;
}

bool are_rows_aligned(const Arguments& call) {
  bool is_aligned = true;
  for (const char* name : {"qkv", "cos_sin", "q_weight", "k_weight", "index_q_weight", "index_k_weight",
                           "q_out", "index_q_out"}) {
    const lc_tensor* tensor =
        call.find_input(name) != nullptr ? call.find_input(name) : call.find_output(name);
    if (tensor == nullptr) continue;
    require_supported(get_aligned_width(*tensor) > 0, "channels must be contiguous");
    is_aligned = is_aligned && get_aligned_width(*tensor) == 8;
  }
  return is_aligned;
}

}  // namespace

Plan plan_qk_norm_cache(const Arguments& call) {
  const lc_tensor& qkv = call.get_input("qkv");
  const lc_tensor& table = call.get_input("cos_sin");
  require_supported(call.get_input("q_weight").shape[0] == kHeadDim && call.get_string("pairing") == "neox" &&
                        table.dtype == qkv.dtype,
                    "these kernels take a head size of 128, NeoX pairs and a table of the activation type");
  require_supported(qkv.shape[0] * qkv.shape[1] <= INT32_MAX, "qkv must have under 2^31 elements");

  qk_norm::Params params{};
  const int index_heads = call.get_integer("index_heads");
  const int heads[qk_norm::kPartCount]{call.get_integer("q_heads"), call.get_integer("kv_heads"),
                                       call.get_integer("kv_heads"), index_heads, index_heads > 0 ? 1 : 0};
  const bool is_aligned = are_rows_aligned(call);
  const uint32_t max_chunk_heads = choose_max_chunk_heads(qkv, call.get_device());
  uint32_t first_head = 0;
  uint32_t chunk_count = 0;
  for (int i = 0; i < qk_norm::kPartCount; first_head += heads[i++]) {
    qk_norm::Part& part = params.part[i] = make_part(call, kPartNames[i], first_head, heads[i]);
    part.first_chunk = chunk_count;
    if (part.head_count == 0) continue;
    const uint32_t part_chunk_count = ceil_div(part.head_count, max_chunk_heads);
    part.heads_per_chunk = ceil_div(part.head_count, part_chunk_count);
    chunk_count += part_chunk_count;
  }
  params.qkv = static_cast<const uint16_t*>(qkv.data);
  params.qkv_stride = qkv.strides[0];
  params.cos_sin = static_cast<const uint16_t*>(table.data);
  params.table_stride = table.strides[0];
  params.positions = Indices::from_tensor(call.get_input("positions"));
  params.chunks_per_token = Divisor(chunk_count);
  params.token_count = qkv.shape[0];
  params.pair_count = table.shape[1] / 2;
  params.eps = static_cast<float>(call.get_number("eps"));
  params.offset_weights = call.get_integer("weight_offset") != 0;
  params.approximate_rsqrt = call.get_string("recipe") == "aiter";
  require_supported(!params.approximate_rsqrt || std::string_view(LANECHECK_BACKEND) != "hip",
                    "the bits of AMD's approximate rsqrt have no model");

  return {[params, dtype = qkv.dtype, is_aligned, stream = call.get_stream()] {
    return qk_norm::launch_group_per_head(params, dtype, is_aligned, stream);
  }};
}

}  // namespace lanecheck::kernels
