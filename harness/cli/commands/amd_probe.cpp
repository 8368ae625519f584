#include "harness/cli/commands/amd_probe.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <random>

#include "golden/files/atomic_file.h"
#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/worker_selection.h"
#include "harness/report/report_files.h"
#include "harness/text_format.h"
#include "harness/worker/protocol.h"
#include "kernels/probe/amd_forms.h"
#include "reference/numerics/convert.h"

namespace lanecheck {
namespace amd_probe {
namespace {

constexpr int64_t kLaneCount = 1024;
constexpr std::string_view kFormatName = "lanecheck AMD instruction recording";

struct Form {
  uint32_t targets;
  DType source_type;  // int32 means random bits.
  DType result_type;
  int result_count;
  std::string_view name;
};

#define LANECHECK_DESCRIBE_FORM(targets, source_type, result_type, result_count, name, ...) \
  Form{targets, DType::source_type, DType::result_type, result_count, name},
constexpr std::array kForms{LANECHECK_AMD_FORMS(LANECHECK_DESCRIBE_FORM, LANECHECK_DESCRIBE_FORM)};
#undef LANECHECK_DESCRIBE_FORM

using Words = std::vector<uint32_t>;

uint32_t get_target_mask(std::string_view target) {
  const uint32_t mask = target == "gfx942"             ? kGfx942
                        : target == "gfx950"           ? kGfx950
                        : target.starts_with("gfx11")  ? kGfx11
                        : target.starts_with("gfx120") ? kGfx12
                                                       : 0;
  require(mask != 0, "instructions are recorded on gfx942, gfx950, gfx11 and gfx120x, not on {:?}", target);
  return mask;
}

// Each 64 lanes have their own spread of exponents, and the first 128 include zeros, limits and NaN.
uint32_t generate_word(DType type, int64_t lane, std::mt19937& random) {
  if (type == DType::int32) return random();
  const int max_exponent = std::ilogb(get_max_finite(type));
  const int spread = std::min(1 << lane / 64 % 8, max_exponent + 10);
  uint32_t word = 0;
  for (int64_t shift = 0; shift < 32; shift += 8 * get_element_bytes(type)) {
    const auto significand = static_cast<float>(static_cast<int32_t>(random()));
    float value = std::ldexp(significand, static_cast<int>(random() % (2 * spread + 1)) - spread - 31);
    if (lane < 128 && random() % 8 == 0) {
      constexpr std::array kEdges{0.0F,     1.0F,      244.0F,   456.0F,   60000.0F,
                                  65519.0F, 0x1p-127F, 0x1p127F, INFINITY, NAN};
      value = std::copysign(kEdges[random() % kEdges.size()], value);
    }
    word |= narrow_bits(type, value) << shift;
  }
  return word;
}

// (kLaneCount, kRegisterCount)
Words generate_operands(DType source_type, uint32_t target_mask) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): recordings from different GPUs must be comparable.
  std::mt19937 random(1);
  // RDNA3's WMMA requires that the halves of a wave hold the same factors.
  const bool repeats_halves = target_mask == kGfx11 && get_element_bytes(source_type) == 2;
  Words words(kLaneCount * kRegisterCount);
  for (int64_t index = 0; index < std::ssize(words); ++index) {
    const int64_t lane = index / kRegisterCount;
    const bool is_source = index % kRegisterCount >= kAccumulatorCount;
    words[index] = is_source && repeats_halves && lane % 32 >= 16
                       ? words[index - int64_t{16} * kRegisterCount]
                       : generate_word(is_source ? source_type : DType::f32, lane, random);
  }
  return words;
}

// (kLaneCount, form.result_count)
Words run_form(Worker& worker, const Form& form, const Words& operands) {
  constexpr int64_t kBytes = kLaneCount * kRegisterCount * sizeof(uint32_t);
  const CallSpec call{"amd_probe",
                      {{"form", int64_t{&form - kForms.data()}}, {"recipe", ""}},
                      {{"registers", 0, kBytes, 0, {{0, kBytes}}}},
                      {},
                      {{"registers", DType::int32, {kLaneCount, kRegisterCount}, {kRegisterCount, 1}, 0, 0}},
                      {}};
  std::byte* memory = worker.get_memory().map_bytes(kBytes);
  std::memcpy(memory, operands.data(), kBytes);
  worker.run_call({call, {}});
  const auto* registers = reinterpret_cast<const uint32_t*>(memory);
  Words results;
  for (int64_t lane = 0; lane < kLaneCount; ++lane)
    results.append_range(std::span(registers + lane * kRegisterCount, form.result_count));
  return results;
}

// The payloads of NaNs are not modelled.
bool are_words_equivalent(DType type, uint32_t first, uint32_t second) {
  if (type == DType::int32) return first == second;
  for (int64_t shift = 0; shift < 32; shift += 8 * get_element_bytes(type)) {
    const float x = widen_bits(type, first >> shift);
    const float y = widen_bits(type, second >> shift);
    if (std::bit_cast<uint32_t>(x) != std::bit_cast<uint32_t>(y) && !(std::isnan(x) && std::isnan(y)))
      return false;
  }
  return true;
}

std::unique_ptr<Worker> start_probe_worker(const ProbeOptions& options, std::string backend,
                                           std::string target) {
  CommonOptions common_options = options;
  common_options.target = std::move(target);
  KernelSelection kernels = options.kernels;
  kernels.backend = std::move(backend);
  kernels.plugin = options.installation.get_library_directory() / "liblanecheck_amd_probe.so";
  if (!std::filesystem::exists(kernels.plugin))
    throw EnvironmentError(fmt::format("{} is missing; `make hip` builds it", kernels.plugin));
  return start_worker(common_options, kernels, /*is_traced=*/false);
}

struct RecordedForm {
  const Form* form;
  Words operands;
  Words results;
};

struct Recording {
  std::string backend;
  std::string device;
  std::string target;
  std::vector<RecordedForm> forms{};
};

Recording read_recording(const std::string& path) {
  std::ifstream file(path);
  require(file.is_open(), "cannot read {}", path);
  try {
    const nlohmann::json root = nlohmann::json::parse(file);
    require(root.at("format") == kFormatName && root.at("version") == 1, "{} is not a {} of version 1", path,
            kFormatName);
    Recording recording{root.at("backend"), root.at("device"), root.at("target")};
    const uint32_t target_mask = get_target_mask(recording.target);
    for (const nlohmann::json& entry : root.at("forms")) {
      const std::string name = entry.at("name");
      const auto* form = std::ranges::find_if(kForms, [&](const Form& candidate) {
        return candidate.name == name && (candidate.targets & target_mask) != 0;
      });
      require(form != kForms.end(), "{} has the unknown form {:?}", path, name);
      const auto& [_, operands, results] =
          recording.forms.emplace_back(form, root.at("operands").at(get_name(form->source_type)).get<Words>(),
                                       entry.at("results").get<Words>());
      require(operands.size() == kLaneCount * kRegisterCount &&
                  std::ssize(results) == kLaneCount * form->result_count,
              "{} has the wrong number of operands or results for {:?}", path, name);
    }
    require(!recording.forms.empty(), "{} has no forms", path);
    return recording;
  } catch (const nlohmann::json::exception& error) {
    throw InvalidInputError(fmt::format("{} is not a {}: {}", path, kFormatName, error.what()));
  }
}

}  // namespace
}  // namespace amd_probe

