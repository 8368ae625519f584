#include "harness/diagnosis/diagnoser.h"

namespace lanecheck::diagnosis {

OperatorDiagnoser make_rope_cache_diagnoser();
OperatorDiagnoser make_qk_norm_cache_diagnoser();
OperatorDiagnoser make_paged_attention_diagnoser();

const OperatorDiagnoser& get_diagnoser(const std::string& op) {
  static const OperatorDiagnoser default_diagnoser;
  static const std::map<std::string, OperatorDiagnoser> diagnosers{
      {"rope_cache", make_rope_cache_diagnoser()},
      {"qk_norm_cache", make_qk_norm_cache_diagnoser()},
      {"paged_attention", make_paged_attention_diagnoser()}};
  const auto entry = diagnosers.find(op);
  return entry == diagnosers.end() ? default_diagnoser : entry->second;
}

}  // namespace lanecheck::diagnosis
