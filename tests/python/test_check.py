"""check, assert_matches, check_call and reference."""

import ast
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import h5py
import lanecheck
import numpy as np
import pytest
from lanecheck import _arrays, _core
from numpy_operators import BF16, DUMPS, make_random_normal, make_random_rope_call, rotate_at_positions


def test_a_correct_call_is_exact():
    result = lanecheck.check("rope_cache", *make_random_rope_call())
    assert (bool(result), result.verdict, result.recipe, result.diagnosis) == (True, "exact", "fp32", None)


def test_a_named_recipe_is_enforced():
    assert not lanecheck.check("rope_cache", *make_random_rope_call(), recipe="each_op")


def test_a_mismatch_raises_with_its_cause():
    with pytest.raises(AssertionError, match="rope-pairing-swapped") as raised:
        lanecheck.assert_matches("rope_cache", *make_random_rope_call(), pairing="interleaved")
    assert raised.value.result.diagnosis.kind == "rope-pairing-swapped"


def test_python_and_cli_report_entries_match(command):
    path = DUMPS / "norm_fp8_aiter.h5"
    (entry,) = command("check", path).cases
    details = lanecheck.load(path).check().details
    assert entry["recipe"] == "aiter"
    assert {**details, "id": "", "text": ""} == {**entry, "id": "", "text": ""}


