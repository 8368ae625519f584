#include "harness/report/json.h"

#include <array>
#include <climits>
#include <filesystem>
#include <fstream>

#include "golden/files/text_limits.h"
#include "harness/worker/emulator_report_json.h"

namespace lanecheck {

using nlohmann::json;

// These overloads are found by argument-dependent lookup, which does not search an unnamed namespace.

static auto get_enum_names(Verdict) { return kVerdictNames; }

static auto get_enum_names(Confidence) { return kConfidenceNames; }

static auto get_enum_names(FailureKind) {
  return std::to_array<std::string_view>({"fault", "timeout", "killed"});
}

static void map_fields(auto& mapper, MismatchedElement& element) {
  mapper.map_field("at", element.coordinates);
  mapper.map_field("got", element.actual);
  mapper.map_field("expected", element.expected);
}

static void map_fields(auto& mapper, ErrorMap& map) {
  mapper.map_field("shape", map.shape);
  mapper.map_field("digits", map.digits);
}

static void map_fields(auto& mapper, Difference& difference) {
  mapper.map_field("tensor", difference.tensor);
  mapper.map_field("what", difference.description);
  mapper.map_field("where", difference.location);
  mapper.map_field("count", difference.count);
  mapper.map_field("of", difference.total_count);
  mapper.map_field("first", difference.examples);
  mapper.map_optional_field("map", difference.map);
}

static void map_fields(auto& mapper, Diagnosis::Tie& tie) {
  mapper.map_field("kind", tie.kind);
  mapper.map_field("text", tie.text);
}

static void map_fields(auto& mapper, LaneExchange& exchange) {
  mapper.map_field("lane", exchange.lane);
  mapper.map_field("read", exchange.source_lane);
  mapper.map_field("should_read", exchange.expected_source_lane);
}

static void map_fields(auto& mapper, Diagnosis& diagnosis) {
  mapper.map_field("kind", diagnosis.kind);
  mapper.map_field("confidence", diagnosis.confidence);
  mapper.map_field("text", diagnosis.text);
  mapper.map_optional_field("ties", diagnosis.ties);
  mapper.map_optional_field("exchanges", diagnosis.exchanges);
}

static void map_fields(auto& mapper, Result& result) {
  mapper.map_required_field("id", result.id);
  mapper.map_required_field("op", result.op);
  mapper.map_field("config", result.config);
  mapper.map_required_field("verdict", result.verdict);
  mapper.map_optional_field("recipe", result.recipe);
  mapper.map_optional_field("kernel", result.kernel);
  mapper.map_optional_field("reason", result.reason);
  mapper.map_optional_field("evidence", result.evidence);
  mapper.map_optional_field("differences", result.differences);
  mapper.map_optional_field("diagnosis", result.diagnosis);
  mapper.map_optional_field("unchecked", result.unchecked);
  mapper.map_optional_field("bound_used", result.bound_usage);
  mapper.map_optional_field("bound_width", result.bound_width);
}

static void map_fields(auto& mapper, LaneMap& map) {
  map_fields(mapper, map.launch);
  mapper.map_field("width", map.channels_per_lane);
  mapper.map_field("active_lanes", map.active_lane_count);
  mapper.map_field("partner_distances", map.partner_distances);
}

// The elements are written by name, and not as ranges.
static json write_json(const ExplanationStep& step) {
  json object = write_json(step.slice_step);
  object["elements"] = write_json(step.element_names);
  return object;
}

static json write_json(const Explanation& explanation) {
  FieldWriter writer;
  writer.map_field("element", explanation.element);
  writer.map_field("value", explanation.actual_value);
  writer.map_field("expected", explanation.expected_value);
  writer.map_field("steps", explanation.steps);
  writer.map_field("inputs", explanation.inputs);
  writer.map_field("indices", explanation.indices);
  writer.map_field("narrowed", explanation.is_filtered);
  return std::move(writer.object);
}

static void map_fields(auto& mapper, ReproducerReport& reproducer) {
  mapper.map_field("id", reproducer.case_id);
  mapper.map_field("replay", reproducer.replay_command);
  mapper.map_optional_field("file", reproducer.file);
}

template <class Mapper>
static void map_fields(Mapper& mapper, CaseReport& report) {
  map_fields(mapper, report.result);
  mapper.map_optional_field("text", report.text);
  mapper.map_optional_field("output_digest", report.output_digest);
  mapper.map_optional_field("repeatable", report.is_deterministic);
  mapper.map_optional_field("first_failed_run", report.first_failed_run);
  mapper.map_optional_field("failure", report.failure_kind);
  mapper.map_optional_field("time_limit", report.time_limit);
  mapper.map_optional_field("unchecked_rules", report.unchecked_rules);
  mapper.map_optional_field("reproducer", report.reproducer);
  mapper.map_optional_field("launches", report.lane_maps);
  mapper.map_optional_field("findings", report.findings);
  // No command reads the report of `explain`.
  if constexpr (std::same_as<Mapper, FieldWriter>)
    mapper.map_optional_field("explanation", report.explanation);
}

static void map_fields(auto& mapper, SelectionSummary& selection) {
  mapper.map_field("digest", selection.digest);
  mapper.map_required_field("cases", selection.case_count);
  mapper.map_field("left_to_gpu", selection.gpu_only_count);
  mapper.map_field("left_out", selection.exclusion_notes);
}

static void map_fields(auto& mapper, ShardId& shard) {
  mapper.map_required_field("index", shard.index);
  mapper.map_required_field("count", shard.count);
}

static void map_fields(auto& mapper, RunReport& report) {
  mapper.map_required_field("backend", report.backend);
  mapper.map_required_field("target", report.target);
  mapper.map_optional_field("device", report.device);
  mapper.map_optional_field("build", report.build_digest);
  mapper.map_optional_field("selection", report.selection);
  mapper.map_optional_field("shard", report.shard);
  mapper.map_optional_field("unchecked_rules", report.unchecked_rules);
  mapper.map_required_field("cases", report.cases);
}

namespace {

int read_positive_integer(const json& object, const char* key, std::string_view description, int maximum) {
  const json value = object.contains(key) ? object.at(key) : json();
  require(value.is_number_integer() && value >= 1 && value <= maximum,
          "{} is {}; it must be an integer from 1 to {}", description, serialize_json(value), maximum);
  return value;
}

RunReport parse_report_file(const std::string& file) {
  require(std::filesystem::is_regular_file(file), "no such file");
  require_file_size_at_most(file, kMaxReportMiB);
  json root = json::parse(std::ifstream(file), nullptr, /*allow_exceptions=*/false);
  require_json_depth_limit(root);
  require(root.contains("summary") && root.contains("cases") && root["cases"].is_array(),
          "not a complete report from verify or check");
  require(root["version"] == 1, "the report's version is {}; this lanecheck reads version 1",
          serialize_json(root["version"]));
  if (root.contains("shard")) {
    const int shard_count = read_positive_integer(root["shard"], "count", "the number of shards", INT_MAX);
    read_positive_integer(root["shard"], "index", "the shard's index", shard_count);
  }
  if (root.contains("selection"))
    read_positive_integer(root["selection"], "cases", "the number of selected cases", INT_MAX);

  RunReport report;
  try {
    read_json(root, "the report", report);
  } catch (const InvalidInputError& error) {
    throw_invalid_input("the report is malformed: {}", error.what());
  }
  return report;
}

}  // namespace

json convert_to_json(const Params& params) { return write_json(params); }
json convert_to_json(const CaseReport& report) { return write_json(report); }
json convert_to_json(const std::vector<CaseReport>& reports) { return write_json(reports); }

json convert_to_json(const RunReport& report) {
  json root = write_json(report);
  for (const std::string_view name : kVerdictNames)
    root["summary"][std::string(name)] = count_verdict(report.cases, parse_verdict(name));
  return root;
}

std::string serialize_case_report(const CaseReport& report) {
  return serialize_json(convert_to_json(report));
}
std::string serialize_run_report(const RunReport& report) { return serialize_json(convert_to_json(report)); }

CaseReport parse_case_report(const std::string& text) {
  CaseReport report;
  read_json(json::parse(text, nullptr, /*allow_exceptions=*/false), "a case's report", report);
  return report;
}

RunReport read_run_report(const std::string& file) {
  try {
    return parse_report_file(file);
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", file, error.what());
  }
}

}  // namespace lanecheck
