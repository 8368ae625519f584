"""HDF5 storage forms, damaged chunks, and attributes that would be ignored."""

import zlib

import h5py
import lanecheck
import numpy as np
import pytest
from builders import write_rope_file
from test_dumps import assert_exact, assert_rejected

VALUES = np.arange(1, 1 + 9 * 10 * 11, dtype=np.int32).reshape(9, 10, 11)


def create_file(path, **options):
    file = h5py.File(path, "w", **options)
    file.attrs.update(format="lanecheck", version=1, op="rope_cache")
    return file


@pytest.mark.parametrize("libver", ["earliest", "v110"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">i4"},
        {"fillvalue": 7},
        {"chunks": (4, 3, 5)},
        {"chunks": (1, 1, 1)},
        {"chunks": (9, 10, 11)},
        {"chunks": (4, 3, 5), "fillvalue": 7},
        {"chunks": (2, 3, 5), "maxshape": (9, None, 11)},
        {"chunks": (2, 3, 5), "maxshape": (None, None, 11)},
        {"chunks": (4, 3, 5), "compression": "gzip", "shuffle": True, "fletcher32": True, "dtype": ">i4"},
        {"chunks": (4, 3, 5), "compression": "lzf"},
        {"chunks": (4, 3, 5), "compression": "szip"},
        {"chunks": (4, 3, 5), "compression": "gzip", "scaleoffset": 0},
    ],
    ids=str,
)
def test_storage_forms_match_h5py_values(tmp_path, libver, options):
    if options.get("compression") == "szip" and "szip" not in h5py.filters.encode:
        pytest.skip("this h5py cannot write szip")
    selections = {"none": np.s_[:0], "part": np.s_[5:7, 4:, :3], "all": np.s_[:]}
    with create_file(tmp_path / "a.h5", libver=libver, userblock_size=512) as file:
        for name, selection in selections.items():
            dataset = file.create_dataset(f"inputs/{name}", VALUES.shape, **{"dtype": "<i4"} | options)
            dataset[selection] = VALUES[selection]
    loaded = lanecheck.load(tmp_path / "a.h5").inputs
    for name, selection in selections.items():
        expected = np.full_like(VALUES, options.get("fillvalue", 0))
        expected[selection] = VALUES[selection]
        np.testing.assert_array_equal(loaded[name], expected, strict=True, err_msg=name)


@pytest.mark.parametrize(
    ("options", "encode", "filter_mask"),
    [
        ({}, bytes, 0),
        ({"shuffle": True}, bytes, 0),
        ({"compression": "gzip"}, zlib.compress, 0),
        ({"compression": "gzip"}, bytes, 1),
        ({"compression": "gzip", "shuffle": True}, zlib.compress, 0),
        ({"compression": "lzf"}, bytes, 1),
    ],
    ids=["plain", "shuffle", "gzip", "gzip skipped", "gzip and shuffle", "lzf skipped"],
)
@pytest.mark.parametrize("byte_count", [4, 1316, 1320, 1324])
def test_chunk_of_another_size_is_rejected(command, tmp_path, options, encode, filter_mask, byte_count):
    with create_file(tmp_path / "a.h5") as file:
        dataset = file.create_dataset("inputs/q", VALUES.shape, "i4", chunks=(3, 10, 11), **options)
        dataset[:3] = VALUES[:3]
        dataset.id.write_direct_chunk((3, 0, 0), encode(b"\1" * byte_count), filter_mask)
    if byte_count == VALUES[:3].nbytes:
        assert (lanecheck.load(tmp_path / "a.h5").inputs["q"][3:6] == 0x01010101).all()
    else:
        cause = f'"/inputs/q" is damaged: the chunk at (3, 0, 0) has {byte_count} bytes instead of 1320'
        if not options:
            cause = f'"/inputs/q" is damaged: its chunks have {1320 + byte_count} bytes instead of 2640'
        assert_rejected(command("check", tmp_path / "a.h5"), cause)


def test_unknown_filter_is_named(command, tmp_path):
    with create_file(tmp_path / "a.h5") as file:
        dataset = file.create_dataset("inputs/q", (4,), "i4", compression=32015, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"zstd")
    assert_rejected(command("check", tmp_path / "a.h5"), "uses the HDF5 filter 32015")


@pytest.mark.parametrize(
    "options", [{}, {"chunks": True}, {"compression": "gzip"}, {"compression": "lzf"}], ids=str
)
def test_latest_libver_is_read_or_its_remedy_works(command, tmp_path, options):
    run = command("check", write_rope_file(tmp_path / "a.h5", libver="latest", dataset_options=options))
    if run.returncode != 0:
        assert_rejected(run, 'libver="v110"')
        assert "cannot be opened by HDF5 1." in run.stderr
        run = command("check", write_rope_file(tmp_path / "a.h5", libver="v110", dataset_options=options))
    assert_exact(run)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("/", "Recipe", "each_op"),
        ("/", "RECIPE", ["each_op", "fp32"]),
        ("/", "recipe ", "each_op"),
        ("/", "Target", "gfx942"),
        ("/", "Omitted", "k_out"),
        ("/", "Pairing", "interleaved"),
        ("/outputs", "recipe", "each_op"),
        ("/outputs/q_out", "recipe", "each_op"),
        ("/params", "recipe", "each_op"),
        ("/notes", "Recipe", "each_op"),
    ],
)
def test_misplaced_attribute_is_rejected(command, tmp_path, owner, name, value):
    with h5py.File(write_rope_file(tmp_path / "a.h5"), "a") as file:
        file.create_group("notes")
        file[owner].attrs[name] = value
    assert_rejected(command("check", tmp_path / "a.h5"), name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda file: file.move("params", "Params"), '"/Params" would be ignored; name it /params'),
        (lambda file: file.create_group("OUTPUTS"), "name it /outputs"),
        (lambda file: file.create_dataset("recipe", data="each_op"), '"/recipe" would be ignored'),
        (lambda file: file["inputs/positions"].attrs.create("DType", "f32"), "name it dtype"),
    ],
)
def test_misnamed_object_is_rejected(command, tmp_path, change, cause):
    with h5py.File(write_rope_file(tmp_path / "a.h5"), "a") as file:
        change(file)
    assert_rejected(command("check", tmp_path / "a.h5"), cause)


def test_redundant_attributes_are_accepted(command, tmp_path):
    with h5py.File(write_rope_file(tmp_path / "a.h5"), "a") as file:
        file.attrs.update(recipe="fp32", Recipe="fp32", Pairing="neox", Version="2.1", shape=[1, 2])
    assert_exact(command("check", tmp_path / "a.h5"))
