#pragma once

#include "golden/ops/paged_attention/config.h"

// Converts a generated call to the optional forms of docs/forms.md.
namespace lanecheck::attention_cases {

ParameterTable<AttentionConfig> make_form_settings();

void validate_forms(const AttentionConfig& config);

// The bytes of the biases and masks.
int64_t estimate_form_bytes(const AttentionConfig& config);

// `call` has the main form, with seq_lens unless paging=by_form.
void apply_forms(const AttentionConfig& config, InputSeed input_seed, Call& call);

}  // namespace lanecheck::attention_cases
