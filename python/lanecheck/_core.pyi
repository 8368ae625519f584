from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _ptx

VERSION: str
DEFAULT_DIAGNOSIS_TIME: float
DEFAULT_TARGET: str

class Tensor:
    @staticmethod
    def wrap_array(array: object, dtype: str, /) -> Tensor: ...
    def clone(self) -> Tensor: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    def bytes(self) -> NDArray[np.uint8]: ...

class Contents:
    def __init__(
        self,
        attributes: Mapping[str, str],
        params: Mapping[str, int | float | str],
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        /,
    ) -> None: ...
    @property
    def attributes(self) -> dict[str, str]: ...
    @property
    def params(self) -> dict[str, int | float | str]: ...
    @property
    def inputs(self) -> dict[str, Tensor]: ...
    @property
    def outputs(self) -> dict[str, Tensor]: ...

class CaseSelection:
    arguments: list[str]
    matrix: str
    model: str
    op: str
    globs: list[str]
    excluded_globs: list[str]
    def __init__(self) -> None: ...

def get_address(array: object, /) -> int: ...
def parse_omitted(names: str, /) -> list[str]: ...
def check(
    contents: Contents,
    inputs_after: Mapping[str, Tensor],
    aliases: Mapping[str, str],
    returned_as_none: set[str],
    diagnosis_seconds: float,
    /,
) -> str: ...
def reference(contents: Contents, /) -> dict[str, Tensor]: ...
def save(path: str, contents: Contents, /) -> None: ...
def load(path: str, op: str, /) -> Contents: ...
def select_cases(
    installation_root: str, selection: CaseSelection, target: str, /
) -> list[tuple[str, dict[str, int | float | str], bool]]: ...
def verify_callable(
    installation_root: str,
    target: str,
    case_id: str,
    needs_digest: bool,
    array_device: object,
    gpu_bytes: int,
    recipe: str,
    repeat_count: int,
    diagnosis_seconds: float,
    /,
) -> str: ...
def is_mostly_skipped(skipped_count: int, case_count: int, /) -> bool: ...
def is_pass(verdict: str, /) -> bool: ...
def is_failure(verdict: str, /) -> bool: ...
def summarize_reports(serialized_reports: list[str], /) -> tuple[bool, dict[Any, int], str]: ...

class CapturedLaunch:
    gpu_error: str
    def __init__(
        self, code: str, kernel: str, allows_fusion: bool, config: _ptx.LaunchConfig, arguments: bytes, /
    ) -> None: ...
    def add_tensor(
        self,
        name: str,
        address: int,
        dtype: str,
        element_bytes: int,
        shape: Sequence[int],
        strides: Sequence[int],
        /,
    ) -> None: ...
    def set_memory_before(self, address: int, data: bytes, /) -> None: ...
    def set_memory_after(self, address: int, data: bytes, /) -> None: ...

class CaptureWriter:
    def __init__(self, target: str, /) -> None: ...
    # Moves the contents out of `launch`.
    def add_launch(self, launch: CapturedLaunch, options: _ptx.ModuleOptions, /) -> None: ...
    def write_file(self, path: bytes, /) -> None: ...
