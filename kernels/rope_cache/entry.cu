#include <algorithm>

#include "kernels/rope_cache/params.h"
#include "kernels/rope_cache/wave_width.h"

namespace lanecheck::kernels {
namespace {

Heads make_heads(const lc_tensor& tensor) {
  return {static_cast<uint16_t*>(tensor.data), tensor.strides[0], tensor.strides[1]};
}

rope::Part make_part(const Arguments& call, const lc_tensor* in, const lc_tensor* out, const lc_tensor* cache,
                     const lc_tensor* scale) {
  rope::Part part;
  if (in == nullptr) return part;
  part.head_count = in->shape[1];
  part.in = make_heads(*in);
  if (out != nullptr) part.out = make_heads(*out);
  if (cache != nullptr)
    part.cache =
        PagedCache::from_tensor(*cache, call.get_string("layout"), out == nullptr, call.get_device());
  if (scale != nullptr) part.scale = static_cast<const float*>(scale->data);
  return part;
}

AngleTables make_angle_tables(const lc_tensor& cos, const lc_tensor& sin) {
  require_supported(std::max({cos.shape[0], cos.strides[0], sin.strides[0]}) <= INT32_MAX,
                    "the tables' rows and strides must be under 2^31");
  return {cos.data, sin.data, static_cast<int32_t>(cos.strides[0]), static_cast<int32_t>(sin.strides[0]),
          cos.dtype == LC_F32};
}

rope::Params make_params(const Arguments& call) {
  const lc_tensor& q = call.get_input("q");
  const lc_tensor* slots = call.find_input("slot_mapping");
  return {.part = {make_part(call, &q, &call.get_output("q_out"), nullptr, nullptr),
                   make_part(call, &call.get_input("k"), &call.get_output("k_out"),
                             call.find_output("key_cache"), call.find_input("k_scale")),
                   make_part(call, call.find_input("v"), nullptr, call.find_output("value_cache"),
                             call.find_input("v_scale"))},
          .tables = make_angle_tables(call.get_input("cos"), call.get_input("sin")),
          .positions = Indices::from_tensor(call.get_input("positions")),
          .slots = Indices::from_tensor(slots != nullptr ? *slots : call.get_input("positions")),
          .token_count = static_cast<uint32_t>(q.shape[0]),
          .head_dim = static_cast<uint32_t>(q.shape[2]),
          .pair_count = static_cast<uint32_t>(call.get_integer("rotary_dim") / 2),
          .interleaved = call.get_string("pairing") == "interleaved",
          .table_per_channel = call.get_input("cos").shape[1] == call.get_integer("rotary_dim"),
          .each_op = call.get_string("recipe") == "each_op"};
}

// Rejects the forms of other frameworks, which these kernels do not implement.
void require_supported_forms(const Arguments& call) {
  const auto require_each = [&](std::initializer_list<const char*> names, auto predicate,
                                const char* message) {
    for (const char* name : names) {
      if (const lc_tensor* tensor = call.find_input(name))
        require_supported(predicate(*tensor), std::string(name) + message);
    }
  };
  const int64_t token_count = call.get_input("q").shape[0];
  require_each(
      {"q", "k", "v"}, [](const lc_tensor& x) { return x.rank == 3 && x.dtype != LC_F32; },
      " must be 16-bit (tokens, heads, D)");
  require_each(
      {"key_cache", "value_cache"}, [](const lc_tensor& x) { return x.rank > 3; },
      " must be paged (rank 4 or 5)");
  require_each(
      {"k_scale", "v_scale"},
      [](const lc_tensor& x) { return std::count(x.shape, x.shape + x.rank, 1) == x.rank; },
      " must have one element");
  require_each(
      {"slot_mapping"}, [&](const lc_tensor& x) { return x.shape[0] == token_count; },
      " must have a slot for every token");
  require_supported(call.get_integer("padding_slot") < 0, "these kernels take no padding_slot");
}

int get_common_aligned_width(const Arguments& call) {
  int width =
      std::min(get_aligned_width(call.get_output("q_out")), get_aligned_width(call.get_output("k_out")));
  for (const char* name : {"q", "k", "v", "cos", "sin"}) {
    if (const lc_tensor* tensor = call.find_input(name)) width = std::min(width, get_aligned_width(*tensor));
  }
  require_supported(width > 0, "channels must be contiguous");
  return width;
}

}  // namespace

Plan plan_rope_cache(const Arguments& call) {
  require_supported_forms(call);
  const rope::Params params = make_params(call);
  const lc_dtype dtype = call.get_input("q").dtype;
  const int64_t head_count = params.part[rope::kQ].head_count + 2 * params.part[rope::kK].head_count;
  require_supported(call.get_input("q").shape[0] * head_count * params.head_dim <= INT32_MAX,
                    "q, k and v must have under 2^31 elements together");
  const int max_width = get_common_aligned_width(call);
  void* stream = call.get_stream();

  if (call.get_string("kernel") == "wave_per_head") {
    const int wave_size = call.get_device().wave_size;
    const int width = rope::get_wave_per_head_width(params.head_dim, 2 * params.pair_count, wave_size);
    require_supported(width > 0, "wave_per_head has no width that fits this head into a wave");
    require_supported(width <= max_width, "wave_per_head needs rows aligned to its width");
    return {[=] { return rope::launch_wave_per_head(params, dtype, width, wave_size, stream); }};
  }
  int width = max_width;
  while (params.pair_count % width != 0 || params.head_dim % width != 0) width /= 2;
  const int multiprocessor_count = call.get_device().multiprocessors;
  return {[=] { return rope::launch_pair_per_lane(params, dtype, width, multiprocessor_count, stream); }};
}

}  // namespace lanecheck::kernels
