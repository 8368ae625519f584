#include "reference/ops/common/value_checks.h"

#include <algorithm>
#include <cmath>

#include "reference/error.h"
#include "reference/numerics/convert.h"

namespace lanecheck {

void require_unit_scales(const InputReader& reader, const std::vector<std::string>& names,
                         std::string_view reason) {
  for (const std::string& name : names) {
    if (!reader.has_input(name)) continue;
    const Tensor scales = reader.read_input(name, {DType::f32});
    for (int64_t i = 0; i < scales.size(); ++i) {
      require(scales.get_value(i) == 1, "{} is given, but {}; it holds {}, and only 1 is accepted", name,
              reason, scales.get_data<float>()[i]);
    }
  }
}

bool is_widened_from(DType type, const Tensor& tensor) {
  const auto is_representable = [type](float value) {
    return std::isnan(value) || round_to(type, value) == value;
  };
  return tensor.get_dtype() == DType::f32 &&
         std::ranges::all_of(tensor.get_resident_ranges(), [&](const Range& range) {
           return std::all_of(tensor.get_data<float>() + range.begin, tensor.get_data<float>() + range.end,
                              is_representable);
         });
}

}  // namespace lanecheck
