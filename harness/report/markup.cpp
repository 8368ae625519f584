#include "harness/report/markup.h"

#include <fmt/format.h>

namespace lanecheck {

std::string escape_xml(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    if (std::string_view("&<>\"'").contains(character)) {
      escaped += fmt::format("&#{};", int{character});
    } else if (static_cast<unsigned char>(character) < ' ' && character != '\n' && character != '\t') {
      escaped += "\uFFFD";  // XML cannot represent a control character.
    } else {
      escaped += character;
    }
    // Nor these two, although they are valid UTF-8. They differ from U+FFFD only in the last byte.
    if (escaped.ends_with("\uFFFE") || escaped.ends_with("\uFFFF")) escaped.back() = '\xbd';
  }
  return escaped;
}

}  // namespace lanecheck
