// The container formats behind read_case_file().
#pragma once

#include <array>

#include "golden/files/case_file.h"
#include "golden/files/input_file.h"
#include "golden/files/zip_archive.h"

namespace lanecheck {

// The root attributes that describe a call, in every format.
constexpr std::array<const char*, 4> kCallAttributes{"op", "target", "recipe", "omitted"};

// The last component of a path such as "/notes/Recipe", in lower case and without surrounding spaces.
std::string get_lowercase_name(const std::string& path);

CaseFile read_hdf5(const InputFile& file);

bool is_safetensors(const InputFile& file);
CaseFile read_safetensors(const InputFile& file);

CaseFile read_npz(const InputFile& file, const std::vector<ZipEntry>& entries);

bool is_torch_archive(const std::vector<ZipEntry>& entries);
CaseFile read_torch_archive(const InputFile& file);

}  // namespace lanecheck
