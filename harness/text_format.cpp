#include "harness/text_format.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace lanecheck {

std::vector<Range> group_into_ranges(const std::vector<int64_t>& numbers) {
  std::vector<Range> ranges;
  ranges.reserve(numbers.size());
  for (const int64_t number : numbers) ranges.push_back({number, number + 1});
  return merge_ranges(std::move(ranges));
}

std::string format_range(Range range) {
  return range.size() == 1 ? std::to_string(range.begin) : fmt::format("{}-{}", range.begin, range.end - 1);
}

std::vector<std::string> format_ranges(const std::vector<Range>& ranges) {
  std::vector<std::string> texts(ranges.size());
  std::ranges::transform(ranges, texts.begin(), format_range);
  return texts;
}

std::string join_truncated(std::vector<std::string> items, size_t max_item_count) {
  const size_t unlisted_count = items.size() - std::min(items.size(), max_item_count);
  items.resize(items.size() - unlisted_count);
  return fmt::format("{}{}", fmt::join(items, ", "),
                     unlisted_count > 0 ? fmt::format(" and {} more", unlisted_count) : "");
}

std::string escape_control_characters(std::string_view text, std::string_view preserved) {
  std::string escaped;
  for (size_t index = 0; index < text.size(); ++index) {
    // UTF-8 encodes the C1 controls, U+0080 to U+009F, as 0xc2 and the code point.
    const bool is_c1 = text[index] == '\xc2' && index + 1 < text.size() && (text[index + 1] & 0xe0) == 0x80;
    if (is_c1) ++index;
    const auto byte = static_cast<unsigned char>(text[index]);
    if ((is_c1 || byte < ' ' || byte == 0x7f) && !preserved.contains(text[index])) {
      escaped += fmt::format("\\x{:02x}", byte);
    } else {
      escaped += text[index];
    }
  }
  return escaped;
}

}  // namespace lanecheck
