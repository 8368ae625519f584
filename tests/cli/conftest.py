"""End-to-end tests of the program. LANECHECK_BUILD names the build directory."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LANECHECK_BUILD", ROOT / "build"))
DUMPS = ROOT / "tests/data/dumps"
VERSION_1 = ROOT / "tests/data/version_1"


def make_string_length_corruption(length):
    def corrupt_string_length(data):
        index = data.index(b"GCOL") + 24  # in the global heap, which holds strings of variable length
        return data[:index] + length.to_bytes(8, "little") + data[index + 8 :]

    return corrupt_string_length


# By their effect on HDF5 1.10.8.
HDF5_CORRUPTIONS = {
    "crash": make_string_length_corruption(2**40),
    "hang": make_string_length_corruption(2000),
}


class Run:
    def __init__(self, process, report):
        self.status = process.returncode
        self.out = process.stdout
        self.err = process.stderr
        self.report = json.loads(report.read_text()) if report.exists() else None

    @property
    def case(self):
        (only_case,) = self.report["cases"]
        return only_case

    def assert_rejected(self, *expected_texts, status=2):
        assert self.status == status, self.out + self.err
        assert len(self.err.splitlines()) == 1, self.err
        for word in expected_texts:
            assert word in self.err


def configure_faulty_plugin(mode, **extra):
    """Arguments and environment for tests/plugins/faulty_plugin.cpp."""
    return ["--plugin", BUILD / "lib/libfaulty_plugin.so"], {
        "FAULT_MODE": mode,
        "WRAPPED": str(BUILD / "lib/liblanecheck_emu.so"),
        **extra,
    }


def write_text_file(directory, text, name="matrix.toml"):
    path = directory / name
    path.write_text(text)
    return path


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def lanecheck(cache, tmp_path):
    """Runs the program with --json. Other keyword arguments become environment variables."""

    def run(*arguments, root=BUILD, **environment):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        process = subprocess.run(
            [root / "bin/lanecheck", *map(str, arguments), "--json", report],
            env={**os.environ, "XDG_CACHE_HOME": str(cache), **environment},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=3600,  # for the full matrix under `make sanitize`
        )
        return Run(process, report)

    return run


@pytest.fixture
def hdf5_crash_environment(monkeypatch, tmp_path):
    """HDF5 overruns its buffers on some damaged files, in the helper process that isolates it.

    This hides those reports from `make sanitize`. A report in the program itself shows as exit status 99.
    """
    options = f"{os.environ.get('ASAN_OPTIONS', '')}:log_path={tmp_path}/asan:exitcode=99:symbolize=0"
    monkeypatch.setenv("ASAN_OPTIONS", options)


@pytest.fixture
def writable_installation(tmp_path):
    """An installation that a test may alter."""
    root = tmp_path / "tree"
    shutil.copytree(BUILD / "share", root / "share")
    for directory in ("bin", "lib"):
        (root / directory).mkdir()
    for library in (BUILD / "lib").glob("*.so"):
        (root / "lib" / library.name).symlink_to(library)
    for program in (BUILD / "bin").glob("lanecheck*"):
        shutil.copy(program, root / "bin")
    return root
