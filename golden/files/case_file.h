#pragma once

#include <filesystem>
#include <set>

#include "reference/ops/operator.h"

namespace lanecheck {

// The contents of a version 1 case file. See docs/case_files.md.
struct CaseFile {
  // op, and optionally target and recipe. A golden adds case, digest and model_build.
  std::map<std::string, std::string> attributes;
  Params params;
  Tensors inputs;
  Tensors outputs;
  // Digests of the large inputs that are not stored, but generated from the attribute `case`.
  std::map<std::string, std::string> generated_inputs;
  // Outputs that hold only their written elements, in the form that a model gives.
  std::set<std::string> compact_outputs;
  // The names of unrecognised root attributes, such as a user's notes.
  std::set<std::string> other_attributes;
  // Scalar values outside /params, as text by path.
  std::map<std::string, std::string> other_values{};

  std::string get_attribute(const std::string& name) const {
    return attributes.contains(name) ? attributes.at(name) : std::string();
  }
};

// HDF5 or safetensors. `op` replaces the file's, unless it is empty. Throws InvalidInputError, without the
// file's name.
CaseFile read_case_file(const std::filesystem::path& path, const std::string& op = {});

// Writes the file atomically.
void write_case_file(const std::filesystem::path& path, const CaseFile& contents);

}  // namespace lanecheck
