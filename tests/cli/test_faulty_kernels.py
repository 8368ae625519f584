"""A faulty kernel neither passes nor terminates the run."""

import json
import os
import subprocess

import pytest
from conftest import BUILD, configure_faulty_plugin, wait_until, write_text_file

THREE_SIZES = '[[cases]]\nop = "rope_cache"\ntokens = [1, 50, 2]'


@pytest.fixture
def verify_faulty_plugin(lanecheck):
    def run(mode, *arguments, **extra):
        plugin, environment = configure_faulty_plugin(mode, **extra)
        return lanecheck("verify", *arguments, *plugin, "--shrink", 0, **environment)

    return run


def test_one_flipped_bit_is_shown(verify_faulty_plugin):
    run = verify_faulty_plugin("flip-output", "rope_cache")
    assert (run.status, run.case["verdict"]) == (1, "mismatch")
    (difference,) = run.case["differences"]
    assert (difference["tensor"], difference["count"], difference["of"]) == ("q_out", 1, 4608)
    (element,) = difference["first"]
    assert element["at"] == [0, 1, 2]
    assert int(element["got"][-5:-1], 16) ^ int(element["expected"][-5:-1], 16) == 1
    assert f"[0,1,2] is {element['got']}" in run.out


@pytest.mark.parametrize(
    ("mode", "settings", "tensor"),
    [
        ("flip-before", "", "q_out"),
        ("flip-after", "", "q_out"),
        ("flip-gap", "strides=padded", "q_out"),
        ("copy-guard", "", "q_out"),
        ("flip-input", "", "cos"),
        ("flip-unused-slot", "slots=padded", "value_cache"),
        ("overrun-workspace", "", "workspace"),
    ],
)
def test_an_unexpected_write_is_a_mismatch(verify_faulty_plugin, mode, settings, tensor):
    run = verify_faulty_plugin(mode, "rope_cache", *settings.split())
    assert (run.status, run.case["verdict"]) == (1, "mismatch")
    assert [d["tensor"] for d in run.case["differences"]] == [tensor]


@pytest.mark.parametrize("mode", ["nothing", "undeclared-nothing"])
def test_doing_nothing_never_passes(verify_faulty_plugin, mode):
    run = verify_faulty_plugin(mode, "--op", "rope_cache")
    assert run.report["summary"]["mismatch"] == len(run.report["cases"])


def test_every_written_element_is_poisoned_before_the_launch(verify_faulty_plugin):
    run = verify_faulty_plugin("nothing", "rope_cache", "cache_dtype=fp8", "data=edges")
    assert [d["count"] for d in run.case["differences"]] == [4608, 2304, 2304, 2304]


def test_skipping_everything_never_passes(verify_faulty_plugin):
    run = verify_faulty_plugin("skip", "--op", "rope_cache")
    run.assert_rejected("nothing ran")
    assert run.report["summary"]["skipped"] == len(run.report["cases"])


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("crash", "died: Aborted"),
        ("exit", "exited with status 0"),
        ("hang", "timed out after 3 s"),
        ("fail", "launch() failed"),
        ("poison", "launch() failed"),
        ("declare-nonsense", "no recipe"),
    ],
)
def test_a_failure_affects_only_its_case(verify_faulty_plugin, tmp_path, mode, reason):
    matrix = write_text_file(tmp_path, THREE_SIZES)
    run = verify_faulty_plugin(mode, "--matrix", matrix, "--threads", 1, "--time-limit", 3, ONLY_TOKENS="50")
    assert run.status == 1
    assert [c["verdict"] for c in run.report["cases"]] == ["exact", "error", "exact"]
    assert reason in run.report["cases"][1]["reason"]


def test_a_declared_recipe_must_match_and_an_undeclared_one_is_searched(verify_faulty_plugin):
    assert verify_faulty_plugin("declare-each_op", "rope_cache").case["verdict"] == "mismatch"
    result = verify_faulty_plugin("undeclared", "rope_cache", "recipe=each_op").case
    assert (result["verdict"], result["recipe"]) == ("exact", "each_op")
    assert "outside the bound" in verify_faulty_plugin("undeclared-zero", "rope_cache").out


def test_a_result_that_changes_is_reported_as_such(verify_faulty_plugin):
    flaky = verify_faulty_plugin("flaky", "rope_cache").case
    assert (flaky["verdict"], flaky["repeatable"]) == ("mismatch", False)
    assert "changes between repeats" in flaky["reason"]
    assert verify_faulty_plugin("flip-output", "rope_cache").case["repeatable"]


