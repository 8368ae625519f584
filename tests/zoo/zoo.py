"""The fault zoo: kernels that are wrong in known ways. See docs/diagnosis.md."""

import argparse
import fnmatch
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import tomllib
from patching import KERNELS, Edit, guard_code, write_copy
from runner import BUILD, collect_failures, make_environment

ZOO_DIRECTORY = Path(__file__).resolve().parent
PLUGIN = "liblanecheck_zoo.so"
MAX_FAILURE_COUNT = 8
MIN_NAMED_FRACTION = 0.9


@dataclass
class Fault:
    number: int
    op: str
    name: str
    kind: str
    edits: list
    target: str = "sm90"
    quick: str = ""  # a case that shows it, for CI
    also: list = field(default_factory=list)  # kinds that describe some of its failures as truly


def load_faults():
    faults = []
    for path in sorted((ZOO_DIRECTORY / "faults").glob("*.toml")):
        for name, entry in tomllib.loads(path.read_text()).items():
            faults.append(Fault(len(faults) + 1, path.stem, name, **entry))
    return faults


def list_edits(fault, file, anchor, code):
    """In an anchor, @{...}@ marks the expression to replace, or @@ the place for a statement."""
    parts = re.split(r"@\{|\}@", anchor.replace("@@", "@{}@"))
    groups = "".join("(" + r"\s+".join(map(re.escape, re.split(r"\s+", part))) + ")" for part in parts)
    matches = list(re.finditer(groups, (KERNELS / file).read_text()))
    if len(matches) != 1:
        raise SystemExit(
            f"tests/zoo/faults/{fault.op}.toml: {fault.name} no longer applies: "
            f"kernels/{file} has {len(matches)} places like {anchor!r}"
        )
    return guard_code(fault.number, file, *matches[0].span(2), code)


def disable_matrix_unit() -> Edit:
    """No fault is in the matrix-unit kernels, which would double the time to compile."""
    file, definition = "device/emu/matrix.h", "#define LANECHECK_HAS_MMA "
    return Edit(file, (KERNELS / file).read_text().index(definition + "1") + len(definition), (), "0", 1)


def is_caught_upstream(fault):
    command = [
        BUILD / "bin/upstream_tests",
        BUILD,
        BUILD / "lib" / PLUGIN,
        fault.target,
        ZOO_DIRECTORY / "upstream.toml",
    ]
    process = subprocess.run(
        [*command, fault.op], env=make_environment(fault.number), stdout=subprocess.DEVNULL
    )
    if process.returncode not in (0, 1):
        raise SystemExit(f"upstream_tests ended with status {process.returncode} on {fault.name}")
    return process.returncode == 1


@dataclass
class Outcome:
    fault: Fault
    failures: list
    upstream: bool

    @property
    def is_named(self):
        return 2 * sum(failure.kind == self.fault.kind for failure in self.failures) > len(self.failures)

    def list_misdiagnoses(self):
        accepted_kinds = [self.fault.kind, *self.fault.also]
        return [f for f in self.failures if f.confidence == "confirmed" and f.kind not in accepted_kinds]

    def __str__(self):
        causes = Counter(f"{f.confidence} {f.kind}".removeprefix("none ") for f in self.failures)
        answers = "".join(f"{'yes' if x else 'no':9}" for x in (self.failures, self.is_named, self.upstream))
        text = f"{self.fault.name:34}{answers}" + ", ".join(
            f"{n} {cause}" for cause, n in causes.most_common()
        )
        return text + "".join(
            f"\n  wrongly confirmed as {f.kind}: {f.case}" for f in self.list_misdiagnoses()
        )


def run_fault(fault):
    selection = ["--op", fault.op, "--target", fault.target]
    return Outcome(
        fault,
        collect_failures(PLUGIN, fault.number, *selection, max_count=MAX_FAILURE_COUNT),
        is_caught_upstream(fault),
    )


def run_faults(faults, jobs):
    for op, target in sorted({(fault.op, fault.target) for fault in faults}):
        unpatched = run_fault(Fault(0, op, "no fault", "", [], target))
        if unpatched.failures or unpatched.upstream:
            raise SystemExit(f"{op} fails on {target} with no fault selected")
    print(
        f"{'fault':34}{'smoke':9}{'named':9}{'upstream':9}"
        f"causes given for the first {MAX_FAILURE_COUNT} failures"
    )
    outcomes = []
    with ThreadPoolExecutor(jobs) as pool:
        for outcome in pool.map(run_fault, faults):
            print(outcome, flush=True)
            outcomes.append(outcome)
    caught = sum(bool(outcome.failures) for outcome in outcomes)
    named = sum(outcome.is_named for outcome in outcomes)
    misnamed = sum(bool(outcome.list_misdiagnoses()) for outcome in outcomes)
    print(
        f"{len(faults)} faults of {len({fault.kind for fault in faults})} kinds: smoke catches {caught}, "
        f"{named} are named, {misnamed} are confirmed with a wrong cause; "
        f"upstream's tests catch {sum(outcome.upstream for outcome in outcomes)}"
    )
    return caught == len(faults) and named >= MIN_NAMED_FRACTION * len(faults) and misnamed == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="globs of the faults to run")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--write", metavar="DIRECTORY", help="only write the patched sources")
    parser.add_argument("--number", action="store_true", help="only print the value of LANECHECK_FAULT")
    options = parser.parse_args()
    faults = [f for f in load_faults() if any(fnmatch.fnmatch(f.name, glob) for glob in options.names)]
    if not faults:
        parser.error("no fault has such a name")
    if options.write:
        edits = [edit for fault in faults for entry in fault.edits for edit in list_edits(fault, *entry)]
        write_copy([*edits, disable_matrix_unit()], options.write)
    elif options.number:
        print(*(fault.number for fault in faults))
    elif not run_faults(faults, options.jobs):
        sys.exit(1)


if __name__ == "__main__":
    main()
