#include "golden/files/flat_layout.h"

#include "golden/files/readers.h"
#include "reference/error.h"

namespace lanecheck {

bool is_tensor_key(const std::string& key) {
  const size_t separator = key.find_first_of("./");
  const std::string group = key.substr(0, separator);
  return separator != std::string::npos && (group == "inputs" || group == "outputs") &&
         !key.ends_with(".dtype");
}

std::string FlatCaseBuilder::extract_metadata(const std::string& key) {
  const auto entry = metadata_.extract(key);
  return entry ? entry.mapped() : std::string();
}

void FlatCaseBuilder::add_tensor(const std::string& key, StoredType type, const Shape& shape,
                                 const std::function<Tensor(DType, uint64_t)>& read_elements) {
  require(is_tensor_key(key), "the tensor {:?} must be named inputs.NAME or outputs.NAME", key);
  const std::string dtype_key = key + ".dtype";
  const StoredTensor stored{key.substr(key.find_first_of("./") + 1),
                            fmt::format("{:?}", key),
                            type,
                            shape,
                            extract_metadata(dtype_key),
                            fmt::format("the metadata entry {:?}", dtype_key)};
  const int64_t byte_count = get_stored_bytes(stored);
  Tensors& tensors = key.starts_with("inputs") ? contents_.inputs : contents_.outputs;
  require(!tensors.contains(stored.name), "{:?} is given twice", key);
  tensors[stored.name] = decode_tensor(stored, [&](DType dtype) { return read_elements(dtype, byte_count); });
}

CaseFile FlatCaseBuilder::build_case_file() && {
  metadata_.erase("format");  // PyTorch's tools write "pt"
  const std::string version = extract_metadata("version");
  require(version.empty() || version == "1", "the metadata's version is {:?}; this lanecheck reads version 1",
          version);
  for (const char* name : kCallAttributes) {
    if (metadata_.contains(name)) contents_.attributes[name] = extract_metadata(name);
  }
  // Every remaining entry is a parameter, so that a misspelled key is an error.
  constexpr std::string_view kPrefix = "params.";
  for (const auto& [key, text] : metadata_) {
    const std::string name = key.starts_with(kPrefix) ? key.substr(kPrefix.size()) : key;
    require(contents_.params.emplace(name, text).second, "the parameter {:?} is given twice", name);
  }
  return std::move(contents_);
}

}  // namespace lanecheck
