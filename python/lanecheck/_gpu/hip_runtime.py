"""Receives the launches that libraries in this process make through the substitute HIP runtime.

harness/interpose/hip/python_host.cpp is the other side.
"""

import ctypes
import functools
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .. import _ptx
from .launch_tensors import LaunchTensors, count_spanned_bytes
from .launching import LaunchRequest, load_code_object, record_refusal, run_launch
from .results import KernelError
from .session import get_active_gpu, is_emulating

# The tensors that the caller has passed to a launcher, by name. Findings name any other as `*param0`.
named_tensors: ContextVar[Mapping[str, Any]] = ContextVar("named_tensors")

_LIBRARY_NAMES = ("libamdhip64.so.6", "libamdhip64.so.7")
_POINTER_BYTES = 8

_LaunchHandler = ctypes.CFUNCTYPE(
    None,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint64),
    ctypes.c_void_p,
    ctypes.c_size_t,
)
_RefusalHandler = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class _Handlers(ctypes.Structure):
    _fields_ = (("launch_kernel", _LaunchHandler), ("report_refusal", _RefusalHandler))


def _find_tensors(kernel: str, parameters: list[_ptx.Parameter], arguments: bytes) -> dict[str, Any]:
    """Returns the tensors that the arguments point into."""
    candidates = {name: tensor for name, tensor in named_tensors.get({}).items() if tensor.numel() > 0}
    reached = LaunchTensors(kernel, is_emulated=True)
    for index, parameter in enumerate(parameters):
        for offset in range(0, parameter.byte_count - _POINTER_BYTES + 1, _POINTER_BYTES):
            word = arguments[parameter.offset + offset :][:_POINTER_BYTES]
            address = int.from_bytes(word, "little")
            names = [
                name
                for name, tensor in candidates.items()
                if 0 <= address - tensor.data_ptr() < count_spanned_bytes(tensor)
            ]
            # Views of one storage may interleave, and then the one that starts at the address is meant.
            for name in [name for name in names if candidates[name].data_ptr() == address] or names:
                reached.add_tensor(name, candidates[name])
            if not names:
                is_struct = parameter.byte_count > _POINTER_BYTES
                reached.add_integer(f"param{index}_offset{offset}" if is_struct else f"param{index}", word)
    reached.add_indirect_tensors()
    return reached.tensors


def _run_kernel(code: bytes, kernel: str, sizes: list[int], arguments: bytes) -> None:
    with record_refusal():
        module = load_code_object(code, get_active_gpu().device.target)
    grid, block = (sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5])
    config = _ptx.LaunchConfig(grid, block, (1, 1, 1), sizes[6])
    tensors = _find_tensors(kernel, module.list_parameters(kernel), arguments)
    launch = run_launch(LaunchRequest(module, code, kernel, grid, block, config, arguments, tensors))
    if launch.findings:
        raise KernelError(launch)


def _handle_launch(
    code: int, code_bytes: int, kernel: bytes, sizes: Any, arguments: int, argument_bytes: int
) -> None:
    gpu = get_active_gpu()
    if gpu.pending_error is None:
        try:
            _run_kernel(
                ctypes.string_at(code, code_bytes),
                kernel.decode(),
                sizes[:7],
                ctypes.string_at(arguments, argument_bytes),
            )
        except BaseException as error:
            gpu.pending_error = error


def _handle_refusal(message: bytes) -> None:
    """Outside a context, the caller has only the error code and hipGetErrorString."""
    if is_emulating():
        gpu = get_active_gpu()
        gpu.refusals.append(message.decode(errors="replace"))
        gpu.pending_error = gpu.pending_error or ValueError(gpu.refusals[-1])


_HANDLERS = _Handlers(_LaunchHandler(_handle_launch), _RefusalHandler(_handle_refusal))
_targets: list[bytes | None] = [None]


@functools.cache
def _load_substitute() -> ctypes.CDLL:
    """Libraries that are loaded later find it by name, unless ROCm's own was loaded first."""
    directory = Path(__file__).parent.parent / "lib" / "interpose" / "hip"
    return [ctypes.CDLL(str(directory / name)) for name in _LIBRARY_NAMES][-1]


def require_substitute_runtime() -> None:
    if not hasattr(ctypes.CDLL(_LIBRARY_NAMES[-1]), "lanecheck_set_python_host"):
        raise RuntimeError(
            "this process has loaded ROCm's libamdhip64, so its launches cannot be emulated; "
            "use a build of PyTorch without ROCm"
        )


def attach_hip_runtime(stack: ExitStack, target: str) -> None:
    def select_innermost_target() -> None:
        _load_substitute().lanecheck_set_python_host(_targets[-1], ctypes.byref(_HANDLERS))

    stack.callback(select_innermost_target)
    _targets.append(target.encode())
    stack.callback(_targets.pop)
    select_innermost_target()
