"""A pass shows something: no written output is absent unnoticed, and a kernel that does nothing fails."""

import json
from pathlib import Path
from xml.etree import ElementTree

import h5py
import lanecheck
import numpy as np
import pytest
from builders import (
    BF16,
    E4M3,
    F16,
    make_attention_inputs,
    make_cache_write_inputs,
    make_decode_tensors,
    make_normal,
    make_rope_call,
    make_tables,
    run_fused_attention,
    write_case_file,
)
from numpy_operators import DUMPS, make_random_rope_call

CACHES = ["key_cache", "value_cache"]


def do_nothing(**_):
    return None


def remove_outputs(outputs, *names):
    return {name: tensor for name, tensor in outputs.items() if name not in names}


@pytest.fixture
def call_with_absent_wrong_cache():
    """Every position is 1 too large, which leaves `output` correct and makes `key_cache` wrong."""
    inputs, outputs = run_fused_attention(64, 64, position_offset=1)
    assert not lanecheck.check("paged_attention", inputs, outputs, do_rotary=1, diagnosis_time=0)
    return inputs, remove_outputs(outputs, *CACHES)


def test_check_does_not_pass_with_absent_caches(run_program, call_with_absent_wrong_cache):
    write_case_file("case.h5", "paged_attention", *call_with_absent_wrong_cache, do_rotary=1)
    run = run_program("check", "case.h5")
    assert (run.returncode, run.stdout) == (2, "")
    assert "--omitted key_cache,value_cache" in run.stderr


def test_assert_matches_does_not_pass_with_absent_caches(call_with_absent_wrong_cache):
    with pytest.raises(ValueError, match="also writes key_cache, value_cache"):
        lanecheck.assert_matches("paged_attention", *call_with_absent_wrong_cache, do_rotary=1)


@pytest.mark.parametrize("file_name", ["rope_d96_torch_eager.h5", "norm_fp8_aiter.h5"])
def test_each_absent_output_must_be_named(file_name):
    dump = lanecheck.load(DUMPS / file_name)
    for name in dump.outputs:
        arguments = dump.op, dump.inputs, remove_outputs(dump.outputs, name)
        with pytest.raises(ValueError, match=f"also writes {name};"):
            lanecheck.check(*arguments, **dump.params)
        assert lanecheck.assert_matches(*arguments, omitted=[name], **dump.params).unchecked == (name,)


@pytest.mark.parametrize("omitted", [[], ["k_out"], ["k_out", "q_out"]])
def test_mismatch_in_present_output_is_reported(omitted):
    inputs, outputs = make_random_rope_call()
    outputs["q_out"][0, 0, 0] += 1
    result = lanecheck.check("rope_cache", inputs, remove_outputs(outputs, "k_out"), omitted=omitted)
    assert (result.verdict, result.unchecked) == ("mismatch", ("k_out",))


def test_omitted_must_name_an_output():
    with pytest.raises(ValueError, match=r'omitted names "q", but the outputs of this call are q_out'):
        lanecheck.check("rope_cache", *make_rope_call(), omitted="q")


def test_option_and_root_attribute_both_name_omitted_outputs(run_program):
    inputs, outputs = make_random_rope_call()
    write_case_file("case.h5", "rope_cache", inputs, remove_outputs(outputs, "k_out", *CACHES))
    with h5py.File("case.h5", "a") as file:
        file.attrs["omitted"] = "key_cache, value_cache"
    assert "also writes k_out;" in run_program("check", "case.h5").stderr
    run = run_program("check", "--omitted", "k_out", "case.h5")
    assert run.returncode == 0, run.stderr
    assert "unchecked outputs: k_out, key_cache, value_cache" in run.stdout


def test_save_requires_and_stores_omitted(run_program):
    inputs, outputs = make_random_rope_call()
    arguments = "case.h5", "rope_cache", inputs, remove_outputs(outputs, "k_out")
    with pytest.raises(ValueError, match="also writes k_out"):
        lanecheck.save(*arguments)
    lanecheck.save(*arguments, omitted=["k_out"])
    assert "unchecked outputs: k_out" in run_program("check", "case.h5").stdout


def test_check_call_leaves_omitted_cache_unchecked():
    inputs = make_cache_write_inputs()
    expected = lanecheck.reference("rope_cache", inputs)

    def write_keys(key_cache, **_):
        key_cache[...] = expected["key_cache"]
        return {name: tensor for name, tensor in expected.items() if name not in CACHES}

    result = lanecheck.check_call("rope_cache", write_keys, inputs, omitted=["value_cache"])
    assert (result.verdict, result.unchecked) == ("exact", ("value_cache",))


