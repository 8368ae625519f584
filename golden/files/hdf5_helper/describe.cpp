// Reads everything in a case file except the elements of its tensors.
#include <algorithm>
#include <memory>

#include "golden/files/hdf5_helper/library.h"
#include "golden/files/hdf5_helper/operations.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

void read_into(const H5::Attribute& stored, const H5::DataType& type, void* destination) {
  stored.read(type, destination);
}
void read_into(const H5::DataSet& stored, const H5::DataType& type, void* destination) {
  stored.read(destination, type);
}

// HDF5's own reading into a std::string crashes on a string that was never written.
template <class Stored>
std::string read_text(const Stored& stored) {
  const H5::StrType type = stored.getStrType();
  if (!type.isVariableStr()) {
    std::string text(type.getSize(), '\0');
    read_into(stored, type, text.data());
    return text;
  }
  char* characters = nullptr;
  read_into(stored, type, static_cast<void*>(&characters));
  const std::unique_ptr<char, herr_t (*)(void*)> owner(characters, H5free_memory);
  return characters != nullptr ? characters : "";
}

// Returns nothing unless the attribute or dataset is a single string or number.
template <class Stored>
std::optional<Value> read_value(const Stored& stored) {
  constexpr size_t kMaxValueBytes = 1 << 20;
  if (stored.getSpace().getSimpleExtentNpoints() != 1 || stored.getDataType().getSize() > kMaxValueBytes)
    return std::nullopt;
  switch (stored.getTypeClass()) {
    case H5T_STRING: {
      std::string text = read_text(stored);
      text.resize(std::min(text.find('\0'), text.size()));
      return text.substr(0, text.find_last_not_of(' ') + 1);  // a fixed length is padded with either
    }
    case H5T_ENUM:  // h5py's bool
    case H5T_INTEGER: {
      int64_t integer = 0;
      read_into(stored, H5::PredType::NATIVE_INT64, &integer);
      return integer;
    }
    case H5T_FLOAT: {
      double real = 0;
      read_into(stored, H5::PredType::NATIVE_DOUBLE, &real);
      return real;
    }
    default:
      return std::nullopt;
  }
}

Hdf5Attributes read_attributes(const H5::H5Object& object) {
  Hdf5Attributes attributes;
  for (int index = 0, count = object.getNumAttrs(); index < count; ++index) {
    const H5::Attribute attribute = object.openAttribute(index);
    attributes[attribute.getName()] = read_value(attribute);
  }
  return attributes;
}

std::vector<std::string> list_links(const H5::Group& group) {
  std::vector<std::string> names(group.getNumObjs());
  for (size_t index = 0; index < names.size(); ++index) names[index] = group.getObjnameByIdx(index);
  return names;
}

// A soft or external link could lead to any file on the reader's machine.
void require_hard_link(const H5::Group& parent, const std::string& name, const std::string& label) {
  require(parent.getLinkInfo(name).type == H5L_TYPE_HARD, "{} is a link; a case file must hold its own data",
          label);
}

bool has_internal_storage(const H5::DataSet& dataset) {
  const H5::DSetCreatPropList storage = dataset.getCreatePlist();
  return storage.getExternalCount() == 0 && storage.getLayout() != H5D_VIRTUAL;
}

std::optional<H5::Group> open_group(const H5::H5File& file, const std::string& name) {
  if (!file.nameExists(name)) return std::nullopt;
  require_hard_link(file, name, "/" + name);
  require(file.childObjType(name) == H5O_TYPE_GROUP, "/{} must be a group", name);
  return file.openGroup(name);
}

[[noreturn]] void throw_unreadable_header(const H5::H5File& file, const std::string& label) {
  const std::string& cause = get_hdf5_error();
  H5F_info2_t info{};
  file.getFileInfo(info);
  // Superblock version 3 is written for every libver from "v110" to "latest".
  require(info.super.version < 3,
          R"({} cannot be opened by HDF5 {}.{}, which lanecheck uses ({:?}). If the file was written with )"
          R"(libver="latest", write it with h5py's default libver or libver="v110"; otherwise it is damaged)",
          label, H5_VERS_MAJOR, H5_VERS_MINOR, cause);
  throw_invalid_input("{} cannot be opened: the file is damaged (HDF5: {:?})", label, cause);
}

template <class Visit>
void for_each_dataset(const H5::H5File& file, const std::string& group_name, Visit visit) {
  const std::optional<H5::Group> group = open_group(file, group_name);
  if (!group) return;
  for (const std::string& name : list_links(*group)) {
    const std::string label = fmt::format("{:?}", fmt::format("/{}/{}", group_name, name));
    require_hard_link(*group, name, label);
    try {
      require(group->childObjType(name) == H5O_TYPE_DATASET, "{} must be a dataset", label);
      const H5::DataSet dataset = group->openDataSet(name);
      require(has_internal_storage(dataset),
              "{} is stored in another file; a case file must hold its own data", label);
      visit(name, dataset, label);
    } catch (const H5::Exception&) {
      throw_unreadable_header(file, label);
    }
  }
}

