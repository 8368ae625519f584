#include "reference/numerics/special_function_rows.h"

#include "reference/numerics/special_function_unit.h"
#include "reference/numerics/vector_clones.h"

namespace lanecheck {

[[gnu::flatten]] LANECHECK_VECTOR_CLONES void apply_approximate_ex2(std::span<float> values) {
  for (float& value : values) value = special_function_unit::evaluate_ex2(value);
}

}  // namespace lanecheck
