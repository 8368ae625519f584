"""Recordings of third-party kernels that have a fault, or undeclared arithmetic."""

from pathlib import Path

import lanecheck
import pytest

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "real_kernels"

# The kind of each fault, and a phrase of its text.
FAULTS = {
    "accumulator_not_rescaled": ("wrong-softmax", "the accumulator is not rescaled"),
    "causal_mask_plus_one": ("wrong-keys", "sees the key after its own"),
    "eps_outside_root": ("wrong-normalization", "eps is added outside the root"),
    "rope_second_half_sign": ("wrong-parameter", "wrong sign in the second channel"),
    "sink_in_every_split": ("wrong-softmax", "the sink is counted more than once"),
    "splits_not_rescaled": ("wrong-softmax", "merged without the factor"),
    "vllm_qk_norm_rotary_96": ("xor-partner-non-pow2", "XOR with 12"),
    "window_plus_one": ("window-off-by-one", "acts as 65 keys"),
}
DECLARATIONS = {
    "sglang_decode_fp8_query": dict(q_dtype="e4m3fn", p_dtype="e4m3fn"),
    "transformers_eager_f16_logits": dict(qk_rounding="logits"),
    "vllm_decode_f16_products": dict(qk_rounding="products"),
}


def load_case(name):
    return lanecheck.load(DATA_DIRECTORY / f"{name}.h5")


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_confirmed(name):
    result = load_case(name).check()
    assert result.verdict == "mismatch"
    kind, phrase = FAULTS[name]
    assert (result.diagnosis.kind, result.diagnosis.confidence) == (kind, "confirmed"), result
    assert phrase in result.diagnosis.text, result
    assert "declare" not in result.diagnosis.text, result


@pytest.mark.parametrize("name", DECLARATIONS)
def test_arithmetic_passes_only_when_declared(name):
    case = load_case(name)
    result = case.check()
    assert result.verdict == "mismatch"
    advice = " and ".join(f"{key}={value}" for key, value in DECLARATIONS[name].items())
    assert f"declare {advice}" in result.diagnosis.text, result
    assert lanecheck.check(case.op, case.inputs, case.outputs, **case.params, **DECLARATIONS[name])
