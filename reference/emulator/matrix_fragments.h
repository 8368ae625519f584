// Fragment layouts that both front ends use. numerics/mma_form.h has those of the multiplications.
#pragma once

#include <array>
#include <cstring>

#include "reference/emulator/core/types.h"
#include "reference/numerics/mma_form.h"

namespace lanecheck::emulator {

constexpr int kFragmentRowCount = 8;
constexpr int kFragmentRowWords = 4;
constexpr int kFragmentRowBytes = 16;

// Of 8 x 8 elements of 16 bits.
[[gnu::always_inline]] inline void transpose_fragment(Fragment& fragment) {
  using Elements = uint16_t __attribute__((vector_size(kFragmentRowBytes)));
  Elements rows[kFragmentRowCount];
  std::memcpy(rows, fragment.data(), sizeof rows);
  // Three perfect shuffles.
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Elements shuffled[kFragmentRowCount];
#pragma GCC unroll 4
    for (size_t i = 0; i < kFragmentRowCount / 2; ++i) {
      shuffled[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      shuffled[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < kFragmentRowCount; ++i) rows[i] = shuffled[i];
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < kFragmentRowCount; ++i)
    std::memcpy(&fragment[i * kFragmentRowWords], &rows[i], sizeof rows[i]);
}

// By lane: the lanes whose values it receives.
using SourceLaneTable = std::array<LaneMask, Fragment().size()>;

constexpr SourceLaneTable tabulate_source_lanes(auto get_source_lanes) {
  SourceLaneTable table{};
  for (size_t lane = 0; lane < table.size(); ++lane) table[lane] = get_source_lanes(lane);
  return table;
}

// Four lanes hold a lane's rows of A, and eight its columns of B.
inline constexpr SourceLaneTable kMmaSourceLanes = tabulate_source_lanes(
    [](size_t lane) { return LaneMask{0xf} << lane / 4 * 4 | LaneMask{0xff} << lane % 4 * 8; });

template <bool IsTransposed, int MatrixCount>
inline constexpr SourceLaneTable kLdmatrixSourceLanes = tabulate_source_lanes([](size_t lane) {
  const LaneMask rows = IsTransposed ? 3 << lane % 4 * 2 : 1 << lane / 4;
  return rows * 0x01010101 & ((LaneMask{1} << kFragmentRowCount * MatrixCount) - 1);
});

// A lane stores one row of a matrix.
template <bool IsTransposed>
inline constexpr SourceLaneTable kStmatrixSourceLanes = tabulate_source_lanes([](size_t lane) {
  return IsTransposed ? LaneMask{0x11111111} << lane % 8 / 2 : LaneMask{0xf} << lane % 8 * 4;
});

// The lanes that give the addresses of a lane's elements. `matrix_count` is 1, 2 or 4.
inline const LaneMask* get_ldmatrix_source_lanes(bool is_transposed, size_t matrix_count) {
  static constexpr std::array kTables{&kLdmatrixSourceLanes<false, 1>, &kLdmatrixSourceLanes<true, 1>,
                                      &kLdmatrixSourceLanes<false, 2>, &kLdmatrixSourceLanes<true, 2>,
                                      &kLdmatrixSourceLanes<false, 4>, &kLdmatrixSourceLanes<true, 4>};
  return kTables[matrix_count / 2 * 2 + (is_transposed ? 1 : 0)]->data();
}

}  // namespace lanecheck::emulator
