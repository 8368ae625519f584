#include "reference/ops/common/kv_write.h"

#include <cfloat>
#include <cmath>

#include "reference/error.h"
#include "reference/ops/common/value_checks.h"

namespace lanecheck {
namespace {

KvScaling infer_scaling(const std::string& name, const Tensor& scales, const CacheLayout& layout) {
  if (find_token_scale_layout(scales.get_shape(), layout)) return KvScaling::per_token;
  if (scales.size() == 1) return KvScaling::per_tensor;
  if (scales.size() == layout.head_count) return KvScaling::per_head;
  require(find_block_scale_layout(scales.get_shape(), layout).has_value(),
          "{} has shape {}; it must have one element, or one for each of {} KV heads. Scales that the kernel "
          "computes are (blocks, Hkv), {}",
          name, format_shape(scales.get_shape()), layout.head_count, kTokenScaleShapes);
  return KvScaling::per_block;
}

void require_normal_scale(const std::string& name, float scale) {
  require(std::isnormal(scale) && scale > 0, "{} holds {}; a scale must be a positive normal number", name,
          scale);
}

std::vector<float> read_provided_scales(const InputReader& reader, const std::string& name,
                                        int64_t head_count) {
  const Tensor tensor = reader.read_input(name, {DType::f32});
  std::vector<float> scales(head_count);
  for (int64_t head = 0; head < head_count; ++head)
    require_normal_scale(name, scales[head] = tensor.get_data<float>()[head % tensor.size()]);
  return scales;
}

void list_written_blocks(KvWrite& write) {
  const int64_t block_size = write.kv_layout.key.block_size;
  std::map<int64_t, int64_t> first_slots;  // by block
  for (const int64_t slot : write.writes.slots) {
    int64_t& first_slot = first_slots.try_emplace(slot / block_size, slot).first->second;
    first_slot = std::min(first_slot, slot);
  }
  for (const auto& [block, first_slot] : first_slots) {
    write.written_blocks.push_back(block);
    for (int64_t slot = block * block_size; slot < first_slot; ++slot)
      write.requantized_slots.push_back(slot);
  }
}

Footprint make_scale_footprint(const ScaleLayout& layout, int64_t head_count, std::vector<int64_t> slots) {
  for (int64_t& slot : slots) slot = layout.get_slot_offset(slot);
  std::vector<int64_t> columns;
  for (int64_t head = 0; head < head_count; ++head) {
    for (int64_t group = 0; group < layout.group_count; ++group)
      columns.push_back(head * layout.head_stride + group);
  }
  return {std::move(slots), columns};
}

ComputedScales add_scale_output(ValidatedCall& call, const std::string& prefix, const KvWrite& write,
                                const std::vector<int64_t>& unspecified_slots) {
  const std::string name = prefix + "_scale";
  const CacheLayout& cache = write.kv_layout.key;
  const Tensor scales = call.get_inputs().at(name);
  const bool is_per_block = write.scaling == KvScaling::per_block;
  const ScaleLayout layout =
      (is_per_block ? find_block_scale_layout : find_token_scale_layout)(scales.get_shape(), cache).value();
  if (layout.group_count > 1) call.add_form("group_scales");

  std::vector<int64_t> slots = is_per_block ? write.written_blocks : write.writes.slots;
  if (is_per_block) {
    InputReader(call).read_input(name, {DType::f32});
    for (int64_t& slot : slots) slot *= cache.block_size;
    const Tensor old_scales =
        make_scale_footprint(layout, cache.head_count, write.requantized_slots).gather_elements(scales);
    for (int64_t i = 0; i < old_scales.size(); ++i)
      require_normal_scale(name, old_scales.get_data<float>()[i]);
  }
  const Footprint written = make_scale_footprint(layout, cache.head_count, std::move(slots));
  call.add_output({name, is_per_block ? Output::Kind::in_place : Output::Kind::partial_overwrite,
                   scales.get_dtype(), scales.get_shape(), written},
                  written.get_shape())
      .unspecified = make_scale_footprint(layout, cache.head_count, unspecified_slots);
  return {layout, read_global_scale(call, prefix)};
}

}  // namespace

ParameterTable<QuantizationParameters> make_quantization_parameters() {
  return {{&QuantizationParameters::scale_rounding,
           ParameterSpec::make_choice("scale_rounding", {"auto", "none", "pow2_ceil", "pow2_floor"},
                                      "of computed scales; auto: pow2_ceil for E8M0, and otherwise none")},
          {&QuantizationParameters::min_scale,
           ParameterSpec::make_real("min_scale", 0, 0, FLT_MAX,
                                    "the lower limit of a computed scale, before scale_rounding")},
          {&QuantizationParameters::tie_rounding,
           ParameterSpec::make_choice("tie_rounding", {"even", "any"},
                                      "any allows either code for a value halfway between two")
               .mark_as_declaration()}};
}

void read_kv_layout(ValidatedCall& call, std::string_view layout, DType activation, int64_t head_count,
                    int64_t head_dim, const Target& target, KvWrite& write) {
  const auto [keys, values] = InputReader(call).read_kv_caches({"key_cache", "value_cache"}, activation,
                                                               head_count, head_dim, target);
  write.kv_layout = KvLayout::infer_layout(view_as_paged(keys, layout, head_count, head_dim),
                                           view_as_paged(values, layout, head_count, head_dim), layout,
                                           head_count, head_dim);
  write.cache_type = keys.get_dtype();
  if (write.cache_type == DType::int8) call.add_form("int8_cache");
}

void add_kv_outputs(ValidatedCall& call, const std::vector<int64_t>& unspecified_slots, KvWrite& write) {
  const InputReader reader(call);
  const CacheLayout& layout = write.kv_layout.key;
  write.k_scales = write.v_scales = std::vector<float>(layout.head_count, 1);
  if (!is_quantized(write.cache_type)) {
    require_unit_scales(reader, {"k_scale", "v_scale"}, "scales are for quantised caches only");
  } else if (reader.has_input("k_scale") || reader.has_input("v_scale")) {
    const KvScaling key_scaling = infer_scaling("k_scale", read_scale_tensor(call, "k"), layout);
    const KvScaling value_scaling = infer_scaling("v_scale", read_scale_tensor(call, "v"), layout);
    write.scaling = std::max(key_scaling, value_scaling);
    require(key_scaling == value_scaling || !write.computes_scales(),
            "k_scale has shape {} and v_scale {}; scales that the kernel computes must be of one kind",
            format_shape(call.get_inputs().at("k_scale").get_shape()),
            format_shape(call.get_inputs().at("v_scale").get_shape()));
  }
  if (write.scaling == KvScaling::per_block) {
    call.add_form("block_scales");
    require(unspecified_slots.empty(), "scales per block do not allow padding_slot_mode=unspecified");
    list_written_blocks(write);
  }

  std::vector<int64_t> slots = write.writes.slots;
  slots.append_range(write.requantized_slots);
  for (const auto& [name, cache] : {std::pair{"key_cache", layout}, {"value_cache", write.kv_layout.value}}) {
    Output& output = add_cache_output(call, name, cache, slots);
    output.unspecified = cache.make_footprint(unspecified_slots);
    if (!write.requantized_slots.empty()) output.kind = Output::Kind::in_place;
  }
  if (write.computes_scales()) {
    write.computed_k_scales = add_scale_output(call, "k", write, unspecified_slots);
    write.computed_v_scales = add_scale_output(call, "v", write, unspecified_slots);
  } else if (write.scaling != KvScaling::unit) {
    write.k_scales = read_provided_scales(reader, "k_scale", layout.head_count);
    write.v_scales = read_provided_scales(reader, "v_scale", layout.head_count);
  }
}

void validate_quantization(ValidatedCall& call, const QuantizationParameters& parameters,
                           const KvWrite& write) {
  const bool is_power_of_two = parameters.scale_rounding.starts_with("pow2");
  if (!write.computes_scales()) {
    InputReader(call).require_absent({"k_global_scale", "v_global_scale"}, "the call computes no scales");
    require(!is_power_of_two && parameters.min_scale == 0,
            "scale_rounding is {} and min_scale {}, but the call computes no scales",
            parameters.scale_rounding, parameters.min_scale);
    return;
  }
  for (const char* name : {"k_scale", "v_scale"}) {
    require(parameters.scale_rounding != "none" || call.find_output(name).dtype != DType::e8m0,
            "scale_rounding is none, but {} is uint8, which means E8M0", name);
  }
  if (is_power_of_two) call.add_form("scale_rounding");
  if (parameters.min_scale > 0) call.add_form("min_scale");
}

}  // namespace lanecheck
