#pragma once

#include <span>

#include "reference/ops/common/interval.h"
#include "reference/ops/common/rotary.h"

namespace lanecheck {

// The `count` elements from flat index `first_index`.
std::vector<Interval> read_exact_row(const Tensor& tensor, int64_t first_index, int64_t count);

// (a, b) becomes (a·c − b·s, b·c + a·s), where each product may be rounded to the activation type.
void apply_rotation(std::span<Interval> head, const Rotary& rotary, int64_t position, Narrowing activation);

}  // namespace lanecheck
