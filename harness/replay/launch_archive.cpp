#include "harness/replay/launch_archive.h"

#include <cereal/archives/binary.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>
#include <fstream>

#include "reference/error.h"

namespace lanecheck {

// cereal finds these by argument-dependent lookup.
// NOLINTBEGIN(misc-use-internal-linkage)
void serialize(auto& archive, CapturedTensor& tensor) {
  archive(tensor.name, tensor.address, tensor.dtype, tensor.element_bytes, tensor.shape, tensor.strides);
}

void serialize(auto& archive, CapturedBytes& bytes) { archive(bytes.before, bytes.after); }

void serialize(auto& archive, ArchivedLaunch& archived) {
  CapturedLaunch& launch = archived.launch;
  archive(archived.target, launch.code, launch.kernel, launch.allows_fusion, launch.fusion_record,
          cereal::binary_data(&launch.config, sizeof launch.config), launch.arguments, launch.tensors,
          launch.memory, launch.variables, launch.gpu_error);
}
// NOLINTEND(misc-use-internal-linkage)

void write_launch_archive(const std::filesystem::path& stem, const ArchivedLaunch& archived) {
  std::ofstream file(stem, std::ios::binary);
  try {
    cereal::BinaryOutputArchive{file}(archived);
  } catch (const cereal::Exception&) {
    file.setstate(std::ios::failbit);
  }
  if (!file.flush()) throw EnvironmentError(fmt::format("cannot write {}; set TMPDIR", stem.string()));
  std::filesystem::rename(stem, stem.string() + kLaunchExtension);
}

ArchivedLaunch read_launch_archive(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  ArchivedLaunch archived;
  try {
    cereal::BinaryInputArchive{file}(archived);
  } catch (const cereal::Exception&) {
    throw EnvironmentError("cannot read " + path.string());
  }
  return archived;
}

}  // namespace lanecheck
