"""Files that releases 0.1.0 and 0.2.0 wrote, which every later one must read. They are never made again."""

import h5py
import pytest
from conftest import VERSION_1

RECIPES = {
    "rope_cache": "fp32",
    "rope_cache_generated": "fp32",
    "qk_norm_cache": "aiter",
    "qk_norm_cache_generated": "portable",
    "paged_attention": "portable",
    "paged_attention_generated": "mma_tree",
    "0.2.0/rope_cache": "fp32",
    "0.2.0/qk_norm_cache": "aiter",
    "0.2.0/paged_attention_huge_pool": "mma_tree",
    "0.2.0/paged_attention_gfx942": "portable",
}


@pytest.mark.parametrize(("name", "recipe"), RECIPES.items())
def test_a_golden_is_exact(lanecheck, name, recipe):
    run = lanecheck("check", VERSION_1 / f"{name}.h5")
    assert run.status == 0, run.out + run.err
    assert (run.case["verdict"], run.case["recipe"], run.case.get("unchecked")) == ("exact", recipe, None)


def test_a_golden_passes_although_a_cache_already_holds_its_result(lanecheck):
    run = lanecheck("check", VERSION_1 / "0.2.0/paged_attention_edges.h5")
    assert (run.status, run.case["verdict"], run.case["unchecked"]) == (0, "exact", ["key_cache"])


def test_an_sm80_golden_with_the_matrix_unit_of_sm90_is_bounded(lanecheck):
    """Release 0.2.0 used the H100's model for every NVIDIA target."""
    run = lanecheck("check", VERSION_1 / "0.2.0/paged_attention_edges_sm80.h5")
    assert (run.status, run.case["verdict"]) == (0, "bounded"), run.out + run.err


@pytest.mark.parametrize("name", RECIPES)
def test_every_output_of_a_golden_is_read(lanecheck, tmp_path, name):
    path = tmp_path / "altered.h5"
    path.write_bytes((VERSION_1 / f"{name}.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        outputs = set(file["outputs"])
        for output in file["outputs"].values():
            values = output[...]
            values.reshape(-1).view("u1")[-1] ^= 0x80
            output[...] = values
    assert {difference["tensor"] for difference in lanecheck("check", path).case["differences"]} == outputs


def test_reports_merge_and_render(lanecheck, tmp_path):
    run = lanecheck("report", *VERSION_1.glob("shard_*.json"), "--html", "page.html", "--junit", "junit.xml")
    assert run.status == 1, run.err
    assert run.report["summary"] == {"exact": 2, "bounded": 0, "mismatch": 2, "error": 1, "skipped": 1}
    assert "cause (confirmed): xor-partner-non-pow2" in run.out
    page = (tmp_path / "page.html").read_text()
    for part in ('aria-label="error map"', '<line class="wrong"', "lanecheck verify rope_cache"):
        assert part in page
    assert (tmp_path / "junit.xml").read_text().count("<testcase") == 6
