"""Verifies a callable on the cases of a matrix."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _core
from ._arrays import make_array_factory
from ._calls import validate_diagnosis_time
from ._launcher import ArrayDevice, Kernel
from ._results import Report, Result

_INSTALLATION_ROOT = str(Path(__file__).parent)


@dataclass(frozen=True)
class Case:
    id: str
    config: dict[str, Any] = field(repr=False, compare=False)
    target: str
    device: object
    needs_digest: bool = field(default=False, repr=False, compare=False)
    # The number of cases that `testing.parametrize` selected with this one, or 0.
    selection_size: int = field(default=0, repr=False, compare=False)

    def verify(
        self,
        fn: Kernel,
        *,
        recipe: str | None = None,
        graphs: bool = False,
        repeat: int = 1,
        diagnosis_time: float = _core.DEFAULT_DIAGNOSIS_TIME,
    ) -> Result:
        """Runs `fn(inputs, outputs, params)` on this case. See `lanecheck.verify`."""
        if repeat < 1:
            raise ValueError(f"repeat is {repeat}; it must be at least 1")
        validate_diagnosis_time(diagnosis_time)
        device = ArrayDevice(fn, make_array_factory(self.device), graphs)
        case = _INSTALLATION_ROOT, self.target, self.id, self.needs_digest
        return Result.parse(
            _core.verify_callable(
                *case, device, device.get_free_gpu_bytes(), recipe or "", repeat, diagnosis_time
            )
        )


def cases(
    op: str,
    *,
    device: object = "numpy",
    matrix: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    case: str | None = None,
    exclude: str | Iterable[str] = (),
    target: str | None = None,
    **config: object,
) -> list[Case]:
    """An operator's cases in a matrix, those that match the glob `case`; or the one case that `config` gives.

    With `matrix`, `config` overrides the settings of each case.
    Cases that match a glob of `exclude` are left out.
    `model` is a Hugging Face config.json. `device` is "numpy", or a device of PyTorch.
    """
    target = target or make_array_factory(device).get_target()
    selection = _core.CaseSelection()
    if config:
        selection.arguments = [op, *(f"{key}={value}" for key, value in config.items())]
    else:
        selection.op = op
    selection.matrix = os.fspath(matrix or "")
    selection.model = os.fspath(model or "")
    selection.globs = [case] if case else []
    selection.excluded_globs = [exclude] if isinstance(exclude, str) else list(exclude)
    selected = _core.select_cases(_INSTALLATION_ROOT, selection, target)
    return [
        Case(case_id, settings, target, device, needs_digest) for case_id, settings, needs_digest in selected
    ]


def verify(
    op: str,
    fn: Kernel,
    *,
    recipe: str | None = None,
    graphs: bool = False,
    repeat: int = 1,
    diagnosis_time: float = _core.DEFAULT_DIAGNOSIS_TIME,
    **selection: Any,
) -> Report:
    """Runs `fn(inputs, outputs, params)` on each of `cases(op, **selection)`.

    `fn` writes into `outputs`, which hold poison and lie between guard bands, or raises `Unsupported`.
    With `graphs`, cases with launch=graph are captured and replayed; without, `fn` is called twice.
    The diagnosis of each failure stops after `diagnosis_time` seconds.
    """
    selected = cases(op, **selection)
    return Report(
        [
            case.verify(fn, recipe=recipe, graphs=graphs, repeat=repeat, diagnosis_time=diagnosis_time)
            for case in selected
        ]
    )
