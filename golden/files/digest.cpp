#include "golden/files/digest.h"

#include <xxhash.h>

#include <cmath>
#include <fstream>

#include "golden/files/atomic_file.h"
#include "reference/error.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/microscaling.h"
#include "reference/numerics/rows.h"

namespace lanecheck {
namespace {

// Hashes fixed-size chunks separately, so that the result does not depend on the thread count.
template <class HashChunk>
std::string compute_chunked_digest(const Tensor& tensor, HashChunk hash_chunk) {
  constexpr int64_t kChunkElements = 1 << 16;
  std::vector<Range> chunks;
  for (const Range& range : tensor.get_resident_ranges()) {
    for (int64_t begin = range.begin; begin < range.end; begin += kChunkElements)
      chunks.push_back({begin, std::min(begin + kChunkElements, range.end)});
  }
  std::vector<uint64_t> hashes(chunks.size());
#pragma omp parallel for schedule(static) if (chunks.size() > 16)
  for (size_t i = 0; i < chunks.size(); ++i) hashes[i] = hash_chunk(chunks[i]);
  return compute_text_digest(fmt::format("{} {} {}", get_name(tensor.get_dtype()),
                                         format_shape(tensor.get_shape()), fmt::join(hashes, " ")));
}

std::string compute_canonical_nan_digest(const Tensor& tensor) {
  return compute_chunked_digest(tensor, [&](Range chunk) {
    std::vector<float> values(chunk.size());
    if (is_microscaling(tensor.get_dtype())) {
      for (int64_t i = 0; i < chunk.size(); ++i)
        values[i] = static_cast<float>(tensor.get_value(chunk.begin + i));
    } else {
      widen_row(tensor.get_dtype(), tensor.get_address(chunk.begin), values.data(), chunk.size());
    }
    for (float& value : values) value = std::isnan(value) ? NAN : value;
    return XXH3_64bits(values.data(), values.size() * sizeof(float));
  });
}

}  // namespace

std::string compute_text_digest(std::string_view text) {
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

std::string compute_digest(const Tensor& tensor) {
  return compute_chunked_digest(tensor, [&](Range chunk) {
    return XXH3_64bits_withSeed(tensor.get_address(chunk.begin), chunk.size() * tensor.get_element_size(),
                                chunk.begin);
  });
}

std::string compute_digest(const std::map<std::string, std::string>& input_digests, const Tensors& written) {
  std::string listing;
  for (const auto& [name, digest] : input_digests) listing += fmt::format("in {} {}\n", name, digest);
  for (const auto& [name, values] : written)
    listing += fmt::format("out {} {}\n", name, compute_canonical_nan_digest(values));
  return compute_text_digest(listing);
}

DigestStore::DigestStore(std::filesystem::path directory) : directory_(std::move(directory)) {
  if (!std::filesystem::is_directory(directory_))
    throw EnvironmentError("the digest directory is missing: " + directory_.string());
  for (const auto& entry : std::filesystem::directory_iterator(directory_)) {
    if (entry.path().extension() != ".txt") continue;
    std::ifstream lines(entry.path());
    auto& digests = digests_[entry.path().stem()];
    uint64_t key = 0;
    for (std::string digest; lines >> std::hex >> key >> digest;) digests[key] = digest;
    require(lines.eof(), "{}: line {} is not a key and a digest", entry.path().string(), digests.size() + 1);
  }
}

std::optional<std::string> DigestStore::find_digest(const std::string& op, uint64_t key) const {
  if (!digests_.contains(op) || !digests_.at(op).contains(key)) return std::nullopt;
  return digests_.at(op).at(key);
}

void DigestStore::add_digest(const std::string& op, uint64_t key, const std::string& digest) {
  digests_[op].try_emplace(key, digest);
}

void DigestStore::save_digests() const {
  for (const auto& [op, digests] : digests_) {
    std::string text;
    for (const auto& [key, digest] : digests) text += fmt::format("{:016x} {}\n", key, digest);
    write_atomically(directory_ / (op + ".txt"), text);
  }
}

}  // namespace lanecheck
