// Builds a case file in memory, with storage allocated for each tensor but not written.
#include "golden/files/hdf5_helper/operations.h"

namespace lanecheck {
namespace {

void write_attribute(const H5::H5Object& object, const std::string& name, const Value& value) {
  const auto write_scalar = [&](const H5::DataType& type, const void* data) {
    object.createAttribute(name, type, H5S_SCALAR).write(type, data);
  };
  if (const auto* integer = std::get_if<int64_t>(&value))
    return write_scalar(H5::PredType::NATIVE_INT64, integer);
  if (const auto* real = std::get_if<double>(&value)) return write_scalar(H5::PredType::NATIVE_DOUBLE, real);
  const char* text = std::get<std::string>(value).c_str();
  write_scalar(H5::StrType(H5::PredType::C_S1, H5T_VARIABLE), static_cast<const void*>(&text));
}

void write_attributes(const H5::H5Object& object, const Hdf5Attributes& attributes) {
  for (const auto& [name, value] : attributes) {
    if (value) write_attribute(object, name, *value);
  }
}

H5::DataType make_hdf5_type(const StoredType& stored) {
  H5::DataType type;
  if (stored.kind == StoredType::Kind::named) {
    const H5::FloatType real(H5::PredType::IEEE_F32LE);
    if (stored.named == DType::f16) {
      real.setFields(15, 10, 5, 0, 10);
      real.setSize(2);
      real.setEbias(15);
    }
    type.copy(real);
  } else {
    const bool is_signed = stored.kind == StoredType::Kind::signed_integer;
    const H5::IntType integer(is_signed ? H5::PredType::STD_I64LE : H5::PredType::STD_U64LE);
    integer.setSize(stored.size);
    type.copy(integer);
  }
  return type;
}

H5::DataSet create_dataset(const H5::H5File& file, const Hdf5Dataset& description) {
  const std::vector<hsize_t> dims(description.shape.begin(), description.shape.end());
  const H5::DataSpace space = description.has_data ? H5::DataSpace(static_cast<int>(dims.size()), dims.data())
                                                   : H5::DataSpace(H5S_NULL);
  const H5::DSetCreatPropList storage;
  storage.setAllocTime(H5D_ALLOC_TIME_EARLY);
  storage.setFillTime(H5D_FILL_TIME_NEVER);
  H5::DataSet dataset = file.createDataSet(description.group + "/" + description.name,
                                           make_hdf5_type(description.type), space, storage);
  write_attributes(dataset, description.attributes);
  return dataset;
}

}  // namespace

Hdf5Layout create_layout(const Hdf5Description& description) {
  // The increment is small because the driver zero-fills each one.
  const H5::FileAccPropList access_properties;
  access_properties.setCore(/*increment=*/1 << 16, /*backing_store=*/false);
  const H5::H5File file("/nonexistent/lanecheck", H5F_ACC_TRUNC, H5::FileCreatPropList::DEFAULT,
                        access_properties);
  write_attributes(file, description.root_attributes);
  const H5::Group params = file.createGroup("params");
  for (const auto& [name, value] : description.params) write_attribute(params, name, value);
  file.createGroup("inputs");
  file.createGroup("outputs");

  Hdf5Layout layout;
  std::map<uint64_t, uint64_t> tensor_bytes_by_offset;
  for (const Hdf5Dataset& dataset_description : description.datasets) {
    const H5::DataSet dataset = create_dataset(file, dataset_description);
    const uint64_t byte_count = dataset.getStorageSize();
    layout.dataset_offsets.push_back(byte_count > 0 ? dataset.getOffset() : 0);
    if (byte_count > 0) tensor_bytes_by_offset[layout.dataset_offsets.back()] = byte_count;
  }

  file.flush(H5F_SCOPE_LOCAL);
  const ssize_t file_bytes = H5Fget_file_image(file.getId(), nullptr, 0);
  if (file_bytes < 0) throw H5::FileIException();
  std::string image(file_bytes, '\0');
  if (H5Fget_file_image(file.getId(), image.data(), image.size()) < 0) throw H5::FileIException();
  layout.file_bytes = image.size();
  uint64_t position = 0;
  for (const auto& [offset, byte_count] : tensor_bytes_by_offset) {
    layout.metadata_blocks[position] = image.substr(position, offset - position);
    position = offset + byte_count;
  }
  layout.metadata_blocks[position] = image.substr(position);
  return layout;
}

}  // namespace lanecheck
