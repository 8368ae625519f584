#include <omp.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/emulator/support.h"

namespace lanecheck::testing {
namespace {

std::vector<int> record_thread_order(uint64_t seed) {
  current_emulator->begin_case({.schedule_seed = seed});
  std::vector<int> order;
  run_kernel({dim3(2, 3, 2), dim3(5, 7, 3)}, [&] {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    order.push_back(block * 105 + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
  });
  return order;
}

TEST_CASE("every thread runs once, in an order that only the seed determines") {
  open_each_wave_size();
  std::vector<int> all_threads(12 * 105);
  std::iota(all_threads.begin(), all_threads.end(), 0);
  std::set<int> first_blocks;
  std::set<int> first_threads;
  for (uint64_t seed = 0; seed < 16; ++seed) {
    std::vector<int> order = record_thread_order(seed);
    CHECK(order == record_thread_order(seed));
    first_blocks.insert(order[0] / 105);
    first_threads.insert(order[0] % 105);
    std::ranges::sort(order);
    CHECK(order == all_threads);
  }
  CHECK(first_blocks.size() > 4);
  CHECK(first_threads.size() > 4);
}

// Each thread passes a value through shared memory to the thread `distance` away. Returns the number of wrong
// values.
template <class Sync>
int count_exchange_errors(int distance, Sync sync) {
  int error_count = 0;
  run_kernel({2, 256, 256 * sizeof(unsigned)}, [&] {
    auto* shared = reinterpret_cast<unsigned*>(device::dynamic_shared());
    shared[threadIdx.x] = threadIdx.x;
    sync();
    if (shared[threadIdx.x ^ distance] != (threadIdx.x ^ distance)) ++error_count;
  });
  return error_count;
}

TEST_CASE("a missing barrier causes wrong values under every seed") {
  const int wave_size = open_each_wave_size();
  for (uint64_t seed = 0; seed < 8; ++seed) {
    current_emulator->begin_case({.schedule_seed = seed});
    CHECK(count_exchange_errors(wave_size, [] { __syncthreads(); }) == 0);
    CHECK(count_exchange_errors(wave_size, [] { __syncwarp(); }) > 0);
    CHECK(count_exchange_errors(1, [] { __syncwarp(); }) == 0);
    CHECK(count_exchange_errors(1, [] {}) > 0);
    CHECK(get_finding_kinds().empty());
  }
}

TEST_CASE("each block gets aligned, poisoned dynamic shared memory") {
  open_each_wave_size();
  run_kernel({3, 1, 1000}, [] {
    unsigned char* shared = device::dynamic_shared();
    CHECK(reinterpret_cast<uintptr_t>(shared) % 128 == 0);
    CHECK(std::count(shared, shared + 1000, 0xff) == 1000);
    std::fill_n(shared, 1000, 0);
  });
}

TEST_CASE("a copy completes only when its own lane waits for its group") {
  open_target("sm90");
  const uint4 source{1, 2, 3, 4};
  run_kernel({2, 2}, [&] {
    __shared__ uint4 shared[3];
    if (threadIdx.x == 0) {
      shared[0].x = shared[1].x = shared[2].x = 9;
      device::copy_async_16(&shared[0], &source, true);
      device::copy_async_commit();
      device::copy_async_16(&shared[1], nullptr, false);
      device::copy_async_commit();
      device::copy_async_16(&shared[2], &source, true);
    }
    __syncthreads();
    if (threadIdx.x == 1) device::copy_async_wait<0>();
    __syncthreads();
    if (threadIdx.x == 1) return;

    CHECK(shared[0].x == kPoisonWord);
    device::copy_async_wait<1>();
    CHECK(shared[0].w == 4);
    CHECK(shared[1].x == kPoisonWord);
    device::copy_async_wait<0>();
    CHECK(shared[1].x == 0);
    CHECK(shared[2].x == kPoisonWord);  // Never committed.
  });
  CHECK(get_finding_kinds().empty());
}

TEST_CASE("the lane log lists the shuffle sources of the first block") {
  const int wave_size = open_each_wave_size();
  const auto body = [] {
    for (const int distance : {2, 1, 2}) device::shuffle_xor(0, distance + 4 * blockIdx.x, warpSize);
  };
  run_kernel({3, 128, 16}, body);
  CHECK_FALSE(read_report().contains("launches"));
  CHECK_FALSE(read_report().at("unchecked").empty());

  current_emulator->begin_case({.schedule_seed = 5, .log_lanes = true});
  run_kernel({3, 128, 16}, body);
  const nlohmann::json launches = read_report().at("launches");
  REQUIRE(launches.size() == 1);
  CHECK(launches[0].at("grid") == nlohmann::json{3, 1, 1});
  CHECK(launches[0].at("block") == nlohmann::json{128, 1, 1});
  CHECK(launches[0].at("wave_size") == wave_size);
  CHECK(launches[0].at("shared_bytes") == 16);
  CHECK(launches[0].at("lanes").size() == 128);
  CHECK(launches[0].at("lanes").at(65).at("reads") == nlohmann::json{67, 64});
}

TEST_CASE("the atomics and findings of an untraced kernel do not depend on the thread count") {
  omp_set_num_threads(4);
  const auto run_with_threads = [](int thread_count) {
    open_target("sm90", thread_count);
    int counter = 0;
    std::vector<int> tickets(200);
    run_kernel({200, 64, 64 * sizeof(int)}, [&] {
      __shared__ int static_value;
      auto* dynamic_values = reinterpret_cast<int*>(device::dynamic_shared());
      dynamic_values[threadIdx.x] = static_value = blockIdx.x;
      __syncthreads();
      if (blockIdx.x % 3 == 0) device::shuffle(0, 0, 3 + blockIdx.x * 6);
      if (threadIdx.x == 5) tickets[dynamic_values[63]] = atomicAdd(&counter, static_value + 1);
    });
    CHECK(counter == 200 * 201 / 2);
    CHECK(get_finding_kinds() == KindSet{"bad-shuffle-width"});
    return std::pair(tickets, read_report());
  };
  const auto expected = run_with_threads(1);
  for (const int thread_count : {2, 4}) CHECK(run_with_threads(thread_count) == expected);
}

}  // namespace
}  // namespace lanecheck::testing
