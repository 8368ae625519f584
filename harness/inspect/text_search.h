#pragma once

#include <string>
#include <string_view>

namespace lanecheck {

// The text after the first `open`, up to the next `close` or the end. Empty if `line` lacks `open`.
inline std::string extract_between(std::string_view line, std::string_view open,
                                   std::string_view close = " ") {
  const size_t start = line.find(open);
  if (start == std::string_view::npos) return "";
  line.remove_prefix(start + open.size());
  return std::string(line.substr(0, line.find(close)));
}

}  // namespace lanecheck
