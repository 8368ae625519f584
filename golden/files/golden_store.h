#pragma once

#include "golden/files/recorded_call.h"

namespace lanecheck {

struct Golden {
  RecordedCall recorded_call;
  std::string digest;  // computed from what was read
};

// A directory of golden files, one per case. Concurrent runs may share it.
class GoldenStore {
 public:
  explicit GoldenStore(std::filesystem::path directory) : directory_(std::move(directory)) {}

  std::filesystem::path get_path(const Case& test_case, const Target& target) const;

  // Runs the model and writes the file. Returns its digest.
  std::string write_golden(const Case& test_case, const Target& target) const;

  // Reads the file, making it first if it is missing, damaged, or from another build of the models.
  Golden load_golden(const Case& test_case, const Target& target) const;

 private:
  Golden read_golden(const Case& test_case, const Target& target) const;

  std::filesystem::path directory_;
};

// A hash of the sources that decide what is in a golden.
std::string_view model_build();

}  // namespace lanecheck