@pytest.mark.parametrize(
    "change_layout",
    [
        np.asfortranarray,
        lambda x: np.ascontiguousarray(x[::-1])[::-1],
        lambda x: np.stack([x, x], -1)[..., 1],
        lambda x: x if x.dtype == BF16 else x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["transposed", "reversed", "gapped", "big-endian", "misaligned and read-only"],
)
def test_any_layout_in_memory(change_layout):
    inputs, outputs = make_random_rope_call()
    inputs = {name: change_layout(array) for name, array in inputs.items()}
    assert lanecheck.check("rope_cache", inputs, outputs).verdict == "exact"


def test_a_dense_array_is_not_copied():
    array = make_random_normal(4, 1, 8)[:, :, None]
    assert np.shares_memory(_arrays.to_tensor(array).bytes(), array)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_any_dlpack_array():
    table, positions = make_random_normal(8, 16, dtype=np.float16), np.array([7, 2], np.int32)
    q = make_random_normal(2, 3, 32, dtype=np.float16)[..., ::2]
    inputs = {"q": OnlyDLPack(q), "cos_sin": OnlyDLPack(table), "positions": OnlyDLPack(positions)}
    q_out = rotate_at_positions(q, table, positions).astype(np.float16)
    assert lanecheck.check("rope_cache", inputs, {"q_out": OnlyDLPack(q_out)}).verdict == "exact"
    with pytest.raises(ValueError, match="same memory"):
        lanecheck.check("rope_cache", inputs, {"q_out": q})


@pytest.mark.parametrize(("output", "name"), [("key_cache", "key_cache"), ("q_out", "q")])
def test_before_and_after_must_not_be_one_memory(output, name):
    inputs, outputs = make_random_rope_call()
    inputs[name] = outputs[output][:]
    with pytest.raises(ValueError, match=f"input {name} and output {output} are the same memory"):
        lanecheck.check("rope_cache", inputs, outputs)


def make_in_place_kernel(outputs, fault=lambda inputs: None):
    def run_kernel(**inputs):
        for name, output in {"q": "q_out", "k": "k_out"}.items():
            inputs[name][...] = outputs[output]
        for name in ("key_cache", "value_cache"):
            inputs[name][...] = outputs[name]
        fault(inputs)
        return {"q_out": inputs["q"], "k_out": inputs["k"]}

    return run_kernel


def test_check_call_snapshots_inputs_and_detects_caches():
    inputs, outputs = make_random_rope_call()
    result = lanecheck.check_call("rope_cache", make_in_place_kernel(outputs), inputs)
    assert (result.verdict, result.unchecked) == ("exact", ())


@pytest.mark.parametrize("name", ["v", "cos_sin", "key_cache", "value_cache"])
def test_check_call_detects_any_change(name):
    inputs, outputs = make_random_rope_call()

    def fault(tensors):
        tensors[name].flat[0] = 100

    result = lanecheck.check_call("rope_cache", make_in_place_kernel(outputs, fault), inputs)
    assert [difference["tensor"] for difference in result.details["differences"]] == [name]


def test_a_kernel_that_does_nothing_fails():
    inputs, _ = make_random_rope_call()
    assert lanecheck.check_call("rope_cache", lambda **_: None, inputs).verdict == "mismatch"
    assert lanecheck.check_call("rope_cache", lambda q, **_: {"q_out": q}, inputs).verdict == "mismatch"


def test_check_call_does_not_pass_an_output_that_it_never_received():
    inputs, outputs = make_random_rope_call()

    def run_kernel(returned, key_cache, value_cache, **_):
        key_cache[...], value_cache[...] = outputs["key_cache"], outputs["value_cache"]
        return returned

    copied_caches = {name: inputs[name].copy() for name in ("key_cache", "value_cache")}
    with pytest.raises(ValueError, match="also writes q_out, k_out"):
        lanecheck.check_call("rope_cache", partial(run_kernel, None), inputs | copied_caches)
    result = lanecheck.check_call(
        "rope_cache", partial(run_kernel, dict(q_out=outputs["q_out"], k_out=None)), inputs
    )
    assert (result.verdict, result.unchecked) == ("exact", ("k_out",))


@pytest.mark.parametrize(("writes_q", "verdict"), [(True, "exact"), (False, "mismatch")])
def test_check_call_treats_norm_returning_none_as_in_place(writes_q, verdict):
    dump = lanecheck.load(DUMPS / "norm_fp8_aiter.h5")
    params = {key: value for key, value in dump.params.items() if key != "in_place"}
    after = lanecheck.reference(dump.op, dump.inputs, **params, in_place=1)

    def run_kernel(**tensors):
        for name in after.keys() - (set() if writes_q else {"qkv"}):
            tensors[name].view(np.uint8)[...] = after[name].view(np.uint8)

    assert lanecheck.check_call(dump.op, run_kernel, dump.inputs, **params).verdict == verdict


def test_save_rejects_what_check_would(tmp_path):
    dump = lanecheck.load(DUMPS / "attn_h256_xqa.h5")
    for outputs, extra_arguments, cause in [
        (dump.outputs, dict(recipe="best"), "no recipe"),
        (dump.outputs, dict(recipe="xqa", softcap=30), "does not apply"),
        ({}, {}, "no output"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lanecheck.save(tmp_path / "a.h5", dump.op, dump.inputs, outputs, **dump.params | extra_arguments)
    assert not list(tmp_path.iterdir())


def test_load_rejects_a_parameter_at_the_root(tmp_path):
    lanecheck.save(tmp_path / "a.h5", "rope_cache", *make_random_rope_call())
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file.attrs["pairing"] = "interleaved"
    with pytest.raises(ValueError, match="pairing is a root attribute"):
        lanecheck.load(tmp_path / "a.h5")


def test_reference_gives_full_outputs_and_leaves_the_inputs():
    inputs, outputs = make_random_rope_call()
    before = inputs["key_cache"].copy()
    expected = lanecheck.reference("rope_cache", inputs)
    assert {n: (x.dtype, x.shape, x.tobytes()) for n, x in expected.items()} == {
        n: (x.dtype, x.shape, x.tobytes()) for n, x in outputs.items()
    }
    assert inputs["key_cache"].tobytes() == before.tobytes()
    eager = lanecheck.reference("rope_cache", inputs, recipe="each_op")
    assert lanecheck.check("rope_cache", inputs, eager).recipe == "each_op"


@pytest.mark.parametrize(
    ("inputs", "params", "cause"),
    [
        ({"cos_sin": None}, {}, "input cos is missing"),
        ({"q": np.zeros((5, 4, 96))}, {}, "input q: its type is float64"),
        ({"positions": [1, 2, 3, 4, 5]}, {}, "input positions: it is a list"),
        ({"q": make_random_normal(0, 4, 96)}, {}, r"q has shape \(0, 4, 96\)"),
        ({}, {"paring": "neox"}, 'unknown key "paring"'),
        ({}, {"rotary_dim": 2**70}, "rotary_dim is"),
        ({}, {"recipe": "best"}, 'no recipe "best"'),
        ({}, {"target": "h100"}, "h100"),
    ],
)
def test_bad_input_raises_value_error(inputs, params, cause):
    valid_outputs, outputs = make_random_rope_call()
    with pytest.raises(ValueError, match=cause):
        lanecheck.check("rope_cache", valid_outputs | inputs, outputs, **params)


def test_nothing_to_compare_is_no_pass():
    with pytest.raises(ValueError, match="no output"):
        lanecheck.check("rope_cache", make_random_rope_call()[0], {})


def test_the_gil_is_released():
    call = make_random_rope_call(token_count=512, head_dim=128, head_count=4)
    check_thread = threading.Thread(
        target=lanecheck.check, args=("rope_cache", *call), kwargs={"pairing": "interleaved"}
    )
    tick_count = [time.perf_counter()]
    check_thread.start()
    while check_thread.is_alive():
        time.sleep(0.001)
        tick_count.append(time.perf_counter())
    assert np.diff(tick_count).max() < (tick_count[-1] - tick_count[0]) / 2


def test_the_module_runs_the_command():
    run = subprocess.run([sys.executable, "-m", "lanecheck", "--version"], capture_output=True, text=True)
    assert run.stdout.strip() == lanecheck.__version__


def test_pytorch_is_not_imported():
    script = "import lanecheck, sys; sys.exit('torch' in sys.modules or 'pytest' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_stub_names_what_the_module_has():
    def list_declared_names(scope):
        return {
            getattr(node, "name", None) or node.target.id: node
            for node in scope.body
            if "mport" not in str(node)
        }

    def filter_public_names(names):
        return {name for name in names if not name.startswith("_")}

    stub = list_declared_names(ast.parse((Path(lanecheck.__file__).parent / "_core.pyi").read_text()))
    assert set(stub) == filter_public_names(dir(_core))
    for name, node in stub.items():
        if isinstance(node, ast.ClassDef):
            assert filter_public_names(list_declared_names(node)) == filter_public_names(
                dir(getattr(_core, name))
            )
