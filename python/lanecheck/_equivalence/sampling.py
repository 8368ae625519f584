"""Deterministic samples of positions."""

from typing import Any


def sample_positions(length: int, count: int) -> list[int]:
    """The first, the last, and steps of the golden ratio, since equal steps could resonate with a pattern."""
    fractions = [0.0, 1.0, *(0.618034 * step % 1 for step in range(1, count - 1))]
    return list(dict.fromkeys(round(fraction * (length - 1)) for fraction in fractions)) if length else []


def sample_indices(mask: Any, count: int) -> list[int]:
    """Returns flat indices of true elements."""
    indices = mask.flatten().nonzero()[:, 0]
    return [int(indices[position]) for position in sample_positions(len(indices), count)]
