#include "harness/run/selection.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "golden/cases/matrix.h"
#include "golden/cases/model_config.h"
#include "golden/cases/shard.h"
#include "golden/files/digest.h"

namespace lanecheck {
namespace {

std::string get_matrix_name(const CaseSelection& selection) {
  return !selection.matrix.empty() ? selection.matrix : selection.model.empty() ? "smoke" : "model";
}

bool is_single_case(const CaseSelection& selection) {
  return !selection.arguments.empty() && selection.matrix.empty();
}

std::filesystem::path find_matrix_file(const Installation& installation, const std::string& name) {
  const bool is_builtin = !name.contains('/') && std::filesystem::exists(installation.get_matrix_path(name));
  return is_builtin ? installation.get_matrix_path(name) : std::filesystem::path(name);
}

void apply_globs(const CaseSelection& selection, const Target& target, std::vector<Case>& cases) {
  for (const std::vector<std::string>* globs : {&selection.globs, &selection.excluded_globs}) {
    for (const std::string& glob : *globs) {
      require(std::ranges::any_of(cases, [&](const Case& test_case) { return test_case.matches_glob(glob); }),
              "the selection has no case for {} that matches {:?}; `lanecheck list` shows a matrix's cases",
              target.name, glob);
    }
  }
  std::erase_if(cases, [&](const Case& test_case) {
    const auto matches_case = [&](const std::string& glob) { return test_case.matches_glob(glob); };
    return (!selection.globs.empty() && std::ranges::none_of(selection.globs, matches_case)) ||
           std::ranges::any_of(selection.excluded_globs, matches_case);
  });
}

std::vector<Case> select_unsharded_cases(const Installation& installation, const CaseSelection& selection,
                                         const Target& target, std::vector<std::string>* exclusion_notes) {
  const Params model =
      selection.model.empty() ? Params() : read_model_config(selection.model, exclusion_notes);
  require(selection.arguments.empty() || selection.op.empty(),
          "give either OP key=value ... or --op, not both");
  const std::string case_text = fmt::format("{}", fmt::join(selection.arguments, " "));
  std::vector<Case> cases;
  if (is_single_case(selection)) {
    cases.push_back(parse_case(case_text, target, model));
  } else {
    const auto [op, overrides] =
        selection.arguments.empty() ? CaseText{selection.op, {}} : parse_case_text(case_text);
    if (!op.empty()) find_generator(op);  // Throws for an unknown operator.
    cases = expand_matrix(find_matrix_file(installation, get_matrix_name(selection)), target, op, model,
                          exclusion_notes, overrides);
  }
  apply_globs(selection, target, cases);
  require(!cases.empty(), "the selection has no case for {}; `lanecheck list` shows a matrix's cases",
          target.name);
  return cases;
}

std::string compute_id_digest(const std::vector<Case>& cases) {
  std::string ids;
  for (const Case& test_case : cases) ids += test_case.id + "\n";
  return compute_text_digest(ids);
}

}  // namespace

std::vector<Case> select_cases(const Installation& installation, const CaseSelection& selection,
                               const Target& target, std::vector<std::string>* exclusion_notes) {
  const std::vector<Case> cases = select_unsharded_cases(installation, selection, target, exclusion_notes);
  return Shard::parse_text(selection.shard).select_cases(cases);
}

SelectedShard select_shard(const Installation& installation, const CaseSelection& selection,
                           const Target& target, bool is_emulated) {
  SelectionSummary summary;
  std::vector<Case> all_cases =
      select_unsharded_cases(installation, selection, target, &summary.exclusion_notes);
  // Sharding comes first, so that a shard is the same for every backend and command.
  const Shard shard = Shard::parse_text(selection.shard);
  std::vector<Case> shard_cases = shard.select_cases(all_cases);

  const auto is_gpu_only = [&](const Case& test_case) {
    return is_emulated && !is_single_case(selection) && test_case.generator->needs_gpu(test_case.config);
  };
  std::erase_if(shard_cases, is_gpu_only);
  summary.gpu_only_count = std::erase_if(all_cases, is_gpu_only);
  require(!all_cases.empty(), "the selection has only cases that are left to a GPU; name one to emulate it");
  summary.digest = compute_id_digest(all_cases);
  summary.case_count = all_cases.size();
  return {std::move(shard_cases), {shard.index, shard.count}, std::move(summary)};
}

bool has_committed_digests(const CaseSelection& selection, const Target& target) {
  const std::string matrix = get_matrix_name(selection);
  return selection.arguments.empty() && selection.model.empty() && (matrix == "smoke" || matrix == "full") &&
         std::ranges::contains(get_all_targets(), target.name, &Target::name);
}

const Target& select_target(const std::string& name) {
  return find_target(name.empty() ? kDefaultTarget : name);
}

std::filesystem::path get_cache_directory() {
  for (const auto& [variable, subdirectory] :
       {std::pair{"XDG_CACHE_HOME", "lanecheck"}, {"HOME", ".cache/lanecheck"}}) {
    const char* directory = std::getenv(variable);
    if (directory != nullptr && *directory != '\0') return std::filesystem::path(directory) / subdirectory;
  }
  throw EnvironmentError("there is no cache directory for goldens and journals; set HOME or XDG_CACHE_HOME");
}

GoldenStore open_golden_store(const std::string& directory) {
  return GoldenStore(directory.empty() ? get_cache_directory() : std::filesystem::path(directory));
}

}  // namespace lanecheck
