"""Makes CPU tensors pass for CUDA tensors.

A TorchFunctionMode would not reach other threads, backward passes or the bodies of custom operators, so the
functions that take a device are replaced instead.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
import torch.utils._device

from .. import _ptx
from .patching import patch_attributes
from .session import is_emulating
from .torch_cuda import patch_torch_cuda

Function: TypeAlias = Callable[..., Any]

_EMPTY_FACTORIES = ("empty", "empty_like", "empty_permuted", "empty_strided")
_OTHER_FACTORIES = (
    *("arange", "as_tensor", "asarray", "eye", "full", "linspace", "logspace", "normal", "ones", "rand"),
    *("randint", "randn", "randperm", "scalar_tensor", "tensor", "tril_indices", "triu_indices", "zeros"),
    *("full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
)
_ALIASING_FACTORIES = ("as_tensor", "asarray")
_EMPTY_METHODS = ("new_empty", "new_empty_strided")
_OTHER_METHODS = ("new_full", "new_ones", "new_tensor", "new_zeros")

# Larger allocations take memory only for the pages that are written, but cannot be resized.
_MAX_FILLED_BYTES = 256 << 20

# Attributes of a storage, which all of its views share.
_IS_ON_DEVICE = "_lanecheck_is_on_device"
_MAY_BE_UNINITIALISED = "_lanecheck_may_be_uninitialised"

_TENSOR_DEVICE = torch.device("cuda", 0)
_TensorBase = torch._C.TensorBase


def _is_cuda(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return bool(torch.device(device).type == "cuda")
    return isinstance(device, int)


def _has_host_storage(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided
    )


def _has_mark(value: Any, mark: str) -> bool:
    return _has_host_storage(value) and hasattr(value.untyped_storage(), mark)


def _set_mark(value: Any, mark: str) -> None:
    if _has_host_storage(value):
        setattr(value.untyped_storage(), mark, True)


def may_be_uninitialised(tensor: Any) -> bool:
    return _has_mark(tensor, _MAY_BE_UNINITIALISED)


def poison_storage(tensor: Any) -> None:
    """Fills a new tensor with the pattern by which the emulator recognises uninitialised memory."""
    storage = tensor.untyped_storage()
    if storage.nbytes() <= _MAX_FILLED_BYTES:
        _ptx.fill_uninitialised(storage.data_ptr(), storage.nbytes())
    else:
        storage = torch.from_numpy(_ptx.map_uninitialised(storage.nbytes())).untyped_storage()
        with torch.no_grad():
            tensor.set_(storage, 0, tensor.shape, tensor.stride())
    setattr(storage, _MAY_BE_UNINITIALISED, True)


def _wrap_factory(factory: Function, is_uninitialised: bool) -> Function:
    @functools.wraps(factory)
    def create_tensor(*args: Any, **kwargs: Any) -> Any:
        # `from torch import empty` keeps this function beyond the context.
        if not is_emulating():
            return factory(*args, **kwargs)
        device = kwargs.get("device")
        is_on_device = _is_cuda(device) or (device is None and args and _has_mark(args[0], _IS_ON_DEVICE))
        if _is_cuda(device):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        tensor = factory(*args, **kwargs)
        if _is_cuda(device) and factory.__name__ in _ALIASING_FACTORIES:
            return _convert_tensor(tensor, device)
        if is_uninitialised and _has_host_storage(tensor) and kwargs.get("out") is None:
            poison_storage(tensor)
        if is_on_device:
            _set_mark(tensor, _IS_ON_DEVICE)
        return tensor

    return create_tensor


def _convert_tensor(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to`. A transfer copies, so that a kernel's stores do not reach the host's reference copy."""
    device = args[0] if args else kwargs.get("device")
    if not isinstance(device, str | int | torch.device):
        return _TensorBase.to(tensor, *args, **kwargs)
    is_to_gpu = _is_cuda(device)
    is_transfer = not is_to_gpu or not (device is _TENSOR_DEVICE or _has_mark(tensor, _IS_ON_DEVICE))
    kwargs.pop("device", None)
    result = _TensorBase.to(tensor, "cpu" if is_to_gpu else device, *args[1:], **kwargs)
    if result is tensor and is_transfer:
        result = tensor.clone()
    if may_be_uninitialised(tensor):
        _set_mark(result, _MAY_BE_UNINITIALISED)
    if is_to_gpu:
        _set_mark(result, _IS_ON_DEVICE)
    return result


def _move_to_gpu(tensor: Any, device: object = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return _convert_tensor(tensor, "cuda" if device is None else device, **kwargs)


def _get_device(tensor: Any) -> Any:
    return _TENSOR_DEVICE if tensor.is_cpu else _TensorBase.device.__get__(tensor)


def _patch_generator(stack: ExitStack) -> None:
    original_class = torch.Generator

    class GeneratorType(type):
        def __call__(cls, device: object = "cpu") -> Any:
            return original_class("cpu" if is_emulating() and _is_cuda(device) else device)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original_class)

    patch_attributes(stack, torch, Generator=GeneratorType("Generator", (), {}))


def _patch_default_device(stack: ExitStack) -> None:
    """Covers `torch.set_default_device` and `with torch.device`."""
    # PyTorch caches this set, which must hold the original functions.
    torch.utils._device._device_constructors()
    context_class = torch.utils._device.DeviceContext
    initialise = context_class.__init__
    patch_attributes(
        stack,
        context_class,
        __init__=lambda self, device: initialise(self, "cpu" if _is_cuda(device) else device),
    )


def _disable_compilation(stack: ExitStack) -> None:
    """Inductor cannot generate GPU code from CPU tensors, so compiled functions run eagerly."""

    def skip_compilation(model: Any = None, **options: Any) -> Any:
        return skip_compilation if model is None else model

    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    else:
        patch_attributes(stack, torch, compile=skip_compilation)


def patch_torch(stack: ExitStack) -> None:
    _disable_compilation(stack)
    _patch_default_device(stack)
    _patch_generator(stack)
    for owner, names, is_uninitialised in (
        (torch, _EMPTY_FACTORIES, True),
        (torch, _OTHER_FACTORIES, False),
        (torch.Tensor, _EMPTY_METHODS, True),
        (torch.Tensor, _OTHER_METHODS, False),
    ):
        wrappers = {name: _wrap_factory(getattr(owner, name), is_uninitialised) for name in names}
        patch_attributes(stack, owner, **wrappers)
    patch_attributes(
        stack,
        torch.Tensor,
        device=property(_get_device),
        is_cuda=property(lambda tensor: _get_device(tensor).type == "cuda"),
        get_device=lambda tensor: 0,
        to=_convert_tensor,
        cuda=_move_to_gpu,
        cpu=lambda tensor, **kwargs: _convert_tensor(tensor, "cpu", **kwargs),
        pin_memory=lambda tensor: tensor.clone(),
        record_stream=lambda tensor, stream: None,
    )
    patch_torch_cuda(stack)
