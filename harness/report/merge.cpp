#include "harness/report/merge.h"

#include <map>
#include <set>

#include "harness/report/json.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

ShardId get_shard(const RunReport& report) { return report.shard.value_or(ShardId()); }

// Null if the reports are of the same run.
const char* find_differing_property(const RunReport& first, const RunReport& second) {
  if (first.backend != second.backend) return "backend";
  if (first.target != second.target) return "target";
  if (first.build_digest != second.build_digest) return "build";
  if (first.selection != second.selection) return "selection";
  return get_shard(first).count != get_shard(second).count ? "the number of shards" : nullptr;
}

}  // namespace

RunReport merge_reports(const std::vector<std::string>& files) {
  RunReport merged;
  std::map<int, std::string> file_by_shard;
  std::set<std::string> case_ids;
  std::set<std::string> unchecked_rules;
  for (const std::string& file : files) {
    RunReport report = read_run_report(file);
    std::vector<CaseReport> cases = std::exchange(report.cases, {});
    if (file_by_shard.empty()) merged = report;
    if (const char* property = find_differing_property(merged, report))
      throw_invalid_input("{} and {} are of different runs: they differ in {}", files.front(), file,
                          property);

    const ShardId shard = get_shard(report);
    const auto [entry, is_new] = file_by_shard.emplace(shard.index, file);
    // Each report from `check` is complete, and its case id is the name of the checked file.
    require(is_new || report.backend == "file", "shard {}/{} is duplicated, in {} and {}", shard.index,
            shard.count, entry->second, file);
    if (report.unchecked_rules) unchecked_rules.merge(*report.unchecked_rules);
    for (CaseReport& case_report : cases) {
      require(case_ids.insert(case_report.result.id).second, "{}: the case {:?} is duplicated", file,
              case_report.result.id);
      merged.cases.push_back(std::move(case_report));
    }
  }
  const int shard_count = get_shard(merged).count;
  for (int index = 1; index <= shard_count; ++index)
    require(file_by_shard.contains(index), "shard {}/{} is missing", index, shard_count);
  if (merged.selection) {
    require(merged.cases.size() == merged.selection->case_count,
            "the reports contain {} cases, but the run had {}", merged.cases.size(),
            merged.selection->case_count);
  }
  merged.shard = ShardId();
  merged.unchecked_rules = std::move(unchecked_rules);
  return merged;
}

}  // namespace lanecheck
