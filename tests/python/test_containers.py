"""Case files as .npz, index tensors of any width, and paths that are not case files."""

import ctypes
import os
import subprocess
import zipfile
from pathlib import Path
from random import Random

import h5py
import lanecheck
import ml_dtypes
import numpy as np
import pytest
from builders import write_case_file
from numpy_operators import make_random_rope_call
from safetensors.numpy import save_file
from test_dumps import assert_exact, assert_rejected, flatten_groups, make_fp8_call

PROGRAM = Path(lanecheck.__file__).with_name("bin") / "lanecheck"


def assert_loads_as(path, inputs, outputs, op=None):
    loaded = lanecheck.load(path, op=op)
    actual, expected = flatten_groups(loaded.inputs, loaded.outputs), flatten_groups(inputs, outputs)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True, err_msg=name)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("is_zip64", [False, True])
def test_npz_is_read(command, tmp_path, monkeypatch, save, is_zip64):
    if is_zip64:  # Python otherwise writes these records only from 2 GiB.
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    call = make_random_rope_call()
    save(
        tmp_path / "a.npz",
        **flatten_groups(*call),
        op="rope_cache",
        pairing=b"neox",
        rotary_dim=96,
        version=1,
    )
    assert_exact(command("check", tmp_path / "a.npz"))
    assert_loads_as(tmp_path / "a.npz", *call)
    assert command("check", tmp_path / "a.npz", "pairing=interleaved").returncode == 1


def test_npz_values_become_parameters_and_attributes(tmp_path):
    values = dict(
        a=np.int8(-3), b=True, c=0.1, d=np.float16(0.5), e=np.array(258, ">u2"), f=np.array("x", ">U3")
    )
    np.savez(
        tmp_path / "a.npz",
        **flatten_groups(*make_random_rope_call()),
        op="rope_cache",
        recipe="fp32",
        target="sm80",
        **values,
    )
    loaded = lanecheck.load(tmp_path / "a.npz")
    assert loaded.params == dict(a="-3", b="1", c="0.1", d="0.5", e="258", f="x")
    assert (loaded.recipe, loaded.target) == ("fp32", "sm80")


def test_npz_in_fortran_order_and_big_endian(tmp_path):
    inputs, outputs = make_random_rope_call()
    stored = {name: np.asfortranarray(array) for name, array in flatten_groups(inputs, outputs).items()}
    stored["inputs.positions"] = inputs["positions"].astype(inputs["positions"].dtype.newbyteorder(">"))
    np.savez(tmp_path / "a.npz", **stored)
    assert_loads_as(tmp_path / "a.npz", inputs, outputs, op="rope_cache")


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_npz_fp8_needs_its_type(command, tmp_path, name):
    tensors = flatten_groups(*make_fp8_call(getattr(ml_dtypes, f"float8_{name}")))
    np.savez(tmp_path / "a.npz", **tensors, op="rope_cache")
    assert_rejected(command("check", tmp_path / "a.npz"), 'add the metadata entry "inputs.key_cache.dtype"')
    types = {f"{key}.dtype": name for key in tensors if "cache" in key}
    np.savez(tmp_path / "a.npz", **tensors, **types, op="rope_cache")
    assert_exact(command("check", tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"q": np.zeros((2, 2, 8), np.float16)}, 'the .npz array "q" must be named inputs.NAME'),
        ({"params": {"pairing": "neox"}}, "pickled Python object"),
        ({"Recipe": "each_op"}, 'unknown key "Recipe"'),
        ({"inputs.q": np.zeros(2, "u1,u1")}, "structured array"),
        ({"inputs.q": np.zeros(2, np.complex64)}, '"<c8"'),
        ({"inputs.q": np.zeros(2)}, "is f64"),
    ],
)
def test_invalid_npz_is_rejected(command, tmp_path, entries, cause):
    np.savez(tmp_path / "a.npz", **flatten_groups(*make_random_rope_call()) | entries, op="rope_cache")
    assert_rejected(command("check", tmp_path / "a.npz"), cause)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_corrupted_npz_never_gives_other_values(tmp_path, save):
    arrays = [np.arange(6, dtype=np.int32) * factor for factor in (1, 2)]
    save(tmp_path / "a.npz", **flatten_groups({"a": arrays[0]}, {"b": arrays[1]}), op="rope_cache")
    original, random, error_count = (tmp_path / "a.npz").read_bytes(), Random(0), 0
    for offset in range(len(original)):
        data = bytearray(original)
        data[offset] ^= 1 << random.randrange(8)
        (tmp_path / "b.npz").write_bytes(data)
        try:
            loaded = lanecheck.load(tmp_path / "b.npz")
        except ValueError:
            error_count += 1
        else:  # The CRC does not cover names.
            np.testing.assert_array_equal([*loaded.inputs.values(), *loaded.outputs.values()], arrays)
    assert error_count > len(original) // 2


