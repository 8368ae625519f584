#pragma once

#include <array>
#include <cmath>

#include "tests/paged_attention_reference/support.h"

namespace lanecheck::test {

// Data with correlated rounding errors, to replace unit-normal data.
inline constexpr std::array<std::string_view, 12> kPatterns{
    "normal",     "peaked",         "flat",           "nearly flat",       "same-signed", "constant",
    "two logits", "keys as values", "opposed halves", "one key dominates", "periodic",    "large logits"};

inline void apply_pattern(Call& call, std::string_view pattern) {
  Tensor& query = call.inputs.at("query");
  Tensor& keys = call.inputs.at("key_cache");
  Tensor& values = call.inputs.at("value_cache");
  const int64_t width = keys.get_dim(2) * keys.get_dim(3);
  const auto transform_tensor = [](Tensor& tensor, const std::function<double(int64_t, double)>& function) {
    tensor = map_elements(tensor, tensor.get_dtype(), function);
  };
  const auto scale_tensor = [&](Tensor& tensor, double factor, double shift = 0) {
    transform_tensor(tensor, [=](int64_t, double x) { return x * factor + shift; });
  };

  if (pattern == "peaked") scale_tensor(query, 4);
  if (pattern == "flat") scale_tensor(query, 0);
  if (pattern == "nearly flat") scale_tensor(query, 0.001);
  if (pattern == "nearly flat" || pattern == "keys as values") values = keys.make_copy();
  if (pattern == "same-signed") scale_tensor(values, 0.25, 3);
  if (pattern == "constant") {
    for (Tensor* tensor : {&query, &keys, &values}) scale_tensor(*tensor, 0, 0.37);
  }
  if (pattern == "two logits") {
    transform_tensor(keys, [&](int64_t i, double) { return i / width % 2 == 0 ? 0.25 : 0.125; });
    transform_tensor(values, [&](int64_t i, double x) { return (i / width % 2 == 0 ? 1 : -1) + x / 64; });
  }
  if (pattern == "periodic") {
    for (Tensor* tensor : {&query, &keys, &values})
      transform_tensor(*tensor, [](int64_t i, double) { return static_cast<double>(i % 13 - 6) * 0.07; });
  }
  if (pattern == "large logits") {
    scale_tensor(query, 1, 4);
    scale_tensor(keys, 0.25, 4);
  }
  if (pattern == "opposed halves") {
    const int64_t past_lengths = call.inputs.at("past_seqlens").get_integer(0);
    for (int64_t i = 0; i < past_lengths * width; ++i) {
      const int64_t index = get_cache_index(call, 0, i / width) + i % width;
      set_element(values, index, values.get_value(index) / 8 + (i < past_lengths * width / 2 ? 1.3 : -1.3));
    }
  }
  if (pattern == "one key dominates") {
    // The others' weights are subnormal in f16.
    scale_tensor(query, 0.25, 1);
    scale_tensor(values, 0.25, 1);
    for (int64_t i = 0; i < width; ++i)
      set_element(keys, get_cache_index(call, 0, 0) + i,
                  15 / std::sqrt(static_cast<double>(keys.get_dim(3))));
  }
}

// Gives the first key about `sink_fraction` of each row's weight and the value 0, as a trained model's first
// token has. The other logits have the deviation `logit_deviation`. For one sequence and one KV head.
inline void add_attention_sink(Call& call, double sink_fraction, double logit_deviation = 1) {
  constexpr double kQuery = 4;
  Tensor& query = call.inputs.at("query");
  Tensor& keys = call.inputs.at("key_cache");
  const int64_t head_dim = keys.get_dim(3);
  query = map_elements(query, query.get_dtype(),
                       [&](int64_t i, double x) { return i % head_dim == 0 ? kQuery : logit_deviation * x; });
  keys = map_elements(keys, keys.get_dtype(), [&](int64_t i, double x) { return i % head_dim == 0 ? 0 : x; });
  const int64_t first = get_cache_index(call, 0, 0);
  for (int64_t i = first; i < first + head_dim; ++i) {
    set_element(keys, i, 0);
    set_element(call.inputs.at("value_cache"), i, 0);
  }
  const double other_weight =
      call.inputs.at("past_seqlens").get_value(0) * std::exp(logit_deviation * logit_deviation / 2);
  set_element(keys, first,
              std::log(other_weight * sink_fraction / (1 - sink_fraction)) *
                  std::sqrt(static_cast<double>(head_dim)) / kQuery);
}

}  // namespace lanecheck::test
