"""FlyDSL kernels, which reach the emulator through the substitute HIP runtime."""

import ctypes

import lanecheck
import pytest
import torch

flyc = pytest.importorskip("flydsl.compiler")
fx = pytest.importorskip("flydsl.expr")


@flyc.kernel
def swap_halves(source: fx.Tensor, destination: fx.Tensor, lane_count: fx.Int32):
    lane = fx.thread_idx.x
    if lane < lane_count:
        # The fault: XOR gives the other half's lane only if the distance is a power of two.
        partner = lane ^ (lane_count // 2)
        value = fx.rocdl.ds_bpermute(fx.typing.T.i32, partner * 4, source[lane])
        destination[lane] = fx.Int32(value)


@flyc.jit
def launch_swap(row: fx.Tensor, swapped: fx.Tensor, lane_count: fx.Int32):
    swap_halves(row, swapped, lane_count).launch(grid=(1, 1, 1), block=(64, 1, 1))


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "flydsl"))


def make_rows(length):
    return torch.arange(length, dtype=torch.int32), torch.zeros(length, dtype=torch.int32)


@pytest.mark.parametrize(("target", "is_correct"), [("gfx942", True), ("gfx1151", False)])
def test_an_exchange_across_64_lanes_needs_a_wave_of_64(target, is_correct):
    row, swapped = make_rows(64)
    with lanecheck.emulate_gpu(target) as gpu:
        launch_swap(row, swapped, 64)
    # ds_bpermute wraps its index, so a lane of a wave of 32 reads itself.
    assert torch.equal(swapped, row.roll(32) if is_correct else row)
    assert gpu.launches[0].evidence in ("published", "assumed")


def test_reading_an_inactive_lane_is_reported_with_its_source_line():
    with lanecheck.emulate_gpu("gfx942"), pytest.raises(lanecheck.KernelError) as error:
        launch_swap(*make_rows(48), 48)
    (finding,) = error.value.findings
    assert finding.lane >= 32 and "ds_bpermute(" in str(finding)


def test_a_compiled_function_checks_its_tensors_by_name():
    row, swapped = make_rows(64)
    with lanecheck.emulate_gpu("gfx942") as gpu:
        compiled = flyc.compile(launch_swap, flyc.from_dlpack(row), swapped, 64)
        assert len(gpu.launches) == 1
        with pytest.raises(lanecheck.KernelError) as error:
            compiled(row, swapped[:63], 64)
    assert (error.value.findings[0].argument, error.value.findings[0].index) == ("swapped", (63,))
    with pytest.raises(RuntimeError, match="context has exited"):
        compiled(row, swapped, 64)


def test_an_error_that_a_library_ignores_is_raised_on_exit():
    with pytest.raises(ValueError, match="hipMalloc"), lanecheck.emulate_gpu("gfx942"):
        ctypes.CDLL("libamdhip64.so.7").hipMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4))
