#include "golden/cases/model_config.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <set>
#include <system_error>

#include "golden/cases/matrix.h"
#include "golden/cases/model/model_types.h"
#include "golden/cases/model/rope_config.h"
#include "golden/files/text_limits.h"
#include "reference/error.h"

namespace lanecheck {
namespace model_config {
namespace {

using nlohmann::json;

constexpr std::string_view kMissingKeyAdvice =
    "; add it, or write out the model class's defaults with AutoConfig's to_json_file(use_diff=False)";

// Keys that change these operators in a way that no setting expresses.
const std::vector<std::pair<const char*, std::vector<std::string>>> kUnappliedKeys{
    {"no position bias is applied; for ALiBi, give alibi=1",
     {"alibi", "use_alibi", "relative_attention_num_buckets", "rel_extent"}},
    {"paged_attention has no such mask",
     {"attention_chunk_size", "dual_chunk_attention_config", "sparse_attention_config", "index_topk_blocks",
      "keep_window_size"}},
    {"the cases have one scale for all layers and positions",
     {"attn_temperature_tuning", "scale_attn_by_inverse_layer_idx", "log_scaling_n_floor", "use_logn_attn",
      "qk_scale_factor"}},
    {"the operators have only an RMS norm", {"qk_layernorm"}},
    {"the cases have the settings of one layer type",
     {"per_layer_config", "global_head_dim", "num_global_key_value_heads", "num_attention_heads_per_layer",
      "swa_head_dim", "swa_num_attention_heads", "swa_num_key_value_heads", "rope_local_base_freq"}},
};

// The layer types that use paged_attention as it is, or use no softmax attention.
const std::set<std::string> kSupportedLayerTypes{"attention", "full_attention", "sliding_attention",
                                                 "hybrid",    "hybrid_sliding", "linear_attention",
                                                 "mamba",     "conv",           "moe",
                                                 "mlp"};

ConfigObject select_language_model(const json& root) {
  require(root.is_object(), "a model's configuration must be a JSON object");
  const json* object = &root;
  for (const char* key : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (object->contains(key) && object->at(key).is_object()) object = &object->at(key);
  }
  return add_class_defaults(ConfigObject(*object));
}

int64_t read_kv_head_count(const ConfigObject& config, int64_t head_count) {
  // Falcon's first models keep a num_kv_heads that they do not use.
  if (config.get_flag({"multi_query"}).value_or(false) &&
      !config.get_flag({"new_decoder_architecture"}).value_or(false))
    return 1;
  return config.get_count({"num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"})
      .value_or(config.get_object({"attn_config"}).get_count({"kv_n_heads"}).value_or(head_count));
}

int64_t read_head_dim(const ConfigObject& config, int64_t head_count) {
  if (const auto head_dim = config.get_count({"head_dim", "attention_head_dim", "kv_channels", "d_kv"}))
    return *head_dim;
  // Their heads are not hidden_size / heads, and Gemma 3 12B's file leaves the size out.
  require(!config.get_string({"model_type"}).value_or("").starts_with("gemma"), "head_dim is missing{}",
          kMissingKeyAdvice);
  const int64_t hidden_size = config.get_count({"hidden_size", "n_embd", "d_model"}).value_or(0);
  require(hidden_size > 0, "head_dim is missing, and so is hidden_size{}", kMissingKeyAdvice);
  require(hidden_size % head_count == 0,
          "head_dim is missing, and hidden_size, {}, is no multiple of {} heads", hidden_size, head_count);
  return hidden_size / head_count;
}

// The kernels are 16-bit, as is the serving of a model whose weights are f32.
std::string read_dtype(const ConfigObject& config, const ConfigObject& root) {
  for (const ConfigObject* object : {&config, &root}) {
    const char* key = object->find_key({"dtype", "torch_dtype"});
    if (key == nullptr) continue;
    const json& value = object->get_json().at(key);
    const std::string type = value.is_string() ? normalize_type_name(value.get<std::string>()) : "";
    require(type == "f16" || type == "bf16" || type == "f32" || type == "auto",
            "{} is {}; it must be bfloat16, float16 or float32", key, value.dump());
    return type == "f16" ? "f16" : "bf16";
  }
  return "bf16";
}

void apply_logit_config(const ConfigObject& config, Params& settings) {
  if (const auto cap = config.get_number({"attn_logit_softcapping"})) settings["softcap"] = *cap;
  if (const auto scale = config.get_number({"attention_multiplier"})) settings["scale"] = *scale;
  if (const auto scalar = config.get_number({"query_pre_attn_scalar"}))
    settings["scale"] = 1 / std::sqrt(*scalar);
  if (!config.get_flag({"scale_attn_weights"}).value_or(true)) settings["scale"] = 1.0;
}

std::set<std::string> read_layer_types(const ConfigObject& config) {
  if (!config.is_enabled("layer_types")) return {};
  const json& types = config.get_json().at("layer_types");
  require(types.is_array() && std::ranges::all_of(types, &json::is_string),
          "layer_types must be a list of strings");
  return types.get<std::set<std::string>>();
}

void apply_mask_config(const ConfigObject& config, ModelSettings& model) {
  const std::set<std::string> layer_types = read_layer_types(config);
  for (const std::string& type : layer_types) {
    if (!kSupportedLayerTypes.contains(type))
      model.unapplied_keys.push_back(
          {fmt::format("layer_types {:?}", type), "paged_attention has no such mask"});
  }

  // Gemma 4 has the strings "all" and "vision" in place of a flag.
  const json bidirectional = config.get_json().value("use_bidirectional_attention", json());
  const bool is_causal = config.get_flag({"is_causal"}).value_or(true) && bidirectional != json(true) &&
                         bidirectional != json("all");
  if (!is_causal) model.settings["causal"] = 0;
  if (bidirectional == json("vision"))
    model.unapplied_keys.push_back({"use_bidirectional_attention", "the cases have only text tokens"});

  const KeyAliases window_keys{"sliding_window", "sliding_window_size"};
  const bool has_sliding_layers =
      layer_types.empty() ||
      std::ranges::any_of(layer_types, [](const auto& type) { return type.contains("sliding"); });
  if (config.get_number(window_keys).value_or(0) == 0 ||
      !config.get_flag({"use_sliding_window"}).value_or(true) || !has_sliding_layers)
    return;
  if (!is_causal) {
    model.unapplied_keys.push_back(
        {"sliding_window", "the window of paged_attention masks only earlier tokens"});
    return;
  }
  const int64_t window = config.get_count(window_keys).value_or(0);
  model.settings["window"] = window;
  model.settings["context"] = window + 200;  // so that the window hides more than a page
}

ModelSettings read_settings(const json& root) {
  const ConfigObject config = select_language_model(root);
  require(config.find_key({"kv_lora_rank"}) == nullptr,
          "the model has latent attention (kv_lora_rank), which needs the settings latent=1 and v_head_dim "
          "in place of --model");
  const int64_t head_count =
      config.get_count({"num_attention_heads", "n_head", "num_heads", "n_heads"}).value_or(0);
  require(head_count > 0, "num_attention_heads is missing{}", kMissingKeyAdvice);
  const int64_t head_dim = read_head_dim(config, head_count);
  ModelSettings model{{{"q_heads", head_count},
                       {"kv_heads", read_kv_head_count(config, head_count)},
                       {"head_dim", head_dim},
                       {"index_heads", 0},
                       {"dtype", read_dtype(config, ConfigObject(root))}},
                      {}};
  apply_model_type(config, model);
  if (const auto eps = config.get_number({"rms_norm_eps", "norm_eps"})) model.settings["eps"] = *eps;
  apply_logit_config(config, model.settings);
  apply_mask_config(config, model);
  apply_rope_config(config, head_dim, model);

  if (config.get_count({"v_head_dim"}).value_or(head_dim) != head_dim)
    model.unapplied_keys.push_back({"v_head_dim", "the operators have one head size for K and V"});
  for (const auto& [reason, keys] : kUnappliedKeys) {
    for (const std::string& key : keys) {
      if (config.is_enabled(key)) model.unapplied_keys.push_back({key, reason});
    }
  }
  return model;
}

// A pipe or a device has no size, so the limit applies to the bytes that are read.
std::string read_limited_text(const std::filesystem::path& file) {
  constexpr auto kMaxBytes = static_cast<std::streamsize>(kMaxSettingsMiB << 20);
  std::ifstream stream(file, std::ios::binary);
  const int open_error = stream.is_open() ? 0 : errno;
  require(open_error != ENOENT, "no such file; a model is its config.json, or the directory that holds it");
  require(stream.is_open(), "cannot open the file: {}", std::generic_category().message(open_error));
  std::string text;
  text.resize_and_overwrite(kMaxBytes + 1, [&](char* data, size_t /*capacity*/) {
    return stream.read(data, kMaxBytes + 1).gcount();
  });
  require(std::ssize(text) <= kMaxBytes, "the file is over the limit of {} MiB", kMaxSettingsMiB);
  return text;
}

}  // namespace
}  // namespace model_config

Params read_model_config(const std::filesystem::path& path, std::vector<std::string>* omissions) {
  using nlohmann::json;
  const std::filesystem::path file = std::filesystem::is_directory(path) ? path / "config.json" : path;
  try {
    std::string text = model_config::read_limited_text(file);
    // Python writes these, as in hybrid models' time_step_limit. No key that is read as a number takes a
    // list.
    for (const char* literal : {"-Infinity", "Infinity", "NaN"}) boost::replace_all(text, literal, "[]");
    const json root = json::parse(text, nullptr, true, /*ignore_comments=*/true);
    require_json_depth_limit(root);
    const model_config::ModelSettings model = model_config::read_settings(root);
    for (const auto& [key, reason] : model.unapplied_keys)
      report_omission(fmt::format("the model's {} is not applied: {}", key, reason), omissions);
    return model.settings;
  } catch (const json::parse_error& error) {
    const std::string_view message = error.what();
    throw_invalid_input("{}: not JSON in UTF-8: {}", file.string(), message.substr(message.find("] ") + 2));
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", file.string(), error.what());
  } catch (const json::out_of_range& error) {
    throw_invalid_input("{}: {}", file.string(), error.what());
  }
}

}  // namespace lanecheck
