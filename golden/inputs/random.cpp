#include "golden/inputs/random.h"

#include <Random123/philox.h>
#include <xxhash.h>

#include <numeric>

namespace lanecheck {

Random::Random(uint64_t seed, std::string_view stream)
    : seed_(seed), stream_(XXH3_64bits(stream.data(), stream.size())) {}

Random::Block Random::generate_block(uint64_t index) const {
  const auto words = r123::Philox4x64_R<7>()({{index, 0, 0, 0}}, {{seed_, stream_}});
  return {words[0], words[1], words[2], words[3]};
}

int64_t Random::draw_below(int64_t limit) {
  return static_cast<int64_t>(generate_block(draw_count_++)[0] % limit);
}

std::vector<int64_t> Random::draw_sample(int64_t limit, int64_t count) {
  std::vector<int64_t> values(limit);
  std::iota(values.begin(), values.end(), 0);
  for (int64_t i = 0; i < count; ++i) std::swap(values[i], values[i + draw_below(limit - i)]);
  values.resize(count);
  return values;
}

}  // namespace lanecheck
