"""Converts between the caller's arrays and the module's tensors. PyTorch is imported only on request."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from . import _core

Array: TypeAlias = Any  # NumPy, PyTorch, or anything else with __dlpack__

# By our name for a type, the name that NumPy and PyTorch share.
_FRAMEWORK_DTYPE_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    **{name: f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")},
    **{name: name for name in ("int8", "uint8", "int32", "int64")},
}
_CORE_DTYPE_NAMES = {
    framework_name: core_name for core_name, framework_name in _FRAMEWORK_DTYPE_NAMES.items()
}
# Masks, pairs of FP4 codes and E8M0 scales are passed as bytes.
_CORE_DTYPE_NAMES |= dict.fromkeys(("bool", "float4_e2m1fn_x2", "float8_e8m0fnu"), "uint8")
_DLPACK_CPU = (1, 0)


def _is_torch(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _get_core_dtype_name(framework_name: str) -> str:
    if framework_name not in _CORE_DTYPE_NAMES:
        raise ValueError(f"its type is {framework_name}; it must be one of {', '.join(_CORE_DTYPE_NAMES)}")
    return _CORE_DTYPE_NAMES[framework_name]


def find_dtype_name(tensor: Array) -> str:
    """Returns our name for a PyTorch tensor's type, or an empty string."""
    return _CORE_DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."), "")


def _copy_to_host(tensor: Array) -> Array:
    """Pinned memory is much faster to copy to, but PyTorch caches it, so large tensors avoid it."""
    max_pinned_bytes = 256 << 20
    torch = sys.modules["torch"]
    torch.cuda.synchronize(tensor.device)  # the kernel may have run on any stream
    is_pinned = tensor.nbytes <= max_pinned_bytes
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned).copy_(tensor)


def to_tensor(array: Array) -> _core.Tensor:
    """Shares a dense CPU array's memory. NumPy and older PyTorch export bf16 and FP8 only as integers."""
    if isinstance(array, int | float):  # a scale
        array = np.array([array], np.float32)
    if isinstance(array, np.ndarray | np.generic):
        name = _get_core_dtype_name(array.dtype.name)
        native = np.require(array, array.dtype.newbyteorder("="), "A")
        return _core.Tensor.wrap_array(native.view(f"i{array.itemsize}"), name)
    if _is_torch(array):
        torch = sys.modules["torch"]
        name = _get_core_dtype_name(str(array.dtype).removeprefix("torch."))
        integers = array.detach().view(getattr(torch, f"int{8 * array.element_size()}"))
        return _core.Tensor.wrap_array(_copy_to_host(integers) if array.is_cuda else integers.cpu(), name)
    if not hasattr(array, "__dlpack__"):
        raise ValueError(f"it is a {type(array).__name__}, not an array")
    if array.__dlpack_device__() != _DLPACK_CPU:
        array = array.__dlpack__(dl_device=_DLPACK_CPU, copy=True)
    return _core.Tensor.wrap_array(array, "")


def get_address(array: Array) -> int:
    """Of the first element, on whichever device. 0 for a number or an empty array."""
    if isinstance(array, int | float | np.generic) or 0 in getattr(array, "shape", ()):
        return 0
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return int(array.data_ptr()) if _is_torch(array) else _core.get_address(array)


class NumPyArrayFactory:
    """Makes arrays for the caller. A buffer is a flat array of bytes."""

    is_on_gpu = False

    def get_target(self) -> str:
        return _core.DEFAULT_TARGET

    def allocate_buffer(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def copy_from_host(self, values: Array) -> Array:
        return values

    def copy_to_host(self, values: Array) -> Array:
        return values

    def view_as_dtype(self, buffer: Array, dtype: str) -> Array:
        name = _FRAMEWORK_DTYPE_NAMES[dtype]
        return buffer.view(getattr(ml_dtypes, name, name))

    def view_with_strides(self, flat: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        byte_strides = [stride * flat.itemsize for stride in strides]
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8), strides=byte_strides)

    def convert_tensor(self, tensor: _core.Tensor) -> Array:
        return self.view_as_dtype(self.copy_from_host(tensor.bytes()), tensor.dtype).reshape(tensor.shape)


class TorchArrayFactory(NumPyArrayFactory):
    def __init__(self, device: object) -> None:
        import torch

        self.torch = torch
        self.device = torch.device(device)
        self.is_on_gpu = self.device.type == "cuda"

    def get_target(self) -> str:
        if not self.is_on_gpu:
            return super().get_target()
        gpu = self.torch.cuda.get_device_properties(self.device)
        return str(gpu.gcnArchName.split(":")[0]) if self.torch.version.hip else f"sm{gpu.major}{gpu.minor}"

    def allocate_buffer(self, size: int) -> Array:
        return self.torch.empty(size, dtype=self.torch.uint8, device=self.device)

    def copy_from_host(self, values: Array) -> Array:
        return self.torch.from_numpy(values).to(self.device)

    def copy_to_host(self, values: Array) -> Array:
        return values.cpu().numpy()

    def view_as_dtype(self, buffer: Array, dtype: str) -> Array:
        return buffer.view(getattr(self.torch, _FRAMEWORK_DTYPE_NAMES[dtype]))

    def view_with_strides(self, flat: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return flat.as_strided(shape, strides)


def make_array_factory(device: object) -> NumPyArrayFactory:
    """`device` is "numpy", or a device of PyTorch."""
    return NumPyArrayFactory() if device == "numpy" else TorchArrayFactory(device)


def infer_array_factory(arrays: Iterable[Array]) -> NumPyArrayFactory:
    devices = [array.device for array in arrays if _is_torch(array)]
    return make_array_factory(max(devices, key=lambda device: device.type != "cpu", default="numpy"))
