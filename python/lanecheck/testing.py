"""One pytest test for each case of a matrix."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

import pytest

from . import _core
from ._launcher import Kernel
from ._results import Result
from ._verify import Case, cases

# The ids of the cases skipped so far, by the name of the test without the id of its case.
_skipped_ids: defaultdict[str, set[str]] = defaultdict(set)


def parametrize(op: str, **selection: Any) -> pytest.MarkDecorator:
    """Gives a test the argument `case`, for each of `lanecheck.cases(op, **selection)`."""
    selected = cases(op, **selection)
    sized = [replace(case, selection_size=len(selected)) for case in selected]
    return pytest.mark.parametrize("case", sized, ids=lambda case: case.id)


def _skip_case(case: Case, reason: str) -> None:
    """Fails in place of the skip that brings a test's skipped cases to more than half, and of later ones."""
    __tracebackhide__ = True
    skipped_ids = _skipped_ids[os.environ.get("PYTEST_CURRENT_TEST", "").replace(case.id, "")]
    skipped_ids.add(case.id)
    if case.selection_size and _core.is_mostly_skipped(len(skipped_ids), case.selection_size):
        pytest.fail(
            f"{len(skipped_ids)} of {case.selection_size} cases were skipped (this one: {reason}); "
            "select the supported cases with case=, exclude= or matrix="
        )
    pytest.skip(reason)


def assert_passes(case: Case, fn: Kernel, **options: Any) -> Result:
    """Fails the test with the diagnosis, or skips it if `fn` raises `Unsupported`. See `Case.verify`.

    Once more than half of the cases of `parametrize` are skipped, a skip becomes a failure.
    """
    __tracebackhide__ = True
    result = case.verify(fn, **options)
    if result.verdict == "skipped":
        _skip_case(case, result.reason or "")
    result.assert_passed()
    return result
