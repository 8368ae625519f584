#include "harness/run/build_digest.h"

#include <fstream>
#include <sstream>

#include "golden/files/digest.h"
#include "golden/files/golden_store.h"
#include "harness/interpose/run_protocol.h"

namespace lanecheck {

std::string compute_build_digest(const Installation& installation, const DeviceInfo& device,
                                 const std::string& plugin, const std::string& settings) {
  const std::filesystem::path libraries = installation.get_library_directory();
  std::vector<std::filesystem::path> binaries{
      installation.get_program_path(), installation.get_worker_path(),
      libraries / fmt::format("liblanecheck_{}.so", device.get_plugin_backend())};
  if (device.is_emulated()) {
    binaries.push_back(libraries / "liblanecheck_emu_traced.so");
    binaries.push_back(libraries / "liblanecheck_lanes.so");
  }
  if (device.emulates_compiled_code()) {
    for (const char* name : {"liblanecheck_emu.so", "liblanecheck_engine.so", interpose::kRuntimeLibrary,
                             interpose::kHipRuntimeLibrary})
      binaries.push_back(libraries / name);
  }
  if (!plugin.empty()) binaries.emplace_back(plugin);

  std::string digests;
  for (const std::filesystem::path& binary : binaries) {
    std::ostringstream contents;
    contents << std::ifstream(binary, std::ios::binary).rdbuf();
    digests += compute_text_digest(contents.view());
  }
  return compute_text_digest(fmt::format("{} {} {}", digests, model_build(), settings));
}

}  // namespace lanecheck
