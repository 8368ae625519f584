#pragma once

#include "golden/cases/case_generator.h"

namespace lanecheck {

constexpr const char* kDefaultTarget = "sm90";

struct Case {
  const CaseGenerator* generator;
  Params config;  // every setting
  // The operator and the settings that differ from their defaults, as typed on the command line.
  // Adding a setting to an operator therefore changes no id and no seed.
  std::string id;
  // False if a file provides the inputs. The configuration then specifies only the launch.
  bool is_generated = true;
  Params provided{};  // the settings before defaults were added and the target was resolved

  uint64_t get_seed() const;
  // Identifies the golden and its digest. Targets share the inputs, but not always the matrix unit's bits.
  uint64_t get_golden_key(const Target& target) const;
  Call make_call(bool is_priming = false) const;
  const Recipe& get_recipe() const {
    return generator->get_operator().find_recipe(config.get_string("recipe"));
  }
  int64_t estimate_bytes() const { return generator->estimate_bytes(config); }

  bool has_sparse_inputs() const { return generator->has_sparse_inputs(config); }

  // Whether the glob matches the id, or the id with its defaults spelled out.
  bool matches_glob(const std::string& glob) const;
};

// Settings that are not given come from `model`, if it has them. Throws InvalidInputError or
// UnsupportedTargetError.
Case make_case(const CaseGenerator& generator, const Params& user_settings, const Target& target,
               const Params& model = {});

// "OP key=value ...", before the settings are checked.
struct CaseText {
  std::string op;
  Params settings;
};
CaseText parse_case_text(const std::string& text);

Case parse_case(const std::string& text, const Target& target, const Params& model = {});

// From words of the form key=value.
Params parse_params(const std::vector<std::string>& arguments);

}  // namespace lanecheck
