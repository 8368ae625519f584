"""The optional forms of docs/forms.md: NumPy passes each, a planted fault fails, and others decline."""

import re

import lanecheck
import ml_dtypes
import numpy as np
import pytest
from numpy_forms import KERNELS, encode_codes
from numpy_operators import BF16, E4M3, ROOT, make_cos_sin_table, make_random_normal, quantize_fp8, to_f32

# So that a form that the manual does not list is skipped, and fails the test.
FORMS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/forms.md").read_text(), re.MULTILINE)


def make_kernel(op, fault=None):
    def run_kernel(inputs, outputs, params):
        with np.errstate(all="ignore"):
            KERNELS[op](inputs, outputs, params, fault)

    run_kernel.lanecheck_forms = FORMS
    return run_kernel


@pytest.mark.parametrize("op", KERNELS)
def test_numpy_passes_every_case(op):
    results = [case.verify(make_kernel(op), diagnosis_time=0) for case in lanecheck.cases(op, matrix="forms")]
    assert len(results) > 30
    assert [str(result) for result in results if result.verdict not in ("exact", "bounded")] == []


WRITE_FAULTS = [
    ("*mrope_section=[0-9]*", "section_order"),
    ("*angles=computed*", "frequency_exponent"),
    ("*rope_type=[ly][la][ar]*", "no_frequency_ramp"),
    ("*cache_dtype=int8*", "truncated_codes"),
    ("*cache_dtype=e2m1*", "nibble_order"),
    ("*scale_rounding=pow2*", "scale_rounding"),
    ("*min_scale=0.0*", "min_scale"),
    ("*scale_dtype=e4m3fn*", "unrounded_scale"),
    ("*scale_group=[1-9]*", "signed_maximum"),
    ("*kv_scaling=per_block*", "no_requantization"),
]
FAULTS = [
    *((op, *fault) for op in ("rope_cache", "qk_norm_cache") for fault in WRITE_FAULTS),
    ("rope_cache", "*angles=gathered*", "table_row"),
    ("rope_cache", "*axes=[bt][hb]*", "axes_ignored"),
    ("qk_norm_cache", "*table=separate*", "table_row"),
    ("qk_norm_cache", "*sizes=any*", "query_weight_for_keys"),
    ("qk_norm_cache", "*angles=none*", "query_weight_for_keys"),
    ("qk_norm_cache", "*kv_scaling=per_[th][e]*", "key_scale_for_values"),
    ("paged_attention", "*v_head_dim=[1-9]*", "scale_from_value_size"),
    ("paged_attention", "*latent=1*", "last_latent_channels"),
    ("paged_attention", "*paging=[sn][plo]*", "first_key_dropped"),
    ("paged_attention", "*axes=bhtd*tokens=5*", "axes_ignored"),
    ("paged_attention", "*alibi=1*", "slope_order"),
    ("paged_attention", "*bias=[dn]e*", "scaled_bias"),
    ("paged_attention", "*mask=[dft]*tokens=5*", "first_sequence_mask"),
    ("paged_attention", "*mask=packed*", "bit_order"),
    ("paged_attention", "*k_quant=per_[tb][ol]*", "scale_index"),
    ("paged_attention", "*cache_dtype=e2m1*", "nibble_order"),
]


@pytest.mark.parametrize("op, glob, fault", FAULTS)
def test_planted_fault_fails_every_case_of_its_form(op, glob, fault):
    cases = lanecheck.cases(op, matrix="forms", case=glob)
    verdicts = {case.id: case.verify(make_kernel(op, fault), diagnosis_time=0).verdict for case in cases}
    assert verdicts and verdicts == dict.fromkeys(verdicts, "mismatch")


@pytest.mark.parametrize("op", KERNELS)
def test_kernel_without_declaration_gets_no_case(op):
    for case in lanecheck.cases(op, matrix="forms", case="*dtype=bf16*"):
        result = case.verify(lambda *_: None)
        assert result.verdict == "skipped" and "lanecheck_forms does not list" in result.reason


def make_attention_inputs(**inputs):
    shapes = dict(query=(2, 4, 5, 64), key=(2, 2, 9, 64), value=(2, 2, 9, 64))
    return {name: make_random_normal(*shape) for name, shape in shapes.items()} | inputs


def test_models_decline_undefined_form():
    with pytest.raises(ValueError, match="does not define the form alibi_slopes"):
        lanecheck.reference(
            "paged_attention", make_attention_inputs(alibi_slopes=np.ones(4, np.float32)), axes="bhtd"
        )


