"""The public context managers. They import PyTorch and Triton on entry."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .. import _ptx
from .devices import DEVICES, DeviceProperties
from .results import Launch

# Receives a kernel's name and its `triton.Config`s, and returns one of them.
ConfigSelector: TypeAlias = Callable[[str, list[Any]], Any]
AutotunePolicy: TypeAlias = Literal["first", "all"] | int | ConfigSelector


@dataclass(eq=False)
class EmulatedGpu:
    """The state of one `emulate_gpu` context."""

    device: DeviceProperties
    settings: _ptx.RunSettings = field(repr=False)
    autotune: AutotunePolicy = field(repr=False)
    launches: list[Launch] = field(default_factory=list)
    # Why each kernel that could not be emulated was refused.
    refusals: list[str] = field(default_factory=list, repr=False)
    # The first error of a launch through the HIP runtime, whose C callers cannot propagate an exception.
    pending_error: BaseException | None = field(default=None, repr=False)

    def raise_pending_error(self) -> None:
        __tracebackhide__ = True
        error, self.pending_error = self.pending_error, None
        if error is not None:
            raise error


_active_gpus: list[EmulatedGpu] = []


def is_emulating() -> bool:
    return bool(_active_gpus)


def get_active_gpu() -> EmulatedGpu:
    """Returns that of the innermost context."""
    if not _active_gpus:
        raise RuntimeError("the emulate_gpu context has exited")
    return _active_gpus[-1]


def require_triton() -> None:
    for name in ("torch", "triton"):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"{name} is not installed; run pip install 'lanecheck[triton]'", name=name
            )


@contextmanager
def emulate_gpu(
    target: str = "sm90",
    *,
    autotune: AutotunePolicy = "first",
    check: bool = True,
    threads: int | None = None,
    timeout: float = 600,
    seed: int = 0,
) -> Iterator[EmulatedGpu]:
    """Runs this process's Triton and FlyDSL kernels on the CPU, with the bits of the `target` GPU.

    CPU tensors take the place of CUDA tensors. A launch that breaks a rule raises `KernelError`.

    `autotune` selects an autotuned kernel's configuration: "first" that fits the GPU, "all", an index, or a
    function of the kernel's name and its configurations. If `check` is false, only bounds are checked.
    `timeout` is in seconds for each launch. `seed` determines the order of blocks and warps.
    """
    target = _ptx.normalize_target_name(target)
    if target not in DEVICES:
        raise ValueError(f"target is {target!r}; it must be one of {', '.join(DEVICES)}")
    if not (autotune in ("first", "all") or isinstance(autotune, int) or callable(autotune)):
        raise ValueError(f"autotune is {autotune!r}; it must be 'first', 'all', an index or a function")
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}; it must be at least 1")
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}; it must be positive")
    if not 0 <= seed < 1 << 64:
        raise ValueError(f"seed is {seed}; it must be an unsigned 64-bit integer")
    require_triton()
    from .flydsl_patches import patch_flydsl
    from .hip_runtime import attach_hip_runtime
    from .torch_cuda import patch_torch_version
    from .torch_patches import patch_torch
    from .triton_driver import patch_triton

    settings = _ptx.RunSettings(bool(check), timeout, threads or len(os.sched_getaffinity(0)), seed)
    gpu = EmulatedGpu(DEVICES[target], settings, autotune)
    with ExitStack() as stack:
        if gpu.device.is_amd:
            attach_hip_runtime(stack, target)
            patch_flydsl(stack, target)
        patch_torch_version(stack, gpu.device)
        # These patches consult the innermost context, so a nested one needs none.
        if not is_emulating():
            patch_triton(stack)
            patch_torch(stack)
        _active_gpus.append(gpu)
        stack.callback(_active_gpus.remove, gpu)
        yield gpu
        gpu.raise_pending_error()


@contextmanager
def capture_launches(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records the Triton launches that this process makes on a GPU, for `lanecheck check` to replay.

    The file is written on exit, even after an exception. If nothing was launched, ValueError is raised.
    """
    if is_emulating():
        raise RuntimeError("capture_launches records a real GPU, so it cannot be used inside emulate_gpu")
    absolute_path = os.path.abspath(path)
    if not os.path.isdir(os.path.dirname(absolute_path)):
        raise FileNotFoundError(f"the directory of {absolute_path} does not exist")
    require_triton()
    from .capture import start_recording

    with ExitStack() as stack:
        recorder = start_recording(stack)
        try:
            yield
        finally:
            if recorder.launch_count > 0:
                recorder.writer.write_file(os.fsencode(absolute_path))
    if recorder.launch_count == 0:
        raise ValueError(f"no Triton kernel was launched, so {path} was not written")
