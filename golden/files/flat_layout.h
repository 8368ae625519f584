// The naming convention of safetensors and .npz, which have no groups: tensors inputs.NAME and outputs.NAME,
// and metadata as text.
#pragma once

#include "golden/files/case_file.h"
#include "golden/files/stored_tensor.h"

namespace lanecheck {

using Metadata = std::map<std::string, std::string>;

bool is_tensor_key(const std::string& key);

class FlatCaseBuilder {
 public:
  explicit FlatCaseBuilder(Metadata metadata) : metadata_(std::move(metadata)) {}

  // `read_elements` is as for decode_tensor(), and also receives the tensor's size in bytes.
  void add_tensor(const std::string& key, StoredType type, const Shape& shape,
                  const std::function<Tensor(DType, uint64_t)>& read_elements);

  CaseFile build_case_file() &&;

 private:
  std::string extract_metadata(const std::string& key);

  Metadata metadata_;
  CaseFile contents_;
};

}  // namespace lanecheck
