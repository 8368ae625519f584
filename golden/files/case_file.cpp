#include "golden/files/case_file.h"

#include <algorithm>
#include <cctype>

#include "golden/files/atomic_file.h"
#include "golden/files/hdf5_writer.h"
#include "golden/files/readers.h"
#include "golden/files/stored_tensor.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

CaseFile read_container(const InputFile& file) {
  require_file_within_limit(file.get_size());
  if (is_safetensors(file)) return read_safetensors(file);
  const std::string magic = file.read_string(0, std::min<uint64_t>(file.get_size(), 6));
  require(magic != "\x93NUMPY", "is a single .npy array; write all tensors of the call with numpy.savez");
  if (!magic.starts_with("PK")) return read_hdf5(file);
  const std::vector<ZipEntry> entries = read_zip_directory(file);
  return is_torch_archive(entries) ? read_torch_archive(file) : read_npz(file, entries);
}

// The call would be checked with a default that the file's author did not intend.
void reject_misplaced_attributes(const CaseFile& contents) {
  for (const auto& [path, text] : contents.other_values) {
    const std::string name = get_lowercase_name(path);
    require(!std::ranges::contains(kCallAttributes, name) || contents.get_attribute(name) == text,
            "{:?} would be ignored; {} must be a root attribute, in lower case", path, name);
  }
}

bool is_case_file(const std::filesystem::path& path) {
  try {
    read_hdf5(InputFile(path));
    return true;
  } catch (const InvalidInputError&) {
    return false;
  }
}

}  // namespace

std::string get_lowercase_name(const std::string& path) {
  std::string name = path.substr(path.rfind('/') + 1);
  name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
  for (char& character : name)
    character = static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
  return name;
}

CaseFile read_case_file(const std::filesystem::path& path, const std::string& op) {
  CaseFile contents = read_container(InputFile(path));
  if (!op.empty()) contents.attributes["op"] = op;
  reject_misplaced_attributes(contents);
  require(contents.attributes.contains("op"),
          "op is missing: add it to the file's root attributes or metadata, or name it after the file");
  return contents;
}

void write_case_file(const std::filesystem::path& path, const CaseFile& contents) {
  std::error_code error;
  const bool has_contents = std::filesystem::is_regular_file(path, error) && !std::filesystem::is_empty(path);
  require(!has_contents || is_case_file(path),
          "{} exists and is not a readable HDF5 case file; remove it or choose another path", path.string());
  write_atomically(path, serialize_hdf5(contents));
}

}  // namespace lanecheck
