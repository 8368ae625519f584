"""Case files from torch.save."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import lanecheck
import numpy as np
import pytest
from numpy_operators import make_random_rope_call
from test_containers import assert_loads_as
from test_dumps import assert_rejected, flatten_groups, make_fp8_call

requires_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")


def save_torch_file(path, contents):
    import torch

    def convert_arrays(value):
        if isinstance(value, dict):
            return {key: convert_arrays(item) for key, item in value.items()}
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
        return value

    torch.save(convert_arrays(contents), path)
    return path


def run_package_command(*arguments, **options):
    command = [sys.executable, "-m", "lanecheck", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def test_package_command_names_an_unloadable_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", "")
    cause = "torch.load failed" if find_spec("torch") else "cannot import torch"
    assert_rejected(run_package_command("check", tmp_path / "a.pt"), cause)
    with pytest.raises(ValueError, match=f"a.pt: .*{cause}"):
        lanecheck.load(tmp_path / "a.pt")


@requires_torch
def test_package_command_checks_a_file_under_its_own_name(tmp_path):
    inputs, outputs = make_random_rope_call()
    path = save_torch_file(tmp_path / "a.pt", {"inputs": inputs, "outputs": outputs})
    (tmp_path / "temporary").mkdir()
    run = run_package_command(
        "check", path, "rope_cache", env={**os.environ, "TMPDIR": tmp_path / "temporary"}
    )
    assert run.returncode == 0, run.stderr
    assert "exact" in run.stdout and str(path) in run.stdout
    assert not list((tmp_path / "temporary").glob("lanecheck*"))


@requires_torch
def test_nested_and_flat_keys_load_identical_calls(tmp_path):
    inputs, outputs = make_random_rope_call()
    inputs["q"] = np.asfortranarray(inputs["q"])
    nested = {"inputs": inputs | {"k_scale": None}, "outputs": outputs, "params": {"rotary_dim": 96}}
    for contents in (nested, flatten_groups(inputs, outputs) | {"rotary_dim": 96}):
        path = save_torch_file(tmp_path / "a.pt", contents | {"op": "rope_cache", "recipe": "fp32"})
        assert_loads_as(path, inputs, outputs)
        loaded = lanecheck.load(path)
        assert (loaded.params, loaded.recipe, loaded.check().verdict) == (
            {"rotary_dim": "96"},
            "fp32",
            "exact",
        )


@requires_torch
def test_fp8_caches_and_python_scales(tmp_path):
    inputs, outputs = make_fp8_call()
    inputs |= {name: float(inputs[name]) for name in ("k_scale", "v_scale")}
    path = save_torch_file(tmp_path / "a.pt", {"inputs": inputs, "outputs": outputs})
    assert lanecheck.load(path, op="rope_cache").check().verdict == "exact"


@requires_torch
def test_pickled_code_is_not_run(tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(ValueError, match="weights_only=True"):
        lanecheck.load(save_torch_file(tmp_path / "a.pt", {"op": DirectoryMaker()}))
    assert not (tmp_path / "created").exists()


@requires_torch
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (np.zeros(2), "holds a Tensor"),
        ({"q": np.zeros(2)}, "must be named inputs.NAME"),
        ({"inputs": {"q": [1, 2]}}, "must be a dense tensor"),
        ({"inputs": {"q": np.zeros(2, np.complex64)}}, "torch.complex64"),
        ({"inputs": {"q": np.zeros(2)}, "inputs.q": np.zeros(2)}, "given twice"),
    ],
)
def test_invalid_contents_are_rejected(tmp_path, contents, cause):
    with pytest.raises(ValueError, match=cause):
        lanecheck.load(save_torch_file(tmp_path / "a.pt", contents))


@requires_torch
def test_cache_that_was_not_cloned_is_rejected(tmp_path):
    import torch

    tensors = {"key_cache": torch.zeros(4)}
    with pytest.raises(ValueError, match="same memory"):
        lanecheck.load(save_torch_file(tmp_path / "a.pt", {"inputs": tensors, "outputs": tensors}))
