// Converts between the emulator's structs and the JSON of lc_runtime.
#include <nlohmann/json.hpp>
#include <ranges>

#include "reference/emulator/emulator.h"
#include "reference/emulator/trace/lane_log.h"
#include "reference/emulator/trace/slice.h"

namespace lanecheck::emulator {
namespace {

using nlohmann::json;

constexpr size_t kMaxListedFindings = 32;

json serialize_index(Index3 index) { return {index.x, index.y, index.z}; }

// As [begin, end) pairs.
template <class SortedRange>
json serialize_ranges(const SortedRange& numbers) {
  json ranges = json::array();
  for (const int64_t number : numbers) {
    if (ranges.empty() || ranges.back()[1] != number) ranges.push_back({number, number});
    ranges.back()[1] = number + 1;
  }
  return ranges;
}

json serialize_elements(const ElementSet& elements) {
  json tensors = json::object();
  for (const auto& [name, indices] : elements) tensors[name] = serialize_ranges(indices);
  return tensors;
}

ElementSet parse_elements(const json& tensors) {
  ElementSet elements;
  for (const auto& [name, ranges] : tensors.items()) {
    std::set<int64_t>& indices = elements[name];
    for (const json& range : ranges)
      indices.insert_range(std::views::iota(range.at(0).get<int64_t>(), range.at(1).get<int64_t>()));
  }
  return elements;
}

SliceQuery parse_slice_query(const std::string& text) {
  const json query = json::parse(text);
  return {parse_elements(query.at("element")),
          query.contains("inputs") ? std::optional(parse_elements(query.at("inputs"))) : std::nullopt};
}

json serialize_findings(const std::vector<ReportedFinding>& findings) {
  json listed = json::array();
  int64_t unlisted_count = 0;
  for (const ReportedFinding& finding : findings) {
    if (listed.size() == kMaxListedFindings) {
      unlisted_count += finding.count;
      continue;
    }
    listed.push_back({{"kind", get_kind_name(finding.kind)},
                      {"text", finding.text},
                      {"kernel", finding.kernel.format_brief()},
                      {"source", finding.source.format_brief()},
                      {"block", serialize_index(finding.block)},
                      {"lane", finding.thread},
                      {"count", finding.count}});
    if (finding.kind == FindingKind::out_of_bounds && finding.element)
      listed.back()["buffer"] = finding.element->tensor;
    if (finding.shuffle_width != 0) listed.back()["shuffle_width"] = finding.shuffle_width;
  }
  return {{"findings", listed}, {"unlisted", unlisted_count}};
}

class ReportSerializer {
 public:
  explicit ReportSerializer(const EmulatedDevice& device) : device_(device) {}

  json serialize_lane_log(const LaneLog& log) const {
    json launches = json::array();
    for (const LoggedLaunch& launch : log.get_launches()) {
      json lanes = json::array();
      for (const LoggedThread& thread : launch.threads) {
        lanes.push_back({{"thread", lanes.size()},
                         {"loads", serialize_runs(thread.loads)},
                         {"stores", serialize_runs(thread.stores)},
                         {"reads", thread.shuffle_sources},
                         {"shared_reads", thread.shared_memory_sources}});
      }
      launches.push_back({{"kernel", format_location(launch.location)},
                          {"grid", serialize_index(launch.config.grid)},
                          {"block", serialize_index(launch.config.block)},
                          {"wave_size", device_.get_target().wave_size},
                          {"shared_bytes", launch.config.dynamic_shared_bytes},
                          {"lanes", std::move(lanes)}});
    }
    return launches;
  }

  json serialize_slice(const Slice& slice) const {
    json steps = json::array();
    for (const SliceStep& step : slice.steps) {
      steps.push_back({{"action", step.action},
                       {"source", format_location(step.location)},
                       {"launch", step.block.launch_number},
                       {"kernel", format_location(step.block.kernel)},
                       {"block", serialize_index(step.block.index)},
                       {"blocks", step.blocks.size()},
                       {"threads", serialize_ranges(step.threads)},
                       {"last_thread", step.last_thread},
                       {"from_threads", serialize_ranges(step.source_threads)},
                       {"elements", serialize_elements(step.elements)}});
    }
    return {{"steps", std::move(steps)}, {"inputs", serialize_elements(slice.inputs)}};
  }

 private:
  std::string format_location(LocationId location) const {
    return device_.get_locations().resolve(location).format_brief();
  }

  json serialize_runs(const std::vector<ElementRun>& runs) const {
    json array = json::array();
    for (const ElementRun& run : runs) {
      array.push_back({{"tensor", run.tensor->name},
                       {"at", run.tensor->get_coordinates(run.first_index)},
                       {"count", run.count},
                       {"source", format_location(run.location)}});
    }
    return array;
  }

  const EmulatedDevice& device_;
};

}  // namespace

std::string Emulator::serialize_report() const {
  const ReportSerializer serializer(device_);
  json report = serialize_findings(list_findings());
  report["unchecked"] = list_unchecked_rules();
  report["traced"] = !device_.get_findings().has_coverage_gap(CoverageGap::untraced_kernel);
  if (lane_log_) report["launches"] = serializer.serialize_lane_log(*lane_log_);
  if (dataflow_) {
    report["flow"] =
        dataflow_->is_truncated()
            ? json{{"too_long", DataflowTrace::kMaxEventCount}}
            : serializer.serialize_slice(compute_slice(*dataflow_, device_, parse_slice_query(slice_query_)));
  }
  return report.dump();
}

}  // namespace lanecheck::emulator
