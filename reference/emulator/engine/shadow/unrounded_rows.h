// Conversions between f32 values and narrow codes with tags, a row at a time.
#pragma once

#include "reference/emulator/engine/shadow/tag_planes.h"
#include "reference/emulator/engine/shadow/unrounded_run.h"

namespace lanecheck::emulator::engine {

// Codes are in the low bits of their words.
struct TaggedRow {
  Row<uint32_t> codes;
  Row<Tag> tags;
};

// A tag counts if it is within an ulp of its code. That of an f32 code comes from a bf16 that was widened by
// a shift. Returns the lanes that have a tag that does not count, as when bits change their type.
LANECHECK_SIMD WarpMask decode_tagged_row(DType type, const TaggedRow& row, Row<float>& values);

// Exact values get no tag. `counts` covers only `lanes`.
LANECHECK_SIMD TaggedRow encode_tagged_row(DType type, const Row<float>& values, Rounding rounding,
                                           WarpMask lanes, RoundingCounts& counts);

}  // namespace lanecheck::emulator::engine
