#include "golden/ops/paged_attention/forms.h"

#include <cmath>
#include <ranges>
#include <tuple>

#include "golden/inputs/forms.h"
#include "golden/inputs/values.h"
#include "golden/ops/paged_attention/batch.h"
#include "golden/ops/paged_attention/inputs.h"
#include "reference/ops/common/batch_axes.h"

namespace lanecheck::attention_cases {
namespace {

Tensor make_index_tensor(const AttentionConfig& config, const std::vector<int64_t>& values) {
  return Tensor::make_from_integers(config.index_type, {std::ssize(values)}, values);
}

// Keeps the first `width` of each `head_dim` channels.
Tensor narrow_heads(const Tensor& tensor, int64_t head_dim, int64_t width) {
  Shape shape = tensor.get_shape();
  shape.back() = shape.back() / head_dim * width;
  const Footprint heads = Footprint::make_full_footprint({tensor.size() / head_dim, head_dim});
  return Footprint(heads.get_row_offsets(), std::vector<Range>{{0, width}})
      .gather_elements(tensor)
      .view_with_shape(shape);
}

class FormConverter {
 public:
  FormConverter(const AttentionConfig& config, InputSeed input_seed, Call& call)
      : config_(config),
        seed_(input_seed.seed),
        batch_(config),
        sequences_((input_seed.is_priming ? batch_.make_priming_batch() : batch_).sequences),
        params_(call.params),
        inputs_(call.inputs) {}

  void convert_call() {
    convert_values();
    convert_scales();
    replace_with_fp4_caches(config_, seed_, inputs_);
    if (config_.paging == "slot_lists") convert_to_slot_lists();
    if (config_.paging == "sparse") convert_to_sparse_indices();
    if (config_.paging == "none") convert_to_unpaged();
    if (!config_.axes.empty()) convert_to_axes();
    add_biases();
    if (config_.mask != "none") add_mask();
  }

 private:
  int64_t get_value_dim() const { return config_.v_head_dim > 0 ? config_.v_head_dim : config_.head_dim; }

  void convert_values() {
    if (config_.v_head_dim == 0) return;
    params_["v_head_size"] = config_.v_head_dim;
    if (config_.latent) {
      params_["kv_cache_layout"] = "latent";
      params_.erase("v_quant_type");
      for (const char* name : {"value", "value_cache", "v_scale"}) inputs_.erase(name);
    }
    for (auto& [name, tensor] : inputs_) {
      if (name == "value" || name == "value_cache")
        tensor = narrow_heads(tensor, config_.head_dim, config_.v_head_dim);
    }
  }

  void convert_scales() {
    const int64_t block_count = inputs_.at("key_cache").get_dim(0);
    for (const auto& [prefix, quant_type, mean, head_dim] :
         {std::tuple{std::string("k"), config_.k_quant, config_.k_scale, config_.head_dim},
          {"v", config_.v_quant, config_.v_scale, get_value_dim()}}) {
      const std::string name = prefix + "_scale";
      if (!inputs_.contains(name)) continue;
      if (quant_type == "per_block")
        inputs_[name] = make_random_scales(Random(seed_, name), {block_count, config_.kv_heads},
                                           static_cast<float>(mean));
      if (quant_type == "per_token" && has_cache_shaped_scales(config_))
        add_cache_shaped_scales(config_, seed_, prefix, block_count, head_dim, static_cast<float>(mean),
                                inputs_);
    }
  }

  // Removes the page table, and returns the slots of each sequence.
  std::vector<std::vector<int64_t>> extract_slots() {
    const Tensor table = inputs_.extract("block_table").mapped();
    inputs_.erase("seq_lens");
    inputs_.erase("attention_metadata");
    std::vector<std::vector<int64_t>> slots(sequences_.size());
    for (int64_t index = 0; index < std::ssize(slots); ++index) {
      for (int64_t position = 0; position < sequences_[index].length; ++position) {
        const int64_t block = table.get_integer(index * table.get_dim(1) + position / config_.block_size);
        slots[index].push_back(block * config_.block_size + position % config_.block_size);
      }
    }
    return slots;
  }

