"""Workers that do not start, are killed from outside, or hang during a diagnosis."""

import os
import subprocess

import pytest
from conftest import BUILD, configure_faulty_plugin, write_text_file

MATRIX = f'[[cases]]\nop = "rope_cache"\ntokens = 2\nseed = {list(range(12))}'


@pytest.fixture
def verify_on_gpus(lanecheck, writable_installation, tmp_path):
    """Runs on tests/plugins/four_gpus.cpp. Returns the run and the ordinals of the GPUs that it used."""
    backend = writable_installation / "lib/liblanecheck_cuda.so"
    backend.unlink(missing_ok=True)
    backend.symlink_to(BUILD / "lib/libfour_gpus.so")

    def run(**variables):
        log = write_text_file(tmp_path, "", "log")
        _, environment = configure_faulty_plugin("", LAUNCH_LOG=str(log), **variables)
        arguments = "--matrix", write_text_file(tmp_path, MATRIX), "--threads", 6
        return lanecheck("verify", *arguments, root=writable_installation, **environment), set(
            log.read_text().split()
        )

    return run


def test_exclusive_process_mode_leaves_one_worker_per_gpu(verify_on_gpus, tmp_path):
    run, _ = verify_on_gpus(EXCLUSIVE_LOCK=str(tmp_path / "lock"))
    assert (run.status, run.report["summary"]["exact"]) == (0, 12)
    assert "3 GPUs" in run.out
    assert "did not start on device 0" in run.out


@pytest.mark.parametrize(
    ("variable", "ordinals", "message"),
    [
        ("BUSY_GPUS", "1", "device 1, so the run continues without it: cannot select the GPU"),
        ("BUSY_GPUS", "0", "GPU 0 is not used: cannot select the GPU"),
        ("FULL_GPUS", "3", "device 3, so the run continues without it: only 64 MiB are free"),
    ],
)
def test_run_continues_without_unavailable_gpu(verify_on_gpus, variable, ordinals, message):
    run, used_ordinals = verify_on_gpus(**{variable: ordinals})
    assert (run.status, run.report["backend"], run.report["summary"]["exact"]) == (0, "cuda", 12)
    assert "2 GPUs" in run.out
    assert message in run.out
    assert ordinals not in used_ordinals


def test_no_available_gpu_exits_with_status_3(verify_on_gpus):
    run, _ = verify_on_gpus(BUSY_GPUS="0123")
    run.assert_rejected("busy or unavailable", status=3)


@pytest.mark.parametrize(("behaviour", "verdict"), [("killed", "exact"), ("crash", "error")])
def test_resume_reruns_only_a_case_killed_from_outside(lanecheck, tmp_path, behaviour, verdict):
    plugin, environment = configure_faulty_plugin(behaviour, XDG_CACHE_HOME=str(tmp_path))
    arguments = ["verify", "rope_cache", *plugin, "--shrink", "0"]
    # The run cannot write its report, and so keeps its journal.
    command = [BUILD / "bin/lanecheck", *arguments, "--json", "/dev/full"]
    assert subprocess.run(command, env={**os.environ, **environment}).returncode == 3
    assert lanecheck(*arguments, "--resume", **{**environment, "FAULT_MODE": ""}).case["verdict"] == verdict


def test_externally_killed_worker_has_no_cause(lanecheck):
    plugin, environment = configure_faulty_plugin("killed")
    case = lanecheck("verify", "rope_cache", "strides=padded", *plugin, **environment).case
    assert (case["verdict"], case["failure"]) == ("error", "killed")
    assert not case.keys() & {"diagnosis", "reproducer"}


def test_diagnosis_time_interrupts_a_rerun_that_hangs(lanecheck, tmp_path):
    plugin, environment = configure_faulty_plugin("hang-if-dense", ONLY_TOKENS="50")
    matrix = write_text_file(tmp_path, '[[cases]]\nop = "rope_cache"\nstrides = "padded"\ntokens = [50, 2]')
    options = "--threads", 1, "--shrink", 0, "--time-limit", 100_000, "--diagnosis-time", 0.3
    run = lanecheck("verify", "--matrix", matrix, *plugin, *options, **environment)
    assert [case["verdict"] for case in run.report["cases"]] == ["error", "exact"]
