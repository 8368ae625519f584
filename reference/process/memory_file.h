#pragma once

#include <sys/mman.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "reference/process/file_descriptor.h"

namespace lanecheck {

// A file with no name, which a child reads or writes as one of its standard streams.
inline FileDescriptor create_memory_file() { return FileDescriptor(memfd_create("lanecheck", MFD_CLOEXEC)); }

// Empty if the file cannot be read.
inline std::string read_file_or_empty(const std::filesystem::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

}  // namespace lanecheck
