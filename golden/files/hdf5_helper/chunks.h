#pragma once

#include <H5Cpp.h>

#include <set>
#include <string>
#include <vector>

namespace lanecheck {

using Coordinates = std::vector<hsize_t>;

// The origins of the chunks that exist in the file.
std::set<Coordinates> find_allocated_chunks(const H5::DataSet& dataset, const Coordinates& shape,
                                            const Coordinates& chunk_shape, const std::string& label);

// HDF5 1.10 does not check a chunk's size after its filters, and copies from beyond the end of a short one.
class ChunkValidator {
 public:
  ChunkValidator(const H5::DataSet& dataset, uint64_t chunk_bytes, std::string label);

  // These throw InvalidInputError unless the chunks decode to `chunk_bytes`. Both are needed, since the
  // lookup of one chunk reports its nominal size if the dataset has no filter.
  void validate_storage_size(uint64_t chunk_count) const;
  void validate_chunk(const Coordinates& origin, bool is_partial) const;

 private:
  struct Filter {
    H5Z_filter_t id;
    std::string name;
    std::vector<unsigned> values;
  };

  // Replaces `data` by bytes of the size that the filter decodes it to.
  void reverse_filter(const Filter& filter, std::string& data) const;

  const H5::DataSet& dataset_;
  uint64_t chunk_bytes_;
  std::string label_;
  std::vector<Filter> filters_;
  bool filters_partial_chunks_;
};

}  // namespace lanecheck
