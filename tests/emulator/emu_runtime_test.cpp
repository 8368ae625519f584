#include <unistd.h>

#include <array>

#include "tests/emulator/backend.h"

namespace lanecheck::testing {
namespace {

// write() reports an inaccessible buffer instead of faulting.
bool is_readable(const char* address) {
  std::array<int, 2> pipe_descriptors{};
  REQUIRE(pipe(pipe_descriptors.data()) == 0);
  const bool written = write(pipe_descriptors[1], address, 1) == 1;
  for (const int end : pipe_descriptors) close(end);
  return written;
}

TEST_CASE("only uploaded pages are accessible, also after reuse") {
  constexpr int64_t kBytes = 4 << 20;
  Backend gpu;
  const char byte = 1;
  for (const int64_t offset : {kBytes / 4, kBytes / 2}) {
    void* address = nullptr;
    require_success(gpu.runtime.allocate(kBytes, &address));
    char* memory = static_cast<char*>(address);
    CHECK(gpu.scan(memory, kBytes, 0x1234) == 0);
    require_success(gpu.runtime.fill(memory, kBytes, 0x1234));
    require_success(gpu.runtime.upload(memory + offset, &byte, 1));
    CHECK(gpu.scan(memory, kBytes, 0x1234) == offset);
    CHECK(is_readable(memory + kBytes / 4) == (offset == kBytes / 4));
    CHECK(is_readable(memory + kBytes / 2) == (offset == kBytes / 2));
    require_success(gpu.runtime.release(memory));
    CHECK_FALSE(is_readable(memory + offset));
  }
}

TEST_CASE("the emulator can be opened again as another target") {
  CHECK(Backend("sm90").device.wave_size == 32);
  const Backend amd("gfx942");
  CHECK(std::string(amd.device.target) == "gfx942");
  CHECK(amd.device.wave_size == 64);
  CHECK(amd.device.shared_memory_bytes == 65536);
}

TEST_CASE("misuse of the runtime gets a message") {
  Backend gpu;
  char* memory = gpu.allocate(1000);
  std::array<char, 8> host{};
  double seconds = 0;
  CHECK(gpu.runtime.open("voodoo2", &gpu.device, &gpu.stream) != nullptr);
  CHECK(gpu.runtime.upload(memory + 992, host.data(), 8) == nullptr);
  CHECK(gpu.runtime.upload(memory + 993, host.data(), 8) != nullptr);
  CHECK(gpu.runtime.download(host.data(), host.data() + 4, 4) != nullptr);
  CHECK(gpu.runtime.fill(memory + 2, 256, 0) != nullptr);
  CHECK(gpu.runtime.release(memory + 256) != nullptr);
  CHECK(gpu.runtime.replay(&seconds) != nullptr);
  CHECK(gpu.runtime.end_capture() != nullptr);

  require_success(gpu.runtime.begin_capture());
  CHECK(gpu.runtime.begin_capture() != nullptr);
  CHECK(gpu.runtime.synchronize() != nullptr);
}

}  // namespace
}  // namespace lanecheck::testing
