"""Substitutes for the queries, streams and events of `torch.cuda` and `torch.accelerator`.

Emulated launches are synchronous, so synchronisation only reports errors.
"""

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

import torch
from triton import knobs

from .devices import DeviceProperties
from .patching import patch_attributes
from .session import get_active_gpu


def _make_constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


_do_nothing = _make_constant(None)


class _DeviceGuard(nullcontext[None]):
    """A class, since annotations and subclasses name `torch.cuda.device`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()


class _Event:
    synchronize = wait = _do_nothing
    query = _make_constant(True)

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event.seconds - self.seconds)


class _Stream(_DeviceGuard):
    cuda_stream = 0
    device = torch.device("cuda", 0)
    synchronize = wait_event = wait_stream = _do_nothing
    query = _make_constant(True)

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


class _Graph:
    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("emulate_gpu does not support CUDA graphs; launch the kernels directly")


def _get_properties(device: object = None) -> DeviceProperties:
    return get_active_gpu().device


def _synchronize(device: object = None) -> None:
    get_active_gpu().raise_pending_error()


def _set_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def _patch_module(stack: ExitStack, module: object, **substitutes: Any) -> None:
    """Gives each name an object of its own, since `import torch._dynamo` rejects one under several names."""
    for name, substitute in substitutes.items():
        if substitute is _DeviceGuard:
            substitute = type(name, (substitute,), {})
        elif not isinstance(substitute, type):
            substitute = functools.partial(substitute)
        patch_attributes(stack, module, **{name: substitute})


def patch_torch_cuda(stack: ExitStack) -> None:
    common_functions = {
        "is_available": _make_constant(True),
        "device_count": _make_constant(1),
        "current_stream": _make_constant(_Stream()),
        "synchronize": _synchronize,
        **dict.fromkeys(("set_stream", "empty_cache", "reset_peak_memory_stats"), _do_nothing),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), _make_constant(0)),
    }
    _patch_module(
        stack,
        torch.cuda,
        **common_functions,
        init=_do_nothing,
        current_device=_make_constant(0),
        set_device=_do_nothing,
        device=_DeviceGuard,
        device_of=_DeviceGuard,
        get_device_properties=_get_properties,
        get_device_name=lambda device=None: _get_properties().name,
        get_device_capability=lambda device=None: (_get_properties().major, _get_properties().minor),
        is_bf16_supported=_make_constant(True),
        mem_get_info=lambda device=None: (_get_properties().total_memory,) * 2,
        Event=_Event,
        Stream=_Stream,
        stream=_DeviceGuard,
        default_stream=common_functions["current_stream"],
        CUDAGraph=_Graph,
        is_current_stream_capturing=_make_constant(False),
        manual_seed=_set_seed,
        manual_seed_all=_set_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    _patch_module(
        stack,
        torch.accelerator,
        **common_functions,
        current_accelerator=_make_constant(torch.device("cuda")),
        current_device_index=_make_constant(0),
        set_device_index=_do_nothing,
        device_index=_DeviceGuard,
    )


def patch_torch_version(stack: ExitStack, device: DeviceProperties) -> None:
    """Wrappers distinguish the vendors by these attributes."""
    if device.is_amd:
        patch_attributes(stack, torch.version, cuda=None, hip=torch.version.hip or "7.0.0")
    else:
        patch_attributes(
            stack, torch.version, cuda=torch.version.cuda or knobs.nvidia.ptxas.version, hip=None
        )