def test_other_archives_are_named(command, tmp_path, monkeypatch):
    monkeypatch.delenv("LANECHECK_PYTHON", raising=False)
    for member, cause in (("dump/data.pkl", "python -m lanecheck"), ("a.txt", "not from numpy.savez")):
        with zipfile.ZipFile(tmp_path / "a.bin", "w") as archive:
            archive.writestr(member, "")
        assert_rejected(command("check", tmp_path / "a.bin"), cause)
    os.truncate(tmp_path / "a.bin", 50)
    assert_rejected(command("check", tmp_path / "a.bin"), "ZIP archive (.npz or .pt): it is truncated")
    np.save(tmp_path / "a.npy", np.zeros(3))
    assert_rejected(command("check", tmp_path / "a.npy"), "numpy.savez")


WRITERS = {
    "a.h5": lambda path, *call: write_case_file(path, "rope_cache", *call),
    "a.npz": lambda path, *call: np.savez(path, **flatten_groups(*call), op="rope_cache"),
    "a.safetensors": lambda path, *call: save_file(flatten_groups(*call), path, {"op": "rope_cache"}),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_narrow_index_values_are_preserved(command, tmp_path, name, dtype):
    inputs, outputs = make_random_rope_call()
    WRITERS[name](tmp_path / name, inputs | {"positions": inputs["positions"].astype(dtype)}, outputs)
    assert_exact(command("check", tmp_path / name))
    extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    WRITERS[name](tmp_path / name, {"block_table": extremes}, {})
    assert_loads_as(tmp_path / name, {"block_table": extremes.astype(np.int32)}, {})


def test_directory_pipe_and_device_are_named(command, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in (
        (tmp_path, "is a directory"),
        (tmp_path / "pipe", "is a pipe"),
        ("/dev/null", "is a device"),
    ):
        assert_rejected(command("check", path), cause)
        with pytest.raises(ValueError, match=cause):
            lanecheck.load(path)


def drop_permission_override():
    """Makes permission bits apply to root in the next exec. It has no effect for other users."""
    pr_capbset_drop, cap_dac_override, cap_dac_read_search = 24, 1, 2
    for capability in (cap_dac_override, cap_dac_read_search):
        ctypes.CDLL(None).prctl(pr_capbset_drop, capability, 0, 0, 0)


@pytest.mark.parametrize("name", WRITERS)
def test_missing_permission_is_named(tmp_path, name):
    WRITERS[name](tmp_path / name, *make_random_rope_call())
    (tmp_path / name).chmod(0)
    arguments = [PROGRAM, "check", tmp_path / name]
    run = subprocess.run(arguments, preexec_fn=drop_permission_override, capture_output=True, text=True)
    assert_rejected(run, "Permission denied")


def test_save_replaces_only_hdf5_case_files(tmp_path):
    call = make_random_rope_call()
    (tmp_path / "notes.txt").write_text("notes")
    save_file({"weight": np.ones(3)}, tmp_path / "model.safetensors")
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["weight"] = np.ones(3)
    (tmp_path / "link.h5").symlink_to("weights.h5")
    for path in list(tmp_path.iterdir()):
        contents = path.read_bytes()
        with pytest.raises(ValueError, match="exists and is not a readable HDF5 case file"):
            lanecheck.save(path, "rope_cache", *call)
        assert path.read_bytes() == contents

    (tmp_path / "case.h5").touch()
    for call in (make_random_rope_call(), make_random_rope_call()):
        lanecheck.save(tmp_path / "case.h5", "rope_cache", *call)
        assert_loads_as(tmp_path / "case.h5", *call)


def test_omitted_outputs_are_saved_and_loaded(command, tmp_path):
    inputs, outputs = make_random_rope_call()
    del outputs["k_out"], outputs["value_cache"]
    with pytest.raises(ValueError, match="k_out"):
        lanecheck.save(tmp_path / "a.h5", "rope_cache", inputs, outputs)
    lanecheck.save(tmp_path / "a.h5", "rope_cache", inputs, outputs, omitted=["k_out", "value_cache"])
    np.savez(
        tmp_path / "a.npz", **flatten_groups(inputs, outputs), op="rope_cache", omitted="k_out,value_cache"
    )
    for path in (tmp_path / "a.h5", tmp_path / "a.npz"):
        loaded = lanecheck.load(path)
        assert loaded.omitted == ("k_out", "value_cache")
        assert loaded.check().verdict == "exact"
        run = command("check", path)
        assert (run.returncode, sorted(run.cases[0]["unchecked"])) == (0, ["k_out", "value_cache"])
