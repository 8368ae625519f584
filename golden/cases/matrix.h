#pragma once

#include <filesystem>

#include "golden/cases/case.h"

namespace lanecheck {

// The distinct cases of a TOML matrix that the target can run. With `op`, only that operator's.
// `model` replaces the settings' defaults. A group that cannot take it is left out, with a line on stderr
// and in `omissions`.
// `overrides` replaces settings in every case of `op`. The cases that it makes invalid are left out likewise.
// The format is in docs/matrices.md.
std::vector<Case> expand_matrix(const std::filesystem::path& file, const Target& target,
                                const std::string& op = {}, const Params& model = {},
                                std::vector<std::string>* omissions = nullptr, const Params& overrides = {});

// Prints `line` to stderr, and appends it to `omissions` unless that is null.
void report_omission(const std::string& line, std::vector<std::string>* omissions);

}  // namespace lanecheck
