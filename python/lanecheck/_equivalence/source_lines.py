"""Positions in the user's source."""

import inspect
import linecache
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from .. import _ptx

_LIBRARY_DIRECTORIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, np.__file__, os.path.dirname(__file__))
)


class SourcePosition(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"

    def get_source(self) -> str:
        return linecache.getline(self.path, self.line).strip()

    def format_source(self) -> str:
        return f"    {self}: {self.get_source()}".removesuffix(": ")


def make_position(source: _ptx.SourceLine) -> SourcePosition:
    return SourcePosition(source.path, source.line)


def make_positions(sources: Iterable[_ptx.SourceLine]) -> list[SourcePosition]:
    """Omits code without a source file, and signatures, which only load parameters."""
    positions = map(make_position, sources)
    return [each for each in positions if each.get_source() and not each.get_source().startswith("def ")]


def list_unique(positions: Iterable[SourcePosition]) -> list[SourcePosition]:
    return list(dict.fromkeys(positions))


def find_caller() -> SourcePosition:
    """Returns the innermost frame outside PyTorch, NumPy and lanecheck."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES):
        frame = frame.f_back
    return SourcePosition(frame.f_code.co_filename, frame.f_lineno) if frame else SourcePosition("", 0)