StoredType read_stored_type(const H5::DataSet& dataset, const std::string& label) {
  using enum StoredType::Kind;
  const auto size = static_cast<int64_t>(dataset.getDataType().getSize());
  switch (dataset.getTypeClass()) {
    case H5T_OPAQUE:
      return {opaque, size};
    case H5T_ENUM:  // h5py's bool
      require(size == 1, "{} does not hold numbers", label);
      return {unsigned_integer, size};
    case H5T_INTEGER:
      return {dataset.getIntType().getSign() == H5T_SGN_NONE ? unsigned_integer : signed_integer, size};
    case H5T_FLOAT:
      if (size == 1) return {opaque, size};
      if (size == 2)
        return {named, size, dataset.getFloatType().getEbias() == 127 ? DType::bf16 : DType::f16};
      if (size == 4) return {named, size, DType::f32};
      require(size == 8, "{} is f{}; store it in the type that the kernel saw", label, 8 * size);
      return {float64, size};
    default:
      throw_invalid_input("{} does not hold numbers", label);
  }
}

Hdf5Dataset describe_dataset(const std::string& group, const std::string& name, const H5::DataSet& dataset,
                             const std::string& label) {
  const H5::DataSpace space = dataset.getSpace();
  Hdf5Dataset description{group, name, read_attributes(dataset), space.getSimpleExtentType() != H5S_NULL};
  if (!description.has_data) return description;
  description.type = read_stored_type(dataset, label);
  std::vector<hsize_t> dims(space.getSimpleExtentNdims());
  space.getSimpleExtentDims(dims.data());
  description.shape.assign(dims.begin(), dims.end());

  const H5T_order_t byte_order = H5Tget_order(dataset.getDataType().getId());
  if (dataset.getCreatePlist().getLayout() != H5D_CONTIGUOUS || dataset.getStorageSize() == 0)
    return description;
  require(dataset.getStorageSize() ==
              space.getSimpleExtentNpoints() * static_cast<hsize_t>(description.type.size),
          "{} is damaged: its storage size does not fit its shape and type", label);
  if (byte_order == H5T_ORDER_LE || byte_order == H5T_ORDER_NONE)
    description.file_offset = dataset.getOffset();
  return description;
}

// Single values at the root or in a group other than /params, which may be misplaced parameters.
void read_other_values(const H5::Group& group, const std::string& path, Hdf5Description& description) {
  const auto record_value = [&](const std::string& name, const std::optional<Value>& value) {
    if (value) description.other_values[path + name] = *value;
  };
  const bool is_root = path == "/";
  if (!is_root) {
    for (const auto& [name, value] : read_attributes(group)) record_value(name, value);
  }
  if (path == "/inputs/" || path == "/outputs/") return;
  for (const std::string& name : list_links(group)) {
    if ((is_root && name == "params") || group.getLinkInfo(name).type != H5L_TYPE_HARD) continue;
    const H5O_type_t type = group.childObjType(name);
    if (type == H5O_TYPE_GROUP && is_root)
      read_other_values(group.openGroup(name), path + name + "/", description);
    if (type == H5O_TYPE_DATASET && has_internal_storage(group.openDataSet(name)))
      record_value(name, read_value(group.openDataSet(name)));
  }
}

std::map<std::string, Value> read_params(const H5::H5File& file) {
  std::map<std::string, Value> params;
  const auto add_param = [&](const std::string& name, const std::optional<Value>& value) {
    if (!value)
      throw_invalid_input("the parameter {:?} must be one value: a string, an integer or a float", name);
    require(params.emplace(name, *value).second, "the parameter {:?} is given twice", name);
  };
  if (const std::optional<H5::Group> group = open_group(file, "params")) {
    for (const auto& [name, value] : read_attributes(*group)) add_param(name, value);
  }
  for_each_dataset(file, "params",
                   [&](const std::string& name, const H5::DataSet& dataset, const std::string& /*label*/) {
                     add_param(name, read_value(dataset));
                   });
  return params;
}

void require_version_1(Hdf5Attributes root_attributes) {
  const auto get_text = [&](const std::string& name) {
    return std::visit([](const auto& value) { return fmt::to_string(value); },
                      root_attributes[name].value_or(std::string()));
  };
  require(get_text("format") == "lanecheck",
          "not a case file: the root attribute format must be \"lanecheck\"");
  require(get_text("version") == "1", "the root attribute version is {:?}; this lanecheck reads version 1",
          get_text("version"));
}

}  // namespace

Hdf5Description describe_file(const H5::H5File& file) {
  Hdf5Description description;
  const H5::Group root = file.openGroup("/");
  description.root_attributes = read_attributes(root);
  require_version_1(description.root_attributes);
  description.root_links = list_links(root);
  description.params = read_params(file);
  for (const char* group : {"inputs", "outputs"}) {
    for_each_dataset(file, group,
                     [&](const std::string& name, const H5::DataSet& dataset, const std::string& label) {
                       description.datasets.push_back(describe_dataset(group, name, dataset, label));
                     });
  }
  try {
    read_other_values(root, "/", description);
  } catch (const H5::Exception&) {
    throw_unreadable_header(file, "an object outside /params, /inputs and /outputs");
  }
  return description;
}

}  // namespace lanecheck
