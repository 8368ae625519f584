"""`check` on third-party outputs and on malformed files."""

import shutil

import h5py
import numpy as np
import pytest
from conftest import DUMPS, HDF5_CORRUPTIONS, VERSION_1

ROPE = "rope_d96_torch_eager.h5"
NORM = "norm_fp8_aiter.h5"


@pytest.fixture
def edit_dump(tmp_path):
    def copy_and_edit(name, modify_file):
        path = shutil.copyfile(DUMPS / name, tmp_path / "my dump.h5")
        with h5py.File(path, "r+") as file:
            modify_file(file)
        return path

    return copy_and_edit


def make_dataset_replacement(name, transform_values):
    def modify_file(file):
        values, attributes = file[name][...], dict(file[name].attrs)
        del file[name]
        file[name] = transform_values(values)
        file[name].attrs.update(attributes)

    return modify_file


@pytest.mark.parametrize(
    ("name", "verdict", "recipe"),
    [
        (ROPE, "exact", "each_op"),
        ("rope_d96_torch_compile.h5", "exact", "fp32"),
        (NORM, "exact", "aiter"),
        ("attn_h256_xqa.h5", "exact", "xqa"),
        ("attn_h256_xqa_long.h5", "exact", "xqa"),
        ("attn_h256_flash2.h5", "bounded", None),
        ("attn_h256_cudnn.h5", "bounded", None),
    ],
)
def test_recordings_from_an_h100(lanecheck, name, verdict, recipe):
    """These are also the version 1 files that every later release must open."""
    run = lanecheck("check", DUMPS / name)
    assert (run.status, run.case["verdict"], run.case.get("recipe")) == (0, verdict, recipe)
    assert "diagnosis" not in run.case


def test_a_bounded_pass_reports_the_bound_width(lanecheck):
    run = lanecheck("check", DUMPS / "attn_h256_flash2.h5")
    width = run.case["bound_width"]["output"]
    assert 0.001 < width < 0.01
    assert f"output: the bound's radius is {100 * width:.3g}% of the RMS" in run.out


def test_bound_containing_zeros_does_not_pass(lanecheck, edit_dump):
    def make_zeros_pass(file):
        output = file["outputs/output"]
        output[...] = 0
        file["inputs/value_cache"][...] *= 4096
        file["inputs/head_sink"] = np.full(output.shape[1], 22, np.float32)

    lanecheck("check", edit_dump("attn_h256_flash2.h5", make_zeros_pass)).assert_rejected("zeros would pass")


def test_a_declared_recipe_must_match(lanecheck):
    run = lanecheck("check", DUMPS / ROPE, "--recipe", "fp32")
    assert (run.status, run.case["verdict"]) == (1, "mismatch")


def write_file(path, op, inputs, outputs, **params):
    with h5py.File(path, "w") as file:
        file.attrs.update(format="lanecheck", version=1, op=op)
        file.create_group("params").attrs.update(params)
        file.create_group("inputs").update(inputs)
        file.create_group("outputs").update(outputs)
    return path


@pytest.mark.parametrize("result", [0.5, np.nan], ids=["an unmapped block", "NaN below the window"])
def test_a_recipes_hazard_passes_only_if_the_recipe_is_declared(lanecheck, tmp_path, result):
    query, keys = np.zeros((1, 2, 256), "f2"), np.ones((2, 128, 1, 256), "f2")
    values = keys.copy()
    values[0, 0] = np.nan
    table, window = ([[-1, 1]], -1) if result == 0.5 else ([[0, 1]], 10)
    inputs = dict(query=query, key_cache=keys, value_cache=values, block_table=table, seq_lens=[256])
    outputs = {"output": np.full_like(query, result)}
    path = write_file(tmp_path / "a.h5", "paged_attention", inputs, outputs, local_window_size=window)
    searched = lanecheck("check", path)
    assert (searched.status, searched.case.get("recipe")) == (1, None)
    assert "recipe xqa" in searched.case["reason"] and "unmapped block" in searched.case["reason"]
    assert lanecheck("check", path, "--recipe", "xqa").case["verdict"] == "exact"


def test_a_corrupted_cache_with_no_written_row_is_diagnosed(lanecheck, edit_dump):
    def modify_file(file):
        file["inputs/slot_mapping"][...] = -1
        file["outputs/q_out"][...] = file["outputs/q_out"][...] + 0x80  # doubled

    run = lanecheck("check", edit_dump(ROPE, modify_file))
    assert (run.status, run.case["verdict"]) == (1, "mismatch")


@pytest.mark.parametrize("group", ["parameters", "inputs"])
def test_a_parameter_in_another_group_is_rejected_unless_it_changes_nothing(lanecheck, edit_dump, group):
    def check_with_pairing(pairing):
        def modify_file(file):
            file["params"].attrs.pop("pairing", None)
            file.require_group(group).attrs.update(pairing=pairing, author="me", sizes=[1, 2])
            file["notes/layout"] = np.zeros(4)

        return lanecheck("check", edit_dump(ROPE, modify_file))

    check_with_pairing("interleaved").assert_rejected(f"/{group}/pairing")
    assert check_with_pairing("neox").case["verdict"] == "exact"


def test_an_unmeasured_unit_is_named(lanecheck):
    assert "special functions assumed" in lanecheck("check", DUMPS / NORM, "--target", "gfx950").out


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("cache", ["key_cache", "value_cache", "index_cache"])
def test_one_fp8_code_is_a_mismatch(lanecheck, edit_dump, cache, step):
    def modify_file(file):
        slot = file["inputs/index_slot_mapping" if cache == "index_cache" else "inputs/slot_mapping"][0]
        codes = file["outputs"][cache][...]
        row = codes.reshape(48, -1)[slot]
        row[100] = int(row[100]) + step
        file["outputs"][cache][...] = codes

    run = lanecheck("check", edit_dump(NORM, modify_file))
    assert run.status == 1
    assert [(d["tensor"], d["count"]) for d in run.case["differences"]] == [(cache, 1)]