  // (slots, Hkv, D); a latent cache of rank 3 has no axis of heads.
  void flatten_caches() {
    for (auto& [name, tensor] : inputs_) {
      if (name.ends_with("_cache") && tensor.get_rank() == 4)
        tensor = tensor.view_with_shape(
            {tensor.get_dim(0) * tensor.get_dim(1), tensor.get_dim(2), tensor.get_dim(3)});
    }
  }

  // With new rows, the lists hold only the prefixes.
  void convert_to_slot_lists() {
    std::vector<int64_t> offsets{0};
    std::vector<int64_t> indices;
    for (const auto& [sequence, slots] : std::views::zip(sequences_, extract_slots())) {
      indices.insert(indices.end(), slots.begin(),
                     slots.end() - (appends_rows(config_) ? sequence.new_token_count : 0));
      offsets.push_back(std::ssize(indices));
    }
    // A priming call has fewer keys in a tensor of the same shape.
    indices.resize(batch_.get_total_length() + 1, config_.poison ? kInvalidPage : 0);
    inputs_["kv_indptr"] = make_index_tensor(config_, offsets);
    inputs_["kv_indices"] = make_index_tensor(config_, indices);
    flatten_caches();
  }

  // Each token selects among the keys up to its own, and unused entries are -1.
  void convert_to_sparse_indices() {
    Random random(seed_, "sparse_indices");
    std::vector<int64_t> indices;
    for (const auto& [sequence, slots] : std::views::zip(sequences_, extract_slots())) {
      for (int64_t later_count = sequence.new_token_count - 1; later_count >= 0; --later_count) {
        const int64_t visible_count = sequence.length - later_count;
        for (const int64_t position :
             random.draw_sample(std::max(visible_count, config_.top_k), config_.top_k))
          indices.push_back(position < visible_count ? slots[position] : -1);
      }
    }
    inputs_.erase("cumulative_sequence_length");
    inputs_["sparse_indices"] =
        make_index_tensor(config_, indices).view_with_shape({batch_.count_new_tokens(), config_.top_k});
  }

  // With axes, each sequence is padded to the longest. Padding repeats slot 0, which holds poison.
  void convert_to_unpaged() {
    const bool is_padded = !config_.axes.empty();
    std::vector<int64_t> row_slots;
    std::vector<int64_t> offsets{0};
    std::vector<int64_t> lengths;
    for (std::vector<int64_t>& slots : extract_slots()) {
      lengths.push_back(std::ssize(slots));
      if (is_padded) slots.resize(batch_.get_max_length());
      row_slots.append_range(slots);
      offsets.push_back(std::ssize(row_slots));
    }
    if (!is_padded) {
      row_slots.resize(batch_.get_total_length());
      inputs_["cumulative_key_length"] = make_index_tensor(config_, offsets);
      std::vector<int64_t> first_tokens{0};
      for (const SequenceSize& sequence : sequences_)
        first_tokens.push_back(first_tokens.back() + sequence.new_token_count);
      inputs_["cumulative_sequence_length"] = make_index_tensor(config_, first_tokens);
    } else if (config_.lengths != "equal" || config_.launch != "once") {
      inputs_["seq_lens"] = make_index_tensor(config_, lengths);
    }
    for (const std::string name : {"key", "value"}) {
      const Tensor cache = inputs_.extract(name + "_cache").mapped();
      const CacheLayout layout{PageOrder::token_major, cache.get_dim(0), config_.block_size, config_.kv_heads,
                               cache.get_dim(3)};
      inputs_[name] = layout.make_footprint(row_slots).gather_elements(cache).view_with_shape(
          {std::ssize(row_slots), config_.kv_heads, layout.head_dim});
    }
  }

  void convert_to_axes() {
    params_["axes"] = config_.axes;
    inputs_.erase("cumulative_sequence_length");
    for (auto& [name, tensor] : inputs_) {
      if (name == "query" || name == "key" || name == "value")
        tensor = convert_to_batch_axes(tensor, config_.batch_size, config_.axes);
    }
  }

