"""Runs a matrix on a patched plugin, and reads its failures as they come."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from patching import ROOT, SELECTOR

BUILD = Path(os.environ.get("LANECHECK_BUILD", ROOT / "build"))


@dataclass
class Failure:
    case: str
    kind: str = "unknown"
    confidence: str = "none"


def make_environment(number):
    return {**os.environ, SELECTOR: str(number), "OMP_NUM_THREADS": "1"}


def collect_failures(
    plugin, number, *arguments, max_count, skips_fail=False, diagnosis_seconds=3600, **environment
):
    """The first `max_count` failures of `lanecheck verify`, which is then stopped."""
    command = [
        BUILD / "bin/lanecheck",
        "verify",
        "--plugin",
        BUILD / "lib" / plugin,
        "--diagnosis-time",  # the default would make the counts depend on the machine's load
        str(diagnosis_seconds),
        "--shrink",
        "0",
        *arguments,
    ]
    failures = []
    with subprocess.Popen(
        command, env=make_environment(number) | environment, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        # Each failure is written in one piece.
        while len(failures) < max_count and (chunk := process.stdout.read(1 << 16)):
            for line in chunk.decode().splitlines():
                if case := re.match(r"(?:mismatch|error): ([^(]*[^( ])", line):
                    failures.append(Failure(case[1]))
                elif skips_fail and line.startswith("skipped "):
                    failures.append(Failure(line))
                elif cause := re.match(r"  cause \((\w+)\): (\S+)", line):
                    failures[-1].confidence, failures[-1].kind = cause.groups()
        if len(failures) >= max_count:
            process.kill()
        elif process.wait() != (1 if failures else 0):
            raise SystemExit(f"{' '.join(map(str, command))} ended with status {process.returncode}")
    return failures[:max_count]
