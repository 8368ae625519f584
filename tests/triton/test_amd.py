"""Triton kernels that are compiled for AMD GPUs. They need llvm-objdump."""

import os

import lanecheck
import pytest
import torch
import triton
import triton.language as tl

WAVE_SIZES = {"gfx942": 64, "gfx950": 64, "gfx1151": 32, "gfx1201": 32}


@triton.jit
def sum_rows(x, sums, length, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * length + columns, columns < length, 0)
    tl.store(sums + tl.program_id(0), tl.sum(row))


@pytest.mark.parametrize("target", WAVE_SIZES)
def test_a_reduction_runs_at_the_wave_size_of_the_target(target):
    x, sums = torch.randint(-100, 100, (3, 200)).float(), torch.empty(3)
    with lanecheck.emulate_gpu(target) as gpu:
        sum_rows[(3,)](x, sums, 200, BLOCK=256, num_warps=2)
    assert torch.equal(sums, x.sum(1))
    (launch,) = gpu.launches
    assert launch.block == (2 * WAVE_SIZES[target], 1, 1)
    assert launch.evidence in ("published", "assumed") and not launch.is_exact
    assert launch.code_object.startswith(b"\x7fELF") and launch.ptx == ""


@pytest.mark.parametrize("target", ["gfx942", "gfx1151"])
def test_a_finding_names_the_argument_and_the_source_line(target):
    with lanecheck.emulate_gpu(target), pytest.raises(lanecheck.KernelError) as error:
        sum_rows[(3,)](torch.ones(599), torch.empty(3), 200, BLOCK=256, num_warps=2)
    (finding,) = error.value.findings
    assert (finding.kind, finding.argument, finding.index) == ("out-of-bounds", "x", (599,))
    assert "row = tl.load(" in str(finding)


def test_pytorch_describes_the_innermost_target():
    def describe_device():
        device = torch.cuda.get_device_properties(0)
        return device.gcnArchName, device.warp_size, bool(torch.version.hip), bool(torch.version.cuda)

    environment = dict(os.environ)
    with lanecheck.emulate_gpu("gfx942"):
        with lanecheck.emulate_gpu("sm90"):
            assert describe_device() == ("", 32, False, True)
        assert describe_device() == ("gfx942", 64, True, False)
        assert lanecheck.cases("rope_cache", device="cuda", head_dim=64)[0].target == "gfx942"
    assert torch.version.hip is None and "FLYDSL_GPU_ARCH" not in os.environ.keys() - environment.keys()
