#include "harness/report/figures.h"

#include <fmt/format.h>

#include <map>
#include <set>

#include "harness/report/markup.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr int kLanePitch = 22;
constexpr int kLeftMargin = 64;
constexpr int kReaderRowY = 96;

// A report that was read from a file may have any number.
int validate_lane(int64_t lane) {
  constexpr int kMaxLane = 1 << 20;
  require(lane >= -kMaxLane && lane <= kMaxLane, "a lane in a report is {}; it must be from {} to {}", lane,
          -kMaxLane, kMaxLane);
  return static_cast<int>(lane);
}

int get_lane_x(int lane) { return kLeftMargin + lane * kLanePitch + kLanePitch / 2; }

std::string draw_exchange_line(int reader_lane, int source_lane, std::string_view style) {
  return fmt::format(R"(<line class="{}" x1="{}" y1="20" x2="{}" y2="{}"/>)", style, get_lane_x(source_lane),
                     get_lane_x(reader_lane), kReaderRowY);
}

std::string draw_lane_box(int lane, int y, std::string_view style) {
  return fmt::format(
      R"(<rect class="{}" x="{}" y="{}" width="{}" height="20"/><text x="{}" y="{}">{}</text>)", style,
      get_lane_x(lane) - kLanePitch / 2 + 1, y, kLanePitch - 2, get_lane_x(lane), y + 14, lane);
}

}  // namespace

std::string draw_error_map(const Difference& difference) {
  if (!difference.map || difference.map->digits.empty()) return {};
  const auto& [shape, rows] = *difference.map;
  require(shape.size() == 2, "an error map in a report has {} dimensions; it must have 2", shape.size());
  std::string cells;
  for (size_t y = 0; y < rows.size(); ++y) {
    for (size_t x = 0, end = 0; x < rows[y].size(); x = end) {
      end = std::min(rows[y].find_first_not_of(rows[y][x], x), rows[y].size());
      const int level = rows[y][x] - '0';
      if (level > 0)
        cells += fmt::format(R"(<rect x="{}" y="{}" width="{}" height="1" opacity="{:.2}"/>)", x, y, end - x,
                             0.28 + 0.08 * level);
    }
  }
  return fmt::format(
      R"(<figure><figcaption><b>{}</b>: wrong elements among the {} rows (down) of {} (across) that are written</figcaption>)"
      R"(<svg class="map" role="img" aria-label="error map" viewBox="0 0 {} {}" preserveAspectRatio="none" height="{}">{}</svg></figure>)",
      escape_xml(difference.tensor), shape[0], shape[1], rows.front().size(), rows.size(),
      std::max<size_t>(5 * rows.size(), 20), cells);
}

std::string draw_lane_exchanges(const CaseReport& report) {
  std::map<int, std::set<int>> sources_by_lane;
  int wave_size = 32;
  for (const LaneMap& map : report.lane_maps) {
    if (!sources_by_lane.empty()) break;
    wave_size = map.launch.wave_size;
    require(wave_size >= 32 && wave_size <= 64, "wave_size in a report is {}; it must be from 32 to 64",
            wave_size);
    for (const LaneRecord& lane : map.launch.lanes) {
      if (validate_lane(lane.thread) >= wave_size) continue;
      for (const int64_t source : lane.shuffle_sources)
        sources_by_lane[lane.thread].insert(validate_lane(source));
    }
  }
  std::string wrong_lines;
  std::set<int> wrong_lanes;
  const Diagnosis diagnosis = report.result.diagnosis.value_or(Diagnosis());
  for (const LaneExchange& exchange : diagnosis.exchanges) {
    const int lane = validate_lane(exchange.lane);
    const int actual_source = validate_lane(exchange.source_lane);
    const int expected_source = validate_lane(exchange.expected_source_lane);
    if (actual_source == expected_source) continue;
    if (lane >= 32) wave_size = 64;
    wrong_lanes.insert(lane);
    sources_by_lane[lane].erase(actual_source);
    wrong_lines += draw_exchange_line(lane, expected_source, "should");
    wrong_lines += draw_exchange_line(lane, actual_source, "wrong");
  }
  if (sources_by_lane.empty()) return {};

  std::string shapes =
      fmt::format(R"(<text x="28" y="14">source</text><text x="28" y="{}">reader</text>)", kReaderRowY + 14);
  for (const auto& [lane, sources] : sources_by_lane) {
    for (const int source : sources) shapes += draw_exchange_line(lane, source, "right");
  }
  shapes += wrong_lines;
  for (int lane = 0; lane < wave_size; ++lane) {
    const std::string_view style = sources_by_lane.contains(lane) ? "busy" : "idle";
    shapes += draw_lane_box(lane, 0, style);
    shapes += draw_lane_box(lane, kReaderRowY, wrong_lanes.contains(lane) ? "wrong" : style);
  }
  return fmt::format(
      R"(<figure><figcaption><b>Exchanges</b> in the first wave{}</figcaption><svg class="lanes" role="img" aria-label="lane diagram" viewBox="0 0 {} {}">{}</svg></figure>)",
      wrong_lanes.empty() ? "" : ": a red line is a wrong source lane, and a dashed one the expected source",
      get_lane_x(wave_size), kReaderRowY + 22, shapes);
}

}  // namespace lanecheck
