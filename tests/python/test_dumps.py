"""Case files as people write them, with h5py and with safetensors."""

import json
import struct
import subprocess
import sys

import h5py
import lanecheck
import ml_dtypes
import numpy as np
import pytest
from numpy_operators import BF16, E4M3, ROOT, make_random_normal, make_random_rope_call, quantize_fp8
from safetensors.numpy import save_file


def write_hdf5(path, inputs, outputs, *, text=str, raw=True, file_options=(), **storage):
    with h5py.File(path, "w", **dict(file_options)) as file:
        file.attrs.update(format=text("lanecheck"), version=1, op=text("rope_cache"))
        file.create_group("params").attrs["pairing"] = text("neox")
        for group, arrays in (("inputs", inputs), ("outputs", outputs)):
            for name, array in arrays.items():
                as_bits = raw and array.dtype == BF16
                stored = array.view(np.uint16) if as_bits else array
                dataset = file.create_dataset(f"{group}/{name}", data=stored, **storage)
                if as_bits:
                    dataset.attrs["dtype"] = text("torch.bfloat16")
    return path


def flatten_groups(inputs, outputs):
    return {f"inputs.{n}": x for n, x in inputs.items()} | {f"outputs.{n}": x for n, x in outputs.items()}


def assert_exact(run):
    assert run.returncode == 0, run.stdout + run.stderr
    assert (run.cases[0]["verdict"], run.cases[0].get("unchecked")) == ("exact", None)


def assert_rejected(run, cause):
    assert (run.returncode, len(run.stderr.splitlines())) == (2, 1), run.stdout + run.stderr
    assert cause in run.stderr


@pytest.mark.parametrize(
    "form",
    [
        {"chunks": True},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf", "shuffle": True},
        {"text": np.bytes_},
        {"text": lambda phrase: np.array(phrase.ljust(20), "S24")},
        {"text": lambda phrase: [phrase]},
        {"raw": False},
        {"file_options": {"libver": "v110", "track_order": True, "userblock_size": 512}},
    ],
    ids=[
        "chunked",
        "gzip",
        "lzf",
        "fixed strings",
        "padded strings",
        "lists",
        "opaque bf16",
        "newer headers",
    ],
)
def test_hdf5_storage(command, tmp_path, form):
    assert_exact(command("check", write_hdf5(tmp_path / "a.h5", *make_random_rope_call(), **form)))


@pytest.mark.parametrize("index_type", ["<i4", "<i8", "<u4", ">i4", ">i8"])
def test_either_integer_width(command, tmp_path, index_type):
    inputs, outputs = make_random_rope_call()
    inputs |= {name: inputs[name].astype(index_type) for name in ("positions", "slot_mapping")}
    assert_exact(command("check", write_hdf5(tmp_path / "a.h5", inputs, outputs)))


@pytest.mark.parametrize("names", ["q k v q_out k_out", "q k v", "q_out k_out"])
def test_heads_flattened_into_the_last_axis(command, tmp_path, names):
    call = [
        {name: x.reshape(5, -1) if name in names.split() else x for name, x in group_name.items()}
        for group_name in make_random_rope_call()
    ]
    assert_exact(command("check", write_hdf5(tmp_path / "a.h5", *call)))


def test_swapped_axes_are_not_parsed_as_flattened_ones(command, tmp_path):
    inputs, outputs = make_random_rope_call()
    outputs["q_out"] = outputs["q_out"].reshape(5, 96, 4)
    assert_rejected(
        command("check", write_hdf5(tmp_path / "a.h5", inputs, outputs)), "output q_out has shape"
    )


