"""Files with a large cache pool, of which the call uses a few pages."""

import json
import os
import struct
import subprocess
import sys
import zipfile

import h5py
import lanecheck
import numpy as np
import pytest
from builders import (
    F16,
    apply_softmax,
    compute_logits,
    make_attention_inputs,
    make_cache_write_inputs,
    make_decode_tensors,
    narrow_to,
    write_case_file,
)
from test_containers import PROGRAM
from test_dumps import flatten_groups

PAGE_BYTES = 4096
CACHE_NAMES = ("key_cache", "value_cache")


def run_check(path):
    """Returns the exit status and the peak resident memory in bytes."""
    # A child's peak starts at its parent's size, so the parent is a small interpreter.
    source = (
        "import os, sys;"
        "_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
        "print(os.waitstatus_to_exitcode(status), usage.ru_maxrss << 10)"
    )
    arguments = [sys.executable, "-S", "-c", source, PROGRAM, "check", path]
    status, peak_bytes = subprocess.check_output(arguments).split()[-2:]
    return int(status), int(peak_bytes)


def make_attention_call(page_count):
    """The call uses the last pages of the pool. Returns its tensors without the caches, and those pages."""
    query, keys, values = make_decode_tensors(128, 8, F16)
    inputs = make_attention_inputs(query, keys, values)
    pages = {name: inputs.pop(name) for name in CACHE_NAMES}
    inputs["block_table"] += page_count - inputs["block_table"].size
    return inputs, {"output": narrow_to(apply_softmax(compute_logits(query, keys), values), F16)}, pages


def write_hdf5_pool(path, page_count, **options):
    inputs, outputs, pages = make_attention_call(page_count)
    with h5py.File(write_case_file(path, "paged_attention", inputs, outputs), "a") as file:
        for name, used in pages.items():
            dataset = file.create_dataset(f"inputs/{name}", (page_count, *used.shape[1:]), F16, **options)
            dataset[-len(used) :] = used


def write_safetensors_pool(path, page_count):
    inputs, outputs, pages = make_attention_call(page_count)
    header, arrays_by_end, offset = {"__metadata__": {"op": "paged_attention"}}, {}, 0
    for key, array in flatten_groups(inputs | pages, outputs).items():
        shape = [page_count if key.endswith("cache") else len(array), *array.shape[1:]]
        end = offset + shape[0] * array[0].nbytes
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        arrays_by_end[end], offset = array, end
    text = json.dumps(header).encode().ljust(2048)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for end, array in arrays_by_end.items():
            file.seek(8 + len(text) + end - array.nbytes)
            file.write(array.tobytes())


@pytest.mark.parametrize(
    "write_pool",
    [
        lambda *arguments: write_hdf5_pool(*arguments, chunks=(8, 16, 1, 128)),
        lambda *arguments: write_hdf5_pool(*arguments, chunks=(256, 8, 1, 32), compression="gzip"),
        write_hdf5_pool,
        write_safetensors_pool,
    ],
    ids=["chunked", "gzip", "contiguous", "safetensors"],
)
def test_unused_pages_of_a_20_gib_pool_use_no_memory(tmp_path, write_pool):
    write_pool(tmp_path / "pool", (10 << 30) // PAGE_BYTES)
    status, peak_bytes = run_check(tmp_path / "pool")
    os.unlink(tmp_path / "pool")
    assert status == 0
    assert peak_bytes < 2 << 30


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("padding", ["", " "], ids=["even offset", "odd offset"])
def test_npz_pool_is_read(tmp_path, compression, padding):
    pool = np.zeros((64 << 20) // 2 + 3, F16)
    pool[[0, 5000, -1]] = 1, 2, 3
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", compression, compresslevel=1) as archive,
        archive.open(f"inputs.key_cache{padding}.npy", "w") as member,
    ):
        np.lib.format.write_array(member, pool)
    (actual,) = lanecheck.load(tmp_path / "a.npz", op="rope_cache").inputs.values()
    assert np.array_equal(actual.view(np.uint16), pool.view(np.uint16))


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 16, 1, 128)}], ids=["contiguous", "chunked"])
@pytest.mark.parametrize("changed_group", [None, "inputs", "outputs"])
def test_page_that_only_one_side_allocates_is_compared(tmp_path, options, changed_group):
    inputs = make_cache_write_inputs(F16)
    inputs |= {name: inputs[name].astype(F16) for name in "kv"}
    outputs = lanecheck.reference("rope_cache", inputs)
    small_inputs = {name: array for name, array in inputs.items() if name not in CACHE_NAMES}
    small_outputs = {name: array for name, array in outputs.items() if name not in CACHE_NAMES}
    with h5py.File(
        write_case_file(tmp_path / "a.h5", "rope_cache", small_inputs, small_outputs), "a"
    ) as file:
        for group, tensors in (("inputs", inputs), ("outputs", outputs)):
            for name in CACHE_NAMES:
                shape = ((64 << 20) // PAGE_BYTES, *tensors[name].shape[1:])
                file.create_dataset(f"{group}/{name}", shape, F16, **options)[:2] = tensors[name]
        if changed_group:
            file[changed_group]["value_cache"][-1, -1, -1, -1] = 1
    assert run_check(tmp_path / "a.h5")[0] == (1 if changed_group else 0)


def test_loaded_pool_does_not_depend_on_the_file(tmp_path):
    write_hdf5_pool(tmp_path / "a.h5", (64 << 20) // PAGE_BYTES)
    loaded = lanecheck.load(tmp_path / "a.h5")
    os.truncate(tmp_path / "a.h5", 0)
    assert loaded.check()
