// Resolves the options that select cases, a target and a golden directory.
#pragma once

#include "golden/files/golden_store.h"
#include "harness/report/report.h"
#include "harness/run/installation.h"

namespace lanecheck {

struct CaseSelection {
  std::vector<std::string> arguments;  // OP key=value ...
  std::string matrix;
  std::string model;  // the path of a Hugging Face config.json
  std::string op;
  std::vector<std::string> globs;
  std::vector<std::string> excluded_globs;
  std::string shard;  // "I/N"
};

// Throws InvalidInputError if no case is selected. `exclusion_notes` gets a line for each group of cases that
// is incompatible with the model or the arguments.
std::vector<Case> select_cases(const Installation& installation, const CaseSelection& selection,
                               const Target& target, std::vector<std::string>* exclusion_notes = nullptr);

struct SelectedShard {
  std::vector<Case> cases;
  ShardId id;
  SelectionSummary summary;  // of all shards
};

// For `verify`. If `is_emulated`, omits a matrix's cases that are too large for the emulator, so the shard
// may be empty.
SelectedShard select_shard(const Installation& installation, const CaseSelection& selection,
                           const Target& target, bool is_emulated);

// Whether every selected case must have a committed digest.
bool has_committed_digests(const CaseSelection& selection, const Target& target);

// The default target if `name` is empty.
const Target& select_target(const std::string& name);

// For goldens, journals and saved failures.
std::filesystem::path get_cache_directory();

// In the cache directory if `directory` is empty.
GoldenStore open_golden_store(const std::string& directory);

}  // namespace lanecheck
