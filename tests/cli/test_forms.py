"""Kernels decline the optional forms that they do not declare, and case files hold each form."""

import h5py
import pytest
from conftest import configure_faulty_plugin


def test_builtin_kernels_skip_every_form(lanecheck):
    run = lanecheck("verify", "--backend", "emu", "--matrix", "forms", "--case", "*dtype=bf16*")
    assert run.status != 0
    reasons = {
        (case["verdict"], "do not implement the form" in case["reason"]) for case in run.report["cases"]
    }
    assert reasons == {("skipped", True)}


@pytest.mark.parametrize(
    "settings, reason",
    [
        ("mrope_section=16,24,24", "the plugin does not support the case"),
        (
            "mrope_section=16,24,24 angles=gathered",
            "the form gathered_tables, which the plugin's lanecheck_forms",
        ),
    ],
)
def test_plugin_gets_only_declared_forms(lanecheck, settings, reason):
    arguments, environment = configure_faulty_plugin("skip")
    assert (
        reason
        in lanecheck("verify", "rope_cache", *settings.split(), *arguments, **environment).case["reason"]
    )


@pytest.mark.parametrize(
    "case, output",
    [
        ("rope_cache cache_dtype=e2m1 kv_scaling=per_token scale_group=32 scale_dtype=e8m0", "key_cache"),
        ("qk_norm_cache cache_dtype=fp8 kv_scaling=per_block slots=sequential", "k_scale"),
        (
            "paged_attention context=40 tokens=3 head_dim=64 form=cached paging=none axes=bhtd mask=dense",
            "output",
        ),
    ],
)
def test_golden_file_passes_until_output_is_reversed(lanecheck, tmp_path, case, output):
    assert lanecheck("golden", *case.split(), "--out", tmp_path).status == 0
    (path,) = tmp_path.rglob("*.h5")
    with h5py.File(path, "r+") as file:
        if "attention_mask" in file["inputs"]:
            file["inputs/attention_mask"] = file["inputs"].pop("attention_mask")[...].astype(bool)
    assert lanecheck("check", path).case["verdict"] == "bounded"
    with h5py.File(path, "r+") as file:
        file["outputs"][output][...] = file["outputs"][output][...][..., ::-1]
    assert lanecheck("check", path, "--diagnosis-time", "0").case["verdict"] == "mismatch"
