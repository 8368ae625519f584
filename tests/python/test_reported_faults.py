"""The diagnosis names the causes of publicly reported faults."""

import lanecheck
import numpy as np
import pytest
import reported_faults

# For each function of reported_faults, the kind and a phrase of the text.
CAUSES = {
    "cross_q_and_k_halves": ("permuted", "of the correct k_out"),
    "index_table_by_channel": ("wrong-index", "column 8 acts as 16"),
    "copy_unrotated_channels_with_dense_stride": ("stride-assumed-dense", "channels 64-127"),
    "store_padded_head_without_mask": ("store-overrun", "as if 96 channels were 128"),
    "write_e4m3_codes_to_e5m2_cache": ("wrong-type", "written as e4m3fn"),
    "round_fp8_ties_away": ("wrong-conversion", "ties are rounded away from zero"),
    "truncate_fp8_mantissa": ("wrong-conversion", "truncated toward zero"),
    "round_fp8_subnormals_twice": ("wrong-conversion", "subnormal values are rounded twice"),
    "read_f32_table_as_bf16": ("wrong-type", "cos_sin is read as bf16"),
    "overflow_f16_sum_of_squares": ("intermediate-overflow", "the sum of squares overflows f16"),
    "round_inverse_rms_to_bf16": ("low-precision-intermediate", "the reciprocal RMS is rounded to bf16"),
    "start_maximum_at_finite_sentinel": ("intermediate-underflow", "the maximum starts at a finite value"),
    "offset_output_by_padded_query_count": ("permuted", "token 8 column 0 holds row 6"),
    "apply_softcap_after_mask": ("wrong-keys", "the mask is applied before the soft cap"),
    "leave_lse_unwritten": ("not-written", "lse has values that no softmax"),
    "align_causal_mask_top_left": ("wrong-keys", "aligned top-left"),
    "skip_online_softmax_rescale": ("wrong-softmax", "neither the accumulator nor the denominator"),
    "read_one_page_past_length": ("wrong-keys", "the length acts as 16 more"),
    "assume_page_pairs_adjacent": ("permuted", "is read for 2 pages"),
    "use_first_scale_for_all_heads": ("wrong-index", "k_scale and v_scale are read at 0"),
    "store_products_in_f16": ("intermediate-overflow", "q.k overflows f16"),
    "compute_partial_dots_in_f16": ("low-precision-intermediate", "each group of 4 products"),
    "decode_fp8_subnormals_as_normal": ("wrong-conversion", "implicit leading 1"),
    "exclude_sink_from_maximum": ("intermediate-overflow", "does not include the sink"),
}
# Arbitrary contents cannot be predicted, and an unmasked key of zeros also outweighs very low logits.
CONFIDENCES = {"leave_lse_unwritten": "likely", "start_maximum_at_finite_sentinel": "tied"}


def diagnose_case(op, params, inputs, control_outputs, faulty_outputs):
    assert lanecheck.check(op, inputs, control_outputs, **params)
    result = lanecheck.check(op, inputs, faulty_outputs, diagnosis_time=3600, **params)
    assert result.verdict == "mismatch"
    return result.diagnosis


@pytest.mark.parametrize("name", CAUSES)
def test_reported_fault_is_named(name):
    with np.errstate(all="ignore"):
        case = getattr(reported_faults, name)()
    diagnosis = diagnose_case(*case)
    kind, phrase = CAUSES[name]
    confidence = CONFIDENCES.get(name, "confirmed")
    assert (diagnosis.kind, diagnosis.confidence) == (kind, confidence), diagnosis
    assert phrase in diagnosis.text


def test_arbitrary_key_set_is_solved():
    def attend(row):
        return reported_faults.attend_row(row, visible=row.visible & ~np.isin(row.key_index, [3, 17, 18, 40]))

    inputs = reported_faults.make_attention_inputs(1, [60])
    diagnosis = diagnose_case(*reported_faults.build_attention_case({}, inputs, attend))
    assert (diagnosis.kind, diagnosis.confidence) == ("wrong-keys", "confirmed"), diagnosis
    assert "keys 3, 17-18 and 40 missing" in diagnosis.text


def test_block_of_another_sequence_is_solved():
    inputs = reported_faults.make_attention_inputs(2, [100, 61])
    table = inputs["block_table"].copy()
    table[0, 2] = table[1, 1]
    diagnosis = diagnose_case(*reported_faults.build_attention_case({}, inputs, block_table=table))
    assert (diagnosis.kind, diagnosis.confidence) == ("wrong-keys", "confirmed"), diagnosis
    assert f"keys 32-47 (page 2) missing; block {table[1, 1]} read" in diagnosis.text


def test_frequency_of_another_base_is_solved():
    inputs = reported_faults.make_rope_inputs(3)
    angles = inputs["positions"][:, None] * 500000.0 ** (-np.arange(64) / 64)
    faulty = reported_faults.run_rope(inputs, table_rows=np.hstack([np.cos(angles), np.sin(angles)]))
    diagnosis = diagnose_case("rope_cache", {}, inputs, reported_faults.run_rope(inputs), faulty)
    assert (diagnosis.kind, diagnosis.confidence) == ("wrong-angle", "likely"), diagnosis
    assert "its frequency acts as 0.37" in diagnosis.text  # 50^(-1/4), at pair 16
