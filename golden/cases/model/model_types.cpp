#include "golden/cases/model/model_types.h"

#include <fmt/format.h>

#include <algorithm>

namespace lanecheck::model_config {
namespace {

// A property that several model types share, as of Transformers 5.23.
struct Trait {
  std::vector<std::string_view> model_types;
  Params settings{};
  std::string_view class_defaults = "{}";  // JSON with keys of config.json
  std::string_view unapplied_reason{};
};

const std::vector<Trait> kTraits{
    {.model_types = {"codegen", "cohere", "cohere2", "cohere2_moe", "ernie4_5", "ernie4_5_moe", "glm", "glm4",
                     "glm4v", "gptj", "helium", "llama4"},
     .settings = {{"pairing", "interleaved"}}},
    {.model_types = {"afmoe", "apertus", "dots1", "exaone4", "exaone_moe", "gemma3n", "gemma4", "laguna",
                     "lfm2", "lfm2_moe", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"},
     .settings = {{"qk_norm", 1}, {"weight_offset", 0}}},
    {.model_types = {"gemma3", "minimax_m3_vl", "qwen3_5", "qwen3_5_moe", "qwen3_next", "step3p5"},
     .settings = {{"qk_norm", 1}, {"weight_offset", 1}}},
    {.model_types = {"flint", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash"},
     .settings = {{"sinks", 1}}},
    {.model_types = {"gemma3n", "gemma4", "gemma4_unified"}, .settings = {{"scale", 1.0}}},

    {.model_types = {"gemma2", "gemma3"},
     .class_defaults = R"({"query_pre_attn_scalar": 256, "sliding_window": 4096})"},
    {.model_types = {"gemma2"}, .class_defaults = R"({"attn_logit_softcapping": 50})"},
    {.model_types = {"gemma3"}, .class_defaults = R"({"rope_theta": 1e6})"},
    {.model_types = {"qwen2", "qwen3", "qwen3_moe"}, .class_defaults = R"({"use_sliding_window": false})"},
    {.model_types = {"bamba", "glm", "glm4", "glm4_moe", "glm4v_moe", "nemotron", "persimmon", "phi",
                     "recurrent_gemma"},
     .class_defaults = R"({"partial_rotary_factor": 0.5})"},
    {.model_types = {"qwen3_5", "qwen3_5_moe", "qwen3_next", "stablelm"},
     .class_defaults = R"({"partial_rotary_factor": 0.25})"},
    {.model_types = {"gpt_neox"}, .class_defaults = R"({"rotary_pct": 0.25})"},

    {.model_types = {"flex_olmo", "minimax_m2", "olmo2", "olmo3", "olmoe"},
     .unapplied_reason = "its QK-norm spans all heads, and the operators normalise each head"},
    {.model_types = {"bloom", "mpt"}, .unapplied_reason = "its ALiBi bias is not applied; give alibi=1"},
};

// The language model of a multimodal type has the suffix _text.
std::string get_model_type(const ConfigObject& config) {
  constexpr std::string_view kSuffix = "_text";
  std::string type = config.get_string({"model_type"}).value_or("");
  if (type.ends_with(kSuffix)) type.resize(type.size() - kSuffix.size());
  return type;
}

}  // namespace

ConfigObject add_class_defaults(const ConfigObject& config) {
  const std::string type = get_model_type(config);
  nlohmann::json object = nlohmann::json::object();
  for (const Trait& trait : kTraits) {
    if (std::ranges::contains(trait.model_types, type))
      object.update(nlohmann::json::parse(trait.class_defaults));
  }
  object.update(config.get_json());
  return ConfigObject(std::move(object));
}

void apply_model_type(const ConfigObject& config, ModelSettings& model) {
  const std::string type = get_model_type(config);
  for (const Trait& trait : kTraits) {
    if (!std::ranges::contains(trait.model_types, type)) continue;
    model.settings.insert(trait.settings.begin(), trait.settings.end());
    if (!trait.unapplied_reason.empty())
      model.unapplied_keys.push_back(
          {fmt::format("model_type {}", type), std::string(trait.unapplied_reason)});
  }
  if (config.is_enabled("use_qk_norm")) {
    if (type == "glm4_moe") {
      model.settings.insert({{"qk_norm", 1}, {"weight_offset", 0}});
    } else {
      model.unapplied_keys.push_back(
          {"use_qk_norm", "the cases have only an RMS norm of each head, before the rotation"});
    }
  }
  if (type == "minimax_m3_vl") {
    const auto legacy_count =
        config.get_object({"sparse_attention_config"}).get_count({"sparse_num_index_heads"});
    model.settings["index_heads"] = legacy_count.value_or(config.get_count({"index_n_heads"}).value_or(4));
  }
}

}  // namespace lanecheck::model_config
