"""Verdicts on GPUs whose arithmetic differs from the H100's, or is only assumed."""

import functools

import lanecheck
import numpy as np
import pytest
from builders import F16, make_attention_inputs, make_decode_tensors

RECIPE = "mma_online"


@pytest.fixture(scope="module")
def inputs():
    return make_attention_inputs(*make_decode_tensors(2048, 64, F16))


@pytest.fixture(scope="module")
def compute_outputs(inputs):
    @functools.cache
    def run_model(target):
        return lanecheck.reference("paged_attention", inputs, recipe=RECIPE, target=target)

    return run_model


def check_outputs(inputs, outputs, target):
    return lanecheck.check("paged_attention", inputs, outputs, recipe=RECIPE, target=target, diagnosis_time=0)


def test_targets_with_same_matrix_unit_are_bit_identical(compute_outputs):
    bits = {
        target: compute_outputs(target)["output"].tobytes()
        for target in ("sm80", "sm86", "sm89", "sm90", "sm100", "sm120")
    }
    assert bits["sm80"] == bits["sm86"] == bits["sm89"] != bits["sm90"] == bits["sm100"] == bits["sm120"]


def test_a_measured_target_requires_its_own_bits(inputs, compute_outputs):
    outputs = compute_outputs("sm80")
    assert check_outputs(inputs, outputs, "sm80").verdict == "exact"
    assert check_outputs(inputs, outputs, "sm90").verdict == "mismatch"


@pytest.mark.parametrize("target", ["sm87", "sm88"])
def test_assumed_arithmetic_falls_back_to_the_bound(inputs, compute_outputs, target):
    outputs = compute_outputs("sm90")
    result = check_outputs(inputs, outputs, target)
    assert result.verdict == "bounded"
    assert "matrix unit assumed" in result.reason
    scaled = dict(output=(outputs["output"].astype(np.float32) * 1.02).astype(F16))
    assert check_outputs(inputs, scaled, target).verdict == "mismatch"
