"""Mutation testing of the kernels' index arithmetic and conditions. See docs/diagnosis.md."""

import argparse
import fnmatch
import functools
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tomllib
from mutation_sites import Mutant, list_edits, list_mutants
from patching import write_copy
from runner import BUILD, Failure, collect_failures

SURVIVORS = Path(__file__).with_name("survivors.toml")
PROBE_DIRECTORY = BUILD / "tests/zoo/probes"
MAX_MUTANT_COUNT = 1 << 14
BATCH_GROWTH = 4
# It tests the limits of the grid, and takes as long as all the other cases of `flash` together.
SLOW_CASE = "paged_attention *tokens=65536*"


@dataclass(frozen=True)
class Suite:
    plugin: str
    backend: str
    target: str
    selection: tuple[str, ...] = ()


SOURCE_SUITES = [Suite("liblanecheck_mutants.so", "emu", target) for target in ("sm90", "gfx942")] + [
    # Its small shared memory limits xqa's stages.
    Suite("liblanecheck_mutants.so", "emu", "sm89", ("--case=*block_size=16 *head_dim=256 *kernel=xqa*",))
]
# The cases of `flash` with 16-bit caches.
HOPPER_SUITE = Suite(
    "liblanecheck_hopper_mutants.so",
    "ptx",
    "sm90",
    tuple(f"--case=* cache_dtype={dtype} *recipe=mma_online*" for dtype in ("f16", "bf16")),
)


@dataclass(frozen=True)
class Probe:
    """A run of one case with no mutant selected."""

    suite: Suite
    case: str
    seconds: float
    changed_numbers: frozenset[int]  # the mutants whose operator would have given another value


def list_cases(suite: Suite, pattern: str) -> list[str]:
    command = [BUILD / "bin/lanecheck", "list", "--target", suite.target, "--matrix", "smoke"]
    cases = subprocess.check_output([*command, *suite.selection], text=True).splitlines()
    return [case for case in cases if fnmatch.fnmatch(case, pattern) and not fnmatch.fnmatch(case, SLOW_CASE)]


def find_failure(
    suite: Suite, cases: list[str], number: int, timeout: float, **environment: str
) -> Failure | None:
    options = ["--backend", suite.backend, "--target", suite.target, "--time-limit", str(timeout)]
    selection = cases[0].split() if len(cases) == 1 else [f"--case={case}" for case in cases]
    failures = collect_failures(
        suite.plugin,
        number,
        *options,
        *selection,
        max_count=1,
        skips_fail=True,
        diagnosis_seconds=0,
        **environment,
    )
    return failures[0] if failures else None


def run_probe(suite: Suite, case: str) -> Probe:
    """The result is reused until the plugin or the program is rebuilt."""
    path = PROBE_DIRECTORY / hashlib.sha256(f"{suite} {case}".encode()).hexdigest()
    build_time = max(file.stat().st_mtime for file in (BUILD / "lib" / suite.plugin, BUILD / "bin/lanecheck"))
    if not path.exists() or path.stat().st_mtime < build_time:
        with tempfile.NamedTemporaryFile() as flags:
            flags.truncate(MAX_MUTANT_COUNT)
            start_time = time.monotonic()
            if find_failure(suite, [case], 0, 600, LANECHECK_PROBE=flags.name):
                raise SystemExit(f"{case} fails on {suite.backend}, {suite.target} with no mutant selected")
            numbers = [number for number, flag in enumerate(flags.read()) if flag]
            path.write_text(json.dumps([time.monotonic() - start_time, numbers]))
    seconds, numbers = json.loads(path.read_text())
    return Probe(suite, case, seconds, frozenset(numbers))


def is_killed(mutant: Mutant, probes: list[Probe]) -> bool:
    """Most mutants fail the first case. Batches grow, so that the others start few processes."""
    batch_size = 1
    while probes:
        suite = probes[0].suite
        batch = [probe for probe in probes if probe.suite == suite][:batch_size]
        timeout = 1 + 5 * batch[-1].seconds
        if find_failure(suite, [probe.case for probe in batch], mutant.number, timeout):
            return True
        probes = [probe for probe in probes if probe not in batch]
        batch_size *= BATCH_GROWTH
    return False


def select_probes(mutant: Mutant, probes: list[Probe]) -> list[Probe]:
    """The cases that may kill it. A compiled kernel does not record its changes."""
    if mutant.is_hopper:
        return [probe for probe in probes if probe.suite == HOPPER_SUITE]
    return [probe for probe in probes if mutant.number in probe.changed_numbers]


def run_mutants(mutants: list[Mutant], case_pattern: str, jobs: int) -> bool:
    explained_names = {
        name for group in tomllib.loads(SURVIVORS.read_text())["group"] for name in group["mutants"]
    }
    suites = SOURCE_SUITES if not all(mutant.is_hopper for mutant in mutants) else []
    if any(mutant.is_hopper for mutant in mutants):
        suites = [*suites, HOPPER_SUITE]
    PROBE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    counts: Counter[str] = Counter()
    with ThreadPoolExecutor(jobs) as pool:
        probes = sorted(
            (
                probe
                for suite in suites
                for probe in pool.map(functools.partial(run_probe, suite), list_cases(suite, case_pattern))
            ),
            key=lambda probe: probe.seconds,
        )
        candidates = [select_probes(mutant, probes) for mutant in mutants]
        for mutant, cases, killed in zip(
            mutants, candidates, pool.map(is_killed, mutants, candidates), strict=True
        ):
            is_explained = mutant.name in explained_names
            if killed:
                status = "killed, but listed" if is_explained else "killed"
            else:
                status = "explained" if is_explained else "UNEXPLAINED"
            counts[status] += 1
            if status != "killed":
                print(
                    f"{status} {mutant.number}, line {mutant.line}, {len(cases)} cases: {mutant.name}",
                    flush=True,
                )
    print(
        f"{len(mutants)} mutants:", ", ".join(f"{count} {status}" for status, count in counts.most_common())
    )
    return counts["UNEXPLAINED"] == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mutants", nargs="*", default=["*"], help="numbers, or globs of files under kernels/")
    parser.add_argument("--case", default="*", metavar="GLOB", help="only the smoke cases with these ids")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--write", metavar="DIRECTORY", help="only write the patched sources")
    parser.add_argument("--hopper", action="store_true", help="with --write: those of the CUDA plugin")
    options = parser.parse_args()
    mutants = [
        mutant
        for mutant in list_mutants()
        if any(
            pattern == str(mutant.number) or fnmatch.fnmatch(mutant.file, pattern)
            for pattern in options.mutants
        )
    ]
    if options.write:
        edits = [
            edit for mutant in mutants if mutant.is_hopper == options.hopper for edit in list_edits(mutant)
        ]
        return write_copy(edits, options.write)
    if any(mutant.is_hopper for mutant in mutants) and not (BUILD / "lib" / HOPPER_SUITE.plugin).exists():
        print("the mutants of Hopper's flash are left out, since the build has no CUDA compiler")
        mutants = [mutant for mutant in mutants if not mutant.is_hopper]
    if not mutants:
        parser.error("no mutant is selected")
    if not run_mutants(mutants, options.case, options.jobs):
        sys.exit(1)


if __name__ == "__main__":
    main()
