// Bounds-checked reads from the containers that compilers embed in programs.
#pragma once

#include <cstdint>
#include <string_view>

#include "reference/error.h"

namespace lanecheck::interpose {

inline std::string_view get_subrange(std::string_view bytes, uint64_t offset, uint64_t count) {
  require(offset <= bytes.size() && count <= bytes.size() - offset, "its fat binary is damaged");
  return bytes.substr(offset, count);
}

template <class Record>
Record read_record(std::string_view bytes, uint64_t offset = 0) {
  Record record{};
  get_subrange(bytes, offset, sizeof record).copy(reinterpret_cast<char*>(&record), sizeof record);
  return record;
}

}  // namespace lanecheck::interpose
