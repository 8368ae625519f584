"""Makes FlyDSL compile for the emulated target, and gives its launches their tensors' names."""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .hip_runtime import named_tensors, require_substitute_runtime
from .patching import patch_attributes, patch_environment
from .session import get_active_gpu


def _find_tensor(argument: Any) -> Any:
    """FlyDSL wraps a tensor, or takes it as it is. Returns None for any other argument."""
    tensor = getattr(argument, "torch_tensor", getattr(argument, "dltensor", argument))
    return tensor if isinstance(tensor, torch.Tensor) else None


def _wrap_dispatch(dispatch: Callable[[Sequence[Any]], Any], names: Sequence[str]) -> Callable[..., Any]:
    def run_launcher(arguments: Sequence[Any]) -> Any:
        __tracebackhide__ = True
        gpu = get_active_gpu()
        tensors = zip(names, map(_find_tensor, arguments), strict=False)
        token = named_tensors.set({name: tensor for name, tensor in tensors if tensor is not None})
        try:
            result = dispatch(arguments)
        finally:
            named_tensors.reset(token)
        gpu.raise_pending_error()
        return result

    return run_launcher


def patch_flydsl(stack: ExitStack, target: str) -> None:
    if importlib.util.find_spec("flydsl") is None:
        return
    # Line tables change no instruction.
    patch_environment(stack, FLYDSL_GPU_ARCH=target, FLYDSL_DEBUG_ENABLE_DEBUG_INFO="1")
    from flydsl.compiler import jit_executor, jit_function

    build_factory = jit_executor._build_dispatch_factory
    if build_factory.__module__ == __name__:  # An outer context has patched it.
        return
    is_placeholder = jit_function._is_compile_placeholder

    def build_dispatch_factory(slot_specs: Any, params: Sequence[tuple[str, Any]] = ()) -> Any:
        require_substitute_runtime()
        make_dispatch = build_factory(slot_specs, params)
        return lambda *state: _wrap_dispatch(make_dispatch(*state), [name for name, _default in params])

    def is_compile_placeholder(value: Any, **options: Any) -> bool:
        """DLPack reveals that a tensor is on the CPU, and `flyc.compile` would then skip its launch."""
        tensor = _find_tensor(value)
        return (tensor is None or tensor.is_meta) and bool(is_placeholder(value, **options))

    patch_attributes(stack, jit_executor, _build_dispatch_factory=build_dispatch_factory)
    patch_attributes(stack, jit_function, _is_compile_placeholder=is_compile_placeholder)
