#include "harness/capture/capture_writer.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "golden/files/digest.h"
#include "harness/capture/capture_format.h"
#include "harness/replay/launch_replay.h"
#include "reference/error.h"

namespace lanecheck {

std::string store_capture_bytes(CaseFile& file, std::string_view bytes) {
  if (bytes.empty()) return {};
  std::string name = compute_text_digest(bytes);
  if (!file.inputs.contains(name)) {
    const Tensor tensor(DType::uint8, {std::ssize(bytes)});
    std::memcpy(tensor.get_address(0), bytes.data(), bytes.size());
    file.inputs[name] = tensor;
  }
  return name;
}

struct CaptureWriter::State {
  const Target& target;
  CaseFile file{};
  nlohmann::json launches = nlohmann::json::array();
  std::map<std::string, std::string> fusion_records{};  // By the code's digest, the options and the kernel.
};

CaptureWriter::CaptureWriter(const Target& target) : state_(std::make_unique<State>(target)) {}

CaptureWriter::~CaptureWriter() = default;

void CaptureWriter::add_launch(CapturedLaunch launch, const emulator::ptx::ModuleOptions& options) {
  validate_launch(launch);
  launch.allows_fusion = options.allows_fusion;
  const std::string key = fmt::format("{} {} {} {}", compute_text_digest(launch.code), options.allows_fusion,
                                      fmt::join(options.ptxas_options, " "), launch.kernel);
  const auto [record, is_new] = state_->fusion_records.try_emplace(key);
  try {
    if (is_new) {
      emulator::ptx::Module module(launch.code, state_->target, options);
      record->second = read_fusion_record(module, launch.kernel);
    }
  } catch (const InvalidInputError&) {
    record->second.clear();  // A replay reports what is wrong with the code.
  }
  launch.fusion_record = record->second;
  drop_unaccessed_pages(launch, state_->target);
  add_prepared_launch(launch);
}

void CaptureWriter::add_prepared_launch(const CapturedLaunch& launch) {
  using nlohmann::json;
  validate_launch(launch);
  const auto store_bytes = [&](std::string_view bytes) { return store_capture_bytes(state_->file, bytes); };
  const auto store_range = [&](const char* key, json value, const CapturedBytes& bytes) {
    return json{
        {key, std::move(value)}, {"before", store_bytes(bytes.before)}, {"after", store_bytes(bytes.after)}};
  };
  const auto serialize_size = [](emulator::Index3 size) { return json{size.x, size.y, size.z}; };
  json entry{{"kernel", launch.kernel},
             {"code", store_bytes(launch.code)},
             {"allows_fusion", launch.allows_fusion},
             {"fusion_record", store_bytes(launch.fusion_record)},
             {"grid", serialize_size(launch.config.grid)},
             {"block", serialize_size(launch.config.block)},
             {"cluster", serialize_size(launch.config.cluster)},
             {"shared_bytes", launch.config.dynamic_shared_bytes},
             {"shared_opt_in", launch.config.shared_opt_in},
             {"arguments", store_bytes(launch.arguments)},
             {"gpu_error", launch.gpu_error}};
  entry["tensors"] = entry["memory"] = entry["variables"] = json::array();
  for (const CapturedTensor& tensor : launch.tensors) {
    entry["tensors"].push_back({{"name", tensor.name},
                                {"address", tensor.address},
                                {"dtype", tensor.dtype},
                                {"element_bytes", tensor.element_bytes},
                                {"shape", tensor.shape},
                                {"strides", tensor.strides}});
  }
  for (const auto& [address, bytes] : launch.memory)
    entry["memory"].push_back(store_range("address", address, bytes));
  for (const auto& [name, bytes] : launch.variables)
    entry["variables"].push_back(store_range("name", name, bytes));
  state_->launches.push_back(std::move(entry));
}

CaseFile CaptureWriter::build_file() const {
  require(!state_->launches.empty(), "no kernel was launched, so there is nothing to capture");
  CaseFile file = state_->file;
  const nlohmann::json manifest{
      {"version", kCaptureVersion}, {"target", state_->target.name}, {"launches", state_->launches}};
  file.attributes["op"] = kCaptureOperator;
  file.attributes["digest"] = store_capture_bytes(file, manifest.dump());
  return file;
}

void CaptureWriter::write_file(const std::filesystem::path& path) const {
  write_case_file(path, build_file());
}

}  // namespace lanecheck
