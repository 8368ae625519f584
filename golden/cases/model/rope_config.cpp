#include "golden/cases/model/rope_config.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "reference/error.h"

namespace lanecheck::model_config {
namespace {

// A table of this many rows takes 256 MiB with rotary_dim 128.
constexpr int64_t kMaxPositions = 1 << 20;

// Parameters that are nested by layer type give those of full_attention, or else of the first type.
ConfigObject select_parameters(const ConfigObject& config, ModelSettings& model) {
  ConfigObject parameters =
      config.get_object({config.is_enabled("rope_scaling") ? "rope_scaling" : "rope_parameters"});
  std::vector<std::string> layer_types;
  for (const auto& [key, value] : parameters.get_json().items()) {
    if (value.is_object()) layer_types.push_back(key);
  }
  if (layer_types.empty()) return parameters;
  const std::string selected_type =
      std::ranges::contains(layer_types, "full_attention") ? "full_attention" : layer_types.front();
  for (const std::string& type : layer_types) {
    if (parameters.get_json().at(type) != parameters.get_json().at(selected_type))
      model.unapplied_keys.push_back(
          {parameters.format_key(type), fmt::format("the cases use {:?}", selected_type)});
  }
  return parameters.get_object({selected_type.c_str()});
}

class RopeReader {
 public:
  RopeReader(const ConfigObject& config, ModelSettings& model)
      : config_(config),
        model_(model),
        parameters_(select_parameters(config, model)),
        type_(parameters_.get_string({"rope_type", "type"}).value_or("default")) {}

  void apply_settings(int64_t head_dim) {
    model_.settings["rotary_dim"] = read_rotary_dim(head_dim);
    if (const auto is_interleaved =
            config_.get_flag({"rope_interleave", "rope_interleaved", "rotary_emb_interleaved"}))
      model_.settings["pairing"] = *is_interleaved ? "interleaved" : "neox";
    read_max_positions();

    std::optional<double> theta = read_parameter("rope_theta");
    if (!theta) theta = config_.get_number({"rope_theta", "rotary_emb_base"});
    if (theta) {
      require(*theta > 1, "rope_theta is {}; it must be greater than 1", *theta);
      model_.settings["rope_theta"] = *theta;
      read_scaling();
    }
    for (const auto& [key, value] : parameters_.get_json().items()) {
      if (applied_keys_.contains(key) || !parameters_.is_enabled(key)) continue;
      model_.unapplied_keys.push_back(
          {parameters_.format_key(key), theta ? "the tables of the cases omit it" : "rope_theta is missing"});
    }
  }

 private:
  std::optional<double> read_parameter(const char* key) {
    applied_keys_.insert(key);
    return parameters_.get_number({key});
  }

  int64_t read_rotary_dim(int64_t head_dim) {
    // This type pairs channels across the whole head, and gives some pairs a frequency of 0.
    if (type_ == "proportional") return head_dim;
    std::optional<double> factor = read_parameter("partial_rotary_factor");
    if (const auto rotary_dim = config_.get_count({"rotary_dim"})) return *rotary_dim;
    if (!factor) factor = config_.get_number({"partial_rotary_factor", "rotary_pct", "rope_pct"});
    require(factor.value_or(1) <= 1, "partial_rotary_factor is {}; it must be at most 1", factor.value_or(1));
    return static_cast<int64_t>(static_cast<double>(head_dim) * factor.value_or(1));
  }

  void read_max_positions() {
    const auto count = config_.get_count({"max_position_embeddings", "n_positions"});
    if (!count) return;
    model_.settings["max_positions"] = std::min(*count, kMaxPositions);
    if (*count > kMaxPositions) {
      model_.unapplied_keys.push_back(
          {"max_position_embeddings", fmt::format("the cases have positions below {}", kMaxPositions)});
    }
  }

  void read_scaling() {
    if (type_ == "default" || type_ == "mrope") return;
    if (type_ == "dynamic") {
      applied_keys_.insert("factor");  // It has no effect below max_position_embeddings.
      return;
    }
    if (type_ == "linear" || type_ == "proportional") {
      model_.settings.insert(
          {{"rope_type", "linear"}, {"rope_factor", read_parameter("factor").value_or(1)}});
      return;
    }
    if (type_ != "llama3" && type_ != "yarn" && type_ != "longrope") {
      model_.unapplied_keys.push_back(
          {fmt::format("rope_type {:?}", type_), "the cases have unscaled tables"});
      return;
    }

    // Phi-3 has the original length outside of the parameters, and that takes precedence.
    const char* length_key = "original_max_position_embeddings";
    applied_keys_.insert(length_key);
    const std::optional<int64_t> max_length = config_.get_count({"max_position_embeddings"});
    const int64_t length =
        config_.get_count({length_key})
            .value_or(parameters_.get_count({length_key}).value_or(max_length.value_or(0)));
    require(length > 1, "rope_type {} requires {} greater than 1", type_, length_key);
    const double factor = read_parameter("factor").value_or(static_cast<double>(max_length.value_or(length)) /
                                                            static_cast<double>(length));
    if (type_ == "longrope") {
      const double gain =
          std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(static_cast<double>(length)));
      model_.settings["rope_gain"] = read_parameter("attention_factor").value_or(gain);
      return;
    }
    model_.settings.insert({{"rope_factor", factor}, {"rope_length", length}});
    if (type_ == "yarn") return read_yarn(factor);
    model_.settings.insert({{"rope_type", "llama3"},
                            {"rope_min_turns", read_parameter("low_freq_factor").value_or(1)},
                            {"rope_max_turns", read_parameter("high_freq_factor").value_or(4)}});
  }

  void read_yarn(double factor) {
    const auto compute_gain = [&](double weight) {
      return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
    };
    const double mscale = read_parameter("mscale").value_or(0);
    const double mscale_all_dim = read_parameter("mscale_all_dim").value_or(0);
    const double gain = mscale > 0 && mscale_all_dim > 0 ? compute_gain(mscale) / compute_gain(mscale_all_dim)
                                                         : compute_gain(1);
    applied_keys_.insert("truncate");
    model_.settings.insert(
        {{"rope_type", parameters_.get_flag({"truncate"}).value_or(true) ? "yarn" : "yarn_untruncated"},
         {"rope_min_turns", read_parameter("beta_slow").value_or(1)},
         {"rope_max_turns", read_parameter("beta_fast").value_or(32)},
         {"rope_gain", read_parameter("attention_factor").value_or(gain)}});
  }

  const ConfigObject& config_;
  ModelSettings& model_;
  ConfigObject parameters_;
  std::string type_;
  std::set<std::string> applied_keys_{"rope_type", "type"};
};

}  // namespace

void apply_rope_config(const ConfigObject& config, int64_t head_dim, ModelSettings& model) {
  RopeReader(config, model).apply_settings(head_dim);
}

}  // namespace lanecheck::model_config