def test_repeats_find_a_failure_that_the_first_run_misses(verify_faulty_plugin):
    assert verify_faulty_plugin("late", "rope_cache").status == 0
    assert verify_faulty_plugin("late", "rope_cache", "--repeat", 4).case["verdict"] == "mismatch"


def test_report_excludes_kernel_stdout(verify_faulty_plugin):
    run = verify_faulty_plugin("print", "rope_cache")
    assert run.status == 0
    assert "verdict" in run.err
    assert "verdict" not in run.out


def test_a_failure_is_shrunk_and_saved(lanecheck):
    plugin, environment = configure_faulty_plugin("flip-output", ONLY_TOKENS="5")
    case = ["rope_cache", "tokens=40", "q_heads=8", "head_dim=256", "dtype=f16", "layout=hnd", "launch=twice"]
    reproducer = lanecheck("verify", *case, *plugin, **environment).case["reproducer"]
    replayed = lanecheck(*reproducer["replay"].replace("'", "").split()[1:], **environment).case
    assert replayed["verdict"] == "mismatch"
    assert [replayed["config"][key] for key in ("tokens", "dtype", "layout", "launch")] == [
        5,
        "bf16",
        "flash",
        "once",
    ]
    # In a smaller one, the flipped byte would lie in a guard band, which is another fault.
    assert [difference["what"] for difference in replayed["differences"]] == ["written elements differ"]
    assert replayed["config"]["head_dim"] * replayed["config"]["q_heads"] < 64


def test_a_saved_failure_can_be_checked_without_the_kernel(lanecheck):
    plugin, environment = configure_faulty_plugin("flip-unused-slot")
    reproducer = lanecheck("verify", "rope_cache", "slots=padded", *plugin, **environment).case["reproducer"]
    assert lanecheck("check", reproducer["file"]).case["differences"][0]["tensor"] == "value_cache"


def test_an_unexpected_write_in_a_large_cache_is_saved(lanecheck):
    plugin, environment = configure_faulty_plugin("flip-unused-slot", ONLY_CACHE_BYTES="200000")
    case = ["rope_cache", "tokens=1", "slots=padded", "block_size=512", "--diagnosis-time", 0]
    reproducer = lanecheck("verify", *case, *plugin, **environment).case["reproducer"]
    assert lanecheck("check", reproducer["file"]).case["differences"][0]["tensor"] == "value_cache"


@pytest.mark.parametrize("mode", ["flip-after", "flip-input", "fail"])
def test_a_failure_that_check_would_not_detect_is_not_saved(lanecheck, mode):
    plugin, environment = configure_faulty_plugin(mode)
    run = lanecheck("verify", "rope_cache", "tokens=1", "head_dim=2", *plugin, **environment)
    assert set(run.case["reproducer"]) == {"id", "replay"}
    assert "not saved" in run.out


def test_shrinking_stops_at_hang_and_runs_after_report(cache, tmp_path):
    log, report = write_text_file(tmp_path, "", "launches"), tmp_path / "early.json"
    plugin, environment = configure_faulty_plugin(
        "crash-or-hang", LAUNCH_LOG=str(log), XDG_CACHE_HOME=str(cache)
    )
    options = ["--time-limit", "3", "--diagnosis-time", "0", "--json", report]
    command = [BUILD / "bin/lanecheck", "verify", "rope_cache", *plugin, *options]
    with subprocess.Popen(command, env={**os.environ, **environment}) as process:
        wait_until(lambda: len(log.read_text().split()) >= 3)
        assert json.loads(report.read_text())["summary"]["error"] == 1
    assert (process.returncode, len(log.read_text().split())) == (1, 3)
    assert json.loads(report.read_text())["cases"][0]["reproducer"]["id"] == "rope_cache"


def test_verify_explain_and_lanes_report_a_cause(lanecheck):
    plugin, environment = configure_faulty_plugin("nothing")
    assert "cause (" in lanecheck("verify", "rope_cache", *plugin, "--shrink", 0, **environment).out
    explained = lanecheck("explain", "rope_cache", "--at", "q_out[0,0,0]", *plugin, **environment)
    assert explained.case["diagnosis"]["kind"] == "not-written"
    lanes_run = lanecheck("lanes", "rope_cache", *plugin, **environment)
    assert (lanes_run.status, lanes_run.case["diagnosis"]["kind"]) == (1, "not-written")
    assert all("cause (confirmed): not-written" in run.out for run in (explained, lanes_run))


def test_a_file_that_is_no_plugin_is_rejected(lanecheck, tmp_path):
    lanecheck("verify", "--plugin", write_text_file(tmp_path, "text", "k.so")).assert_rejected("k.so")
