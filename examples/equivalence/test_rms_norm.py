"""Run `pytest examples/equivalence`. It needs no GPU."""

import lanecheck
import pytest
import torch
from rms_norm import run_kernel, run_reference


@pytest.mark.parametrize("width", [1000, 1024])
def test_rms_norm(width):
    x, weight = torch.randn(8, width).bfloat16(), torch.randn(width).bfloat16()
    lanecheck.assert_equivalent(run_kernel, run_reference, x, weight)
