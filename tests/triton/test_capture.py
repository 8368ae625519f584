"""capture_launches, with the emulator in the place of the GPU."""

import subprocess
from pathlib import Path

import lanecheck
import pytest
import torch
import triton
from lanecheck._gpu import session
from test_launches import divide_and_add, increment_rows

PROGRAM = Path(lanecheck.__file__).with_name("bin") / "lanecheck"


def check_capture(path):
    return subprocess.run([PROGRAM, "check", path], capture_output=True, text=True, timeout=300)


@pytest.fixture
def mock_gpu(gpu, monkeypatch):
    emulated_launcher = triton.compiler.CompiledKernel.run
    monkeypatch.setattr(triton.compiler.CompiledKernel, "run", property(emulated_launcher.__get__))
    monkeypatch.setattr(session, "is_emulating", lambda: False)
    # Importing Inductor takes seconds, and it cannot run here.
    monkeypatch.setattr("lanecheck._gpu.capture._patch_inductor", lambda stack: None)


def test_capture_is_written_after_an_exception_and_replays(mock_gpu, tmp_path):
    buffer = torch.randn(400)
    with pytest.raises(KeyError), lanecheck.capture_launches(tmp_path / "launches.h5"):
        increment_rows[(2,)](buffer.view(2, 200)[:, :32], 200, 32, num_warps=1)
        divide_and_add[(1,)](buffer[:128], buffer[:256].view(2, 128)[1:], 3.0, 0.25)
        raise KeyError
    process = check_capture(tmp_path / "launches.h5")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "increment_rows" in process.stdout and "divide_and_add" in process.stdout


def test_capture_without_launches_writes_nothing(mock_gpu, tmp_path):
    with (
        pytest.raises(ValueError, match="no Triton kernel"),
        lanecheck.capture_launches(tmp_path / "none.h5"),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_missing_directory_is_reported_before_the_launches(tmp_path):
    with pytest.raises(FileNotFoundError), lanecheck.capture_launches(tmp_path / "missing" / "launches.h5"):
        pytest.fail("the block ran")


def test_capture_inside_emulation_is_refused(gpu, tmp_path):
    with (
        pytest.raises(RuntimeError, match="inside emulate_gpu"),
        lanecheck.capture_launches(tmp_path / "a.h5"),
    ):
        pass
