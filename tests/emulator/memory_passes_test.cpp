// The GPU runtime's fill and scan kernels, which the emulator's own runtime does not use.
#include "kernels/runtime/memory_passes.h"

#include <algorithm>

#include "tests/emulator/support.h"

namespace lanecheck::testing {
namespace {

TEST_CASE("the fill and scan kernels cover exactly their range") {
  open_each_wave_size();
  constexpr int64_t kBytes = 65 * 256;
  alignas(16) static uint16_t words[kBytes / 2 + 8];
  std::ranges::fill(words, 0);
  const auto find_first_change = [] {
    unsigned long long offset = ~0ULL;
    runtime::enqueue_scan(words, kBytes, 0xabcd, &offset, nullptr);
    return static_cast<int64_t>(offset);
  };

  runtime::enqueue_fill(words, kBytes, 0xabcd, nullptr);
  CHECK(std::ranges::count(words, 0xabcd) == kBytes / 2);
  CHECK(find_first_change() == -1);
  for (const int64_t word : {kBytes / 2 - 1, int64_t{4101}, int64_t{4100}, int64_t{0}}) {
    words[word] ^= 0x100;
    CHECK(find_first_change() == 2 * word);
  }
}

}  // namespace
}  // namespace lanecheck::testing
