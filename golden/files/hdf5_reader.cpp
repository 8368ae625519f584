#include <algorithm>

#include "golden/files/hdf5_client.h"
#include "golden/files/readers.h"
#include "reference/error.h"
#include "reference/parallel.h"
#include "reference/tensor/storage.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {
namespace {

constexpr std::array<const char*, 3> kGoldenAttributes{"case", "digest", "model_build"};
constexpr std::array<const char*, 3> kGroupNames{"params", "inputs", "outputs"};

// Returns an empty string if the attribute is absent.
std::string get_attribute_text(const Hdf5Attributes& attributes, const std::string& name) {
  const auto found = attributes.find(name);
  if (found == attributes.end()) return {};
  const std::optional<Value>& value = found->second;
  if (!value) throw_invalid_input("attribute {:?} must be one value: a string, an integer or a float", name);
  return to_string(*value);
}

// Lets read_case_file() report an attribute such as /Recipe or /outputs/q_out/recipe.
void record_misplaced_attributes(const Hdf5Attributes& attributes, const std::string& path,
                                 CaseFile& contents) {
  for (const auto& [name, value] : attributes) {
    if (std::ranges::contains(kCallAttributes, get_lowercase_name(name)) &&
        !(path == "/" && contents.attributes.contains(name)))
      contents.other_values[path + name] = value ? to_string(*value) : "an array";
  }
}

CaseFile convert_metadata(const Hdf5Description& description) {
  for (const std::string& name : description.root_links) {
    const std::string lowercase = get_lowercase_name(name);
    require(name == lowercase || !std::ranges::contains(kGroupNames, lowercase),
            "{:?} would be ignored; name it /{}", "/" + name, lowercase);
  }
  CaseFile contents;
  for (const auto& [name, value] : description.root_attributes) {
    if (std::ranges::contains(kCallAttributes, name) || std::ranges::contains(kGoldenAttributes, name)) {
      contents.attributes[name] = get_attribute_text(description.root_attributes, name);
    } else if (name != "format" && name != "version") {
      contents.other_attributes.insert(name);
      if (value) contents.other_values["/" + name] = to_string(*value);
    }
  }
  record_misplaced_attributes(description.root_attributes, "/", contents);
  for (const auto& [path, value] : description.other_values) contents.other_values[path] = to_string(value);
  contents.params.insert(description.params.begin(), description.params.end());
  return contents;
}

StoredTensor make_stored_tensor(const Hdf5Dataset& dataset) {
  const std::string label = fmt::format("{:?}", fmt::format("/{}/{}", dataset.group, dataset.name));
  for (const auto& [name, value] : dataset.attributes) {
    require(get_lowercase_name(name) != "dtype" || dataset.attributes.contains("dtype"),
            "attribute {:?} of {} would be ignored; name it dtype", name, label);
  }
  return {dataset.name,
          label,
          dataset.type,
          dataset.shape,
          get_attribute_text(dataset.attributes, "dtype"),
          "the attribute dtype"};
}

void receive_regions(const Hdf5Channel& channel, const Tensor& tensor) {
  const Shape strides = make_dense_strides(tensor.get_shape());
  const int64_t element_bytes = tensor.get_element_size();
  std::vector<std::byte> buffer;
  while (const auto region = channel.receive_message<std::optional<Hdf5Region>>()) {
    throw_if_cancelled();
    int64_t first_index = 0;
    for (int axis = 0; axis < tensor.get_rank(); ++axis) {
      const int64_t origin = region->origin.at(axis);
      require(origin >= 0 && region->shape.at(axis) <= tensor.get_dim(axis) - origin,
              "the file is damaged: a chunk is outside its dataset");
      first_index += origin * strides[axis];
    }
    const Range elements{0, count_elements(region->shape)};
    buffer.resize(elements.size() * element_bytes);
    channel.receive_bytes(buffer.data(), buffer.size());
    StridedLayout(region->shape, strides)
        .for_each_run(elements, [&](int64_t index, int64_t offset, int64_t count) {
          copy_nonzero_pages(tensor.get_address(first_index + offset), &buffer[index * element_bytes],
                             count * element_bytes);
        });
  }
}

CaseFile receive_contents(const Hdf5Channel& channel, const InputFile& file) {
  channel.send_descriptor(file.get_descriptor());
  const auto description = channel.receive_message<Hdf5Description>();
  CaseFile contents = convert_metadata(description);
  uint64_t total_bytes = 0;
  for (const Hdf5Dataset& dataset : description.datasets)
    require_file_within_limit(total_bytes += get_stored_bytes(make_stored_tensor(dataset)));

  for (size_t index = 0; index < description.datasets.size(); ++index) {
    const Hdf5Dataset& dataset = description.datasets[index];
    const bool is_input = dataset.group == "inputs";
    record_misplaced_attributes(dataset.attributes, fmt::format("/{}/{}/", dataset.group, dataset.name),
                                contents);
    if (is_input && dataset.attributes.contains("generated")) {
      contents.generated_inputs[dataset.name] = get_attribute_text(dataset.attributes, "generated");
      continue;
    }
    if (!is_input && dataset.attributes.contains("written_only"))
      contents.compact_outputs.insert(dataset.name);
    const StoredTensor stored = make_stored_tensor(dataset);
    require(dataset.has_data, "{} has no data", stored.label);
    (is_input ? contents.inputs : contents.outputs)[dataset.name] = decode_tensor(stored, [&](DType dtype) {
      if (dataset.file_offset) return file.read_tensor(*dataset.file_offset, dtype, dataset.shape);
      channel.send_message(std::optional(index));
      return fill_tensor(dtype, dataset.shape,
                         [&](const Tensor& tensor) { receive_regions(channel, tensor); });
    });
  }
  channel.send_message(std::optional<size_t>());
  return contents;
}

}  // namespace

CaseFile read_hdf5(const InputFile& file) {
  CaseFile contents;
  try {
    run_hdf5_operation(Hdf5Operation::read,
                       [&](const Hdf5Channel& channel) { contents = receive_contents(channel, file); });
  } catch (const ChannelClosedError&) {
    throw_invalid_input("the file is damaged: the HDF5 library crashes or hangs on it");
  }
  return contents;
}

}  // namespace lanecheck
