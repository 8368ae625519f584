#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "reference/numerics/dtype.h"
#include "reference/numerics/matrix_unit.h"

namespace lanecheck {

enum class Vendor { nvidia, amd };

// How a fact about a target is known, weakest first.
enum class Evidence { assumed, published, measured };

std::string_view get_name(Evidence evidence);

struct Target {
  std::string_view name;
  Vendor vendor;
  int generation;  // 90 for sm90, 0x942 for gfx942
  int wave_size;
  DType e4m3;                   // the FP8 dialect
  int64_t shared_memory_bytes;  // opt-in limit per block
  Evidence geometry;            // of the three fields above
  Evidence conversions;
  Evidence special_functions;  // that ex2, rcp and rsqrt give the H100's bits
  Evidence matrix_unit;        // that mma.m16n8k16 follows get_matrix_unit()
  bool is_fallback = true;     // whether an unlisted later GPU may take its properties

  bool has_mma() const { return vendor == Vendor::nvidia && generation >= 80; }

  // A target without one takes the H100's, for checking outputs that claim such a recipe.
  MatrixUnit get_matrix_unit() const {
    if (!has_mma() || generation >= 90) return MatrixUnit::sm90;
    return generation == 89 ? MatrixUnit::sm89 : MatrixUnit::sm80;
  }
};

std::span<const Target> get_all_targets();

// A name such as "sm88" that is not listed takes the nearest older target, with everything assumed.
// Throws InvalidInputError for a name that is no GPU architecture.
const Target& find_target(std::string_view name);

}  // namespace lanecheck