def test_parameters_as_datasets(command, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", *make_random_rope_call()), "r+") as file:
        del file["params"]
        file["params/pairing"], file["params/rotary_dim"] = "interleaved", 96
    assert command("check", tmp_path / "a.h5").cases[0]["config"]["pairing"] == "interleaved"
    assert_exact(command("check", tmp_path / "a.h5", "pairing=neox"))


def test_a_parameter_at_the_root_is_not_ignored(command, tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5", *make_random_rope_call()), "r+") as file:
        file.attrs["notes"] = [1, 2]
    assert_exact(command("check", tmp_path / "a.h5"))
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file.attrs["layout"] = "hnd"
    assert_rejected(command("check", tmp_path / "a.h5"), "attributes of /params")


def make_fp8_call(dtype=E4M3):
    k, v = make_random_normal(16, 2, 8), make_random_normal(16, 2, 8)
    inputs = {
        "k": k,
        "v": v,
        "slot_mapping": np.arange(16),
        "k_scale": np.array(0.3),
        "v_scale": np.array(1.7),
    }
    outputs = {
        "key_cache": quantize_fp8(k, np.float32(0.3), dtype),
        "value_cache": quantize_fp8(v, np.float32(1.7), dtype),
    }
    outputs = {name: cache[None] for name, cache in outputs.items()}
    return inputs | {name: np.zeros_like(cache) for name, cache in outputs.items()}, outputs


def test_opaque_fp8_reports_the_missing_attribute_and_a_python_float_is_a_scale(command, tmp_path):
    path = write_hdf5(tmp_path / "a.h5", *make_fp8_call())
    assert_rejected(command("check", path), 'add the attribute dtype, such as "e4m3fn"')
    with h5py.File(path, "r+") as file:
        for name in ("inputs/key_cache", "inputs/value_cache", "outputs/key_cache", "outputs/value_cache"):
            file[name].attrs["dtype"] = "float8_e4m3fn"
    assert_exact(command("check", path))


@pytest.mark.parametrize(
    ("dtype", "cause"), [(np.uint16, 'add the attribute dtype, such as "bf16"'), (np.float64, "is f64")]
)
def test_an_ambiguous_type_reports_a_remedy(command, tmp_path, dtype, cause):
    inputs, outputs = make_random_rope_call()
    inputs["q"] = np.zeros(inputs["q"].shape, dtype)
    assert_rejected(command("check", write_hdf5(tmp_path / "a.h5", inputs, outputs)), cause)


@pytest.mark.parametrize(
    ("metadata", "phrases"),
    [
        ({"op": "rope_cache", "pairing": "neox", "rotary_dim": "96", "format": "pt"}, []),
        ({"op": "rope_cache", "params.pairing": "neox", "recipe": "fp32", "target": "gfx942"}, []),
        ({"pairing": "interleaved"}, ["rope_cache", "pairing=neox"]),
        (None, ["rope_cache"]),
    ],
)
def test_safetensors(command, tmp_path, metadata, phrases):
    save_file(flatten_groups(*make_random_rope_call()), tmp_path / "a", metadata)
    assert_exact(command("check", tmp_path / "a", *phrases))


def test_safetensors_parameters_count(command, tmp_path):
    save_file(
        flatten_groups(*make_random_rope_call()),
        tmp_path / "a",
        {"op": "rope_cache", "pairing": "interleaved"},
    )
    assert command("check", tmp_path / "a").returncode == 1


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_safetensors_fp8(command, tmp_path, name):
    tensors = flatten_groups(*make_fp8_call(getattr(ml_dtypes, f"float8_{name}")))
    save_file(tensors, tmp_path / "typed")
    assert_exact(command("check", tmp_path / "typed", "rope_cache"))
    caches = {key: x.view(np.uint8) for key, x in tensors.items() if "cache" in key}
    save_file(tensors | caches, tmp_path / "raw", {f"{key}.dtype": name for key in caches})
    assert_exact(command("check", tmp_path / "raw", "rope_cache"))


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({}, {}, "op is missing"),
        ({}, {"op": "rope_cache", "paring": "neox"}, 'unknown key "paring"'),
        ({}, {"op": "rope_cache", "version": "2"}, 'version is "2"'),
        ({"q": make_random_normal(2)}, {"op": "rope_cache"}, "inputs.NAME or outputs.NAME"),
        (
            {"inputs.q": np.zeros(2, np.uint16)},
            {"op": "rope_cache"},
            'add the metadata entry "inputs.q.dtype"',
        ),
        ({"inputs.q": np.zeros(2, np.complex64)}, {"op": "rope_cache"}, '"C64"'),
    ],
)
def test_bad_safetensors(command, tmp_path, tensors, metadata, cause):
    save_file(flatten_groups(*make_random_rope_call()) | tensors, tmp_path / "a", metadata or None)
    assert_rejected(command("check", tmp_path / "a"), cause)


@pytest.mark.parametrize("size", [9, 100, -1])
def test_truncated_safetensors(command, tmp_path, size):
    save_file(flatten_groups(*make_random_rope_call()), tmp_path / "a")
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:size])
    assert_rejected(command("check", tmp_path / "cut", "rope_cache"), "truncated")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": [1 << 30]}, "do not fit"),
        ({"shape": [-1]}, "negative size"),
        ({"dtype": 3}, "damaged"),
        ({"shape": [1e300]}, "damaged"),
        ({"data_offsets": [0.5, 4.5]}, "damaged"),
    ],
)
def test_a_corrupted_safetensors_header(command, tmp_path, entry, cause):
    header = json.dumps({"inputs.q": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | entry}).encode()
    (tmp_path / "a").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    assert_rejected(command("check", tmp_path / "a", "rope_cache"), cause)


def test_save_and_load(command, tmp_path):
    inputs, outputs = make_random_rope_call()
    lanecheck.save(tmp_path / "a.h5", "rope_cache", inputs, outputs, pairing="neox", target="gfx942")
    assert_exact(command("check", tmp_path / "a.h5"))
    loaded = lanecheck.load(tmp_path / "a.h5")
    assert (loaded.op, loaded.params, loaded.target) == ("rope_cache", {"pairing": "neox"}, "gfx942")
    for name, array in flatten_groups(loaded.inputs, loaded.outputs).items():
        np.testing.assert_array_equal(array, flatten_groups(inputs, outputs)[name], strict=True)
    with pytest.raises(ValueError, match="same memory"):
        lanecheck.save(tmp_path / "b.h5", "rope_cache", inputs, {"key_cache": inputs["key_cache"]})
    with pytest.raises(ValueError, match="b.h5: no such file"):
        lanecheck.load(tmp_path / "b.h5")


def test_a_golden_loads_in_full(command, tmp_path):
    assert command("golden", "rope_cache", "tokens=300", "--out", tmp_path).returncode == 0
    (path,) = tmp_path.glob("*.h5")
    with h5py.File(path) as file:
        assert "generated" in file["inputs/q"].attrs
        assert "written_only" in file["outputs/key_cache"].attrs
    golden = lanecheck.load(path)
    assert golden.outputs["key_cache"].shape == golden.inputs["key_cache"].shape
    assert golden.check().verdict == "exact"


def test_the_ten_line_dump(command, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/dump/write_dump.py"], cwd=tmp_path, check=True)
    assert_exact(command("check", tmp_path / "dump.h5"))
