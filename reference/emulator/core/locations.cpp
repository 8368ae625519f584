#include "reference/emulator/core/locations.h"

#include <fmt/format.h>

#include <utility>

namespace lanecheck::emulator {

std::string SourceLocation::format_brief() const {
  return path.empty() ? "an unknown line" : fmt::format("{}:{}", path.substr(path.rfind('/') + 1), line);
}

std::string SourceLocation::format_full() const {
  return inlined_location.empty() ? format_brief()
                                  : fmt::format("{} (in {})", format_brief(), inlined_location);
}

LocationId LocationTable::intern(uint64_t key, std::function<SourceLocation()> resolver) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = ids_.try_emplace(key, entries_.size());
  if (is_new) entries_.push_back({std::move(resolver)});
  return entry->second;
}

const SourceLocation& LocationTable::resolve(LocationId id) const {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_.at(id);
  if (entry.resolver) entry.location = std::exchange(entry.resolver, nullptr)();
  return entry.location;
}

bool LocationTable::is_same_position(LocationId a, LocationId b) const {
  if (a == b) return true;
  const SourceLocation& first = resolve(a);
  const SourceLocation& second = resolve(b);
  return first.line == second.line && first.column == second.column && first.path == second.path;
}

}  // namespace lanecheck::emulator
