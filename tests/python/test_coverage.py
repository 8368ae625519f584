"""`verify` detects a kernel that ignores a parameter. tests/reference/coverage_test.cpp covers every one."""

import json

import lanecheck
import numpy as np
import pytest

LAUNCH_SWITCHES = {
    "recipe",
    "kernel",
    "policy",
    "disable",
    "splits",
    "shared_memory_limit",
    "read_back_new_tokens",
}
SMALL_ATTENTION = dict(q_heads=4, kv_heads=2, head_dim=64, context=200, block_size=16)


def make_kernel(op, **constants):
    """A correct kernel, except that it uses `constants` in place of those parameters."""

    def run_kernel(inputs, outputs, params):
        operator_params = {key: value for key, value in params.items() if key not in LAUNCH_SWITCHES}
        for name, tensor in lanecheck.reference(op, dict(inputs), **(operator_params | constants)).items():
            outputs[name][...] = tensor.view(outputs[name].dtype)

    return run_kernel


def assert_detected(op, constants, **selection):
    """Some case rejects the kernel with `constants`, and passes the kernel without them."""
    for case in reversed(lanecheck.cases(op, **selection)):
        if case.verify(make_kernel(op, **constants)).verdict == "mismatch":
            assert case.verify(make_kernel(op)), case.id
            return
    pytest.fail(f"no case detects the constants {constants}")


@pytest.mark.parametrize(
    "constants",
    [dict(scale=0), dict(is_causal=1), dict(rotary_interleaved=0), dict(qk_norm_epsilon=1e-6)],
    ids=str,
)
def test_smoke_matrix_detects_ignored_attention_parameter(constants):
    assert_detected("paged_attention", constants)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("constants", [dict(scale=0), dict(is_causal=1)], ids=str)
def test_smoke_matrix_detects_ignored_parameter_of_a_kernel_that_appends_nothing(constants, dtype):
    assert_detected("paged_attention", constants, case=f"* dtype={dtype} *form=seq_lens*")


@pytest.mark.parametrize("op", ["rope_cache", "qk_norm_cache", "paged_attention"])
def test_smoke_matrix_varies_block_size(op):
    assert len({case.config["block_size"] for case in lanecheck.cases(op)}) > 1


@pytest.mark.parametrize("op", ["rope_cache", "qk_norm_cache"])
def test_smoke_matrix_detects_16_bit_positions(op):
    def run_kernel(inputs, outputs, params):
        make_kernel(op)({**inputs, "positions": inputs["positions"] % 65536}, outputs, params)

    report = lanecheck.verify(op, run_kernel, case="*positions=large*")
    assert {result.verdict for result in report.results} == {"mismatch"}


@pytest.mark.parametrize(("eps", "constant"), [(1e-3, 1e-6), (1e-5, 1e-6), (1e-6, 1e-5)])
def test_model_matrix_detects_ignored_qk_norm_epsilon(tmp_path, eps, constant):
    config = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=128, rms_norm_eps=eps)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_detected("paged_attention", dict(qk_norm_epsilon=constant), model=tmp_path, case="*qk_norm=1*")
    assert_detected("qk_norm_cache", dict(eps=constant), model=tmp_path)


def test_conventions_matrix_detects_ignored_pairing():
    assert_detected("qk_norm_cache", dict(pairing="neox"), matrix="conventions", case="*head_dim=128*")


def attend_with_page_lists(inputs, outputs, params, log=np.log2):
    """FlashInfer's form in f64, for one query per sequence."""
    for sequence, query in enumerate(inputs["query"].astype(float)):
        pages = inputs["kv_indices"][slice(*inputs["kv_indptr"][sequence : sequence + 2])]
        length = (len(pages) - 1) * inputs["key_cache"].shape[1] + inputs["kv_last_page_len"][sequence]
        keys, values = (
            np.repeat(np.concatenate(inputs[name][pages])[:length].astype(float), 2, axis=1)
            for name in ("key_cache", "value_cache")
        )
        weights = np.exp(np.einsum("hd,thd->ht", query, keys) * params["scale"])
        outputs["output"][sequence] = np.einsum("ht,thd->hd", weights, values) / weights.sum(1)[:, None]
        outputs["lse"][sequence] = log(weights.sum(1))


@pytest.mark.parametrize(("log", "verdict"), [(np.log2, "bounded"), (np.log, "mismatch")])
def test_a_case_without_a_recipe_is_verified_against_the_bound(log, verdict):
    form = dict(form="seq_lens", paging="kv_indptr", lse_base=2, batch=3, lengths="ragged", launch="twice")
    (case,) = lanecheck.cases("paged_attention", **SMALL_ATTENTION, **form)
    assert case.verify(lambda *arguments: attend_with_page_lists(*arguments, log=log)).verdict == verdict


def test_a_declaration_reaches_the_bound():
    def run_truncating_kernel(inputs, outputs, params):
        wide_inputs = {name: x.astype(np.float32) if x.itemsize == 2 else x for name, x in inputs.items()}
        for name, tensor in lanecheck.reference("rope_cache", wide_inputs).items():
            outputs[name].view(np.uint16)[...] = tensor.view(np.uint32) >> 16

    selection = dict(matrix="smoke", case="*caches=0*")
    assert not lanecheck.verify("rope_cache", run_truncating_kernel, **selection)
    report = lanecheck.verify("rope_cache", run_truncating_kernel, **selection, bf16_rounding="truncate")
    assert report, report
