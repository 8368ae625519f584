"""`lanes` and `explain`, which report the traced emulator's lane log and data flow."""

import h5py
import pytest
from conftest import DUMPS

D96 = ["rope_cache", "head_dim=96", "kernel=wave_per_head"]


def test_lanes_of_a_head_that_does_not_fill_the_wave(lanecheck):
    result = lanecheck("lanes", *D96, "--target", "gfx1151")
    assert "width 4, 24 lanes, partners 12 apart" in result.out
    (launch,) = result.case["launches"]
    lane = launch["lanes"][4]
    assert lane["reads"] == [16]
    assert lane["holds"] == [{"tensor": "q_out", "first": 16, "count": 4}]
    loads = {run["tensor"]: (run["at"], run["count"]) for run in lane["loads"]}
    assert loads["q"] == ([0, 0, 16], 4)
    assert launch["lanes"][24]["loads"] == []


def test_lanes_of_a_reduction(lanecheck):
    (launch,) = lanecheck("lanes", "qk_norm_cache").case["launches"]
    assert launch["lanes"][0]["reads"] == [0, 4, 2, 1]
    assert launch["width"] == 8


def explain_element(lanecheck, element, *case):
    result = lanecheck("explain", *case, "--at", element)
    assert result.status == 0, result.out + result.err
    return result.case["explanation"]


def test_an_element_is_traced_through_its_shuffle(lanecheck):
    explanation = explain_element(lanecheck, "q_out[0,0,16]", *D96)
    assert explanation["value"] == explanation["expected"]
    assert [name for name in explanation["inputs"] if name.startswith("q[")] == ["q[0,0,16]", "q[0,0,64]"]
    assert [name[:3] for name in explanation["inputs"]] == ["cos", "q[0", "q[0", "sin"]
    store, shuffle, load = explanation["steps"][:3]
    assert (store["action"], store["threads"]) == ("store", [[4, 5]])
    assert (shuffle["action"], shuffle["last_thread"], shuffle["from_threads"]) == ("shuffle", 4, [[16, 17]])
    assert load["elements"] == ["q[0,0,16]", "q[0,0,64]"]
    assert all(step["source"].startswith("wave_per_head.cu:") for step in explanation["steps"])


def test_in_place_and_with_gaps(lanecheck):
    explanation = explain_element(lanecheck, "k_out[2,1,64]", *D96, "in_place=1", "strides=packed")
    assert [name for name in explanation["inputs"] if name[0] in "qkv"] == ["k[2,1,16]", "k[2,1,64]"]


def test_a_norm_depends_on_its_whole_head(lanecheck):
    explanation = explain_element(lanecheck, "q_out[0,130]", "qk_norm_cache")
    assert "qkv[0,128-255]" in explanation["inputs"]


def test_attention_is_traced_across_launches_to_one_value_channel(lanecheck):
    case = ["paged_attention", "q_heads=8", "head_dim=64", "context=100", "block_size=16", "splits=2"]
    explanation = explain_element(lanecheck, "output[0,70]", *case)
    assert {"query[0,64-127]", "key[0,0-63]", "value[0,6]"} <= set(explanation["inputs"])
    assert {name[-5:] for name in explanation["inputs"] if name.startswith("value_cache")} == {",0,6]"}
    assert {step["launch"] for step in explanation["steps"]} == {1, 2, 3}
    assert {"mma", "ldmatrix", "shared load"} <= {step["action"] for step in explanation["steps"]}
    assert any(lane["shared_reads"] for lane in lanecheck("lanes", *case).case["launches"][1]["lanes"])


def test_inputs_are_loaded_from_dump(lanecheck):
    explanation = explain_element(
        lanecheck, "q_out[1,0,50]", DUMPS / "rope_d96_torch_eager.h5", "kernel=wave_per_head"
    )
    assert {"q[1,0,2]", "q[1,0,50]"} <= set(explanation["inputs"])


def test_arguments_after_a_dump_override_its_parameters(lanecheck):
    explanation = explain_element(
        lanecheck, "q_out[1,0,50]", DUMPS / "rope_d96_torch_compile.h5", "pairing=interleaved"
    )
    assert [name for name in explanation["inputs"] if name.startswith("q[")] == ["q[1,0,50-51]"]


def test_a_dump_is_not_launched_as_the_default_case(lanecheck, tmp_path):
    prefill = [
        "paged_attention",
        "q_heads=1",
        "kv_heads=1",
        "head_dim=8",
        "context=9",
        "tokens=9",
        "launch=twice",
    ]
    path = lanecheck("golden", *prefill, "--out", tmp_path).case["file"]
    assert explain_element(lanecheck, "output[0,0]", path, "kernel=portable")["steps"]
    with h5py.File(path, "r+") as file:
        del file.attrs["case"]
    run = lanecheck("explain", path, "--at", "output[1,0]")
    assert (run.case["verdict"], run.case["kernel"]) == ("exact", "flash")
    assert run.case["explanation"]["value"] == run.case["explanation"]["expected"]
    lanecheck("explain", path, "launch=twice", "--at", "output[0,0]").assert_rejected("launch=twice")


def test_an_element_that_nothing_stores(lanecheck):
    result = lanecheck("explain", "rope_cache", "tokens=1", "--at", "key_cache[0,0,0,0]")
    assert "no lane stores it" in result.out and "expected no write" in result.out


@pytest.mark.parametrize(
    "element,expected_text",
    [
        ("q_out", "one element"),
        ("q_out[0,0,x]", "one element"),
        ("q_out[0,0,0]]", "one element"),
        ("q[0,0,0]", "unknown output"),
        ("q_out[0,0]", "has shape"),
        ("q_out[0,0,96]", "has shape"),
    ],
)
def test_a_bad_element_is_rejected(lanecheck, element, expected_text):
    lanecheck("explain", *D96, "--at", element).assert_rejected(expected_text)


@pytest.mark.parametrize(
    "changes,expected_text",
    [
        (
            {"key_cache": lambda x: x.reshape(-1, 2, 16), "value_cache": lambda x: x.reshape(-1, 2, 16)},
            "must be paged",
        ),
        (
            {"key_cache": lambda x: x.reshape(-1, 32), "value_cache": lambda x: x.reshape(-1, 32)},
            "must be paged",
        ),
        ({"k": lambda x: x.reshape(-1, 32)}, "k must be 16-bit (tokens, heads, D)"),
        ({"slot_mapping": lambda x: x[:2]}, "a slot for every token"),
        ({"v_scale": lambda x: x.repeat(2)}, "v_scale must have one element"),
    ],
)
def test_builtin_rope_kernels_reject_the_forms_that_they_would_misread(
    lanecheck, tmp_path, changes, expected_text
):
    case = ["rope_cache", "tokens=3", "head_dim=16", "dtype=f16", "cache_dtype=fp8"]
    with h5py.File(path := lanecheck("golden", *case, "--out", tmp_path).case["file"], "r+") as file:
        del file.attrs["case"], file["outputs/key_cache"], file["outputs/value_cache"], file["outputs/k_out"]
        for name, change in changes.items():
            values, attributes = file["inputs"][name][()], dict(file["inputs"][name].attrs)
            del file["inputs"][name]
            file["inputs"].create_dataset(name, data=change(values)).attrs.update(attributes)
    lanecheck("explain", path, "--at", "q_out[0,0,0]").assert_rejected(expected_text)
