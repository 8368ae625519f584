"""Runs a compiled kernel on the emulator, whichever compiler and vendor it is for."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _ptx
from .results import Launch, Size3, make_finding
from .session import get_active_gpu
from .torch_patches import may_be_uninitialised

_MAX_CACHED_MODULES = 256


@dataclass(frozen=True)
class LaunchRequest:
    module: _ptx.Module
    code: str | bytes  # PTX, or an AMD code object.
    name: str
    grid: Size3
    block: Size3
    config: _ptx.LaunchConfig
    arguments: bytes
    tensors: Mapping[str, Any]


def get_cache_directory(name: str) -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanecheck" / name)


@functools.lru_cache(_MAX_CACHED_MODULES)
def load_code_object(code: bytes, target: str) -> _ptx.Module:
    return _ptx.Module(code, target, _ptx.ModuleOptions(cache_directory=get_cache_directory("disassembly")))


@contextmanager
def record_refusal() -> Iterator[None]:
    """`lanecheck run` reports code that cannot be emulated, even if the program catches the error."""
    try:
        yield
    except (ValueError, OSError) as error:
        get_active_gpu().refusals.append(str(error))
        raise


def run_launch(request: LaunchRequest) -> Launch:
    """Also appends the result to the active GPU's launches."""
    gpu = get_active_gpu()
    tensors = [
        _ptx.Tensor(
            name,
            tensor.data_ptr(),
            tensor.element_size(),
            tensor.shape,
            tensor.stride(),
            may_be_uninitialised(tensor),
        )
        for name, tensor in request.tensors.items()
    ]
    with record_refusal():
        request.module.load_kernel(request.name)
    result = request.module.launch(request.name, request.config, request.arguments, tensors, gpu.settings)
    sys.stdout.write(result.printed_text.decode(errors="replace"))
    info = result.kernel_info
    launch = Launch(
        name=request.name,
        grid=request.grid,
        block=request.block,
        evidence=info.evidence,
        fusion=info.fusion,
        is_exact=info.is_exact and not result.findings,
        unmeasured_opcodes=tuple(info.unmeasured_opcodes),
        depends_on_schedule=info.depends_on_schedule,
        findings=tuple(map(make_finding, result.findings)),
        unchecked_rules=tuple(result.unchecked_rules),
        lane_instruction_count=result.lane_instruction_count,
        ptx=request.code if isinstance(request.code, str) else "",
        code_object=request.code if isinstance(request.code, bytes) else b"",
    )
    gpu.launches.append(launch)
    return launch
