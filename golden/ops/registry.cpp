#include <fmt/ranges.h>

#include "golden/cases/case_generator.h"

namespace lanecheck {

const CaseGenerator& get_rope_cache_generator();
const CaseGenerator& get_qk_norm_cache_generator();
const CaseGenerator& get_paged_attention_generator();

namespace {

// It holds functions, so that no operator is constructed during static initialisation.
auto& get_registry() {
  static std::vector registry{&get_rope_cache_generator, &get_qk_norm_cache_generator,
                              &get_paged_attention_generator};
  return registry;
}

}  // namespace

OperatorRegistration::OperatorRegistration(const CaseGenerator& (*get_generator)()) {
  get_registry().push_back(get_generator);
}

std::vector<const CaseGenerator*> get_all_generators() {
  std::vector<const CaseGenerator*> generators;
  for (const auto get_generator : get_registry()) generators.push_back(&get_generator());
  return generators;
}

const CaseGenerator& find_generator(std::string_view op) {
  std::vector<std::string_view> names;
  for (const CaseGenerator* generator : get_all_generators()) {
    if (generator->get_operator().name == op) return *generator;
    names.emplace_back(generator->get_operator().name);
  }
  throw_invalid_input("unknown operator {:?}; the operators are {}", op, fmt::join(names, ", "));
}

}  // namespace lanecheck
