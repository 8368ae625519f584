"""Run `pytest examples/triton`. Without a GPU, add --emulate-gpu or set TRITON_INTERPRET=1."""

from pathlib import Path

import torch
from lanecheck import testing
from rope_kernel import rope_cache

ON_GPU = torch.cuda.is_available()


@testing.parametrize(
    "rope_cache",
    matrix=Path(__file__).with_name("cases.toml"),
    device="cuda" if ON_GPU else "cpu",
    case=None if ON_GPU else "* dtype=f16 *",  # Triton's interpreter truncates to bf16
)
def test_rope_cache(case):
    testing.assert_passes(case, rope_cache, graphs=ON_GPU)