def test_report_lists_unchecked_outputs_and_bound_widths(run_program):
    inputs, outputs = make_random_rope_call()
    write_case_file("rope.h5", "rope_cache", inputs, remove_outputs(outputs, "k_out"))
    run_program("check", "rope.h5", "--omitted", "k_out", "--json", "1.json")
    run_program("check", DUMPS / "attn_h256_flash2.h5", "--json", "2.json")
    run = run_program("report", "1.json", "2.json", "--json", "3.json", "--html", "page", "--junit", "junit")
    assert run.returncode == 0, run.stderr

    rope_case, attention_case = json.loads(Path("3.json").read_text())["cases"]
    assert rope_case["unchecked"] == ["k_out"]
    width = f"radius is {100 * attention_case['bound_width']['output']:.3g}% of the RMS"
    junit = "".join(node.text for node in ElementTree.parse("junit").iterfind(".//testcase/system-out"))
    for text in (run.stdout, Path("page").read_text(), junit):
        assert "unchecked outputs: k_out" in text
        assert width in text


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_check_call_does_not_pass_with_no_written_element(dtype):
    scales = dict(k_scale=0.5, v_scale=0.5) if dtype == E4M3 else {}
    inputs = make_cache_write_inputs(dtype) | scales | dict(slot_mapping=np.full(32, -1))
    with pytest.raises(ValueError, match="writes no element"):
        lanecheck.check_call("rope_cache", do_nothing, inputs)


def test_padding_only_batch_passes_by_its_other_outputs():
    inputs, _ = make_random_rope_call()
    inputs["slot_mapping"][:] = -1
    outputs = lanecheck.reference("rope_cache", inputs)
    assert lanecheck.check("rope_cache", inputs, outputs)
    assert lanecheck.check("rope_cache", inputs, remove_outputs(outputs, *CACHES))


def test_check_call_does_not_pass_when_caches_already_hold_result():
    inputs = make_cache_write_inputs()
    inputs |= lanecheck.reference("rope_cache", inputs)
    with pytest.raises(ValueError, match="does not write key_cache, value_cache would pass"):
        lanecheck.check_call("rope_cache", do_nothing, inputs)


@pytest.mark.parametrize("name", [*CACHES, "index_cache", "k_scale", "v_scale"])
def test_one_output_that_already_holds_result_has_no_verdict(name):
    dump = lanecheck.load(DUMPS / "norm_fp8_aiter.h5")
    arguments = dump.op, dump.inputs | {name: dump.outputs[name].copy()}, dump.outputs
    with pytest.raises(ValueError, match=f"does not write {name} would pass"):
        lanecheck.check(*arguments, **dump.params)
    assert lanecheck.assert_matches(*arguments, omitted=[name], **dump.params).unchecked == (name,)


def test_cache_that_holds_another_allowed_rounding_has_no_verdict():
    inputs, outputs = make_random_rope_call()
    inputs["key_cache"] = lanecheck.reference("rope_cache", inputs, recipe="each_op")["key_cache"]
    assert inputs["key_cache"].tobytes() != outputs["key_cache"].tobytes()
    with pytest.raises(ValueError, match="does not write key_cache would pass"):
        lanecheck.check("rope_cache", inputs, outputs)
    assert lanecheck.check("rope_cache", inputs, outputs, recipe="fp32")


def test_identity_rotation_has_no_verdict_in_place():
    cos, sin = make_tables(4, F16)
    inputs = dict(q=make_normal(1, (1, 4, 128), F16), cos=cos, sin=sin, positions=np.zeros(1, np.int64))
    assert lanecheck.check_call("rope_cache", lambda q, **_: dict(q_out=q.copy()), inputs)
    with pytest.raises(ValueError, match="does not write q_out would pass"):
        lanecheck.check_call("rope_cache", lambda q, **_: dict(q_out=q), inputs)


def test_all_zero_output_has_no_verdict():
    query, keys, values = make_decode_tensors(32, 4)
    inputs = make_attention_inputs(query, keys, np.zeros_like(values))
    with pytest.raises(ValueError, match="does not write output would pass"):
        lanecheck.check("paged_attention", inputs, dict(output=np.zeros_like(query)))


@pytest.mark.parametrize(("slots", "verdict"), [("padded", "skipped"), ("shuffled", "mismatch")])
def test_verify_skips_a_case_that_changes_no_element(slots, verdict):
    """With slots=padded, the only token is padding."""
    (case,) = lanecheck.cases("rope_cache", rotates="none", tokens=1, slots=slots)
    assert case.verify(lambda *_: None).verdict == verdict


def test_golden_lists_a_prefilled_cache_as_unchecked(run_program):
    """With data=edges, the generator leaves the new key in its slot."""
    case = "paged_attention context=4200 data=edges head_dim=64 kv_heads=2 q_heads=14"
    run_program("golden", *case.split(), "--out", ".")
    (path,) = Path().glob("*.h5")
    run = run_program("check", path)
    assert (run.returncode, "unchecked outputs: key_cache" in run.stdout) == (0, True), run.stderr
    loaded = lanecheck.load(path)
    assert "key_cache" in loaded.check().unchecked
