// Decodes the datasets that the client cannot read from the file directly.
#include <algorithm>
#include <functional>

#include "golden/files/hdf5_helper/chunks.h"
#include "golden/files/hdf5_helper/library.h"
#include "golden/files/hdf5_helper/operations.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr uint64_t kMinBytesPerSecond = 1 << 20;

class RegionSender {
 public:
  RegionSender(const Hdf5Channel& channel, const H5::DataSet& dataset, const Shape& shape, std::string label)
      : channel_(channel), dataset_(dataset), shape_(shape.begin(), shape.end()), label_(std::move(label)) {
    // The stored type in little-endian order: any other conversion would change bits.
    memory_type_.copy(dataset.getDataType());
    if (memory_type_.getClass() != H5T_OPAQUE) H5Tset_order(memory_type_.getId(), H5T_ORDER_LE);
  }

  void send_regions() {
    if (get_byte_count(shape_) == 0) return;
    const H5::DSetCreatPropList storage = dataset_.getCreatePlist();
    const bool has_zero_fill = is_fill_value_zero(storage);
    if (storage.getLayout() != H5D_CHUNKED) {
      if (!has_zero_fill || dataset_.getStorageSize() > 0) send_all_rows();
      return;
    }
    Coordinates chunk_shape(shape_.size());
    const int rank = static_cast<int>(shape_.size());
    require(storage.getChunk(rank, chunk_shape.data()) == rank && !std::ranges::contains(chunk_shape, 0),
            "{} is damaged: its chunk shape is invalid", label_);
    const uint64_t chunk_bytes = get_byte_count(chunk_shape);
    require(chunk_bytes <= UINT32_MAX, "{} is damaged: its chunks exceed HDF5's limit of 4 GiB", label_);
    const ChunkValidator validator(dataset_, chunk_bytes, label_);
    const std::set<Coordinates> origins = find_allocated_chunks(dataset_, shape_, chunk_shape, label_);
    validator.validate_storage_size(origins.size());
    for (const Coordinates& origin : origins) {
      restart_cpu_timer(chunk_bytes / kMinBytesPerSecond);
      const Coordinates region_shape = clip_region(origin, chunk_shape);
      validator.validate_chunk(origin, /*is_partial=*/region_shape != chunk_shape);
      if (has_zero_fill) send_region(origin, region_shape);
    }
    if (!has_zero_fill) send_all_rows();
  }

 private:
  uint64_t get_byte_count(const Coordinates& shape) const {
    return std::ranges::fold_left(shape, memory_type_.getSize(), std::multiplies());
  }

  bool is_fill_value_zero(const H5::DSetCreatPropList& storage) const {
    if (storage.isFillValueDefined() != H5D_FILL_VALUE_USER_DEFINED) return true;
    std::string value(memory_type_.getSize(), '\0');
    storage.getFillValue(memory_type_, value.data());
    return value.find_first_not_of('\0') == std::string::npos;
  }

  Coordinates clip_region(const Coordinates& origin, Coordinates region_shape) const {
    for (size_t axis = 0; axis < shape_.size(); ++axis)
      region_shape[axis] = std::min(region_shape[axis], shape_[axis] - origin[axis]);
    return region_shape;
  }

  void send_all_rows() {
    if (shape_.empty()) return send_region({}, {});
    constexpr uint64_t kSlabBytes = 16 << 20;
    Coordinates slab_shape = shape_;
    slab_shape[0] = std::max<hsize_t>(kSlabBytes / (get_byte_count(shape_) / shape_[0]), 1);
    for (Coordinates origin(shape_.size()); origin[0] < shape_[0]; origin[0] += slab_shape[0]) {
      restart_cpu_timer(get_byte_count(slab_shape) / kMinBytesPerSecond);
      send_region(origin, clip_region(origin, slab_shape));
    }
  }

  void send_region(const Coordinates& origin, const Coordinates& region_shape) {
    const H5::DataSpace file_space = dataset_.getSpace();
    if (!origin.empty()) file_space.selectHyperslab(H5S_SELECT_SET, region_shape.data(), origin.data());
    buffer_.assign(get_byte_count(region_shape), '\0');
    dataset_.read(buffer_.data(), memory_type_,
                  H5::DataSpace(static_cast<int>(region_shape.size()), region_shape.data()), file_space);
    channel_.send_message(std::optional(
        Hdf5Region{Shape(origin.begin(), origin.end()), Shape(region_shape.begin(), region_shape.end())}));
    channel_.send_bytes(buffer_.data(), buffer_.size());
  }

  const Hdf5Channel& channel_;
  const H5::DataSet& dataset_;
  Coordinates shape_;
  std::string label_;
  H5::DataType memory_type_;
  std::vector<char> buffer_;
};

}  // namespace

void send_dataset(const Hdf5Channel& channel, const H5::H5File& file, const Hdf5Dataset& description) {
  const std::string path = fmt::format("/{}/{}", description.group, description.name);
  const std::string label = fmt::format("{:?}", path);
  restart_cpu_timer();
  try {
    const H5::DataSet dataset = file.openDataSet(path);
    RegionSender(channel, dataset, description.shape, label).send_regions();
  } catch (const H5::Exception&) {
    throw_invalid_input("{} cannot be read: the file is damaged (HDF5: {:?})", label, get_hdf5_error());
  }
  channel.send_message(std::optional<Hdf5Region>());
}

}  // namespace lanecheck
