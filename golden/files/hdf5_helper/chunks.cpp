#include "golden/files/hdf5_helper/chunks.h"

#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

extern "C" {
#include <szlib.h>
}

#include "golden/files/hdf5_helper/library.h"
#include "golden/files/hdf5_helper/lzf_filter.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

// Returns 0 if the chunk is not allocated.
hsize_t get_chunk_storage_bytes(const H5::DataSet& dataset, const Coordinates& origin) {
  hsize_t byte_count = 0;
  return H5Dget_chunk_storage_size(dataset.getId(), origin.data(), &byte_count) < 0 ? 0 : byte_count;
}

}  // namespace

std::set<Coordinates> find_allocated_chunks(const H5::DataSet& dataset, const Coordinates& shape,
                                            const Coordinates& chunk_shape, const std::string& label) {
  const H5::DataSpace space = dataset.getSpace();
  hsize_t allocated_count = 0;
  if (H5Dget_num_chunks(dataset.getId(), space.getId(), &allocated_count) < 0) throw H5::DataSetIException();
  restart_cpu_timer(allocated_count / 1000);
  Coordinates grid_shape(shape.size());
  hsize_t grid_size = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    grid_size *= grid_shape[axis] = (shape[axis] + chunk_shape[axis] - 1) / chunk_shape[axis];

  std::set<Coordinates> origins;
  Coordinates origin(shape.size());
  const auto add_if_allocated = [&] {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (origin[axis] >= shape[axis] || origin[axis] % chunk_shape[axis] != 0) return;
    }
    if (get_chunk_storage_bytes(dataset, origin) > 0) origins.insert(origin);
  };
  // Each H5Dget_chunk_info walks the index from its start, so it is faster only in a sparse grid. Its
  // coordinates are confirmed by a lookup, and the scan of the grid finds any chunk that is then missing.
  constexpr hsize_t kWalkStepsPerLookup = 100;
  if (allocated_count * allocated_count < kWalkStepsPerLookup * grid_size) {
    for (hsize_t index = 0; index < allocated_count; ++index) {
      if (H5Dget_chunk_info(dataset.getId(), space.getId(), index, origin.data(), nullptr, nullptr,
                            nullptr) >= 0)
        add_if_allocated();
    }
  }
  for (hsize_t index = 0; index < grid_size && origins.size() < allocated_count; ++index) {
    hsize_t remainder = index;
    for (size_t axis = shape.size(); axis-- > 0; remainder /= grid_shape[axis])
      origin[axis] = remainder % grid_shape[axis] * chunk_shape[axis];
    add_if_allocated();
  }
  require(origins.size() == allocated_count, "{} is damaged: {} of its {} chunks cannot be found", label,
          allocated_count - origins.size(), allocated_count);
  return origins;
}

ChunkValidator::ChunkValidator(const H5::DataSet& dataset, uint64_t chunk_bytes, std::string label)
    : dataset_(dataset), chunk_bytes_(chunk_bytes), label_(std::move(label)) {
  const H5::DSetCreatPropList storage = dataset.getCreatePlist();
  for (int index = 0; index < storage.getNfilters(); ++index) {
    std::vector<unsigned> values(4);
    size_t value_count = values.size();
    std::array<char, 64> name{};
    unsigned flags = 0;
    const H5Z_filter_t id = H5Pget_filter2(storage.getId(), index, &flags, &value_count, values.data(),
                                           name.size(), name.data(), nullptr);
    filters_.push_back({id, name.data(), values});
  }
  unsigned options = 0;
  H5Pget_chunk_opts(storage.getId(), &options);
  filters_partial_chunks_ = (options & H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS) == 0;
}

void ChunkValidator::reverse_filter(const Filter& filter, std::string& data) const {
  constexpr size_t kFieldBytes = 4;  // of Fletcher's checksum, and of szip's size prefix
  if (filter.id == H5Z_FILTER_SHUFFLE) return;
  if (filter.id == H5Z_FILTER_FLETCHER32) {
    require(data.size() > kFieldBytes, "{} is damaged: a chunk has no checksum", label_);
    return data.resize(data.size() - kFieldBytes);
  }
  // The margin is for the headers of filters that were applied before this one.
  constexpr size_t kMarginBytes = 64;
  std::string decoded(chunk_bytes_ + kMarginBytes, '\0');
  size_t decoded_bytes = decoded.size();
  bool is_valid = true;
  switch (filter.id) {
    case H5Z_FILTER_DEFLATE:
      is_valid = uncompress(reinterpret_cast<Bytef*>(decoded.data()), &decoded_bytes,
                            reinterpret_cast<const Bytef*>(data.data()), data.size()) == Z_OK;
      break;
    case H5Z_FILTER_SZIP: {
      SZ_com_t options{.options_mask = static_cast<int>(filter.values[H5Z_SZIP_PARM_MASK]),
                       .bits_per_pixel = static_cast<int>(filter.values[H5Z_SZIP_PARM_BPP]),
                       .pixels_per_block = static_cast<int>(filter.values[H5Z_SZIP_PARM_PPB]),
                       .pixels_per_scanline = static_cast<int>(filter.values[H5Z_SZIP_PARM_PPS])};
      uint32_t stated_bytes = 0;
      std::memcpy(&stated_bytes, data.data(), std::min(kFieldBytes, data.size()));
      decoded_bytes = stated_bytes;
      is_valid = data.size() > kFieldBytes && stated_bytes <= decoded.size() &&
                 SZ_BufftoBuffDecompress(decoded.data(), &decoded_bytes, &data[kFieldBytes],
                                         data.size() - kFieldBytes, &options) == SZ_OK;
      break;
    }
    case kLzfFilter:  // fails by itself unless it produces this size
      decoded_bytes = filter.values[2];
      break;
    case H5Z_FILTER_NBIT:
    case H5Z_FILTER_SCALEOFFSET:  // these always produce a full chunk
      decoded_bytes = chunk_bytes_;
      break;
    default:
      throw_invalid_input(
          "{} uses the HDF5 filter {} ({:?}); write it with gzip, lzf, szip or no compression", label_,
          filter.id, filter.name);
  }
  require(is_valid && decoded_bytes <= decoded.size(), "{} is damaged: a chunk cannot be decompressed",
          label_);
  decoded.resize(decoded_bytes);
  data = std::move(decoded);
}

void ChunkValidator::validate_storage_size(uint64_t chunk_count) const {
  if (!filters_.empty()) return;
  const uint64_t byte_count = dataset_.getStorageSize();
  require(byte_count == chunk_count * chunk_bytes_, "{} is damaged: its chunks have {} bytes instead of {}",
          label_, byte_count, chunk_count * chunk_bytes_);
}

void ChunkValidator::validate_chunk(const Coordinates& origin, bool is_partial) const {
  uint64_t byte_count = get_chunk_storage_bytes(dataset_, origin);
  if (!filters_.empty() && (!is_partial || filters_partial_chunks_)) {
    std::string data(byte_count, '\0');
    uint32_t skipped_filters = 0;
    if (H5Dread_chunk(dataset_.getId(), H5P_DEFAULT, origin.data(), &skipped_filters, data.data()) < 0)
      throw H5::DataSetIException();
    for (size_t index = filters_.size(); index-- > 0;) {
      if ((skipped_filters >> index & 1) == 0) reverse_filter(filters_[index], data);
    }
    byte_count = data.size();
  }
  require(byte_count == chunk_bytes_, "{} is damaged: the chunk at ({}) has {} bytes instead of {}", label_,
          fmt::join(origin, ", "), byte_count, chunk_bytes_);
}

}  // namespace lanecheck
