#include <algorithm>

#include "harness/cli/commands/amd_probe.h"
#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/wgmma_probe.h"
#include "harness/cli/commands/worker_selection.h"
#include "harness/report/progress.h"
#include "harness/worker/protocol.h"
#include "reference/numerics/checksum.h"

namespace lanecheck {
namespace {

constexpr int64_t kThreadCount = 256;

// As kernels/probe/probe.cu writes it.
struct ThreadResult {
  uint64_t checksum;
  uint64_t first_result;
};

const ThreadResult* run_unit(Worker& worker, UnaryUnit unit, int bucket_count, int step) {
  const int64_t bytes = bucket_count * kThreadCount * static_cast<int64_t>(sizeof(ThreadResult));
  const CallSpec call{
      "probe",
      {{"unit", std::string(get_name(unit))},
       {"bucket_step", int64_t{step}},
       {"input_step", int64_t{get_input_step(unit)}},
       {"recipe", ""}},
      {{"results", 0, bytes, 0, {{0, bytes}}}},
      {},
      {{"results", DType::int64, {bucket_count, kThreadCount, 2}, {2 * kThreadCount, 2, 1}, 0, 0}},
      {}};
  std::byte* memory = worker.get_memory().map_bytes(bytes);
  std::fill_n(memory, bytes, std::byte{0xff});
  worker.run_call({call, {}});
  return reinterpret_cast<const ThreadResult*>(memory);
}

// The checksum's weights add up to 2^46, so it does not detect a wrong sign or exponent that a whole bucket
// shares. The raw results do.
bool is_bucket_matching(UnaryUnit unit, int bucket, const ThreadResult* threads) {
  uint64_t checksum = 0;
  for (int64_t thread = 0; thread < kThreadCount; ++thread) {
    checksum += threads[thread].checksum;
    if (threads[thread].first_result !=
        apply_unary_unit(unit, static_cast<uint32_t>(bucket * int64_t{kBucketSize} + thread)))
      return false;
  }
  return checksum == compute_bucket_checksum(unit, bucket);
}

std::vector<UnaryUnit> list_supported_units(const Target& target) {
  const int nvidia_generation = target.vendor == Vendor::nvidia ? target.generation : 0;
  std::vector<UnaryUnit> units;
  std::ranges::copy_if(get_all_unary_units(), std::back_inserter(units),
                       [&](UnaryUnit unit) { return get_required_generation(unit) <= nvidia_generation; });
  return units;
}

}  // namespace

ExitStatus run_probe_command(const ProbeOptions& options) {
  if (!options.compare_path.empty()) return compare_amd_recording(options, options.compare_path);
  if (!options.record_path.empty()) {
    record_amd_instructions(options);
    return compare_amd_recording(options, options.record_path);
  }
  const std::unique_ptr<Worker> worker = start_worker(options, options.kernels, /*is_traced=*/true);
  const DeviceInfo device = worker->get_device();
  if (device.is_emulated() && options.kernels.backend.empty())
    throw EnvironmentError("probe needs a GPU, and none was found");
  const int step = options.bucket_step;
  const int bucket_count = (kBucketCount + step - 1) / step;
  fmt::print("probing {}: {}\n", format_device(device),
             step == 1 ? "all 2^32 inputs"
                       : fmt::format("only {} of {} buckets of inputs", bucket_count, kBucketCount));

  nlohmann::json units = nlohmann::json::array();
  bool all_match = true;
  const std::vector<UnaryUnit> supported_units = list_supported_units(find_target(device.target));
  const bool has_wgmma = device.backend == "cuda" && find_target(device.target).generation == 90;
  const auto wgmma_types = std::span(kWgmmaProbeTypes).first(has_wgmma ? kWgmmaProbeTypes.size() : 0);
  Progress progress("probe", supported_units.size() + wgmma_types.size());
  for (const UnaryUnit unit : supported_units) {
    const ThreadResult* results = run_unit(*worker, unit, bucket_count, step);
    std::vector<int> differing_buckets(bucket_count);
#pragma omp parallel for schedule(dynamic)
    for (int i = 0; i < bucket_count; ++i)
      differing_buckets[i] = is_bucket_matching(unit, i * step, results + i * kThreadCount) ? -1 : i * step;
    std::erase(differing_buckets, -1);
    all_match = all_match && differing_buckets.empty();
    units.push_back({{"name", get_name(unit)},
                     {"matches", differing_buckets.empty()},
                     {"differing_buckets", differing_buckets}});
    progress.advance_step(differing_buckets.empty()
                              ? fmt::format("{:<14}matches\n", get_name(unit))
                              : fmt::format("{:<14}differs in {} buckets, the first from input 0x{:08x}\n",
                                            get_name(unit), differing_buckets.size(),
                                            differing_buckets.front() * int64_t{kBucketSize}));
  }
  for (const DType type : wgmma_types) {
    const std::vector<int> differing_tiles = probe_wgmma(*worker, type);
    const std::string name = fmt::format("wgmma.{}", type == DType::f32 ? "tf32" : get_name(type));
    all_match = all_match && differing_tiles.empty();
    units.push_back(
        {{"name", name}, {"matches", differing_tiles.empty()}, {"differing_buckets", differing_tiles}});
    progress.advance_step(differing_tiles.empty()
                              ? fmt::format("{:<14}matches\n", name)
                              : fmt::format("{:<14}differs in {} of {} random tiles\n", name,
                                            differing_tiles.size(), kWgmmaProbeTileCount));
  }
  write_json_report(options, {{"backend", device.backend},
                              {"device", device.name},
                              {"target", device.target},
                              {"buckets", bucket_count},
                              {"units", units}});
  return all_match ? kPassed : kFailed;
}

}  // namespace lanecheck