  void add_biases() {
    if (config_.alibi) {
      // The usual slopes for 8 heads, and between them for each further 8.
      std::vector<float> slopes(config_.q_heads);
      for (int head = 0; head < config_.q_heads; ++head) {
        const int repeat_index = head / 8;
        slopes[head] = std::ldexp(1 / (1 + static_cast<float>(repeat_index) / 16), -1 - head % 8);
      }
      inputs_["alibi_slopes"] = Tensor::make_from_floats(DType::f32, {config_.q_heads}, slopes);
    }
    const int64_t row_count = batch_.get_max_new_tokens();
    if (config_.bias == "dense")
      inputs_["attention_bias"] =
          make_normal_tensor(Random(seed_, "attention_bias"), config_.dtype,
                             {config_.batch_size, config_.q_heads, row_count, batch_.get_max_length()}, 2);
    if (config_.bias == "new_keys")
      inputs_["qq_bias"] =
          make_normal_tensor(Random(seed_, "qq_bias"), DType::f32, {row_count, row_count}, 2);
  }

  // Hides half of the keys, but never a query's own.
  void add_mask() {
    const std::string& form = config_.mask;
    const bool is_flat = form == "flat" || form == "packed";
    const int64_t entries_per_byte = form == "packed" ? 8 : 1;
    const int64_t row_count = batch_.get_max_new_tokens();
    const int64_t width = form == "tree" ? row_count : batch_.get_max_length();
    // As large as any batch of the case needs.
    const Tensor mask(DType::uint8,
                      is_flat ? Shape{config_.batch_size * (row_count * width / entries_per_byte + 2)}
                              : Shape{config_.batch_size, 1, row_count, width});
    Random random(seed_, "mask");
    std::vector<int64_t> offsets{0};
    for (const auto& [length, new_token_count] : sequences_) {
      const int64_t key_count = form == "tree" ? new_token_count : length;
      for (int64_t i = 0; i < new_token_count * key_count; ++i) {
        const int64_t row = i / key_count;
        const int64_t key = i % key_count;
        const int64_t entry = is_flat ? i : row * width + key;
        if (key == key_count - new_token_count + row || random.draw_below(2) == 0)
          mask.get_data<uint8_t>()[offsets.back() + entry / entries_per_byte] |=
              1 << (entry % entries_per_byte);
      }
      // A gap after each flat mask detects a kernel that does not read mask_indptr.
      offsets.push_back(offsets.back() +
                        (is_flat ? new_token_count * length / entries_per_byte + 2 : row_count * width));
    }
    inputs_[form == "tree" || form == "packed" ? form + "_mask" : "attention_mask"] = mask;
    if (is_flat) inputs_["mask_indptr"] = make_index_tensor(config_, offsets);
  }

