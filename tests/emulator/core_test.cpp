// The core and the checkers, driven by the front end of wave_kernel.h.
#include <doctest/doctest.h>

#include <atomic>
#include <chrono>
#include <random>
#include <set>
#include <thread>

#include "tests/emulator/wave_kernel.h"

namespace lanecheck::emulator::wave_testing {
namespace {

constexpr AddressSpace kShared = AddressSpace::shared;

// "missing-barrier-race:3", with each finding's line.
std::string summarize_findings(const WaveResult& result) {
  std::string summary;
  for (const ReportedFinding& finding : result.findings)
    summary +=
        fmt::format("{}{}:{}", summary.empty() ? "" : " ", get_kind_name(finding.kind), finding.source.line);
  return summary;
}

// Also requires the same result on one thread and on several.
std::string run_on_threads(WaveLaunch launch, const Program& program) {
  const WaveResult expected = run_program(launch, program);
  for (const int thread_count : {2, 5}) {
    launch.thread_count = thread_count;
    CHECK(run_program(launch, program) == expected);
  }
  return summarize_findings(expected);
}

// Repeats the calling test case for both kinds of kernel.
bool select_each_front_end() {
  bool is_compiled = false;
  SUBCASE("source") {}
  SUBCASE("compiled") { is_compiled = true; }
  return is_compiled;
}

TEST_CASE("a wave's access is checked lane by lane") {
  const WaveResult result = run_program({.is_compiled = false}, [](WaveExecutor& executor) {
    executor.store_values({5, 1, 0xf0f0}, make_sequence(kOutputLength - 6), get_lane);
  });
  CHECK(result.output[kOutputLength - 3] == 7);
  CHECK(result.output[kOutputLength - 1] == 5);
  REQUIRE(result.findings.size() == 1);
  CHECK(result.findings[0].count == 6);
  CHECK(result.text ==
        "k.py:5: thread 38 (lane 6 of wave 1) in block (0, 0, 0): invalid 4-byte store starts 0 bytes past "
        "the end of out, outside device memory");
}

TEST_CASE("an address is in bounds only in the tensor that it derives from") {
  const WaveLaunch launch{
      .tensors = {{"q", 0, 4, {4, 24}, {32, 1}, true}, {"k", 96, 4, {4, 8}, {32, 1}, true}}};
  const auto store_row = [&](const char* origin) {
    return run_program(launch, [&](WaveExecutor& executor) {
      executor.store_values({.origin = origin}, make_sequence(32), get_lane);
    });
  };
  CHECK(store_row(nullptr).text == "");
  const WaveResult result = store_row("q");
  CHECK(result.text ==
        "k.py:1: thread 24 (lane 24 of wave 0) in block (0, 0, 0): invalid 4-byte store starts in the gap "
        "after "
        "q[1,23], at q[1,24] of shape [4,24], which is k[1,0]");
  CHECK(result.findings.at(0).element.value_or(TensorElement{}).index == std::vector<int64_t>{1, 24});
  CHECK(result.output[32 + 23] == 23);
  CHECK(result.output[32 + 24] == 7);
  CHECK(store_row("k").findings.at(0).element.value_or(TensorElement{}).offset == 8);
}

TEST_CASE("a view whose axes overlap or interleave contains exactly its elements") {
  for (const auto& strides :
       std::vector<std::vector<int64_t>>{{1, 1}, {2, 3}, {5, 2}, {0, 4}, {1, 7}, {6, 6}}) {
    const MappedTensor tensor({"view", 100, 2, {3, 4}, strides, true});
    std::set<Address> expected;
    for (int index = 0; index < 12; ++index)
      expected.insert(100 + 2 * (index / 4 * strides[0] + index % 4 * strides[1]));
    for (Address address = 90; address < 200; ++address)
      CHECK(tensor.find_contiguous_region(address).contains(address, 1) ==
            expected.contains(address / 2 * 2));
  }
}

TEST_CASE("arguments that overlap race with each other") {
  const WaveLaunch launch{.block_count = 2,
                          .tensors = {{"in", 0, 4, {64}, {1}, true}, {"out", 0, 4, {64}, {1}, true}},
                          .written_tensor = "out"};
  CHECK(run_on_threads(launch, [](WaveExecutor& executor) {
          if (executor.get_block() == 0) executor.load_values({.origin = "in"}, get_lane);
          if (executor.get_block() == 1) executor.store_values({.origin = "out"}, get_lane, get_lane);
        }) == "missing-barrier-race:1");
}

TEST_CASE("waves that exchange values through shared memory need a barrier") {
  const bool is_compiled = select_each_front_end();
  const auto run_exchange = [&](bool has_barrier, LaneMask stored_lanes) {
    return run_program({.is_compiled = is_compiled},
                       [&](WaveExecutor& executor) {
                         executor.store_values({1, 0, stored_lanes, kShared}, get_lane, get_lane);
                         if (has_barrier) executor.synchronise_block();
                         executor.store_values(
                             {4, 1}, get_lane,
                             select_lanes(executor.load_values({3, 1, kFullWave, kShared}, get_lane)));
                       })
        .text;
  };
  CHECK(run_exchange(true, kFullWave) == "");
  CHECK(run_exchange(false, kFullWave) ==
        "k.py:3: thread 32 (lane 0 of wave 1) in block (0, 0, 0): data race on byte 0 of tile: load is not "
        "synchronised with thread 0's store at k.py:1");
  CHECK(run_exchange(true, kFullWave - 4) ==
        "k.py:3: thread 34 (lane 2 of wave 1) in block (0, 0, 0): load of uninitialised byte 8 of tile");
}

TEST_CASE("one unwritten word of a tile is found, in a block after one that wrote all of it") {
  const WaveResult result = run_program({.block_count = 8, .is_compiled = false}, [](WaveExecutor& executor) {
    for (uint32_t row = 0; row < 8; ++row) {
      const LaneMask lanes = row == 5 && executor.get_block() % 4 == 1 ? kFullWave - 1 : kFullWave;
      executor.store_values({1, 0, lanes, kShared}, make_sequence(32 * row), get_lane);
    }
    executor.synchronise_block();
    for (uint32_t column = 0; column < 8; ++column)
      executor.load_values({2, 1, kFullWave, kShared}, [&](int lane) { return 8 * lane + column; });
  });
  REQUIRE(summarize_findings(result) == "uninitialised-shared-read:2");
  CHECK(result.findings[0].lane == 20);
  CHECK(result.findings[0].count == 2);
}

TEST_CASE("accesses of different sizes race only in the bytes that they share") {
  const auto store_bytes = [](uint32_t first_byte) {
    return run_program({},
                       [&](WaveExecutor& executor) {
                         executor.store_values({1, 0}, get_lane, make_constant(0));
                         executor.store_values({2, 1, kFullWave, AddressSpace::global, 1},
                                               make_sequence(first_byte), make_constant(1));
                       })
        .text;
  };
  CHECK(store_bytes(128) == "");
  CHECK(store_bytes(127) ==
        "k.py:2: thread 32 (lane 0 of wave 1) in block (0, 0, 0): data race on out[31]: store is not "
        "synchronised with thread 31's store at k.py:1");
}

TEST_CASE("the lanes that race are exactly those that share a byte, for random sizes and strides") {
  std::mt19937 random_engine(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 300; ++trial) {
    std::set<uint64_t> stored_bytes;
    int64_t expected_count = 0;
    const WaveResult result = run_program({.is_compiled = false}, [&](WaveExecutor& executor) {
      // Wave 0 stores and loads, which splits granules, and then wave 1 loads. All are near a page boundary.
      for (int step = 0; step < 5; ++step) {
        const LaneMask lanes = random_engine() % 2 == 0 ? kFullWave : random_engine() | 0x0ff00001;
        const Instruction instruction{step, step / 4, lanes, AddressSpace::global, 1 + random_engine() % 4};
        const uint32_t first_index = (400 + random_engine() % 160) / instruction.bytes;
        const uint32_t run_length = 1U << random_engine() % 6;
        const LaneFunction get_index = [&](int lane) { return first_index + lane + lane / run_length; };
        const bool is_store = step % 2 == 0 && instruction.wave == 0;
        if (is_store) executor.store_values(instruction, get_index, get_lane);
        if (!is_store) executor.load_values(instruction, get_index);
        if (instruction.wave == 0) executor.synchronise_lanes(0, kFullWave);
        for_each_lane(lanes, [&](int lane) {
          const uint64_t begin = get_index(lane) * instruction.bytes;
          for (uint64_t byte = begin; is_store && byte < begin + instruction.bytes; ++byte)
            stored_bytes.insert(byte);
          if (instruction.wave == 1 &&
              stored_bytes.lower_bound(begin) != stored_bytes.lower_bound(begin + instruction.bytes))
            ++expected_count;
        });
      }
    });
    CHECK(result.findings.size() == (expected_count > 0 ? 1 : 0));
    if (!result.findings.empty()) CHECK(result.findings[0].count == expected_count);
  }
}

TEST_CASE("a barrier among some lanes orders those lanes, transitively") {
  const auto pass_value = [](const std::vector<LaneMask>& barriers) {
    return summarize_findings(run_program({}, [&](WaveExecutor& executor) {
      executor.store_values({1, 0, 0b001, kShared}, make_constant(0), get_lane);
      for (const LaneMask lanes : barriers) executor.synchronise_lanes(0, lanes);
      executor.load_values({2, 0, 0b100, kShared}, make_constant(0));
    }));
  };
  CHECK(pass_value({kFullWave}) == "");
  CHECK(pass_value({0b011, 0b110}) == "");
  CHECK(pass_value({0b110, 0b011}) == "missing-barrier-race:2");
}

TEST_CASE("stores race only if their values differ") {
  const bool is_compiled = select_each_front_end();
  const auto store_to_one_element = [&](const LaneFunction& get_value) {
    return run_program({.is_compiled = is_compiled}, [&](WaveExecutor& executor) {
      executor.store_values({}, make_constant(0), get_value);
    });
  };
  CHECK(store_to_one_element(make_constant(1)).text == "");
  CHECK(store_to_one_element([](int lane) { return lane / 31; }).findings.at(0).thread == 31);

  const auto store_from_each_block = [&](int differing_block, bool reads_back) {
    return run_on_threads({.block_count = 20, .is_compiled = is_compiled}, [&](WaveExecutor& executor) {
      for (const int wave : {0, 1}) {
        executor.store_values({1, wave}, make_constant(0),
                              make_constant(executor.get_block() == differing_block));
        if (reads_back) executor.load_values({2, wave}, make_constant(0));
      }
    });
  };
  CHECK(store_from_each_block(-1, false) == "");
  CHECK(store_from_each_block(-1, true) == "");
  CHECK(store_from_each_block(13, false) == "missing-barrier-race:1");
}

TEST_CASE("a counter orders blocks only if it is in global memory and follows a release") {
  const bool is_compiled = select_each_front_end();
  constexpr uint32_t kBlockCount = 40;
  // The block that counts last reads what the others stored, and resets the counter.
  const auto reduce_blocks = [&](AddressSpace space, MemoryOrder order, std::optional<FenceScope> fence) {
    return run_on_threads(
        {.block_count = kBlockCount, .is_compiled = is_compiled}, [&](WaveExecutor& executor) {
          executor.store_values({1, 1}, make_sequence(32 + 32 * executor.get_block()), get_lane);
          executor.store_values({1, 0, 1, kShared}, get_lane, get_lane);
          executor.synchronise_block();
          const uint32_t count = executor.add_atomically({.line = 2}, 0, 1);
          if (fence) executor.context.emit_fence(executor.make_event({.lanes = 1}), *fence);
          executor.add_atomically({.line = 3, .space = space, .order = order}, 0, 0);
          if (count - 7 != kBlockCount - 1) return;
          executor.synchronise_block();
          for (uint32_t block = 0; block < kBlockCount; ++block) {
            if (static_cast<int>(block) != executor.get_block())
              executor.load_values({4, 1}, make_sequence(32 + 32 * block));
          }
          executor.store_values({5, 0, 1}, get_lane, get_lane);
        });
  };
  CHECK(reduce_blocks(AddressSpace::global, MemoryOrder::acquire_release, {}) == "");
  CHECK(reduce_blocks(AddressSpace::global, MemoryOrder::relaxed, FenceScope::device) == "");
  CHECK(reduce_blocks(AddressSpace::global, MemoryOrder::relaxed, FenceScope::block) ==
        "missing-barrier-race:4");
  CHECK(reduce_blocks(AddressSpace::global, MemoryOrder::relaxed, {}) == "missing-barrier-race:4");
  CHECK(reduce_blocks(kShared, MemoryOrder::acquire_release, FenceScope::device) == "missing-barrier-race:4");
}

TEST_CASE("a lock protects the stores of other waves only after a barrier") {
  const auto accumulate_under_lock = [](bool has_barrier) {
    return run_on_threads({.block_count = 30}, [&](WaveExecutor& executor) {
      executor.add_atomically({.order = MemoryOrder::acquire_release}, 100, 1);
      executor.synchronise_block();
      const Row sums = executor.load_values({2, 1}, get_lane);
      executor.store_values({3, 1}, get_lane,
                            [&](int lane) { return 3 * sums[lane] + executor.get_block(); });
      if (has_barrier) executor.synchronise_block();
      executor.add_atomically({.order = MemoryOrder::acquire_release}, 100, UINT32_MAX);
    });
  };
  CHECK(accumulate_under_lock(true) == "");
  CHECK(accumulate_under_lock(false) == "missing-barrier-race:2 missing-barrier-race:3");
}

TEST_CASE("an asynchronous copy needs a wait, and then a barrier for other waves") {
  const auto read_copy = [](std::string_view steps, int reading_wave) {
    return summarize_findings(run_program({}, [&](WaveExecutor& executor) {
      executor.store_values({.space = kShared, .async_id = 1}, get_lane, get_lane);
      for (const char step : steps) {
        if (step == 'w') executor.context.emit_async_completion(executor.make_event({}), 1);
        if (step == 'b') executor.synchronise_block();
      }
      executor.load_values({2, reading_wave, kFullWave, kShared}, get_lane);
    }));
  };
  CHECK(read_copy("w", 0) == "");
  CHECK(read_copy("wb", 1) == "");
  CHECK(read_copy("b", 0) == "async-copy-not-awaited:2");
  CHECK(read_copy("bw", 1) == "missing-barrier-race:2");
}

TEST_CASE("a producer and a consumer wave synchronise through two mbarriers") {
  constexpr SyncObject kFull = 1;
  constexpr SyncObject kEmpty = 2;
  const auto run_pipeline = [](AsyncId iteration_without_full_wait, AsyncId iteration_without_empty_wait) {
    return summarize_findings(run_program({}, [&](WaveExecutor& executor) {
      BlockContext& context = executor.context;
      const WaveEvent producer = executor.make_event({.wave = 0, .lanes = 1});
      const WaveEvent consumer = executor.make_event({.wave = 1, .lanes = 1});
      for (AsyncId iteration = 1; iteration <= 3; ++iteration) {
        if (iteration != iteration_without_empty_wait) context.emit_acquire(producer, kEmpty);
        executor.store_values({.line = 1, .space = kShared, .async_id = iteration}, get_lane,
                              make_constant(iteration));
        context.emit_async_release(iteration, kFull);
        context.emit_phase_completion(kFull);
        if (iteration != iteration_without_full_wait) context.emit_acquire(consumer, kFull);
        executor.load_values({2, 1, kFullWave, kShared}, get_lane);
        context.emit_release(consumer, kEmpty);
        context.emit_phase_completion(kEmpty);
      }
    }));
  };
  CHECK(run_pipeline(0, 0) == "");
  CHECK(run_pipeline(3, 0) == "async-copy-not-awaited:2");
  CHECK(run_pipeline(0, 3) == "async-copy-not-awaited:1");
}

TEST_CASE("an undefined value is reported at its site only if it reaches an output") {
  // In place, so that a run that was not rolled back would show. Only block 5 uses a source.
  const auto use_source = [](int used_source, bool has_strong_accesses) {
    const Program program = [&](WaveExecutor& executor) {
      const LaneFunction get_index = make_sequence(32 * executor.get_block());
      const Row inputs = executor.load_values({}, get_index);
      const std::array sources{executor.load_values({2, 0, kFullWave, kShared}, get_lane),
                               executor.shuffle_down({3, 0, 0xffff}, inputs, 8),
                               executor.load_values({4, 1}, get_index), inputs};
      const Row& source = sources.at(executor.get_block() == 5 ? used_source : 3);
      executor.store_values({5}, get_index, [&](int lane) { return inputs[lane] + source[lane]; });
      executor.context.print_text("x");
    };
    const WaveLaunch launch{.block_count = 9, .has_strong_accesses = has_strong_accesses};
    const WaveResult result = run_program(launch, program);
    CHECK(result.output[0] == 14);
    CHECK(result.output[5 * 32 + 8] == (used_source < 2 ? 6 : 14));
    CHECK(result.printed_text == "xxxxxxxxx");
    for (const ReportedFinding& finding : result.findings) CHECK(finding.block.x == 5);
    return run_on_threads(launch, program);
  };
  for (const bool has_strong_accesses : {false, true}) {
    CHECK(use_source(0, has_strong_accesses) == "uninitialised-shared-read:2");
    CHECK(use_source(1, has_strong_accesses) == "shuffle-inactive-lane:3");
    CHECK(use_source(2, has_strong_accesses) == "missing-barrier-race:5");
    CHECK(use_source(3, has_strong_accesses) == "");
  }
}

TEST_CASE("an undefined value that becomes an index or a loop's bound has an effect") {
  const auto use_value = [](const std::function<void(WaveExecutor&, uint32_t)>& use) {
    return summarize_findings(run_program({}, [&](WaveExecutor& executor) {
      use(executor, executor.load_values({2, 0, 1, kShared}, get_lane)[0]);
    }));
  };
  CHECK(use_value([](WaveExecutor& executor, uint32_t value) {
          executor.load_values({3}, make_constant(value));
        }) == "out-of-bounds:3 uninitialised-shared-read:2");
  CHECK(use_value([](WaveExecutor& executor, uint32_t value) {
          while (value == 0 && !executor.context.is_aborted()) continue;
        }) == "uninitialised-shared-read:2");
}

TEST_CASE("global memory is uninitialised while it holds the host's pattern") {
  const auto run_uninitialised = [](const Program& program) {
    return run_program({.is_uninitialised = true}, program);
  };
  const auto copy_elements = [&](LaneMask written_lanes, LaneMask copied_lanes) {
    return run_uninitialised([&](WaveExecutor& executor) {
      // Half of the pattern is ordinary data.
      executor.store_values({1, 0, written_lanes}, get_lane,
                            make_constant(static_cast<uint32_t>(kUninitialisedPattern)));
      executor.store_values({3, 0, copied_lanes}, make_sequence(64),
                            select_lanes(executor.load_values({2}, get_lane)));
    });
  };
  CHECK(copy_elements(kFullWave, kFullWave).text == "");
  CHECK(copy_elements(0xffff, 0xffff).text == "");
  CHECK(copy_elements(0xffff, kFullWave).text ==
        "k.py:2: thread 16 (lane 16 of wave 0) in block (0, 0, 0): load of uninitialised out[16]");
  CHECK(summarize_findings(run_uninitialised([](WaveExecutor& executor) {
          executor.add_atomically({}, 3, 1);
        })) == "uninitialised-global-read:1");
}

TEST_CASE("the blocks of a cluster have their own shared memory and report their own index") {
  const WaveResult result =
      run_program({.block_count = 4, .logs_lanes = true, .cluster_size = 2}, [](WaveExecutor& executor) {
        for (const int wave : {0, 2})
          executor.store_values({1, wave, kFullWave, kShared}, get_lane, make_constant(wave));
        if (executor.get_block() == 2) executor.load_values({2, 3, kFullWave, kShared}, get_lane);
        if (executor.get_block() == 0) executor.store_values({3, 1, 1}, make_constant(9), get_lane);
      });
  CHECK(result.text ==
        "k.py:2: thread 32 (lane 0 of wave 1) in block (3, 0, 0): data race on byte 0 of tile: load is not "
        "synchronised with thread 0's store at k.py:1");
  const size_t logged_store = result.report.find(R"("at":[9])");
  CHECK(logged_store != std::string::npos);
  CHECK(logged_store == result.report.rfind(R"("at":[9])"));
}

TEST_CASE("blocks that wait for each other run in ascending order, or else together") {
  constexpr int kBlockCount = 12;
  for (const bool is_checked : {false, true}) {
    const WaveLaunch launch{.block_count = kBlockCount, .thread_count = 3, .is_checked = is_checked};
    const WaveResult chain = run_program(launch, [](WaveExecutor& executor) {
      const bool is_next = executor.add_atomically({}, 0, 1) == 7U + executor.get_block();
      if (!is_next && !executor.context.request_co_residency()) executor.context.print_text("deadlock");
    });
    CHECK(chain.output[0] == 7 + kBlockCount);
    CHECK(chain.printed_text == "");
    const WaveResult endless_wait = run_program(launch, [](WaveExecutor& executor) {
      executor.add_atomically({}, 0, 1);
      if (!executor.context.request_co_residency())
        executor.context.print_text(std::to_string(executor.context.get_group_size().x));
    });
    CHECK(endless_wait.output[0] == 8);
    CHECK(endless_wait.printed_text == "12");
  }
}

TEST_CASE("no block runs after one that stops the launch") {
  CHECK(run_on_threads({.block_count = 50}, [](WaveExecutor& executor) {
          executor.store_values({}, make_sequence(32 * executor.get_block()), get_lane);
          std::this_thread::yield();
          if (executor.get_block() == 17) executor.context.stop_launch();
        }) == "");
}

TEST_CASE("independent blocks run concurrently, once each") {
  std::atomic<int> started_count = 0;
  const WaveLaunch launch{.block_count = 2, .thread_count = 2, .is_compiled = select_each_front_end()};
  const WaveResult result = run_program(launch, [&](WaveExecutor& executor) {
    ++started_count;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (started_count < 2 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    const Row shared_input = executor.load_values({1, 0, 1}, make_constant(100));
    executor.store_values({2, 0, 1}, make_constant(executor.get_block()),
                          make_constant(shared_input[0] + started_count));
    executor.add_atomically({}, 2, 1);
  });
  CHECK(result.text == "");
  CHECK(std::vector(result.output.begin(), result.output.begin() + 4) == std::vector<uint32_t>{9, 9, 9, 7});
}

TEST_CASE("results and findings do not depend on the thread count") {
  const bool is_compiled = select_each_front_end();
  // Each block updates its 32 elements in place, so a store that was not rolled back would be applied twice.
  const auto update_in_place = [&](int block_stride) {
    return run_on_threads({.block_count = 98, .is_compiled = is_compiled}, [&](WaveExecutor& executor) {
      const LaneFunction get_index = make_sequence(executor.get_block() * block_stride);
      const Row values = executor.load_values({1}, get_index);
      std::this_thread::yield();
      executor.store_values({2}, get_index,
                            [&](int lane) { return 3 * values[lane] + executor.get_block(); });
    });
  };
  CHECK(update_in_place(kWaveSize) == "");
  CHECK(update_in_place(kWaveSize - 1) == "missing-barrier-race:1 missing-barrier-race:2");
  CHECK(update_in_place(42) == "out-of-bounds:1 out-of-bounds:2");
}

}  // namespace
}  // namespace lanecheck::emulator::wave_testing
