// Greedy decoding through one attention layer and a small random projection, with the recipes of xqa and
// flash. The verification matrix checks that those kernels match the recipes bit for bit.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "golden/inputs/values.h"
#include "tests/paged_attention/support.h"

namespace lanecheck::test {
namespace {

constexpr int64_t kVocabularySize = 256;

class Projection {
 public:
  explicit Projection(int64_t width)
      : width_(width),
        weights_(make_normal_tensor(Random(0, "projection"), DType::f32, {width, kVocabularySize})) {}

  int64_t pick_token(const Tensor& output) const {
    std::vector<double> logits(kVocabularySize);
    for (int64_t i = 0; i < width_; ++i) {
      const double value = output.get_value(i);
      for (int64_t token = 0; token < kVocabularySize; ++token) logits[token] += get_weight(token, i) * value;
    }
    return std::ranges::max_element(logits) - logits.begin();
  }

 private:
  double get_weight(int64_t token, int64_t i) const {
    return weights_.get_data<float>()[i * kVocabularySize + token];
  }

  int64_t width_;
  Tensor weights_;
};

void check_greedy_decode(int64_t context, int64_t step_count) {
  Call call = make_test_call(fmt::format("context={} rotary_dim=64", context));
  const Projection projection(call.inputs.at("query").size());
  std::set<int64_t> distinct_tokens;
  int64_t token = 0;
  int64_t disagreement_count = 0;
  for (int64_t step = 0; step < step_count; ++step) {
    for (const char* name : {"query", "key", "value"}) fill_normal(call.inputs.at(name), Random(token, name));
    call.inputs.at("past_seqlens").set_bits(0, context - step_count + step);
    const auto validated_call = validate_attention(call);
    const Tensors xqa_outputs = run_recipe(*validated_call, "mma_tree");
    token = projection.pick_token(xqa_outputs.at("output"));
    const int64_t flash_token = projection.pick_token(run_recipe(*validated_call, "mma_online").at("output"));
    if (flash_token != token) ++disagreement_count;
    distinct_tokens.insert(token);
    for (const char* name : {"key_cache", "value_cache"})
      validated_call->find_output(name).written.scatter_elements(xqa_outputs.at(name), call.inputs.at(name));
  }
  MESSAGE(step_count, " steps gave ", distinct_tokens.size(),
          " different tokens; xqa and flash disagreed at ", disagreement_count);
  // The outputs differ by about 2^-11 of their size, so the best two logits are that close once in some 500
  // steps.
  CHECK(disagreement_count <= step_count / 64);
  CHECK(std::ssize(distinct_tokens) > step_count / 8);
}

TEST_CASE("a short greedy decode picks the same tokens with xqa and flash") { check_greedy_decode(4200, 32); }

TEST_CASE("greedy decode of 128 steps at 64K" * doctest::skip()) { check_greedy_decode(65536, 128); }

}  // namespace
}  // namespace lanecheck::test