  const AttentionConfig& config_;
  uint64_t seed_;
  Batch batch_;  // fixes the shapes, which a priming call shares
  std::vector<SequenceSize> sequences_;
  Params& params_;
  Tensors& inputs_;
};

void validate_paging_forms(const AttentionConfig& config) {
  const std::string& paging = config.paging;
  if (paging != "slot_lists" && paging != "sparse" && paging != "none") return;
  require(config.layout == "flash" && config.pool == "small" && config.unmapped == "none" &&
              config.slots == "table" && !config.qk_norm && config.rotary_dim == 0,
          "paging={} requires layout=flash, pool=small, and the defaults of unmapped, slots, qk_norm and "
          "rotary_dim",
          paging);
  const bool has_codes = is_quantized(config.cache_dtype);
  require(!appends_rows(config) || (paging == "slot_lists" && !has_codes),
          "paging={} with cache_dtype={} requires form=cached or form=seq_lens", paging,
          get_name(config.cache_dtype));
  require(paging != "none" || (!has_codes && !config.latent),
          "paging=none requires an unquantised cache_dtype and latent=0");
  require(paging != "slot_lists" || !config.latent || config.kv_heads == 1,
          "paging=slot_lists with latent=1 requires kv_heads=1");
  for (const std::string& quant_type : {config.k_quant, config.v_quant}) {
    require(quant_type == "per_tensor" ||
                (paging == "sparse" ? quant_type != "per_head"
                                    : config.block_size == 1 && quant_type == "per_token"),
            "paging={} with block_size={} does not support scales {}", paging, config.block_size, quant_type);
  }
  require(paging != "sparse" ||
              (config.window == 0 && !config.alibi && config.bias == "none" && config.mask == "none"),
          "paging=sparse has no positions, so it takes no window, alibi, bias or mask");
}

}  // namespace

ParameterTable<AttentionConfig> make_form_settings() {
  ParameterTable<AttentionConfig> settings{
      {&AttentionConfig::v_head_dim,
       ParameterSpec::make_integer("v_head_dim", 0, 0, 1024, "channels in a head of V; 0 for head_dim")},
      {&AttentionConfig::latent,
       ParameterSpec::make_flag("latent", false, "one cache, whose first v_head_dim channels are V")},
      {&AttentionConfig::top_k,
       ParameterSpec::make_integer("top_k", 64, 1, 1 << 16,
                                   "with paging=sparse, the keys that a token selects")},
      {&AttentionConfig::axes, make_axes_spec()},
      {&AttentionConfig::alibi, ParameterSpec::make_flag("alibi", false, "adds alibi_slopes")},
      {&AttentionConfig::bias,
       ParameterSpec::make_choice("bias", {"none", "dense", "new_keys"}, "adds attention_bias, or qq_bias")},
      {&AttentionConfig::mask,
       ParameterSpec::make_choice("mask", {"none", "dense", "flat", "packed", "tree"},
                                  "adds attention_mask in rank 4 or 1, packed_mask or tree_mask")}};
  settings.append_range(make_scale_form_settings());
  return settings;
}

void validate_forms(const AttentionConfig& config) {
  validate_cache_forms(config, is_quantized(config.cache_dtype) && config.k_quant == "per_token");
  require(config.cache_dtype != DType::e2m1 || !appends_rows(config),
          "cache_dtype=e2m1 requires form=cached or form=seq_lens");
  require(!config.latent || config.v_head_dim > 0, "latent=1 requires v_head_dim");
  require(config.v_head_dim == 0 ||
              (config.v_head_dim <= config.head_dim &&
               config.v_head_dim % std::max<int64_t>(config.scale_group, 2) == 0 && !is_tiled(config) &&
               config.pool == "small" && config.form != "packed" && config.v_quant != "per_channel"),
          "v_head_dim must be at most head_dim and a multiple of 2 and scale_group. It requires layout flash "
          "or hnd, "
          "pool=small, and neither form=packed nor v_quant=per_channel");
  require(config.strides != "packed" || (config.v_head_dim == 0 && config.paging != "none"),
          "strides=packed allows neither v_head_dim nor paging=none");
  require(config.axes.empty() ||
              (config.steps == "equal" && config.form != "separate" && config.form != "packed"),
          "axes requires steps=equal, and form heads, cached or seq_lens");
  validate_paging_forms(config);
}

int64_t estimate_form_bytes(const AttentionConfig& config) {
  const int64_t planes = (config.bias == "dense" ? 2 * config.q_heads : 0) + (config.mask != "none" ? 1 : 0);
  const double bytes =
      static_cast<double>(config.tokens) *
      (static_cast<double>(planes * config.batch_size) * static_cast<double>(config.context) +
       static_cast<double>((config.bias == "new_keys" ? 4 * config.tokens : 0) +
                           (config.paging == "sparse" ? 8 * config.batch_size * config.top_k : 0)));
  return static_cast<int64_t>(std::min(bytes, 0x1p60));
}

void apply_forms(const AttentionConfig& config, InputSeed input_seed, Call& call) {
  FormConverter(config, input_seed, call).convert_call();
}

}  // namespace lanecheck::attention_cases
