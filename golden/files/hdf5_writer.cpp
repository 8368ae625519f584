#include "golden/files/hdf5_writer.h"

#include "golden/files/digest.h"
#include "golden/files/hdf5_client.h"

namespace lanecheck {
namespace {

// bf16 and FP8 are stored as unsigned integers with the attribute dtype.
Hdf5Dataset make_dataset(const std::string& group, const std::string& name, const Tensor& tensor) {
  using enum StoredType::Kind;
  const DType dtype = tensor.get_dtype();
  Hdf5Dataset dataset{
      group, name, {}, true, {unsigned_integer, tensor.get_element_size(), dtype}, tensor.get_shape()};
  if (dtype == DType::f16 || dtype == DType::f32) {
    dataset.type.kind = named;
  } else if (is_float(dtype)) {
    dataset.attributes["dtype"] = std::string(get_name(dtype));
  } else if (dtype != DType::uint8) {
    dataset.type.kind = signed_integer;
  }
  return dataset;
}

Hdf5Description make_description(const CaseFile& contents) {
  Hdf5Description description;
  description.root_attributes = {{"format", std::string("lanecheck")}, {"version", int64_t{1}}};
  description.root_attributes.insert(contents.attributes.begin(), contents.attributes.end());
  description.params.insert(contents.params.begin(), contents.params.end());
  for (const auto& [name, tensor] : contents.inputs)
    description.datasets.push_back(make_dataset("inputs", name, tensor));
  for (const auto& [name, digest] : contents.generated_inputs) {
    description.datasets.push_back(
        {"inputs", name, {{"generated", digest}}, false, {StoredType::Kind::unsigned_integer, 1}});
  }
  for (const auto& [name, tensor] : contents.outputs) {
    description.datasets.push_back(make_dataset("outputs", name, tensor));
    if (contents.compact_outputs.contains(name))
      description.datasets.back().attributes["written_only"] = int64_t{1};
  }
  return description;
}

}  // namespace

std::string serialize_hdf5(const CaseFile& contents) {
  const Hdf5Description description = make_description(contents);
  Hdf5Layout layout;
  run_hdf5_operation(Hdf5Operation::create, [&](const Hdf5Channel& channel) {
    channel.send_message(description);
    layout = channel.receive_message<Hdf5Layout>();
  });

  constexpr size_t kMaxTrailerBytes = 64;
  std::string image;
  image.reserve(layout.file_bytes + kMaxTrailerBytes);
  image.resize(layout.file_bytes);
  for (const auto& [offset, block] : layout.metadata_blocks) image.replace(offset, block.size(), block);
  for (size_t index = 0; index < description.datasets.size(); ++index) {
    const Hdf5Dataset& dataset = description.datasets[index];
    if (!dataset.has_data) continue;
    const Tensor& tensor = (dataset.group == "inputs" ? contents.inputs : contents.outputs).at(dataset.name);
    image.replace(layout.dataset_offsets.at(index), tensor.get_byte_count(), tensor.get_data<char>(),
                  tensor.get_byte_count());
  }
  // Part of format version 1. HDF5 ignores what follows its data.
  image += "\nlanecheck seal " + compute_text_digest(image);
  return image;
}

}  // namespace lanecheck
