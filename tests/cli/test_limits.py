"""The limits on sizes and counts. Each file claims more than a machine could give, at no cost on disk."""

import json
import os

import h5py
import pytest
from conftest import write_text_file
from safetensors_files import pack_safetensors


def write_hdf5_with_shapes(directory, *shapes):
    with h5py.File(directory / "large.h5", "w") as file:
        file.attrs.update(format="lanecheck", version=1, op="rope_cache")
        for name, shape in zip("qkv", shapes, strict=False):
            unlimited = [None] * len(shape)
            file.create_dataset(f"inputs/{name}", shape, "f2", chunks=(1,) * len(shape), maxshape=unlimited)
    return directory / "large.h5"


def extend_sparse_file(path, size):
    os.truncate(path, size)
    return path


@pytest.mark.parametrize("shape", [(2**35 + 1,), (2**31, 2**31), (0, 2**40, 2**40)])
def test_a_tensor_over_64_gib(lanecheck, tmp_path, shape):
    lanecheck("check", write_hdf5_with_shapes(tmp_path, shape)).assert_rejected(
        "large.h5", "/inputs/q", "limit of 64 GiB"
    )


def test_a_safetensor_over_64_gib(lanecheck, tmp_path):
    path, size = tmp_path / "large", 2**36 + 1
    path.write_bytes(
        pack_safetensors({"inputs.q": {"dtype": "I8", "shape": [size], "data_offsets": [0, size]}}, b"")
    )
    lanecheck("check", extend_sparse_file(path, size + 1000)).assert_rejected("inputs.q", "limit of 64 GiB")


def test_tensors_over_128_gib_together(lanecheck, tmp_path):
    path = write_hdf5_with_shapes(tmp_path, (2**35,), (2**35,), (1,))
    lanecheck("check", path).assert_rejected("large.h5", "limit of 128 GiB")


def test_a_case_file_over_128_gib(lanecheck, tmp_path):
    path = extend_sparse_file(write_hdf5_with_shapes(tmp_path, (1,)), 2**37 + 1)
    lanecheck("check", path).assert_rejected("large.h5", "limit of 128 GiB")


def test_safetensors_cannot_claim_the_same_bytes_twice(lanecheck, tmp_path):
    entry = {"dtype": "I8", "shape": [8], "data_offsets": [0, 8]}
    (tmp_path / "twice").write_bytes(pack_safetensors({"inputs.k": entry, "inputs.q": entry}, bytes(8)))
    lanecheck("check", "twice").assert_rejected("inputs.q", "overlap")


@pytest.mark.parametrize(("command", "mib"), [("list --matrix", 16), ("list --model", 16), ("report", 4096)])
def test_a_text_file_over_its_limit(lanecheck, tmp_path, command, mib):
    path = extend_sparse_file(write_text_file(tmp_path, "", "large"), (mib << 20) + 1)
    lanecheck(*command.split(), path).assert_rejected("large", f"limit of {mib} MiB")


@pytest.mark.parametrize(("command", "key"), [("list --model", "num_attention_heads"), ("report", "version")])
def test_json_that_is_nested_too_deeply(lanecheck, tmp_path, command, key):
    text = f'{{"summary": {{}}, "cases": [], "{key}": {"[" * 10**6}{"]" * 10**6}}}'
    lanecheck(*command.split(), write_text_file(tmp_path, text, "deep")).assert_rejected(
        "deep", "limit of 64 levels"
    )


def format_case_group(size, *keys, extra=""):
    lists = "".join(f"{key} = {json.dumps(list(range(1, size + 1)))}\n" for key in keys)
    return f'[[cases]]\nop = "rope_cache"\n{lists}{extra}'


@pytest.mark.parametrize(
    "text",
    [
        format_case_group(101, "seed", "tokens", "q_heads"),
        format_case_group(1000, "seed", "tokens", "q_heads", "kv_heads", "block_size", "k_scale", "v_scale"),
        format_case_group(1001, "seed", "tokens", extra="pairs = 1\n"),
        format_case_group(1000, "seed", "tokens") + format_case_group(1, "seed"),
    ],
    ids=["product", "product past 2^63", "pairs", "sum of groups"],
)
def test_a_matrix_of_over_a_million_cases(lanecheck, tmp_path, text):
    lanecheck("list", "--matrix", write_text_file(tmp_path, text)).assert_rejected(
        "matrix.toml", "limit of 1000000"
    )
