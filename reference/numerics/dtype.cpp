#include "reference/numerics/dtype.h"

#include <algorithm>
#include <stdexcept>

namespace lanecheck {

static_assert(std::ranges::all_of(kDTypeTraits,
                                  [](const DTypeTraits& traits) {
                                    return get_name(traits.type) == traits.name;
                                  }),
              "kDTypeTraits must be indexed by DType");

std::optional<DType> find_dtype(std::string_view name) {
  for (const DType type : kPublicDTypes) {
    if (get_name(type) == name) return type;
  }
  return std::nullopt;
}

int64_t get_element_bytes(DType type) {
  const int bit_width = get_traits(type).bit_width;
  if (bit_width % 8 != 0) throw std::logic_error("a type that is narrower than a byte has no size in bytes");
  return bit_width / 8;
}

}  // namespace lanecheck
