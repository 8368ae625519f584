#pragma once

#include "reference/ops/paged_attention/spec.h"

namespace lanecheck {

inline constexpr int64_t kMaxHeadCount = 1024;  // the block size limit of ONNX Runtime's kernel

// Throws InvalidInputError if the call provides another value than the tensor `source` implies.
void set_inferred_parameter(std::string_view name, int64_t& parameter, int64_t value,
                            std::string_view source);

// Fills in the head counts and sizes, the queries, the caches and the new rows, from any accepted form. The
// keys and values of a call without caches become caches with a slot per token.
void read_operands(PagedAttention& paged, const Call& call, const Target& target);

}  // namespace lanecheck
