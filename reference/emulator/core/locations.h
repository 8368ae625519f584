// Source locations. Events carry only an id, which is resolved if a report needs it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>

namespace lanecheck::emulator {

using LocationId = uint32_t;

struct SourceLocation {
  std::string path{};  // Empty without debug information.
  int line = 0;
  int column = 0;
  std::string inlined_location{};  // "rows.h:30", if the instruction was inlined from another file.

  // "kernel.cu:12"
  std::string format_brief() const;
  // "kernel.cu:12 (in rows.h:30)"
  std::string format_full() const;
};

// Thread-safe.
class LocationTable {
 public:
  // `key` identifies an instruction, for example by its address. `resolver` runs at most once.
  LocationId intern(uint64_t key, std::function<SourceLocation()> resolver);
  const SourceLocation& resolve(LocationId id) const;
  // One source position can compile to many instructions.
  bool is_same_position(LocationId a, LocationId b) const;

 private:
  struct Entry {
    std::function<SourceLocation()> resolver;  // Null once resolved.
    SourceLocation location{};
  };

  mutable std::mutex mutex_;
  mutable std::deque<Entry> entries_;
  std::unordered_map<uint64_t, LocationId> ids_;
};

}  // namespace lanecheck::emulator
