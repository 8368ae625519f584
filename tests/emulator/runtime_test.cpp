// Runs on every backend.
#include <numeric>

#include "tests/emulator/backend.h"

namespace lanecheck::testing {
namespace {

TEST_CASE("scan finds the first changed word, past 4 GiB too") {
  constexpr int64_t kBytes = int64_t{5} << 30;
  constexpr int64_t kFarOffset = (int64_t{1} << 32) + 4096;
  Backend gpu;
  char* memory = gpu.allocate(kBytes);
  CHECK(reinterpret_cast<uintptr_t>(memory) % 256 == 0);
  require_success(gpu.runtime.fill(memory, kBytes, 0x7fc1));
  CHECK(gpu.scan(memory, kBytes, 0x7fc1) == -1);
  CHECK(gpu.scan(memory, kBytes, 0) == 0);

  const char changed_byte = 1;
  for (const int64_t offset : {kFarOffset + 31, kFarOffset + 12, int64_t{258}}) {
    require_success(gpu.runtime.upload(memory + offset, &changed_byte, 1));
    CHECK(gpu.scan(memory, kBytes, 0x7fc1) == offset / 2 * 2);
  }
  CHECK(gpu.scan(memory + 512, kBytes - 512, 0x7fc1) == kFarOffset + 12 - 512);
  CHECK(gpu.scan(memory + 512, kFarOffset - 512, 0x7fc1) == -1);
  CHECK(gpu.download(memory + 2 * 4096, 2) == std::vector<char>{'\xc1', '\x7f'});

  require_success(gpu.runtime.fill(memory + 256, kBytes - 512, 0));
  CHECK(gpu.scan(memory, 512, 0x7fc1) == 256);
  CHECK(gpu.scan(memory + 256, kBytes - 256, 0) == kBytes - 512);
}

TEST_CASE("stream_bytes writes what it is asked to and no more") {
  Backend gpu;
  for (const size_t words : {size_t{4}, size_t{1028}, (size_t{1} << 20) + 4}) {
    std::vector<uint32_t> sequence(words);
    std::iota(sequence.begin(), sequence.end(), 1);
    const uint32_t* source = gpu.upload(sequence);
    uint32_t* destination = gpu.upload(std::vector<uint32_t>(words + 8, 7));
    require_success(gpu.runtime.stream_bytes(source, 4 * words, nullptr, 0));
    require_success(gpu.runtime.stream_bytes(source, 4 * words, destination, 4 * words + 16));
    sequence.insert(sequence.end(), {0, 0, 0, 0, 7, 7, 7, 7});
    CHECK(gpu.download(destination, words + 8) == sequence);
  }
}

TEST_CASE("a failed allocation gives a message and leaves the runtime usable") {
  Backend gpu;
  void* address = nullptr;
  const char* failure = gpu.runtime.allocate(int64_t{1} << 50, &address);
  REQUIRE(failure != nullptr);
  CHECK(std::string(failure).starts_with("cannot allocate 1125899906842624 bytes"));
  CHECK(gpu.download(gpu.upload<int>({5}), 1)[0] == 5);
}

}  // namespace
}  // namespace lanecheck::testing
