// Computes scaled_matmul on the host, whose memory is the emulator's. MATMUL_VARIANT selects a fault, or
// another valid order of summation.
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "kernels/plugin_helpers.h"

namespace {

bool is_variant(std::string_view name) {
  const char* variant = std::getenv("MATMUL_VARIANT");
  return variant != nullptr && variant == name;
}

float load_e4m3(const lc_tensor& tensor, int64_t row, int64_t column) {
  const int64_t stride = is_variant("dense_strides") ? tensor.shape[1] : tensor.strides[0];
  const uint8_t code = static_cast<const uint8_t*>(tensor.data)[row * stride + column];
  const int exponent = code >> 3 & 15;
  const float magnitude = exponent == 0 ? std::ldexp(static_cast<float>(code & 7), -9)
                                        : std::ldexp(static_cast<float>(8 | (code & 7)), exponent - 10);
  return code < 128 ? magnitude : -magnitude;
}

uint16_t narrow_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (is_variant("truncation") ? bits : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

lc_status plan_matmul(const lc_call* /*call*/, lc_answer* /*answer*/) { return LC_OK; }

lc_status launch_matmul(const lc_call* call, lc_answer* answer) {
  const lc_tensor& a = *lc_input(call, "a");
  const lc_tensor& b = *lc_input(call, "b");
  const lc_tensor& c = *lc_output(call, "c");
  const auto load_scale = [&](const char* name) {
    return *static_cast<const float*>(lc_input(call, name)->data);
  };
  const float scale = static_cast<float>(lc_parameter(call, "alpha")->number) * load_scale("a_scale") *
                      (is_variant("no_b_scale") ? 1 : load_scale("b_scale"));
  const bool scales_terms = is_variant("scaled_terms");
  for (int64_t row = 0; row < c.shape[0] - (is_variant("no_last_row") ? 1 : 0); ++row) {
    for (int64_t column = 0; column < c.shape[1]; ++column) {
      float sum = 0;
      for (int64_t k = 0; k < a.shape[1]; ++k)
        sum += load_e4m3(a, row, k) * load_e4m3(b, column, k) * (scales_terms ? scale : 1);
      static_cast<uint16_t*>(c.data)[row * c.strides[0] + column] =
          narrow_to_bf16(scales_terms ? sum : sum * scale);
    }
  }
  LC_SET(answer->kernel, "host_loops");
  return LC_OK;
}

}  // namespace

const lc_plugin* lanecheck_plugin() {
  static const lc_plugin plugin{LC_VERSION, "emu", plan_matmul, launch_matmul};
  return &plugin;
}
