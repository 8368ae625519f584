// The messages between lanecheck and lanecheck-hdf5, the only program that links the HDF5 library. It sends
// Hdf5Ready when it starts and after each operation.
//
//   read:    the client sends the file's descriptor and receives an Hdf5Description. It reads contiguous
//            datasets from the file itself. For any other it sends the index, and receives each Hdf5Region
//            with its bytes, then std::nullopt. It ends with the index std::nullopt.
//   create:  the client sends an Hdf5Description, receives an Hdf5Layout, and copies the tensors into it.
#pragma once

#include <cereal/archives/binary.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>

#include "golden/files/stored_tensor.h"
#include "reference/ops/params.h"

namespace lanecheck {

enum class Hdf5Operation { read, create };

struct Hdf5Ready {
  void serialize(auto& /*archive*/) {}
};

// An attribute that is not a single string or number has no value.
using Hdf5Attributes = std::map<std::string, std::optional<Value>>;

struct Hdf5Dataset {
  std::string group;  // inputs or outputs
  std::string name;
  Hdf5Attributes attributes;
  bool has_data = false;  // false for a null dataspace
  StoredType type{};
  Shape shape{};
  std::optional<uint64_t> file_offset{};  // if the elements are contiguous and little-endian

  void serialize(auto& archive) {
    archive(group, name, attributes, has_data, type.kind, type.size, type.named, shape, file_offset);
  }
};

struct Hdf5Description {
  Hdf5Attributes root_attributes;
  std::vector<std::string> root_links;
  std::map<std::string, Value> params;
  std::map<std::string, Value> other_values;  // by path
  std::vector<Hdf5Dataset> datasets;

  void serialize(auto& archive) { archive(root_attributes, root_links, params, other_values, datasets); }
};

// A box of elements. Those outside every region of a dataset are zero.
struct Hdf5Region {
  Shape origin;
  Shape shape;

  void serialize(auto& archive) { archive(origin, shape); }
};

// A file without its tensors' elements.
struct Hdf5Layout {
  uint64_t file_bytes = 0;
  std::map<uint64_t, std::string> metadata_blocks;  // by offset
  std::vector<uint64_t> dataset_offsets;

  void serialize(auto& archive) { archive(file_bytes, metadata_blocks, dataset_offsets); }
};

}  // namespace lanecheck
