"""`lanecheck run` on the programs of tests/interpose. The expected outputs were recorded on an H200."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT, Run, wait_until

PROGRAMS = BUILD / "tests/interpose"
SCENARIOS = PROGRAMS / "scenarios"
GPU_OUTPUTS = {
    "rotation": "cudaSuccess d9fc61a2\n",
    "gather": "cudaSuccess 45626cbe\n",
    "tensor_map": "cudaSuccess 4df70e60\n",
    "properties": "sm90, 132 multiprocessors, 232448 bytes\n",
}

pytestmark = pytest.mark.skipif(not SCENARIOS.exists(), reason="no CUDA compiler")


def find_source_line(comment):
    lines = (ROOT / "tests/interpose/programs/scenarios.cu").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith("// " + comment)]
    return f"scenarios.cu:{number}"


@pytest.fixture
def run(cache, tmp_path):
    def run_program(*command, options=(), root=BUILD, **environment):
        process = subprocess.run(
            [root / "bin/lanecheck", "run", *options, "--", *command],
            env={**os.environ, "XDG_CACHE_HOME": str(cache), **environment},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return Run(process, tmp_path / "no report")

    return run_program


@pytest.fixture
def capture(run, tmp_path):
    """Records a scenario, with the substitute runtime in place of a GPU."""

    def capture_program(*command):
        result = run(
            *command,
            options=["--capture", "launches.h5"],
            LD_LIBRARY_PATH=str(BUILD / "lib/interpose/emulator"),
            LANECHECK_RUN_TARGET="sm90",
            LANECHECK_RUN_THREADS="1",
        )
        return result, tmp_path / "launches.h5"

    return capture_program


@pytest.mark.parametrize("scenario", ["rotation", "gather", "tensor_map"])
def test_a_correct_program_prints_what_the_gpu_printed(run, scenario):
    result = run(SCENARIOS, scenario)
    assert (result.status, result.out) == (0, GPU_OUTPUTS[scenario]), result.err
    assert result.err.endswith("on sm90: 0 findings\n")


def test_runtime_calls_return_what_they_return_on_a_gpu(run):
    result = run(PROGRAMS / "runtime_calls")
    assert result.out == (ROOT / "tests/data/h100/runtime_calls.txt").read_text()
    assert result.status == 1
    assert result.err.count("launch-limit-exceeded in") == 4
    assert "cudaMemcpyToSymbol: 8 bytes at offset 12 exceed a variable of 16 bytes" in result.err


def test_the_target_selects_the_device_properties(run):
    assert run(SCENARIOS, "properties").out == GPU_OUTPUTS["properties"]
    assert run(SCENARIOS, "properties", options=["--target", "sm80"]).out.startswith("sm80, 108 multi")


@pytest.mark.parametrize(
    ("scenario", "kind", "comment", "details"),
    [
        ("overrun", "out-of-bounds", "rotation store", ["rotate_pairs", "lane 31 of wave 1", "param1[252]"]),
        ("use_after_free", "out-of-bounds", "rotation load", []),
        ("uninitialised", "uninitialised-global-read", "rotation load", ["param0["]),
        ("race", "missing-barrier-race", "unsynchronised load", ["staged"]),
        ("assertion", "assertion-failed", "assertion", ["value > 0"]),
    ],
)
def test_a_fault_is_reported_once_with_its_line(run, scenario, kind, comment, details):
    result = run(SCENARIOS, scenario)
    assert result.status == 1
    (finding,) = re.findall(rf"^lanecheck: {kind} in .*: {find_source_line(comment)}: .*", result.err, re.M)
    for text in details:
        assert text in finding


def test_printf_reaches_stdout_and_a_failed_assertion_is_sticky(run):
    assert run(SCENARIOS, "assertion").out == "value 0\ncudaErrorAssert 00000000\n"


def test_a_copy_beyond_an_allocation_is_a_finding(run):
    result = run(SCENARIOS, "copy_overrun")
    assert (result.status, result.out) == (1, "cudaErrorInvalidValue 00000000\n")
    assert "cudaMemcpy: the source is 256 bytes at allocation1[4]" in result.err


def test_the_status_is_the_programs_unless_a_process_has_a_finding(run):
    assert run(SCENARIOS, "status_7").status == 7
    assert run(SCENARIOS, "abort").status == 128 + signal.SIGABRT
    assert run("sh", "-c", '"$0" race; "$0" rotation; exit 0', SCENARIOS).status == 1


@pytest.mark.parametrize(
    ("command", "options", "text"),
    [
        ([PROGRAMS / "empty_static"], [], "-cudart shared"),
        ([PROGRAMS / "empty_no_ptx"], [], "contains no PTX; compile with -arch=sm_90"),
        ([SCENARIOS, "rotation"], ["--target", "sm89"], "pass --target sm90"),
        ([SCENARIOS, "rotation"], ["--target", "sm75"], "from sm80 on"),
        ([SCENARIOS, "unimplemented"], [], "cudaIpcGetMemHandle is not emulated"),
        ([SCENARIOS, "no_launch"], [], "launched no kernel"),
        (["sh", "-c", '"$0"; exit 0', PROGRAMS / "empty_static"], [], "-cudart shared"),
        (["./missing"], [], "cannot start ./missing"),
    ],
)
def test_a_program_that_was_not_emulated_does_not_pass(run, command, options, text):
    run(*command, options=options).assert_rejected(text)


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm90"])
def test_older_ptx_runs_on_each_target(run, target):
    result = run(PROGRAMS / "empty_sm80", options=["--target", target])
    assert (result.status, result.err) == (0, f"lanecheck: emulated 1 launch on {target}: 0 findings\n")


def test_the_installation_may_have_a_space_in_its_path(run, tmp_path):
    root = tmp_path / "with space"
    (root / "bin").mkdir(parents=True)
    shutil.copy(BUILD / "bin/lanecheck", root / "bin")
    (root / "lib").symlink_to(BUILD / "lib")
    assert run(PROGRAMS / "empty_sm80", root=root).status == 0


def test_termination_ends_the_program_and_removes_the_temporary_files(tmp_path):
    directory = tmp_path / "temporary"
    directory.mkdir()
    command = [BUILD / "bin/lanecheck", "run", "--", "sh", "-c", "touch started; exec sleep 300"]
    environment = {**os.environ, "TMPDIR": str(directory)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as process:
        wait_until((tmp_path / "started").exists)
        process.terminate()
        process.communicate(timeout=120)  # The pipe closes only when the program has ended too.
    assert process.returncode == 128 + signal.SIGTERM
    assert list(directory.iterdir()) == []


def test_launches_are_captured_even_if_the_program_aborts(capture, lanecheck):
    result, path = capture(SCENARIOS, "abort")
    assert result.status == 128 + signal.SIGABRT
    assert "captured 2 launches on sm90" in result.err
    assert [case["verdict"] for case in lanecheck("check", path).report["cases"]] == ["exact"] * 2


def test_a_capture_follows_pointers_and_keeps_only_the_accessed_pages(capture, lanecheck):
    result, path = capture(SCENARIOS, "gather")
    assert result.status == 0, result.err
    assert path.stat().st_size < 100_000  # The pool has 64 MiB.
    assert lanecheck("check", path).case["verdict"] == "exact"


def test_a_replay_has_the_findings_of_the_launch(capture, lanecheck):
    result = lanecheck("check", capture(SCENARIOS, "overrun")[1], "--launch", 1)
    assert (result.status, result.case["verdict"]) == (1, "mismatch")
    assert re.search(rf"{find_source_line('rotation store')}.*param1\[252\]", result.out)


def test_launches_in_a_graph_are_reported_as_not_captured(capture):
    result, path = capture(PROGRAMS / "runtime_calls")
    assert result.status == 2 and "1 launch was not captured" in result.err
    assert path.exists()


def test_a_capture_without_a_gpu_names_the_cause(run):
    result = run(SCENARIOS, "rotation", options=["--capture", "launches.h5"], CUDA_VISIBLE_DEVICES="")
    result.assert_rejected("cannot query the GPU")


def test_a_missing_python_module_is_not_a_finding(run, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError(name='numpy')")
    run(sys.executable, "-c", "pass").assert_rejected(f"{sys.executable} has no module", status=3)


def test_a_capture_replaces_only_a_capture(capture, tmp_path):
    (tmp_path / "launches.h5").write_text("notes")
    result, path = capture(SCENARIOS, "rotation")
    result.assert_rejected("exists and is not a capture")
    assert (result.out, path.read_text()) == ("", "notes")


def test_control_flow_atomics_and_barriers_match_the_gpu(run):
    result = run(PROGRAMS / "machine")
    assert result.out == (ROOT / "tests/data/h100/machine.txt").read_text()
    assert result.status == 0
