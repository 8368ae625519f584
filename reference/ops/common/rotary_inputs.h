#pragma once

#include "reference/ops/common/frequencies.h"
#include "reference/ops/common/rotary.h"
#include "reference/ops/common/validation.h"

// Reads the inputs cos_sin, cos, sin and positions in any accepted form. See docs/forms.md.
namespace lanecheck {

struct RotaryParameters : AngleConfig {
  std::string pairing;
  int64_t rotary_dim;
  std::string mrope_section;
  bool mrope_interleaved;
};

ParameterTable<RotaryParameters> make_rotary_parameters();

// The pair counts in text such as "16,24,24" or "[16, 24, 24]". Throws InvalidInputError for other text.
std::vector<int64_t> parse_mrope_section(const std::string& text);

// Whether the call has any input or parameter of a rotation.
bool requests_rotation(const InputReader& reader, const RotaryParameters& parameters);

// Token t is rotated by row positions[t] of the tables. With M-RoPE or rope_theta they have a row per token.
struct Rotation {
  Rotary rotary;
  std::vector<int64_t> positions;
};

// `token_shape` is (tokens), or (batch, tokens per sequence).
Rotation read_rotation(ValidatedCall& call, const RotaryParameters& parameters, DType activation,
                       int64_t head_dim, const Shape& token_shape);

}  // namespace lanecheck
