"""Lets the reference break the ties of top-k, sort and argmax as the kernel did."""

from dataclasses import dataclass
from typing import Any

import torch

from .noise import Noise

_aten = torch.ops.aten
_SELECTION_OPERATORS = (
    *(_aten.argmax.default, _aten.argmin.default, _aten.max.dim, _aten.min.dim),
    *(_aten.sort.default, _aten.sort.stable, _aten.topk.default),
)


def is_selection(operator: Any, args: Any) -> bool:
    return operator in _SELECTION_OPERATORS and args[0].is_floating_point() and args[0].numel() > 1


@dataclass(frozen=True)
class _Selection:
    scores: Any  # One row for each independent selection.
    indices: Any
    is_ordered: bool


class SelectionLog:
    """The selections along a last dimension in the latest run of the reference, in order."""

    def __init__(self) -> None:
        self._selections: list[_Selection] = []
        # By position in `_selections`: the rows to replace, and their indices.
        self._choices: dict[int, tuple[Any, Any]] = {}

    def start_run(self) -> None:
        self._selections = []

    def run_selection(self, operator: Any, args: Any, kwargs: dict[str, Any], noise: Noise | None) -> Any:
        parameters = operator._schema.arguments
        options = {each.name: each.default_value for each in parameters} | kwargs
        options |= {each.name: value for each, value in zip(parameters, args, strict=False)}
        scores, dimension = args[0], options["dim"]
        result = operator(noise.break_ties(scores) if noise else scores, *args[1:], **kwargs)
        indices = result[1] if isinstance(result, tuple) else result
        if indices.numel() > 0 and (dimension in (-1, scores.dim() - 1) or scores.dim() == 1):
            score_rows = scores.reshape(-1, scores.shape[-1]).clone()
            rows = indices.reshape(len(score_rows), -1).clone()
            choice = self._choices.get(len(self._selections))
            if choice is not None and choice[1].shape == rows.shape:
                rows = torch.where(choice[0], choice[1], rows)
                indices.copy_(rows.view(indices.shape))
            self._selections.append(_Selection(score_rows, rows, options.get("sorted", True)))
        if isinstance(result, tuple):
            kept_indices = indices if indices.dim() == scores.dim() else indices.unsqueeze(dimension)
            result[0].copy_(scores.gather(dimension, kept_indices).view(indices.shape))
        return result

    def adopt_ties(self, expected: Any, actual: Any, relative_limit: float) -> bool:
        """If `expected` is a selection's indices, later runs take each valid row of `actual` in its place.

        A row is valid if its indices are distinct and select the same scores. Returns whether any was taken.
        """
        for position, selection in enumerate(self._selections):
            scores, indices = selection.scores, selection.indices
            if expected.numel() % len(scores):
                continue
            expected_rows, actual_rows = expected.reshape(len(scores), -1), actual.reshape(len(scores), -1)
            count = expected_rows.shape[1]
            if not torch.equal(indices[:, :count], expected_rows):
                continue
            chosen = actual_rows.clamp(0, scores.shape[1] - 1)
            expected_scores, actual_scores = scores.gather(1, expected_rows), scores.gather(1, chosen)
            if not selection.is_ordered:
                expected_scores, actual_scores = expected_scores.sort().values, actual_scores.sort().values
            is_tied = torch.isclose(actual_scores, expected_scores, rtol=relative_limit, atol=0)
            is_valid = (is_tied & (chosen == actual_rows)).all(1) & has_distinct_values(chosen)
            is_valid &= (actual_rows != expected_rows).any(1)
            if not is_valid.any():
                continue
            # The indices of a sort that follow the kernel's keep their order.
            ranks = torch.full(scores.shape, scores.shape[1])
            ranks.scatter_(1, indices, torch.arange(indices.shape[1]).expand_as(indices))
            ranks.scatter_(1, chosen, torch.arange(-count, 0).expand_as(chosen))
            self._choices[position] = (is_valid[:, None], ranks.argsort(stable=True)[:, : indices.shape[1]])
            return True
        return False


def has_distinct_values(rows: Any) -> Any:
    return (rows.sort().values.diff() != 0).all(-1)
