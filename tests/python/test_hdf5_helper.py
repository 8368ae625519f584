"""The lifetime of lanecheck-hdf5, the process that runs the HDF5 library."""

import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import lanecheck
import numpy as np
import pytest
from builders import make_rope_call, write_rope_file
from test_containers import PROGRAM, assert_loads_as


def find_helpers():
    """The running lanecheck-hdf5 children of this process."""
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            process_id, *fields = path.read_text().split()
        except OSError:
            continue
        if fields[0] == "(lanecheck-hdf5)" and fields[1] != "Z" and int(fields[2]) == os.getpid():
            process_ids.append(int(process_id))
    return process_ids


def wait_for_helpers_to_exit():
    deadline = time.monotonic() + 120
    while find_helpers():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def save_and_load_repeatedly(path, seed):
    inputs, _ = make_rope_call()
    for index in range(10):
        inputs["positions"] = np.random.default_rng([seed, index]).integers(64, size=32)
        outputs = lanecheck.reference("rope_cache", inputs)
        lanecheck.save(path, "rope_cache", inputs, outputs)
        assert_loads_as(path, inputs, outputs)


def test_threads_do_not_share_a_helper(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: save_and_load_repeatedly(tmp_path / f"{seed}.h5", seed), range(4)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_share_a_helper(tmp_path):
    save_and_load_repeatedly(tmp_path / "parent.h5", 0)
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(120)
            save_and_load_repeatedly(tmp_path / "child.h5", 1)
            status = 0 if find_helpers() else 2
        finally:
            os._exit(status)
    save_and_load_repeatedly(tmp_path / "parent.h5", 2)
    assert os.waitpid(child, 0)[1] == 0


def test_helper_is_restarted_after_a_kill_or_its_idle_timeout(tmp_path):
    path = write_rope_file(tmp_path / "a.h5")
    lanecheck.load(path)
    for process_id in find_helpers():
        os.kill(process_id, signal.SIGKILL)
    lanecheck.load(path)
    wait_for_helpers_to_exit()
    assert lanecheck.load(path).check().verdict == "exact"


def test_interrupt_cancels_the_wait_for_a_helper(tmp_path):
    path = write_rope_file(tmp_path / "a.h5")
    while not (stopped_helpers := find_helpers()):
        lanecheck.load(path)
    for process_id in stopped_helpers:
        os.kill(process_id, signal.SIGSTOP)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            while True:
                lanecheck.load(path)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
        for process_id in set(stopped_helpers) & set(find_helpers()):
            os.kill(process_id, signal.SIGKILL)
    assert lanecheck.load(path).check().verdict == "exact"


def test_file_is_unlocked_when_load_returns(tmp_path):
    path = write_rope_file(tmp_path / "a.h5")
    for index in range(20):
        lanecheck.load(path)
        with h5py.File(path, "a") as file:
            file.attrs["edit_count"] = index
            with pytest.raises(ValueError, match="still open for writing"):
                lanecheck.load(path)


@pytest.mark.parametrize("interpreter", [False, True])
def test_no_helper_outlives_its_client(tmp_path, interpreter):
    """An orphan would become a child of the subreaper."""
    path = write_rope_file(tmp_path / "a.h5")
    client = [sys.executable, "-c", "import lanecheck, sys; lanecheck.load(sys.argv[1])"]
    subreaper = (
        "import ctypes, os, subprocess, sys; pr_set_child_subreaper = 36;"
        "assert ctypes.CDLL(None).prctl(pr_set_child_subreaper, 1, 0, 0, 0) == 0;"
        "subprocess.run(sys.argv[1:], check=True); os.wait()"
    )
    arguments = [sys.executable, "-c", subreaper, *(client if interpreter else [PROGRAM, "check"]), path]
    assert "ChildProcessError" in subprocess.run(arguments, capture_output=True, text=True).stderr


def test_file_size_limit_does_not_affect_reading(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    path = write_rope_file(tmp_path / "a.h5", dataset_options={"compression": "gzip"})
    assert (
        subprocess.run([PROGRAM, "check", path], preexec_fn=limit_file_size, capture_output=True).returncode
        == 0
    )
