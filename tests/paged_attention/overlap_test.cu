// xqa reads the lengths and tables while the previous kernel still runs. Only a GPU overlaps launches, so
// this test calls the launcher directly, after a kernel that corrects them late.
#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>

#include "kernels/paged_attention/launchers.h"
#include "tests/emulator/backend.h"

namespace lanecheck::kernels::attention {
namespace {

constexpr int kHeadDim = 64;
constexpr int kGroup = 4;
constexpr int kPageSize = 16;
constexpr int kPagesPerSequence = 16;

// The cumulative token counts, the lengths and the table, in one array.
using Indices = std::vector<int32_t>;

__global__ void copy_after_delay(int32_t* destination, const int32_t* source, int count) {
  constexpr int64_t kDelayCycles = 200'000;
  device::allow_next_launch();
  for (const int64_t start = clock64(); clock64() - start < kDelayCycles;) {
  }
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x))
    destination[i] = source[i];
}

// A step of two tokens for each sequence, with one KV head.
class DecodeStep {
 public:
  DecodeStep(int batch, int64_t shared_bytes) : batch_(batch), indices_(2 * batch + 1 + count_pages()) {
    for (int i = 0; i <= batch; ++i) indices_[i] = 2 * i;
    for (int i = 0; i < batch; ++i) indices_[get_length_index(i)] = 100 + static_cast<int>(random_() % 150);
    std::iota(indices_.begin() + get_table_index(), indices_.end(), 0);
    live_indices_ = gpu_.upload(indices_);
    final_indices_ = gpu_.upload(indices_);

    const auto make_cache = [&] {
      return PagedCache{
          .data = reinterpret_cast<unsigned char*>(make_random_values(count_pages() * kPageSize * kHeadDim)),
          .block_size = Divisor(kPageSize),
          .block_stride = int64_t{kPageSize} * kHeadDim,
          .token = {.tile = {}, .tile_stride = 0, .stride = kHeadDim}};
    };
    params_.query = {make_random_values(count_outputs()), int64_t{kGroup} * kHeadDim, kHeadDim};
    params_.output = params_.query;
    params_.keys = make_cache();
    params_.values = make_cache();
    params_.paging = {.first_tokens = live_indices_,
                      .lengths = live_indices_ + get_length_index(0),
                      .table = live_indices_ + get_table_index(),
                      .table_stride = kPagesPerSequence,
                      .block_size = Divisor(kPageSize),
                      .batch = batch,
                      .window = INT32_MAX,
                      .lengths_count_new_tokens = true,
                      .causal = true};
    params_.dtype = LC_F16;
    params_.token_count = 2 * batch;
    params_.kv_heads = 1;
    params_.group = kGroup;
    params_.head_dim = kHeadDim;
    params_.capacity = kPagesPerSequence * kPageSize;
    params_.pages = count_pages();
    params_.scale = 1;
    resources_ = {gpu_.device.multiprocessors, std::min(shared_bytes, gpu_.device.shared_memory_bytes), 0};
    workspace_ = gpu_.allocate(get_xqa_launcher().get_workspace_bytes(params_, resources_));
  }

  const Indices& get_indices() const { return indices_; }
  int get_length_index(int sequence) const { return batch_ + 1 + sequence; }
  int get_table_index() const { return get_length_index(batch_); }

  // `initial` is in memory when the launch starts. If `is_corrected`, the previous kernel then replaces it.
  std::vector<uint16_t> compute_output(const Indices& initial, bool is_corrected) {
    params_.output.data = gpu_.allocate_zeros<uint16_t>(count_outputs());
    testing::require_success(
        gpu_.runtime.upload(live_indices_, initial.data(), initial.size() * sizeof(int32_t)));
    // In a graph, no delay of the host can separate the launches.
    testing::require_success(gpu_.runtime.begin_capture());
    if (is_corrected) {
      device::launch(copy_after_delay, {.grid = 1, .block = 256, .stream = gpu_.stream}, live_indices_,
                     final_indices_, static_cast<int>(initial.size()));
    }
    get_xqa_launcher().launch(params_, resources_, workspace_, gpu_.stream);
    testing::require_success(gpu_.runtime.end_capture());
    double seconds = 0;
    testing::require_success(gpu_.runtime.replay(&seconds));
    return gpu_.download(params_.output.data, count_outputs());
  }

 private:
  int count_pages() const { return batch_ * kPagesPerSequence; }
  int count_outputs() const { return 2 * batch_ * kGroup * kHeadDim; }

  // In f16, with magnitudes from 1/8 to 1.
  uint16_t* make_random_values(int count) {
    std::vector<uint16_t> values(count);
    for (uint16_t& value : values) value = (random_() & 0x8bff) | 0x3000;
    return gpu_.upload(values);
  }

  testing::Backend gpu_;
  std::mt19937 random_;
  int batch_;
  Indices indices_;
  int32_t* live_indices_;
  int32_t* final_indices_;
  Params params_{};
  Resources resources_{};
  void* workspace_;
};

// The second batch needs more than the smallest snapshot, and the third has no room for one.
const std::pair<int, int64_t> kBatchesAndSharedBytes[] = {{5, INT64_MAX}, {300, INT64_MAX}, {300, 19'200}};

TEST_CASE("xqa uses the lengths and pages that the previous kernel leaves") {
  for (const auto& sizes : kBatchesAndSharedBytes) {
    const int batch = sizes.first;
    DecodeStep step(batch, sizes.second);
    const std::vector<uint16_t> expected = step.compute_output(step.get_indices(), /*is_corrected=*/false);
    const std::map<std::string, std::function<void(Indices&)>> changes{
        {"first length", [&](Indices& stale) { stale[step.get_length_index(0)] -= 1; }},
        {"last length", [&](Indices& stale) { stale[step.get_length_index(batch - 1)] -= 70; }},
        {"token count", [&](Indices& stale) { stale[batch - 1] += 1; }},
        {"first page", [&](Indices& stale) { stale[step.get_table_index()] = 1; }}};
    for (const auto& change : changes) {
      INFO("batch ", batch, ", ", sizes.second, " bytes of shared memory, stale ", change.first);
      Indices stale = step.get_indices();
      change.second(stale);
      CHECK((step.compute_output(stale, /*is_corrected=*/false) != expected));
      CHECK((step.compute_output(stale, /*is_corrected=*/true) == expected));
    }
  }
}

TEST_CASE("xqa stays within its tensors whatever the lengths and pages were before") {
  std::mt19937 random;
  for (const auto& sizes : kBatchesAndSharedBytes) {
    DecodeStep step(sizes.first, sizes.second);
    const std::vector<uint16_t> expected = step.compute_output(step.get_indices(), /*is_corrected=*/false);
    for (const int shift : {0, 22}) {
      INFO("batch ", sizes.first, ", ", sizes.second, " bytes of shared memory, values of ", 32 - shift,
           " bits");
      Indices stale(step.get_indices().size());
      for (int32_t& value : stale) value = static_cast<int32_t>(random()) >> shift;
      CHECK((step.compute_output(stale, /*is_corrected=*/true) == expected));
    }
  }
}

}  // namespace
}  // namespace lanecheck::kernels::attention
