"""What an emulated launch reports."""

import linecache
from dataclasses import dataclass, field

from .. import _ptx

Size3 = tuple[int, int, int]


@dataclass(frozen=True)
class Finding:
    """The first violation of one rule at one source position."""

    kind: str
    text: str
    path: str
    line: int
    block: tuple[int, ...]
    thread: int | None  # In the block. None if the launch itself is invalid.
    lane: int | None
    argument: str | None  # The tensor that the finding concerns, if any.
    index: tuple[int, ...] | None
    count: int

    def __str__(self) -> str:
        repeats = f" ({self.count:,} times)" if self.count > 1 else ""
        source_line = linecache.getline(self.path, self.line).strip()
        return f"{self.kind}: {self.text}{repeats}" + (f"\n    {source_line}" if source_line else "")


def make_finding(finding: _ptx.Finding) -> Finding:
    element = finding.element
    has_thread = finding.thread >= 0
    return Finding(
        kind=finding.kind,
        text=finding.text,
        path=finding.path,
        line=finding.line,
        block=tuple(finding.block),
        thread=finding.thread if has_thread else None,
        lane=finding.lane if has_thread else None,
        argument=element.tensor if element else None,
        index=tuple(element.index) if element else None,
        count=finding.count,
    )


@dataclass(frozen=True)
class Launch:
    """One launch on the emulator. docs/triton.md describes the fields."""

    name: str
    grid: Size3
    block: Size3
    evidence: str
    fusion: str
    is_exact: bool
    unmeasured_opcodes: tuple[str, ...] = field(repr=False)
    depends_on_schedule: bool = field(repr=False)
    findings: tuple[Finding, ...] = field(repr=False)
    unchecked_rules: tuple[str, ...] = field(repr=False)
    lane_instruction_count: int = field(repr=False)
    ptx: str = field(repr=False)
    code_object: bytes = field(repr=False)


class KernelError(Exception):
    """A launch broke a rule. It is no RuntimeError, which wrappers catch to select a fallback."""

    __module__ = "lanecheck"  # For tracebacks.

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.launch = launch
        self.findings = launch.findings

    def __str__(self) -> str:
        return "\n".join([f"kernel {self.launch.name}, grid {self.launch.grid}", *map(str, self.findings)])
