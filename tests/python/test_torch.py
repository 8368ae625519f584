"""PyTorch's tensors, on the CPU and on a GPU. Skipped where there is none."""

import os
import subprocess
import sys

import lanecheck
import pytest
from numpy_operators import DUMPS, ROOT

torch = pytest.importorskip("torch")
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["rope_d96_torch_eager.h5", "norm_fp8_aiter.h5", "attn_h256_xqa.h5"])
def test_strided_tensors_of_every_type(device, name):
    file = lanecheck.load(DUMPS / name, device=device)
    for key, tensor in file.inputs.items():
        file.inputs[key] = torch.empty((*tensor.shape, 2), dtype=tensor.dtype, device=device)[..., 1].copy_(
            tensor
        )
    assert file.check().verdict == "exact"


@pytest.mark.parametrize("device", DEVICES)
def test_reference_stays_on_the_device_and_one_memory_is_rejected(device):
    file = lanecheck.load(DUMPS / "rope_d96_torch_eager.h5", device=device)
    file.inputs["q"].requires_grad_()
    outputs = lanecheck.reference(file.op, file.inputs, recipe="each_op", **file.params)
    assert torch.equal(outputs["q_out"], file.outputs["q_out"])
    with pytest.raises(ValueError, match="same memory"):
        lanecheck.check(file.op, file.inputs, {"q_out": file.inputs["q"].view(9, -1)})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["rope_cache", "qk_norm_cache"])
def test_verify_passes_strided_tensors(device, op):
    def run_kernel(inputs, outputs, params):
        actual = {key: value for key, value in params.items() if key not in ("recipe", "kernel")}
        expected = lanecheck.reference(op, inputs, **actual)
        for name, tensor in outputs.items():
            assert tensor.device.type == device
            tensor.copy_(expected[name])

    report = lanecheck.verify(op, run_kernel, device=device, strides="padded", cache_dtype="fp8")
    assert report.summary["exact"] == 1, report


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_an_unexpected_write_far_into_a_huge_pool():
    def run_kernel(inputs, outputs, params):
        outputs["key_cache"][10_000] = 0

    (result,) = lanecheck.verify("rope_cache", run_kernel, device="cuda", pool="huge").results
    assert "unused page" in str(result)


def test_the_triton_example():
    pytest.importorskip("triton")
    arguments = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / "examples/triton",
    ]
    interpreter = {} if "cuda" in DEVICES else {"TRITON_INTERPRET": "1"}
    subprocess.run(arguments, env=os.environ | interpreter, check=True)
