#include "harness/cli/commands/wgmma_probe.h"

#include <cmath>
#include <cstring>
#include <random>

#include "harness/worker/protocol.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/mma_form.h"

namespace lanecheck {
namespace {

// As kernels/probe/wgmma.cu reads it: A and C by warp and register, and B.
struct WgmmaTile {
  std::array<Fragment, 16> a;
  std::array<Fragment, 16> c;
  std::array<Fragment, 2> b;

  bool operator==(const WgmmaTile&) const = default;
};

// Tiles differ in their magnitudes, from underflow to overflow, and in the spread of their exponents.
WgmmaTile generate_wgmma_tile(DType type, std::mt19937& random) {
  const auto draw_integer = [&](int limit) { return static_cast<int>(random() % (2 * limit + 1)) - limit; };
  const int spread = 1 << random() % 4;
  const auto fill_fragments = [&](std::span<Fragment> fragments, DType element_type, int exponent) {
    for (Fragment& fragment : fragments) {
      for (uint32_t& word : fragment) {
        for (int64_t shift = 0; shift < 32; shift += 8 * get_element_bytes(element_type)) {
          const auto significand = static_cast<float>(draw_integer(1 << 24));
          word |= narrow_bits(element_type, std::ldexp(significand, exponent + draw_integer(spread) - 24),
                              Overflow::saturate)
                  << shift;
        }
      }
    }
  };
  const int exponent = draw_integer(std::min(std::ilogb(get_max_finite(type)), 70));
  WgmmaTile tile{};
  fill_fragments(tile.a, type, exponent);
  fill_fragments(tile.b, type, exponent);
  fill_fragments(tile.c, DType::f32, 2 * exponent + draw_integer(12));
  return tile;
}

void multiply_wgmma_tile(DType type, WgmmaTile& tile) {
  for (size_t first = 0; first < tile.a.size(); first += 4) {
    const Fragment* a = &tile.a[first];
    Fragment* c = &tile.c[first];
    const std::array accumulators{c, c + 1, c + 2, c + 3};
    multiply_fragments(
        {MatrixUnit::sm90, MatrixInstruction::wgmma, type, type},
        {std::array{a, a + 1, a + 2, a + 3}, std::array{&tile.b[0], &tile.b[1]}, accumulators, accumulators});
  }
}

}  // namespace

std::vector<int> probe_wgmma(Worker& worker, DType type) {
  constexpr int64_t kWordCount = sizeof(WgmmaTile) / sizeof(uint32_t);
  constexpr int64_t kBytes = sizeof(WgmmaTile) * kWgmmaProbeTileCount;
  const CallSpec call{"wgmma_probe",
                      {{"type", std::string(get_name(type))}, {"recipe", ""}},
                      {{"tiles", 0, kBytes, 0, {{0, kBytes}}}},
                      {},
                      {{"tiles", DType::int32, {kWgmmaProbeTileCount, kWordCount}, {kWordCount, 1}, 0, 0}},
                      {}};
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a tile's index must identify its operands.
  std::mt19937 random(1);
  std::vector<WgmmaTile> tiles(kWgmmaProbeTileCount);
  for (WgmmaTile& tile : tiles) tile = generate_wgmma_tile(type, random);
  std::byte* memory = worker.get_memory().map_bytes(kBytes);
  std::memcpy(memory, tiles.data(), kBytes);
  worker.run_call({call, {}});

  const auto* gpu_tiles = reinterpret_cast<const WgmmaTile*>(memory);
  std::vector<int> differing_tiles;
  for (int index = 0; index < kWgmmaProbeTileCount; ++index) {
    multiply_wgmma_tile(type, tiles[index]);
    if (tiles[index] != gpu_tiles[index]) differing_tiles.push_back(index);
  }
  return differing_tiles;
}

}  // namespace lanecheck
