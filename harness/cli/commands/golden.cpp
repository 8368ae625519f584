#include <omp.h>

#include "golden/files/digest.h"
#include "harness/cli/commands/json_output.h"
#include "harness/report/progress.h"
#include "harness/run/schedule.h"
#include "harness/text_format.h"

namespace lanecheck {

ExitStatus run_golden_command(const GoldenOptions& options) {
  const Target& target = select_target(options.target);
  const std::vector<Case> cases = select_cases(options.installation, options.cases, target);
  const GoldenStore store = open_golden_store(options.output_directory);
  DigestStore committed_digests(options.installation.get_digest_directory());

  std::vector<std::string> digests(cases.size());
  {
    Progress progress("golden", cases.size());
    for_each_case(cases, omp_get_max_threads(), [&](size_t index, int /*thread*/) {
      digests[index] = options.record_digests ? store.load_golden(cases[index], target).digest
                                              : store.write_golden(cases[index], target);
      progress.advance_step();
    });
  }

  nlohmann::json entries = nlohmann::json::array();
  size_t mismatch_count = 0;
  for (size_t index = 0; index < cases.size(); ++index) {
    const Case& test_case = cases[index];
    const std::string& digest = digests[index];
    const std::string& op = test_case.generator->get_operator().name;
    if (options.record_digests) committed_digests.add_digest(op, test_case.get_golden_key(target), digest);
    const std::optional<std::string> committed =
        committed_digests.find_digest(op, test_case.get_golden_key(target));
    nlohmann::json& entry = entries.emplace_back(convert_to_json(test_case));
    entry["file"] = store.get_path(test_case, target).string();
    entry["digest"] = digest;
    entry["matches_committed"] = committed == digest;
    if ((options.check_digests || options.record_digests) && committed != digest) {
      ++mismatch_count;
      fmt::print("{}: digest {}, but {} is committed\n", test_case.id, digest, committed.value_or("none"));
    }
  }
  if (options.record_digests) committed_digests.save_digests();

  const std::filesystem::path first_path = store.get_path(cases.front(), target);
  if (cases.size() == 1)
    fmt::print("wrote {}\n", escape_control_characters(first_path.string()));
  else
    fmt::print("wrote {} goldens to {}\n", cases.size(),
               escape_control_characters(first_path.parent_path().string()));
  if (options.check_digests)
    fmt::print("{} of {} match their committed digests\n", cases.size() - mismatch_count, cases.size());
  write_json_report(options, {{"target", target.name}, {"cases", entries}});
  return mismatch_count == 0 ? kPassed : kFailed;
}

}  // namespace lanecheck