void record_amd_instructions(const ProbeOptions& options) {
  using namespace amd_probe;
  const auto worker = start_probe_worker(
      options, options.kernels.backend.empty() ? "hip" : options.kernels.backend, options.target);
  const DeviceInfo device = worker->get_device();
  const uint32_t target_mask = get_target_mask(device.target);
  nlohmann::json operands_by_type;
  nlohmann::json forms;
  for (const Form& form : kForms) {
    if ((form.targets & target_mask) == 0) continue;
    nlohmann::json& operands = operands_by_type[get_name(form.source_type)];
    if (operands.is_null()) operands = generate_operands(form.source_type, target_mask);
    forms.push_back({{"name", form.name}, {"results", run_form(*worker, form, operands.get<Words>())}});
  }
  const nlohmann::json recording{{"format", kFormatName},
                                 {"version", 1},
                                 {"written_by", format_report_author(options.command_name)},
                                 {"backend", device.backend},
                                 {"device", device.name},
                                 {"target", device.target},
                                 {"operands", operands_by_type},
                                 {"forms", forms}};
  write_atomically(options.record_path, recording.dump() + "\n");
  fmt::print("recorded {} instruction forms in {}; please send that file to lanecheck's maintainers\n",
             forms.size(), options.record_path);
}

ExitStatus compare_amd_recording(const ProbeOptions& options, const std::string& path) {
  using namespace amd_probe;
  const Recording recording = read_recording(path);
  fmt::print("comparing the emulator with {}\n",
             escape_control_characters(
                 fmt::format("{} on {}, target {}", recording.backend, recording.device, recording.target)));
  const auto emulator = start_probe_worker(options, "amdgcn", recording.target);
  nlohmann::json units;
  size_t matching_form_count = 0;
  for (const auto& [form, operands, recorded] : recording.forms) {
    const Words emulated = run_form(*emulator, *form, operands);
    std::vector<size_t> differences;
    for (size_t index = 0; index < recorded.size(); ++index) {
      if (!are_words_equivalent(form->result_type, recorded[index], emulated[index]))
        differences.push_back(index);
    }
    units.push_back(
        {{"name", form->name}, {"matches", differences.empty()}, {"differing_results", differences.size()}});
    if (differences.empty()) {
      ++matching_form_count;
      continue;
    }
    const size_t first = differences.front();
    fmt::print(
        "{}\n  differs in {} of {} results, first in v{} of thread {}: recorded 0x{:08x}, emulated "
        "0x{:08x}\n",
        form->name, differences.size(), recorded.size(), kAccumulatorCount + first % form->result_count,
        first / form->result_count, recorded[first], emulated[first]);
  }
  fmt::print("{} of {} instruction forms match\n", matching_form_count, recording.forms.size());
  write_json_report(options, {{"backend", recording.backend},
                              {"device", recording.device},
                              {"target", recording.target},
                              {"units", units}});
  return matching_form_count == recording.forms.size() ? kPassed : kFailed;
}

}  // namespace lanecheck
