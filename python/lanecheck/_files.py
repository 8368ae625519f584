"""Saving and loading case files."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arrays import Array, make_array_factory
from ._calls import Arrays, check, make_contents
from ._results import Result
from ._torch_file import convert_torch_file, is_torch_file


def save(
    path: str | os.PathLike[str],
    op: str,
    inputs: Arrays,
    outputs: Arrays,
    *,
    recipe: str | None = None,
    target: str | None = None,
    omitted: Iterable[str] = (),
    **params: object,
) -> None:
    """Writes an HDF5 case file for `lanecheck check`. It refuses what `check` would.

    An existing file is replaced only if it is empty or an HDF5 case file.
    """
    params.update(recipe=recipe, target=target, omitted=omitted)
    _core.save(os.fspath(path), make_contents(op, inputs, outputs, params))


@dataclass
class CaseFile:
    op: str
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    params: dict[str, Any]
    recipe: str | None
    target: str | None
    omitted: tuple[str, ...] = ()

    def check(self) -> Result:
        return check(
            self.op,
            self.inputs,
            self.outputs,
            recipe=self.recipe,
            target=self.target,
            omitted=self.omitted,
            **self.params,
        )


def _read_contents(path: str, op: str) -> _core.Contents:
    if not is_torch_file(path):
        return _core.load(path, op)
    with tempfile.TemporaryFile() as converted:
        convert_torch_file(path, converted)
        return _core.load(f"/proc/self/fd/{converted.fileno()}", op)


def load(path: str | os.PathLike[str], *, op: str | None = None, device: object = "numpy") -> CaseFile:
    """Reads a case file in HDF5, safetensors, .npz or .pt. `device` is "numpy", or a device of PyTorch."""
    try:
        contents = _read_contents(os.fspath(path), op or "")
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    arrays = make_array_factory(device)
    # A large tensor maps the file. Its clone stays valid if the caller then overwrites or truncates the file.
    return CaseFile(
        contents.attributes["op"],
        {name: arrays.convert_tensor(tensor.clone()) for name, tensor in contents.inputs.items()},
        {name: arrays.convert_tensor(tensor.clone()) for name, tensor in contents.outputs.items()},
        contents.params,
        contents.attributes.get("recipe"),
        contents.attributes.get("target"),
        tuple(_core.parse_omitted(contents.attributes.get("omitted", ""))),
    )
