#include <algorithm>
#include <vector>

#include "tests/emulator/support.h"

namespace lanecheck::testing {
namespace {

using emulator::kAllLanes;

TEST_CASE("a shuffle may omit lanes that no lane reads") {
  const int wave_size = open_each_wave_size();
  std::vector<int> actual(wave_size, -2);
  run_kernel({1, wave_size}, [&] {
    const int lane = threadIdx.x;
    if (lane >= 24) return;
    const int partner = device::shuffle(lane, (lane + 12) % 24, warpSize);
    actual[lane] = lane < 8 ? __shfl_xor_sync(0xff, partner, 1) : __shfl_xor_sync(0xffff00, partner, 2);
  });
  CHECK(get_finding_kinds().empty());
  for (int lane = 0; lane < 24; ++lane) CHECK(actual[lane] == ((lane ^ (lane < 8 ? 1 : 2)) + 12) % 24);
}

TEST_CASE("reading an exited lane gives poison and one counted finding") {
  const int wave_size = open_each_wave_size();
  std::vector<uint32_t> actual(24);
  int line = 0;
  run_kernel({dim3(1, 3), wave_size}, [&] {
    if (threadIdx.x >= 24) return;
    line = __LINE__ + 1;
    actual[threadIdx.x] = device::shuffle_xor(threadIdx.x, 12, warpSize);
  });
  for (uint32_t lane = 0; lane < 24; ++lane) CHECK(actual[lane] == (lane < 16 ? lane ^ 12 : kPoisonWord));

  const nlohmann::json findings = read_report().at("findings");
  REQUIRE(findings.size() == 1);
  CHECK(findings[0].at("kind") == "shuffle-inactive-lane");
  CHECK(findings[0].at("lane") == 16);
  CHECK(findings[0].at("count") == 8 * 3);
  CHECK(findings[0].at("source") == "rules_test.cpp:" + std::to_string(line));
  CHECK(findings[0].at("kernel") == "rules_test.cpp:" + std::to_string(line - 3));
  CHECK(report_contains("reads lane 28, which has exited"));
}

TEST_CASE("a finding names its block") {
  open_each_wave_size();
  run_kernel({dim3(2, 3, 4), 16}, [] {
    device::shuffle(0, blockIdx.x == 1 && blockIdx.y == 2 && blockIdx.z == 3 ? 16 : 15, warpSize);
  });
  CHECK(read_report().at("findings").at(0).at("block") == nlohmann::json{1, 2, 3});
  CHECK(report_contains("beyond the end of the block"));
}

TEST_CASE("reading a lane outside the mask is a finding") {
  run_kernel({1, open_each_wave_size()}, [] {
    if (threadIdx.x < 16) __shfl_down_sync(0xffff, 1.0F, 1);
    __syncthreads();
  });
  CHECK(get_finding_kinds() == KindSet{"shuffle-inactive-lane"});
  CHECK(report_contains("reads lane 16, which is not in the mask"));
}

TEST_CASE("a full-mask shuffle in a branch is a finding, even if only lanes in the branch are read") {
  const int wave_size = open_each_wave_size();
  int finished_count = 0;
  run_kernel({1, wave_size}, [&] {
    if (threadIdx.x < 16) device::shuffle_xor(1, 8, warpSize);
    device::shuffle_xor(1, 16, warpSize);
    ++finished_count;
  });
  CHECK(finished_count == wave_size);
  CHECK(read_report().at("findings").size() == 1);
  CHECK(get_finding_kinds() == KindSet{"shuffle-inactive-lane"});
  CHECK(report_contains("for lane 16, which never arrives"));
}

TEST_CASE("shuffles in the two arms of a branch do not synchronise with each other") {
  const int wave_size = open_each_wave_size();
  std::vector<uint32_t> actual(wave_size);
  run_kernel({1, wave_size}, [&] {
    if (threadIdx.x % 2 == 0) {
      actual[threadIdx.x] = device::shuffle_xor(1U, 1, warpSize);
    } else {
      actual[threadIdx.x] = device::shuffle_xor(2U, 1, warpSize);
    }
  });
  CHECK(std::ranges::count(actual, kPoisonWord) == wave_size);
  CHECK(report_contains("which never arrives: it is blocked at __shfl_xor_sync"));
}

TEST_CASE("a 32-bit mask omits half of a wave64") {
  const int wave_size = open_each_wave_size();
  std::vector<uint32_t> actual(64);
  run_kernel({1, 64}, [&] { actual[threadIdx.x] = __shfl_xor_sync(0xffffffff, threadIdx.x, 1); });
  CHECK(get_finding_kinds() == (wave_size == 64 ? KindSet{"mask-omits-caller"} : KindSet{}));
  CHECK(actual[40] == (wave_size == 64 ? kPoisonWord : 41));
}

TEST_CASE("a shuffle's width is a power of two up to the wave size") {
  const int wave_size = open_each_wave_size();
  for (const int width : {-4, 0, 1, 2, 3, 12, 16, 32, 64, 128}) {
    CAPTURE(width);
    current_emulator->begin_case({.schedule_seed = 1});
    uint32_t actual = 0;
    run_kernel({1, wave_size}, [&] { actual = device::shuffle(7U, 0, width); });
    const bool is_valid = width > 0 && width <= wave_size && width % 3 != 0;
    CHECK(get_finding_kinds() == (is_valid ? KindSet{} : KindSet{"bad-shuffle-width"}));
    CHECK(actual == (is_valid ? 7 : kPoisonWord));
  }
}

TEST_CASE("a ballot that some lanes skip is a finding") {
  run_kernel({1, open_each_wave_size()}, [] {
    if (threadIdx.x != 3) __ballot_sync(kAllLanes, 1);
    __syncthreads();
  });
  CHECK(get_finding_kinds() == KindSet{"divergent-collective"});
}

TEST_CASE("barriers allow exited threads, and __syncwarp synchronises across branches") {
  run_kernel({2, 3 * open_each_wave_size()}, [] {
    if (threadIdx.x >= 70) return;
    __syncthreads();
    if (threadIdx.x % 2 == 0) {  // NOLINT(bugprone-branch-clone): the test needs two call sites.
      __syncwarp();
    } else {
      __syncwarp();
    }
  });
  CHECK(get_finding_kinds().empty());
}

TEST_CASE("threads at different barriers are a finding, and continue") {
  const int wave_size = open_each_wave_size();
  int finished_count = 0;
  run_kernel({1, 2 * wave_size}, [&] {
    if (static_cast<int>(threadIdx.x) < warpSize) __syncthreads();
    __syncthreads();
    ++finished_count;
  });
  CHECK(get_finding_kinds() == KindSet{"divergent-barrier"});
  CHECK(finished_count == 2 * wave_size);
}

TEST_CASE("a deadlock between __syncwarp and __syncthreads is a finding") {
  run_kernel({1, open_each_wave_size()}, [] {
    if (threadIdx.x == 0) __syncwarp();
    __syncthreads();
  });
  CHECK(get_finding_kinds() == KindSet{"divergent-barrier"});
}

// Returns whether the launch ran, and checks that the finding, the error and is_within_limits agree with
// that.
bool try_launch(const emulator::LaunchConfig& config) {
  current_emulator->begin_case({.schedule_seed = 1});
  bool has_run = false;
  emulator::submit_launch({.config = config, .body = [&] { has_run = true; }});
  CHECK(get_finding_kinds() == (has_run ? KindSet{} : KindSet{"launch-limit-exceeded"}));
  CHECK(current_emulator->get_device().take_launch_error().has_value() == !has_run);
  CHECK(emulator::is_within_limits(config) == has_run);
  return has_run;
}

TEST_CASE("mbarriers pass values between two warps, one phase at a time") {
  open_target("sm90");
  device::Mbarrier filled;
  device::Mbarrier consumed;
  int mailbox = 0;
  std::vector<int> actual;
  run_kernel({1, 64}, [&] {
    if (threadIdx.x == 0) {
      filled.initialize(1);
      consumed.initialize(32);
    }
    __syncthreads();
    for (int phase = 0; phase < 5; ++phase) {
      if (threadIdx.x == 0) {
        consumed.wait_for_phase(phase % 2 ^ 1);
        mailbox = 10 + phase;
        filled.arrive();
      } else if (threadIdx.x >= 32) {
        filled.wait_for_phase(phase % 2);
        actual.push_back(mailbox);
        consumed.arrive();
      }
    }
  });
  CHECK(get_finding_kinds().empty());
  REQUIRE(actual.size() == 5 * 32);
  for (int i = 0; i < 5 * 32; ++i) CHECK(actual[i] == 10 + i / 32);
}

TEST_CASE("an mbarrier needs sm80, an initialisation and all its arrivals") {
  const auto find_kinds = [](const char* target, int arrival_count) {
    open_target(target);
    device::Mbarrier barrier;
    run_kernel({1, 32}, [&] {
      if (threadIdx.x == 0 && arrival_count > 0) barrier.initialize(arrival_count);
      __syncthreads();
      barrier.arrive();
      barrier.wait_for_phase(0);
    });
    return get_finding_kinds();
  };
  CHECK(find_kinds("sm80", 32).empty());
  CHECK(find_kinds("gfx942", 32) == KindSet{"instruction-not-on-target"});
  CHECK(find_kinds("sm80", 0) == KindSet{"invalid-operand"});
  CHECK(find_kinds("sm80", 33) == KindSet{"deadlock"});
}

TEST_CASE("launches stay within the target's limits") {
  const bool is_nvidia = open_each_wave_size() == 32;
  CHECK(try_launch({.grid = dim3(65536)}));
  CHECK(try_launch({.grid = dim3(1, 65535)}));
  CHECK(try_launch({.grid = dim3(1, 1, 65535)}));
  CHECK_FALSE(try_launch({.grid = dim3(1U << 31)}));
  CHECK_FALSE(try_launch({.grid = dim3(1, 65536)}));
  CHECK_FALSE(try_launch({.grid = dim3(1, 1, 65536)}));
  CHECK_FALSE(try_launch({.grid = dim3(0)}));
  CHECK_FALSE(try_launch({.block = dim3(32, 0)}));
  CHECK(try_launch({.block = dim3(32, 32)}));
  CHECK_FALSE(try_launch({.block = dim3(32, 33)}));
  CHECK(try_launch({.block = dim3(1, 1, 65)}) == !is_nvidia);
  CHECK(emulator::is_within_limits({.grid = dim3(1 << 22), .block = dim3(1024)}) == is_nvidia);

  const size_t max_shared_bytes = is_nvidia ? 232448 : 65536;
  CHECK(try_launch({.dynamic_shared_bytes = max_shared_bytes, .shared_opt_in = true}));
  CHECK_FALSE(try_launch({.dynamic_shared_bytes = max_shared_bytes + 1, .shared_opt_in = true}));
  CHECK(try_launch({.dynamic_shared_bytes = 49152}));
  CHECK(try_launch({.dynamic_shared_bytes = 49153}) == !is_nvidia);
}

TEST_CASE("findings are capped, and the rest are counted") {
  open_target("sm90");
  const auto violate_six_times = [] {
    device::shuffle(0, 1, 32);
    device::shuffle(0, 2, 32);
    device::shuffle(0, 3, 32);
    device::shuffle(0, 4, 32);
    device::shuffle(0, 5, 32);
    device::shuffle(0, 6, 32);
  };
  run_kernel({1, 1}, violate_six_times);
  run_kernel({1, 1}, violate_six_times);
  run_kernel({1, 1}, violate_six_times);
  run_kernel({1, 1}, violate_six_times);
  run_kernel({1, 1}, violate_six_times);
  run_kernel({1, 1}, violate_six_times);
  CHECK(read_report().at("findings").size() == 32);
  CHECK(read_report().at("unlisted") == 6 * 6 - 32);
}

void use_matrix_unit(float (&d)[4]) { device::mma_m16n8k16<LC_F16>(d, {}, {}); }

TEST_CASE("matrix instructions need sm80 or later") {
  for (const char* target : {"sm75", "sm80", "gfx942", "gfx1151"}) {
    CAPTURE(target);
    const bool has_mma = target == std::string("sm80");
    run_kernel({1, open_target(target)}, [&] {
      alignas(16) static uint32_t row[4];
      uint32_t fragments[2];
      float d[4] = {};
      device::ldmatrix_x2(fragments, row);
      use_matrix_unit(d);
      device::copy_async_16(row, row, false);
      CHECK(std::isnan(d[3]) == !has_mma);
    });
    CHECK(get_finding_kinds() == (has_mma ? KindSet{} : KindSet{"instruction-not-on-target"}));
    CHECK(read_report().at("findings").size() == (has_mma ? 0 : 3));
  }
}

TEST_CASE("matrix instructions need the whole warp") {
  open_target("sm90");
  float d[4] = {};
  run_kernel({1, 31}, [&] { use_matrix_unit(d); });
  CHECK(get_finding_kinds() == KindSet{"divergent-collective"});
  CHECK(std::isnan(d[0]));
}

TEST_CASE("ldmatrix and asynchronous copies need 16-byte alignment") {
  open_target("sm90");
  alignas(16) uint32_t words[16] = {};
  const auto load_with_misaligned_row = [&](unsigned misaligned_lane) {
    run_kernel({1, 32}, [&] {
      uint32_t fragments[2];
      device::ldmatrix_x2(fragments, threadIdx.x == misaligned_lane ? &words[2] : &words[0]);
    });
  };
  load_with_misaligned_row(16);  // Two matrices take addresses from lanes 0 to 15 only.
  CHECK(get_finding_kinds().empty());

  SUBCASE("a row") { load_with_misaligned_row(15); }
  SUBCASE("a source") {
    run_kernel({1, 1}, [&] { device::copy_async_16(&words[0], &words[10], true); });
  }
  SUBCASE("a destination") {
    run_kernel({1, 1}, [&] { device::copy_async_16(&words[2], &words[8], true); });
  }
  CHECK(get_finding_kinds() == KindSet{"misaligned-address"});
}

}  // namespace
}  // namespace lanecheck::testing
