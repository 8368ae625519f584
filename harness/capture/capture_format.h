// A capture is a case file whose inputs are byte strings, each named by its digest. See docs/captures.md.
#pragma once

#include <string_view>

#include "golden/files/case_file.h"

namespace lanecheck {

constexpr std::string_view kCaptureOperator = "captured_launches";
constexpr int kCaptureVersion = 1;

inline bool is_capture(const CaseFile& file) { return file.get_attribute("op") == kCaptureOperator; }

// Adds `bytes` to the file's inputs unless they have it, and returns its name. The empty string has the empty
// name.
std::string store_capture_bytes(CaseFile& file, std::string_view bytes);

}  // namespace lanecheck
