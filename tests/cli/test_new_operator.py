"""An operator that generic code has never seen gets goldens, check, verify and the generic diagnoses.

tests/new_operator has the operator and its plugin.
"""

import json
import os
import shutil
import subprocess

import h5py
import pytest
from conftest import BUILD

PLUGIN = ["--backend", "emu", "--plugin", BUILD / "lib/libmatmul_plugin.so"]


@pytest.fixture
def run_case(tmp_path):
    """Runs a command on one case, and returns the exit status and the case's entry in the report."""

    def run_command(*arguments, variant=""):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        process = subprocess.run(
            [BUILD / "bin/lanecheck-matmul", *arguments, "--json", report],
            env={**os.environ, "XDG_CACHE_HOME": str(tmp_path), "MATMUL_VARIANT": variant},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert report.exists(), process.stderr
        (entry,) = json.loads(report.read_text())["cases"]
        return process.returncode, entry

    return run_command


def test_a_golden_is_exact_and_a_changed_one_is_diagnosed(run_case, tmp_path):
    _, golden = run_case("golden", "scaled_matmul", "alpha=0.5")
    dump = shutil.copy(golden["file"], tmp_path / "dump.h5")
    status, entry = run_case("check", dump)
    assert (status, entry["verdict"], entry["recipe"]) == (0, "exact", "sequential")

    with h5py.File(dump, "r+") as file:
        file["outputs/c"][-1] = 0
    status, entry = run_case("check", dump)
    assert (status, entry["verdict"]) == (1, "mismatch")
    assert "row 32" in entry["differences"][0]["where"]


@pytest.mark.parametrize(
    "settings", [[], ["strides=odd", "alpha=-3"], ["launch=twice", "rows=1", "depth=500"]]
)
def test_a_correct_kernel_is_exact(run_case, settings):
    status, entry = run_case("verify", "scaled_matmul", *settings, *PLUGIN)
    assert (status, entry["verdict"], entry["kernel"]) == (0, "exact", "host_loops")


def test_other_valid_arithmetic_is_bounded(run_case):
    settings = ["rows=256", "columns=128", "depth=128"]
    status, entry = run_case("verify", "scaled_matmul", *settings, *PLUGIN, variant="scaled_terms")
    assert (status, entry["verdict"]) == (0, "bounded")


@pytest.mark.parametrize(
    ("variant", "settings", "expected_kind"),
    [
        ("no_last_row", [], "not-written"),
        ("truncation", [], "bf16-truncation"),
        ("no_b_scale", [], "wrong-parameter"),
        ("dense_strides", ["strides=padded"], "stride-assumed-dense"),
    ],
)
def test_fault_has_generic_diagnosis(run_case, variant, settings, expected_kind):
    status, entry = run_case("verify", "scaled_matmul", *settings, *PLUGIN, variant=variant)
    assert (status, entry["verdict"]) == (1, "mismatch")
    assert entry["diagnosis"]["kind"] == expected_kind, entry["diagnosis"]


def test_the_built_in_kernels_skip_it(run_case):
    _, entry = run_case("verify", "scaled_matmul", "--backend", "emu")
    assert entry["verdict"] == "skipped"