@pytest.mark.parametrize(
    "inputs, params, message",
    [
        ({}, dict(axes=None), "give the parameter axes"),
        (dict(attention_mask=np.ones((5, 8), bool)), {}, "sequence 0 needs 5 rows of 9 keys"),
        (dict(attention_bias=np.ones((3, 5, 9), np.float32)), {}, "H must be 1 or 4"),
        (dict(packed_mask=np.ones(11, np.uint8)), {}, "sequence 1 needs 6 from index 6"),
        (dict(mask_indptr=np.arange(3)), {}, "mask_indptr is given"),
        (dict(block_table=np.zeros((2, 1), np.int32)), {}, "key_cache is missing"),
        (dict(seq_lens=np.array([3, 10])), {}, r"seq_lens\[1\] is 10"),
        (dict(k_global_scale=2.0), {}, "k_global_scale is given"),
        ({}, dict(do_rotary=True), "must already be normalised and rotated"),
        ({}, dict(v_head_size=32), "v_head_size is 32"),
    ],
)
def test_inconsistent_attention_call_is_rejected(inputs, params, message):
    outputs = dict(output=make_random_normal(2, 4, 5, 64))
    with pytest.raises(ValueError, match=message):
        lanecheck.check(
            "paged_attention", make_attention_inputs(**inputs), outputs, **dict(axes="bhtd") | params
        )


@pytest.mark.parametrize(
    "params, message",
    [
        (dict(rope_theta=1e4), "cos_sin is given, but so is rope_theta"),
        (dict(rope_factor=8), "need rope_theta"),
        (dict(mrope_interleaved=True), "needs mrope_section"),
        (dict(mrope_section=[8, 12, 13]), "its sum must be"),
        (dict(mrope_section="8;24"), "two or more pair counts"),
        (dict(scale_rounding="pow2_ceil"), "computes no scales"),
    ],
)
def test_rope_parameter_without_effect_is_rejected(params, message):
    inputs = dict(q=make_random_normal(4, 2, 64), cos_sin=make_cos_sin_table(8, 64), positions=np.arange(4))
    with pytest.raises(ValueError, match=message):
        lanecheck.reference("rope_cache", inputs, **params)


def test_scales_that_fit_blocks_and_sequences_are_not_guessed():
    """With as many blocks as sequences, (blocks, Hkv) is also (B, Hkv)."""
    caches = {name: make_random_normal(2, 16, 2, 64, dtype=E4M3) for name in ("key_cache", "value_cache")}
    scales = dict.fromkeys(("k_scale", "v_scale"), to_f32([[1, 2], [3, 4]]))
    paging = dict(block_table=np.array([[1], [0]]), seq_lens=np.array([16, 16]))
    inputs = dict(query=make_random_normal(2, 2, 64)) | caches | scales | paging
    with pytest.raises(ValueError, match="fits both per_block and per_head; give k_quant_type"):
        lanecheck.reference("paged_attention", inputs)
    per_head = lanecheck.reference(
        "paged_attention", inputs, k_quant_type="per_head", v_quant_type="per_head"
    )
    result = lanecheck.check(
        "paged_attention", inputs, per_head, k_quant_type="per_block", v_quant_type="per_block"
    )
    assert result.verdict == "mismatch"


def make_store_call(rows, codes, scales):
    outputs = dict(key_cache=codes, value_cache=codes, k_scale=scales, v_scale=scales)
    inputs = {name: np.zeros_like(array) for name, array in outputs.items()}
    return inputs | dict(k=rows, v=rows, slot_mapping=np.arange(len(rows))), outputs


def test_value_between_two_allowed_powers_of_two_fails():
    rows = make_random_normal(6, 2, 64)
    rows[..., 0] = 7  # 448 / 64, for which a kernel may choose either power
    verdicts = []
    for scale in (1 / 64, 1.5 / 64, 2 / 64):
        call = make_store_call(rows, quantize_fp8(rows, scale), np.full((6, 2), scale, np.float32))
        verdicts.append(lanecheck.check("rope_cache", *call, scale_rounding="pow2_ceil").verdict)
    assert verdicts == ["bounded", "mismatch", "bounded"]


def test_ties_away_from_zero_must_be_declared():
    rows = np.tile(to_f32([6, 2.5, -1.25, 0.25, 5, 3, -1, 0.75]), (6, 2, 2)).astype(BF16)
    scales = np.ones((6, 2), ml_dtypes.float8_e8m0fnu)
    call = make_store_call(rows, encode_codes(to_f32(rows) * 1.001, np.uint8, None), scales)
    assert lanecheck.check("rope_cache", *call).verdict == "mismatch"
    assert lanecheck.check("rope_cache", *call, tie_rounding="any").verdict == "bounded"
