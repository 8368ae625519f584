#include "golden/cases/case.h"

#include <fnmatch.h>
#include <xxhash.h>

#include <iterator>
#include <sstream>

namespace lanecheck {
namespace {

std::string format_case_id(const CaseGenerator& generator, const Params& config, bool includes_defaults) {
  std::string text = generator.get_operator().name;
  for (const auto& [key, value] : config) {
    if (includes_defaults ||
        value != find_parameter_spec(generator.get_settings(), key).get_default(config)) {
      text += fmt::format(" {}={}", key, to_string(value));
    }
  }
  return text;
}

}  // namespace

uint64_t Case::get_seed() const { return XXH3_64bits(id.data(), id.size()); }

uint64_t Case::get_golden_key(const Target& target) const {
  const StepRule rule = get_16_bit_rule(target.get_matrix_unit());
  if (!get_recipe().uses_matrix_unit || rule == get_16_bit_rule(MatrixUnit::sm90)) return get_seed();
  const std::string text = fmt::format("{} step {} {}", id, rule.product_count, rule.fraction_bits);
  return XXH3_64bits(text.data(), text.size());
}

Call Case::make_call(bool is_priming) const {
  return generator->make_call(config, {is_priming ? ~get_seed() : get_seed(), is_priming});
}

bool Case::matches_glob(const std::string& glob) const {
  return fnmatch(glob.c_str(), id.c_str(), 0) == 0 ||
         fnmatch(glob.c_str(), format_case_id(*generator, config, true).c_str(), 0) == 0;
}

Case make_case(const CaseGenerator& generator, const Params& user_settings, const Target& target,
               const Params& model) {
  constexpr int64_t kMaxCaseBytes = int64_t{128} << 30;
  Params provided = user_settings;
  for (const ParameterSpec& spec : generator.get_settings()) {
    if (model.contains(spec.name)) provided.try_emplace(spec.name, model.at(spec.name));
  }
  Params config = apply_defaults(generator.get_settings(), provided);
  generator.resolve_config(config, target);
  const int64_t byte_count = generator.estimate_bytes(config);
  require(byte_count <= kMaxCaseBytes, "the case spans {} GiB; the limit is {}", byte_count >> 30,
          kMaxCaseBytes >> 30);
  std::string id = format_case_id(generator, config, false);
  return {&generator, std::move(config), std::move(id), /*generated=*/true, std::move(provided)};
}

CaseText parse_case_text(const std::string& text) {
  std::istringstream arguments(text);
  std::string op;
  arguments >> op;
  return {find_generator(op).get_operator().name,
          parse_params({std::istream_iterator<std::string>(arguments), {}})};
}

Case parse_case(const std::string& text, const Target& target, const Params& model) {
  const auto [op, settings] = parse_case_text(text);
  return make_case(find_generator(op), settings, target, model);
}

Params parse_params(const std::vector<std::string>& arguments) {
  Params user_settings;
  for (const std::string& argument : arguments) {
    const size_t separator = argument.find('=');
    require(separator != std::string::npos, "{:?} is not of the form key=value", argument);
    const std::string key = argument.substr(0, separator);
    require(user_settings.try_emplace(key, argument.substr(separator + 1)).second, "{} is given twice", key);
  }
  return user_settings;
}

}  // namespace lanecheck
