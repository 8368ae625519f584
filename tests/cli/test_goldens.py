"""Golden files, their digests, and interrupted runs."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import h5py
import pytest
from conftest import BUILD, HDF5_CORRUPTIONS, VERSION_1, configure_faulty_plugin, wait_until, write_text_file

ROPE = ["rope_cache", "head_dim=96"]


def write_golden(lanecheck, directory, *case):
    run = lanecheck("golden", *case, "--out", directory)
    assert run.status == 0, run.err
    return Path(run.case["file"])


def test_goldens_match_their_digests_open_in_h5py_and_check_as_exact(lanecheck, tmp_path):
    run = lanecheck("golden", "--check", "--out", tmp_path / "a folder", "--threads", 3)
    assert run.status == 0, run.out
    for case in run.report["cases"]:
        with h5py.File(case["file"]) as file:
            assert (file.attrs["format"], file.attrs["version"], file.attrs["op"]) == (
                "lanecheck",
                1,
                case["op"],
            )
            assert sum(output[...].size for output in file["outputs"].values()) > 0
    for case in run.report["cases"][::4]:
        assert lanecheck("check", case["file"]).case["verdict"] == "exact", case["id"]


def test_h5py_reads_the_values(lanecheck, tmp_path):
    with h5py.File(write_golden(lanecheck, tmp_path, "rope_cache", "dtype=f16", "head_dim=2")) as file:
        q, cos, sin = (file["inputs"][name][...].astype("f4") for name in ("q", "cos", "sin"))
        position = file["inputs/positions"][0]
        expected = q[0, 0, 0] * cos[position, 0] - q[0, 0, 1] * sin[position, 0]
        assert file["outputs/q_out"][0, 0, 0] == expected.astype("f2") != 0


def test_a_large_case_has_the_same_digest_at_any_thread_count(lanecheck, tmp_path):
    for op in ("rope_cache", "qk_norm_cache"):
        runs = [lanecheck("golden", op, "tokens=2000", "--threads", n, "--out", tmp_path) for n in (1, 5)]
        assert runs[0].case["digest"] == runs[1].case["digest"]


def test_a_huge_pool_is_stored_as_the_rows_written(lanecheck, tmp_path):
    assert write_golden(lanecheck, tmp_path, "rope_cache", "pool=huge").stat().st_size < 100_000


@pytest.mark.parametrize("corruption", ["truncated", "output", "input", "stale"])
def test_a_corrupted_or_stale_golden_is_regenerated(lanecheck, tmp_path, corruption):
    path = write_golden(lanecheck, tmp_path, *ROPE)
    if corruption == "truncated":
        os.truncate(path, 5000)
    else:
        with h5py.File(path, "r+") as file:
            file.attrs["edited"] = 1
            if corruption == "stale":
                file.attrs["model_build"] = "another"
            else:
                file["outputs/q_out" if corruption == "output" else "inputs/q"][0, 0, 0] ^= 1
    assert lanecheck("verify", *ROPE, "--backend", "emu", "--goldens", tmp_path).status == 0
    with h5py.File(path) as file:
        assert "edited" not in file.attrs


@pytest.mark.usefixtures("hdf5_crash_environment")
def test_a_golden_that_would_crash_hdf5_is_regenerated(lanecheck, tmp_path):
    path = write_golden(lanecheck, tmp_path, *ROPE)
    path.write_bytes(HDF5_CORRUPTIONS["crash"](path.read_bytes()))
    assert lanecheck("verify", *ROPE, "--backend", "emu", "--goldens", tmp_path).status == 0


def test_an_intact_golden_is_reused(lanecheck, tmp_path):
    path = write_golden(lanecheck, tmp_path, *ROPE)
    inode = path.stat().st_ino
    assert lanecheck("verify", *ROPE, "--backend", "emu", "--goldens", tmp_path).status == 0
    assert path.stat().st_ino == inode


def test_a_golden_that_differs_from_its_committed_digest_fails(lanecheck, writable_installation, tmp_path):
    case = lanecheck("golden", *ROPE).case
    digests = writable_installation / "share/lanecheck/digests/rope_cache.txt"
    digests.write_text(digests.read_text().replace(case["digest"], "0" * 16))
    for command in (
        ["verify", "--backend", "emu", "--goldens"],
        ["golden", "--check", "--out"],
        ["golden", "--record", "--out"],
    ):
        run = subprocess.run(
            [writable_installation / "bin/lanecheck", *command, tmp_path, *ROPE],
            capture_output=True,
            text=True,
        )
        assert run.returncode == 1
        assert "0000000000000000 is committed" in run.stdout


def run_with_file_size_limit(size, *arguments, sigxfsz_handler=signal.SIG_IGN, **environment):
    """A write past `size` fails, as on a full disk. With SIG_DFL, it kills the program in mid-write."""

    def set_resource_limits():
        signal.signal(signal.SIGXFSZ, sigxfsz_handler)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    command = [BUILD / "bin/lanecheck", *arguments]
    return subprocess.run(
        command,
        preexec_fn=set_resource_limits,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


WRITERS = {
    "golden": lambda directory: [*ROPE, "--out", directory],
    "list": lambda directory: ["--json", directory / "a.json"],
}


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_leaves_no_file(tmp_path, command):
    run = run_with_file_size_limit(10_000, command, *WRITERS[command](tmp_path))
    assert run.returncode == 3
    assert "cannot write" in run.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", WRITERS)
def test_a_file_size_limit_is_reported_like_a_full_disk(tmp_path, command):
    run = run_with_file_size_limit(
        10_000, command, *WRITERS[command](tmp_path), sigxfsz_handler=signal.SIG_DFL
    )
    assert (run.returncode, "cannot write" in run.stderr) == (3, True)
    assert not list(tmp_path.iterdir())


def test_a_run_that_fills_the_disk_resumes(lanecheck, cache, tmp_path):
    log = tmp_path / "launches"
    plugin, environment = configure_faulty_plugin("", LAUNCH_LOG=str(log))
    small = "tokens = 1\nhead_dim = 2\ncaches = false"
    matrix = write_text_file(tmp_path, f'[[cases]]\nop = "rope_cache"\n{small}\nseed = {list(range(100))}')
    arguments = ["verify", "--matrix", matrix, "--threads", "1", "--guard-bytes", "0", *plugin]
    run = run_with_file_size_limit(50_000, *arguments, XDG_CACHE_HOME=cache, **environment)
    assert (run.returncode, ".jsonl" in run.stderr) == (3, True), run.stderr
    assert lanecheck(*arguments, "--resume", **environment).report["summary"]["exact"] == 100
    assert len(log.read_text().split()) == 100 + 1


def test_a_file_that_is_replaced_while_open_is_read(tmp_path):
    path = tmp_path / "case.h5"
    path.write_bytes((VERSION_1 / "rope_cache.h5").read_bytes())
    with path.open("rb") as file:
        path.unlink()
        command = [BUILD / "bin/lanecheck", "check", f"/proc/self/fd/{file.fileno()}"]
        process = subprocess.run(command, pass_fds=[file.fileno()], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_two_runs_share_a_cache(tmp_path):
    command = [BUILD / "bin/lanecheck", "verify", "--backend", "emu", "--op", "rope_cache"]
    runs = [subprocess.Popen(command, env={**os.environ, "XDG_CACHE_HOME": tmp_path}) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.parametrize(("limit", "verdict"), [("1", "error"), ("60", "exact")])
def test_a_resumed_run_keeps_a_timeout_only_under_the_same_limit(lanecheck, cache, tmp_path, limit, verdict):
    plugin, environment = configure_faulty_plugin("hang", ONLY_TOKENS="50")
    matrix = write_text_file(tmp_path, '[[cases]]\nop = "rope_cache"\ntokens = 50')
    arguments = ["verify", "--matrix", matrix, *plugin, "--shrink", "0", "--time-limit"]
    # The run cannot write its report, and so stays unfinished.
    command = [BUILD / "bin/lanecheck", *arguments, "1", "--json", "/dev/full"]
    assert subprocess.run(command, env={**os.environ, "XDG_CACHE_HOME": cache, **environment}).returncode == 3
    resumed = lanecheck(*arguments, limit, "--resume", **{**environment, "FAULT_MODE": ""})
    assert resumed.case["verdict"] == verdict


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes(lanecheck, cache, tmp_path, signal_number):
    log = tmp_path / "launches"
    log.touch()
    report = write_text_file(tmp_path, '{"version": 1, "written_by": "lanecheck verify"}', "report.json")
    plugin, environment = configure_faulty_plugin("hang", ONLY_TOKENS="50", LAUNCH_LOG=str(log))
    matrix = write_text_file(tmp_path, '[[cases]]\nop = "rope_cache"\ntokens = [1, 2, 50, 3]')
    arguments = ["verify", "--matrix", matrix, "--threads", "1", *plugin]
    process = subprocess.Popen(
        [BUILD / "bin/lanecheck", *arguments, "--json", report],
        env={**os.environ, "XDG_CACHE_HOME": cache, **environment},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: len(log.read_text().split()) == 3)
    process.send_signal(signal_number)
    assert process.wait() == -signal_number
    assert not report.exists()
    wait_until(lambda: not is_running(log.read_text().split()[-1]))

    resumed = lanecheck(*arguments, "--resume", **{**environment, "FAULT_MODE": ""})
    assert resumed.report["summary"]["exact"] == 4
    assert len(log.read_text().split()) == 3 + 2
