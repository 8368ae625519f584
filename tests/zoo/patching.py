"""Makes one copy of the kernels in which many changes are each guarded by a run-time selector."""

import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "kernels"
SELECTOR = "LANECHECK_FAULT"


@dataclass(frozen=True, order=True)
class Edit:
    """Replaces `length` characters at `offset`. `text` has no line break, so findings name the real lines."""

    file: str
    offset: int
    rank: tuple[int, ...]  # orders the edits at one offset
    text: str
    length: int = 0


def wrap_span(file: str, start: int, end: int, prefix: str, suffix: str) -> list[Edit]:
    """Wrapped spans may nest."""
    return [Edit(file, start, (2, -end), prefix), Edit(file, end, (0, -start), suffix)]


def guard_code(number: int, file: str, start: int, end: int, code: str) -> list[Edit]:
    """With the selector at `number`, `code` replaces an expression, or runs first if start == end."""
    guard = f"::lanecheck::zoo::is_selected({number})"
    code = " ".join(code.split())
    if start == end:
        return [Edit(file, start, (1,), f"if ({guard}) {{ {code} }} ")]
    return wrap_span(file, start, end, f"({guard} ? ({code}) : (", "))")


def write_copy(edits: list[Edit], output_directory: str) -> None:
    """Files that stay the same keep their modification times, so that they are not compiled again."""
    by_file = defaultdict(list)
    for edit in sorted(edits, reverse=True):
        by_file[edit.file].append(edit)
    sources = {str(path.relative_to(KERNELS)): path for path in KERNELS.rglob("*") if path.is_file()}
    copy = Path(output_directory) / "kernels"
    if any(str(path.relative_to(copy)) not in sources for path in copy.rglob("*") if path.is_file()):
        shutil.rmtree(copy)
    for name, source in sources.items():
        text = source.read_text()
        for edit in by_file[name]:
            text = text[: edit.offset] + edit.text + text[edit.offset + edit.length :]
        if not (copy / name).exists() or (copy / name).read_text() != text:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_text(text)
