"""Tests of the Python package, from the build tree (PYTHONPATH=build/python) or from a wheel."""

import json
import subprocess
from pathlib import Path

import lanecheck
import pytest

PROGRAM = Path(lanecheck.__file__).with_name("bin") / "lanecheck"


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    """Changes to an empty directory, and runs the package's command there with only these arguments."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.run([PROGRAM, *map(str, arguments)], text=True, timeout=600, **options)

    return run_command


@pytest.fixture
def command(tmp_path):
    """Runs the package's command. The result has the report's `cases`."""

    def run_command(*arguments):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        command_line = [
            PROGRAM,
            *map(str, arguments),
            "--json",
            report,
        ]
        process = subprocess.run(command_line, capture_output=True, text=True, timeout=600)
        process.cases = json.loads(report.read_text())["cases"] if report.exists() else None
        return process

    return run_command
