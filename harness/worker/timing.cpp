#include "harness/worker/timing.h"

#include <algorithm>
#include <array>
#include <functional>

namespace lanecheck {
namespace {

// Launches rotate over copies of the buffers, so that inputs come from memory and not from the L2 cache.
constexpr int64_t kRotatedBytes = int64_t{1} << 30;
constexpr int64_t kMaxCopyCount = 1024;
constexpr int64_t kMinLaunchCount = 8;
constexpr int kWarmupReplayCount = 3;
constexpr int kTimedReplayCount = 21;
constexpr int kRoundCount = 11;
constexpr int kTimedReplaysPerRound = 3;

using EnqueueFunction = std::function<void(int64_t copy_index)>;

double compute_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double measure_median_seconds(const lc_runtime& runtime, int64_t copy_count, int replay_count,
                              const EnqueueFunction& enqueue_launch) {
  const int64_t launch_count = (kMinLaunchCount + copy_count - 1) / copy_count * copy_count;
  throw_on_error(runtime.begin_capture());
  for (int64_t index = 0; index < launch_count; ++index) enqueue_launch(index % copy_count);
  throw_on_error(runtime.end_capture());
  std::vector<double> seconds(kWarmupReplayCount + replay_count);
  for (double& replay_seconds : seconds) throw_on_error(runtime.replay(&replay_seconds));
  return compute_median({seconds.begin() + kWarmupReplayCount, seconds.end()}) /
         static_cast<double>(launch_count);
}

// The builds alternate on the same memory, in an order that changes each round, so that clock drift affects
// both equally.
KernelTiming measure_alternating(const lc_runtime& runtime, int64_t copy_count,
                                 const std::array<EnqueueFunction, 2>& builds) {
  std::array<std::vector<double>, 2> seconds;
  std::vector<double> ratios;
  for (int round_index = 0; round_index < kRoundCount; ++round_index) {
    for (const int build : {round_index % 2, 1 - round_index % 2})
      seconds[build].push_back(
          measure_median_seconds(runtime, copy_count, kTimedReplaysPerRound, builds[build]));
    ratios.push_back(seconds[0].back() / seconds[1].back());
  }
  return {.seconds = compute_median(seconds[0]),
          .baseline = BaselineTiming{compute_median(seconds[1]), compute_median(ratios),
                                     std::ranges::min(ratios), std::ranges::max(ratios)}};
}

}  // namespace

KernelTiming measure_launch_times(const TimeRequest& request, const Device& device,
                                  const Device* baseline_device, const std::byte* host_copy) {
  const lc_runtime& runtime = device.get_runtime();
  const int64_t read_bytes = request.read_bytes / 16 * 16;
  const int64_t written_bytes = request.written_bytes / 16 * 16;
  const int64_t traffic_bytes = read_bytes + written_bytes;
  const int64_t baseline_bytes = request.baseline ? request.baseline->call.get_byte_count() : 0;
  const int64_t stride =
      (std::max({request.call.get_byte_count(), baseline_bytes, traffic_bytes + 256}) + 255) / 256 * 256;
  const int64_t copy_count =
      std::clamp<int64_t>(kRotatedBytes / std::max<int64_t>(traffic_bytes, 1), 2, kMaxCopyCount);
  const Device::Allocation memory = device.allocate_memory(copy_count * stride);
  const auto get_copy = [&](int64_t copy_index) { return memory.get() + copy_index * stride; };
  for (int64_t copy_index = 0; copy_index < copy_count; ++copy_index)
    throw_on_error(runtime.upload(get_copy(copy_index), host_copy, request.call.get_byte_count()));

  const auto make_enqueue_function = [&](const Device& build, const CallSpec& call) -> EnqueueFunction {
    return [&](int64_t copy_index) {
      build.launch_call(call, get_buffer_addresses(call, get_copy(copy_index)));
    };
  };
  const EnqueueFunction enqueue_launch = make_enqueue_function(device, request.call);
  KernelTiming timing =
      baseline_device == nullptr
          ? KernelTiming{measure_median_seconds(runtime, copy_count, kTimedReplayCount, enqueue_launch)}
          : measure_alternating(
                runtime, copy_count,
                {enqueue_launch, make_enqueue_function(*baseline_device, request.baseline->call)});
  timing.copy_seconds =
      measure_median_seconds(runtime, copy_count, kTimedReplayCount, [&](int64_t copy_index) {
        std::byte* source = get_copy(copy_index);
        throw_on_error(
            runtime.stream_bytes(source, read_bytes, source + (read_bytes + 255) / 256 * 256, written_bytes));
      });
  return timing;
}

}  // namespace lanecheck
