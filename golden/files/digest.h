#pragma once

#include <filesystem>
#include <optional>

#include "reference/tensor/tensor.h"

namespace lanecheck {

// 16 hexadecimal digits.
std::string compute_text_digest(std::string_view text);

// The digest of a tensor's type, shape and raw bits.
std::string compute_digest(const Tensor& tensor);

// The digest of a golden, from its inputs' digests and the written elements of its outputs. Any NaN among
// those counts as the same one.
std::string compute_digest(const std::map<std::string, std::string>& input_digests, const Tensors& written);

// The committed digests: a file per operator, with a line "KEY DIGEST" per case.
class DigestStore {
 public:
  explicit DigestStore(std::filesystem::path directory);

  std::optional<std::string> find_digest(const std::string& op, uint64_t key) const;

  // Never replaces an existing entry: a changed digest indicates a regression.
  void add_digest(const std::string& op, uint64_t key, const std::string& digest);
  void save_digests() const;

 private:
  std::filesystem::path directory_;
  std::map<std::string, std::map<uint64_t, std::string>> digests_;
};

}  // namespace lanecheck
