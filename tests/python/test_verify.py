"""A callable over the matrix."""

import functools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import lanecheck
import numpy as np
import pytest
from numpy_operators import apply_rotary, quantize_fp8


def run_rope_cache(inputs, outputs, params, fault=None):
    if params["layout"] != "flash":
        raise lanecheck.Unsupported("only the flash layout")
    pairing = "neox" if fault == "pairing" else params["pairing"]
    cos, sin = (inputs[name][inputs["positions"]] for name in ("cos", "sin"))
    if cos.shape[1] == params["rotary_dim"]:
        columns = slice(0, cos.shape[1] // 2) if params["pairing"] == "neox" else slice(0, None, 2)
        cos, sin = cos[:, columns], sin[:, columns]
    width = params["rotary_dim"]
    for name in "qk":
        with np.errstate(all="ignore"):
            rotated_heads = apply_rotary(inputs[name], cos, sin, pairing)[..., :width].astype(
                inputs[name].dtype
            )
        outputs[f"{name}_out"][...] = np.concatenate([rotated_heads, inputs[name][..., width:]], -1)
    if "key_cache" not in outputs:
        return
    slots = inputs["slot_mapping"]
    is_stored = slots == slots if fault == "padding" else slots >= 0
    for name, rows in (("key", outputs["k_out"]), ("value", inputs["v"])):
        cache = outputs[f"{name}_cache"]
        if cache.itemsize == 1:
            rows = quantize_fp8(rows, inputs[f"{name[0]}_scale"], cache.dtype)
        cache[np.divmod(slots[is_stored], cache.shape[1])] = rows[is_stored]


def get_verdict(run_kernel, **config):
    (result,) = lanecheck.verify("rope_cache", run_kernel, **{"tokens": 9, **config}).results
    return result


def test_a_correct_kernel_passes_the_smoke_matrix():
    report = lanecheck.verify("rope_cache", run_rope_cache)
    assert report, report
    assert report.summary["exact"] >= 15
    assert {result.reason for result in report.results if result.verdict == "skipped"} == {
        "only the flash layout",
        "a pool of gigabytes is filled and scanned only on a GPU",
    }


@pytest.mark.parametrize(
    ("fault", "config", "kind"),
    [
        ("pairing", {"pairing": "interleaved"}, "rope-pairing-swapped"),
        ("padding", {"slots": "padded"}, "padding-slot-written"),
    ],
)
def test_a_fault_fails_with_its_cause(fault, config, kind):
    report = lanecheck.verify("rope_cache", functools.partial(run_rope_cache, fault=fault), **config)
    with pytest.raises(lanecheck.Mismatch, match=kind):
        report.assert_passed()


def test_kernel_receives_case_strides_and_aliases():
    def run_kernel(inputs, outputs, params):
        assert not inputs["q"].flags.c_contiguous
        assert np.shares_memory(inputs["q"], outputs["q_out"])
        run_rope_cache(inputs, outputs, params)

    assert get_verdict(run_kernel, strides="odd", in_place=True)


def test_unwritten_outputs_fail():
    assert get_verdict(lambda inputs, outputs, params: None).verdict == "mismatch"


def test_a_write_past_the_end_is_detected_by_the_guard_band():
    def run_kernel(inputs, outputs, params):
        run_rope_cache(inputs, outputs, params)
        q_out = outputs["q_out"].view(np.uint16)
        np.lib.stride_tricks.as_strided(q_out, (q_out.size + 1,), (2,))[-1] = 0

    result = get_verdict(run_kernel)
    assert result.verdict == "mismatch"
    assert "guard band" in str(result)


def test_a_value_kept_from_an_earlier_call_fails():
    saved_inputs = []

    def run_kernel(inputs, outputs, params):
        saved_inputs.append(inputs["positions"].copy())
        run_rope_cache(
            {**inputs, "positions": saved_inputs[(len(saved_inputs) - 1) // 2 * 2]}, outputs, params
        )

    assert get_verdict(run_kernel, launch="twice").diagnosis.kind == "stale-on-replay"


def test_a_declared_recipe_is_enforced():
    assert get_verdict(run_rope_cache, recipe="fp32").verdict == "exact"
    assert get_verdict(run_rope_cache, recipe="each_op").verdict == "mismatch"


def test_exception_is_an_error_and_run_continues():
    def run_kernel(inputs, outputs, params):
        if params["head_dim"] == 80:
            outputs["q_out"] = inputs["q"]
        run_rope_cache(inputs, outputs, params)

    report = lanecheck.verify("rope_cache", run_kernel, case="rope_cache head_dim=[689]?")
    assert not report
    assert [result.verdict for result in report.results] == ["exact", "error", "exact"]
    assert "TypeError" in report.failures[0].reason
    assert "test_verify.py" in report.failures[0].reason


def test_an_interrupt_ends_the_run():
    def run_kernel(inputs, outputs, params):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lanecheck.verify("rope_cache", run_kernel)


def test_skipping_everything_is_no_pass():
    with pytest.raises(ValueError, match="nothing ran"):
        lanecheck.verify("rope_cache", run_rope_cache, layout="hnd")
    assert not lanecheck.cases("rope_cache", layout="hnd")[0].verify(run_rope_cache)


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"case": "nothing*"}, "has no case"),
        ({"head_size": 64}, 'unknown key "head_size"'),
        ({"matrix": "all"}, "no such file"),
        ({"graphs": True}, "needs a GPU"),
        ({"recipe": "best"}, 'no recipe "best"'),
    ],
)
def test_a_bad_selection_raises_value_error(selection, cause):
    with pytest.raises(ValueError, match=cause):
        lanecheck.verify("rope_cache", run_rope_cache, **selection)


def test_pytest_collects_one_test_per_case(tmp_path):
    (tmp_path / "matrix.toml").write_text(
        '[[cases]]\nop = "rope_cache"\nx = [{head_dim = 64}, {pairing = "interleaved"}, {layout = "hnd"}]'
    )
    (tmp_path / "test_mine.py").write_text(
        f"import functools, sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "from lanecheck import testing\n"
        "from test_verify import run_rope_cache\n"
        "@testing.parametrize('rope_cache', matrix='matrix.toml')\n"
        "def test_it(case):\n"
        "    testing.assert_passes(case, functools.partial(run_rope_cache, fault='pairing'))\n"
    )
    run = subprocess.run([sys.executable, "-B", "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed, 1 skipped" in run.stdout
    assert "test_it[rope_cache pairing=interleaved]" in run.stdout
    assert "rope-pairing-swapped" in run.stdout


def test_a_case_of_smoke_must_have_a_digest():
    assert all(case.needs_digest for case in lanecheck.cases("rope_cache"))
    (case,) = lanecheck.cases("rope_cache", seed=123456)
    assert not case.needs_digest
    assert "none is committed" in replace(case, needs_digest=True).verify(lambda *_: None).reason
