"""Forks, signals, time limits, resource limits and unusual exceptions."""

import ctypes
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import lanecheck
import pytest
from builders import (
    HEAD_DIM,
    make_attention_inputs,
    make_decode_tensors,
    make_normal,
    make_rope_call,
    write_case_file,
    write_rope_file,
)
from conftest import PROGRAM

TIMEOUT_SECONDS = 60


def start_function(function, thread_count, **options):
    """Runs a function of this module in a new interpreter with OMP_NUM_THREADS=thread_count."""
    path = Path(__file__)
    code = f"import sys; sys.path.append({str(path.parent)!r}); import {path.stem} as tests; "
    return subprocess.Popen(
        [sys.executable, "-B", "-c", f"{code}tests.{function.__name__}()"],
        env=dict(os.environ, OMP_NUM_THREADS=str(thread_count)),
        text=True,
        **options,
    )


def make_prefill_mismatch(token_count):
    query, output = (make_normal(seed, (token_count, 8, HEAD_DIM)) for seed in (1, 2))
    keys, values = (make_normal(seed, (token_count, HEAD_DIM)) for seed in (3, 4))
    return make_attention_inputs(query, keys, values), dict(output=output)


def check_before_and_after_fork():
    query, keys, values = make_decode_tensors(256, 8)
    arguments = "paged_attention", make_attention_inputs(query, keys, values), dict(output=query.copy())
    expected = lanecheck.check(*arguments).details
    child_pid = os.fork()
    signal.alarm(TIMEOUT_SECONDS)
    is_same = lanecheck.check(*arguments).details == expected
    if child_pid == 0:
        os._exit(not is_same)
    sys.exit(os.waitpid(child_pid, 0)[1] != 0 or not is_same)


def test_check_does_not_deadlock_after_fork():
    """multiprocessing forks by default on Linux, up to Python 3.13."""
    assert start_function(check_before_and_after_fork, thread_count=2).wait() == 0


def check_until_interrupted():
    """Uninterrupted, this check takes many minutes."""
    call = make_prefill_mismatch(16384)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("ready", flush=True)
    try:
        lanecheck.check("paged_attention", *call)
    except KeyboardInterrupt:
        print(lanecheck.check("rope_cache", *make_rope_call()).verdict)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_python_check_responds_to_sigint(thread_count):
    with start_function(check_until_interrupted, thread_count, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "exact\n"
        finally:
            process.kill()


def test_interrupt_during_diagnosis_ends_verify():
    def interrupt_rerun(inputs, outputs, params):
        if inputs["q"].flags.c_contiguous:  # only in the diagnosis's rerun with strides=dense
            raise KeyboardInterrupt
        raise RuntimeError("unsupported strides")

    with pytest.raises(KeyboardInterrupt):
        lanecheck.verify("rope_cache", interrupt_rerun, strides="padded")


def test_check_accepts_diagnosis_time(run_program):
    assert run_program("check", write_rope_file(), "--diagnosis-time", 0).returncode == 0
    run = run_program("check", "case.h5", "pairing=interleaved", "--diagnosis-time", 0)
    assert (run.returncode, "increase --diagnosis-time" in run.stdout) == (1, True)


def test_diagnosis_time_interrupts_a_running_diagnosis():
    call = make_prefill_mismatch(128)
    result = lanecheck.check("paged_attention", *call, diagnosis_time=0.001)
    assert (result.verdict, result.diagnosis.kind) == ("mismatch", "unknown")
    assert "time limit" in result.diagnosis.text
    with pytest.raises(ValueError, match="diagnosis_time is -1"):
        lanecheck.check("paged_attention", *call, diagnosis_time=-1)


def test_verdict_is_printed_before_the_diagnosis(tmp_path):
    path = write_case_file(tmp_path / "case.h5", "paged_attention", *make_prefill_mismatch(512))
    with subprocess.Popen([PROGRAM, "check", path, "--threads", "1"], stdout=subprocess.PIPE) as process:
        first_output = os.read(process.stdout.fileno(), 1 << 16)
        process.kill()
    assert first_output.decode() == f"mismatch: {path}\n"


def drop_permission_override():
    """Makes permission bits apply to root in the next exec. It has no effect for other users."""
    pr_capbset_drop, cap_dac_override = 24, 1
    ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0)


def test_verify_with_goldens_option_needs_no_writable_cache(run_program):
    os.mkdir("read_only", 0o555)
    options = dict(
        env=dict(os.environ, XDG_CACHE_HOME=os.path.abspath("read_only")), preexec_fn=drop_permission_override
    )
    verify = "verify", "rope_cache", "--backend", "emu"
    run = run_program(*verify, "--goldens", "goldens", **options)
    assert run.returncode == 0, run.stderr
    assert "cannot be resumed" in run.stdout
    assert "Permission denied" in run.stdout
    assert run_program(*verify, **options).returncode == 3


def make_limiter(kind, limit):
    return lambda: resource.setrlimit(kind, (limit, limit))


def test_file_size_limit_exits_with_status_3(run_program):
    limiter = make_limiter(resource.RLIMIT_FSIZE, 8192)
    run = run_program("golden", "rope_cache", "--out", "goldens", preexec_fn=limiter)
    assert (run.returncode, list(Path().glob("goldens/*"))) == (3, [])


def test_thread_that_cannot_start_exits_with_status_3(run_program):
    """No address space has room for such a stack."""
    environment = dict(os.environ, OMP_STACKSIZE="1000000G")
    run = run_program("golden", "--op", "rope_cache", "--threads", 2, env=environment)
    assert (run.returncode, "lower --threads" in run.stderr) == (3, True), run.stderr


@pytest.mark.parametrize("arguments", [["check", "case.h5"], ["list", "targets"]])
def test_unwritable_stdout_exits_with_status_3(run_program, arguments):
    write_rope_file()
    with open("/dev/full", "w") as full_device:
        run = run_program(*arguments, "--json", "report.json", stdout=full_device)
    assert (run.returncode, "cannot write" in run.stderr) == (3, True)
    assert json.loads(Path("report.json").read_text())["version"] == 1


@pytest.mark.parametrize("exception_type", [OSError, lanecheck.Unsupported])
@pytest.mark.parametrize(
    ("message", "expected"), [("caf\udce9.cubin", r"caf\udce9.cubin"), ("a\0b\x1b", r"a\x00b\x1b")]
)
def test_kernel_exception_message_is_not_truncated(exception_type, message, expected):
    """os.fsdecode gives lone surrogates for a path that is not UTF-8."""

    def raise_error(inputs, outputs, params):
        raise exception_type(message)

    result = lanecheck.cases("rope_cache", head_dim=64)[0].verify(raise_error)
    assert result.verdict == ("error" if exception_type is OSError else "skipped")
    assert expected in result.reason


RETAINED_ERROR = RuntimeError("its traceback references the frames of verify")


def verify_with_retained_exception():
    def raise_error(inputs, outputs, params):
        raise RETAINED_ERROR

    assert lanecheck.verify("rope_cache", raise_error, head_dim=64).summary["error"] == 1


def test_retained_exception_causes_no_leak_report():
    process = start_function(verify_with_retained_exception, thread_count=1, stderr=subprocess.PIPE)
    assert (process.communicate()[1], process.returncode) == ("", 0)
