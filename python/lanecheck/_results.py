"""The results of checks, parsed from the entries of the JSON report."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from . import _core

Verdict = Literal["exact", "bounded", "mismatch", "error", "skipped"]


class Mismatch(AssertionError):
    """A kernel did not pass. The message has the differences and their cause."""

    def __init__(self, result: "Result | Report") -> None:
        super().__init__(result)
        self.result = result


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    confidence: str
    text: str

    def __str__(self) -> str:
        return f"{self.kind} ({self.confidence}): {self.text}"


@dataclass(frozen=True, repr=False)
class Result:
    """True if the verdict is exact or bounded."""

    id: str
    verdict: Verdict
    recipe: str | None
    diagnosis: Diagnosis | None
    reason: str | None
    unchecked: tuple[str, ...]
    details: dict[str, Any]  # the whole entry of a JSON report

    @staticmethod
    def parse(text: str) -> "Result":
        entry = json.loads(text)
        diagnosis = entry.get("diagnosis")
        return Result(
            entry["id"],
            entry["verdict"],
            entry.get("recipe"),
            Diagnosis(diagnosis["kind"], diagnosis["confidence"], diagnosis["text"]) if diagnosis else None,
            entry.get("reason"),
            tuple(entry.get("unchecked", ())),
            entry,
        )

    def __bool__(self) -> bool:
        return _core.is_pass(self.verdict)

    def __repr__(self) -> str:
        return str(self.details["text"]).rstrip()

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if not self:
            raise Mismatch(self)


class Report:
    """True if no case failed and at most half were skipped. Raises ValueError if all were skipped."""

    def __init__(self, results: list[Result]) -> None:
        is_passed, counts, text = _core.summarize_reports([json.dumps(result.details) for result in results])
        self.results = results
        self.failures = [result for result in results if _core.is_failure(result.verdict)]
        self.summary: dict[Verdict, int] = counts
        self._passed: bool = is_passed
        self._text: str = text

    def __bool__(self) -> bool:
        return self._passed

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self.failures), self._text.rstrip()])

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if not self:
            raise Mismatch(self)
