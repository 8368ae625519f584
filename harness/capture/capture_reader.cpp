#include "harness/capture/capture_reader.h"

#include <limits>
#include <nlohmann/json.hpp>

#include "golden/files/digest.h"
#include "harness/capture/capture_format.h"
#include "reference/error.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

// The library would convert a negative or fractional number silently.
template <class Integer>
Integer parse_unsigned(const nlohmann::json& value) {
  require(value.is_number_unsigned() && std::in_range<Integer>(value.get<uint64_t>()),
          "a size or an address is not an integer from 0 to {}", std::numeric_limits<Integer>::max());
  return value.get<Integer>();
}

const nlohmann::json::array_t& get_array(const nlohmann::json& object, const char* key) {
  return object.at(key).get_ref<const nlohmann::json::array_t&>();
}

std::vector<int64_t> parse_sizes(const nlohmann::json& object, const char* key) {
  std::vector<int64_t> sizes;
  for (const nlohmann::json& size : get_array(object, key)) sizes.push_back(parse_unsigned<int64_t>(size));
  return sizes;
}

emulator::Index3 parse_index3(const nlohmann::json& object, const char* key) {
  const auto& sizes = get_array(object, key);
  require(sizes.size() == 3, "{} has {} sizes, not 3", key, sizes.size());
  return {parse_unsigned<unsigned>(sizes[0]), parse_unsigned<unsigned>(sizes[1]),
          parse_unsigned<unsigned>(sizes[2])};
}

}  // namespace

struct CaptureReader::State {
  CaseFile file;
  nlohmann::json manifest{};
  const Target* target = nullptr;
  uint64_t stored_bytes = 0;

  std::string_view find_bytes(const std::string& name) const {
    if (name.empty()) return {};
    const auto entry = file.inputs.find(name);
    require(entry != file.inputs.end(), "dataset {:?} is missing", name);
    return {entry->second.get_data<char>(), static_cast<size_t>(entry->second.get_byte_count())};
  }

  CapturedLaunch parse_launch(const nlohmann::json& entry) const {
    // Ranges may share a dataset, so a small file could describe any amount of memory.
    constexpr uint64_t kMaxExpansion = 1024;
    constexpr uint64_t kAlwaysPermittedBytes = uint64_t{1} << 30;
    uint64_t total_bytes = 0;
    const auto copy_bytes = [&](const nlohmann::json& object, const char* key) {
      const std::string_view bytes = find_bytes(object.at(key).get<std::string>());
      total_bytes += bytes.size();
      require(total_bytes <= std::max(kAlwaysPermittedBytes, kMaxExpansion * stored_bytes),
              "a launch has over {} times the file's data", kMaxExpansion);
      return std::string(bytes);
    };
    CapturedLaunch launch{.code = copy_bytes(entry, "code"),
                          .kernel = entry.at("kernel"),
                          .allows_fusion = entry.at("allows_fusion"),
                          .fusion_record = copy_bytes(entry, "fusion_record"),
                          .config = {parse_index3(entry, "grid"), parse_index3(entry, "block"),
                                     parse_unsigned<uint32_t>(entry.at("shared_bytes")),
                                     entry.at("shared_opt_in"), parse_index3(entry, "cluster")},
                          .arguments = copy_bytes(entry, "arguments"),
                          .gpu_error = entry.at("gpu_error")};
    for (const nlohmann::json& tensor : get_array(entry, "tensors")) {
      launch.tensors.push_back({tensor.at("name"), parse_unsigned<uint64_t>(tensor.at("address")),
                                tensor.at("dtype"), parse_unsigned<int64_t>(tensor.at("element_bytes")),
                                parse_sizes(tensor, "shape"), parse_sizes(tensor, "strides")});
    }
    const auto add_range = [&](auto& ranges, const auto& key, const nlohmann::json& range) {
      require(ranges.try_emplace(key, copy_bytes(range, "before"), copy_bytes(range, "after")).second,
              "an address or a variable is listed twice");
    };
    for (const nlohmann::json& range : get_array(entry, "memory"))
      add_range(launch.memory, parse_unsigned<uint64_t>(range.at("address")), range);
    for (const nlohmann::json& range : get_array(entry, "variables"))
      add_range(launch.variables, range.at("name").get<std::string>(), range);
    validate_launch(launch);
    return launch;
  }

  void verify_contents() {
    for (const auto& [name, tensor] : file.inputs) {
      throw_if_cancelled();
      require(tensor.get_dtype() == DType::uint8 && tensor.size() > 0 &&
                  compute_text_digest(find_bytes(name)) == name,
              "dataset {:?} does not match its digest", name);
      stored_bytes += tensor.get_byte_count();
    }
    manifest = nlohmann::json::parse(find_bytes(file.get_attribute("digest")));
    const auto version = parse_unsigned<int64_t>(manifest.at("version"));
    require(version == kCaptureVersion, "its version is {}, and this lanecheck reads {}", version,
            kCaptureVersion);
    target = &find_target(manifest.at("target").get<std::string>());
    require(target->vendor == Vendor::nvidia, "target {} does not run PTX", target->name);
    require(!get_array(manifest, "launches").empty(), "it has no launch");
    for (const nlohmann::json& entry : get_array(manifest, "launches")) {
      throw_if_cancelled();
      parse_launch(entry);
    }
  }
};

CaptureReader::CaptureReader(CaseFile file) : state_(std::make_unique<State>(std::move(file))) {
  try {
    state_->verify_contents();
  } catch (const nlohmann::json::exception& error) {
    throw_invalid_input("the capture is invalid: its manifest is malformed: {:.160}", error.what());
  } catch (const InvalidInputError& error) {
    throw_invalid_input("the capture is invalid: {}", error.what());
  }
}

CaptureReader::~CaptureReader() = default;

const Target& CaptureReader::get_target() const { return *state_->target; }

int64_t CaptureReader::get_launch_count() const {
  return std::ssize(get_array(state_->manifest, "launches"));
}

CapturedLaunch CaptureReader::read_launch(int64_t index) const {
  return state_->parse_launch(get_array(state_->manifest, "launches").at(index));
}

}  // namespace lanecheck