def test_an_unused_slot_is_compared_as_raw_bits(lanecheck, edit_dump):
    def modify_file(file):
        block, offset = divmod(min(set(range(32)) - set(file["inputs/slot_mapping"][...])), 16)
        file["inputs/key_cache"][block, offset, 0, 0] = 0x7FC0
        file["outputs/key_cache"][block, offset, 0, 0] = 0x7FFF

    assert "should be untouched" in lanecheck("check", edit_dump(ROPE, modify_file)).out


def test_omitted_outputs_are_listed(lanecheck, edit_dump):
    run = lanecheck("check", edit_dump(ROPE, lambda file: file["outputs"].pop("k_out")), "--omitted", "k_out")
    assert (run.status, run.case["unchecked"]) == (0, ["k_out"])


def link_external_dataset(file):
    del file["inputs/q"]
    file["inputs/q"] = h5py.ExternalLink(DUMPS / ROPE, "inputs/q")


def use_external_storage(file):
    del file["inputs/positions"]
    file.create_dataset("inputs/positions", (9,), "i8", external=[(file.filename + ".raw", 0, 72)])


def link_external_group(file):
    del file["inputs"]
    file["inputs"] = h5py.ExternalLink(DUMPS / ROPE, "inputs")


def use_virtual_dataset(file):
    layout = h5py.VirtualLayout((9,), "i8")
    layout[:] = h5py.VirtualSource(DUMPS / ROPE, "inputs/positions", (9,))
    del file["inputs/positions"]
    file.create_virtual_dataset("inputs/positions", layout)


def create_unwritten_string(file):
    file["params"].attrs.pop("pairing", None)
    file["params"].create_dataset("pairing", (), h5py.string_dtype())


def declare_terabyte_dataset(file):
    del file["inputs/positions"]
    file.create_dataset("inputs/positions", (1 << 37,), "i8", chunks=(1024,))


@pytest.mark.parametrize(
    ("modify_file", "expected_text"),
    [
        (lambda file: file.attrs.pop("format"), "format"),
        (lambda file: file.attrs.modify("version", 2), 'version is "2"'),
        (lambda file: file.attrs.pop("op"), "op"),
        (lambda file: file.pop("outputs"), "no output"),
        (lambda file: file["inputs"].pop("sin"), "input sin is missing"),
        (lambda file: file.move("inputs/sin", "inputs/sine"), 'unknown input "sine"'),
        (lambda file: file.move("outputs/q_out", "outputs/q"), 'unknown output "q"'),
        (lambda file: file["inputs/q"].attrs.pop("dtype"), "dtype"),
        (lambda file: file["params"].attrs.create("paring", "neox"), 'unknown key "paring"'),
        (lambda file: file["params"].attrs.create("rotary_dim", [1, 2]), "one value"),
        (lambda file: file.create_dataset("padding_slot", data=0), '"/padding_slot" is named like'),
        (make_dataset_replacement("inputs/q", np.ravel), "q has shape (3456)"),
        (
            make_dataset_replacement("outputs/k_out", lambda values: values[1:]),
            "output k_out has shape (8, 2, 96)",
        ),
        (make_dataset_replacement("inputs/positions", lambda values: values + 64), "positions[0]"),
        (make_dataset_replacement("inputs/positions", np.float32), "positions has type f32"),
        (make_dataset_replacement("inputs/slot_mapping", lambda values: values * 0), "slot 0 to both"),
        (make_dataset_replacement("inputs/slot_mapping", lambda values: values + 32), "slot_mapping[0]"),
        (link_external_dataset, "is a link"),
        (link_external_group, "/inputs is a link"),
        (use_virtual_dataset, "stored in another file"),
        (use_external_storage, "stored in another file"),
        (create_unwritten_string, 'pairing is ""'),
        (declare_terabyte_dataset, "over the limit"),
    ],
)
def test_a_malformed_file_is_rejected(lanecheck, edit_dump, modify_file, expected_text):
    lanecheck("check", edit_dump(ROPE, modify_file)).assert_rejected("my dump.h5", expected_text)


def test_a_page_outside_the_cache_is_rejected(lanecheck, edit_dump):
    path = edit_dump(
        "attn_h256_xqa.h5", make_dataset_replacement("inputs/block_table", lambda values: values + 1000)
    )
    lanecheck("check", path).assert_rejected("my dump.h5", "block_table gives block 1008", "11 blocks")


@pytest.mark.parametrize("size", [0, 7, 2000, 99_000])
def test_a_truncated_file_is_rejected(lanecheck, tmp_path, size):
    path = tmp_path / "cut.h5"
    path.write_bytes((DUMPS / ROPE).read_bytes()[:size])
    lanecheck("check", path).assert_rejected("cut.h5", "truncated")


@pytest.mark.usefixtures("hdf5_crash_environment")
@pytest.mark.parametrize("effect", HDF5_CORRUPTIONS)
def test_corruption_that_crashes_or_hangs_hdf5_is_rejected(lanecheck, tmp_path, effect):
    path = tmp_path / "damaged.h5"
    path.write_bytes(HDF5_CORRUPTIONS[effect]((VERSION_1 / "rope_cache.h5").read_bytes()))
    lanecheck("check", path).assert_rejected("damaged.h5", "damaged")


def test_a_newline_in_a_file_name_is_escaped(lanecheck):
    lanecheck("check", "two\nlines.h5").assert_rejected(r"two\x0alines.h5: no such file")
