"""Converts the arguments of a Triton launch to the parameters and tensors of its entry."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from triton.backends.nvidia import driver as nvidia_driver

from .. import _ptx
from .launch_tensors import LaunchTensors


@dataclass(frozen=True)
class TensorMapFields:
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first."""

    address: int
    data_type: int
    shape: Sequence[int]
    stride_bytes: Sequence[int]  # Without the innermost dimension.
    box_shape: Sequence[int]
    swizzle: int
    fills_with_nan: bool


def _encode_scalar(type_name: str, value: Any) -> bytes:
    if type_name == "bf16":
        return _encode_scalar("fp32", value)[2:]  # Triton's launcher truncates.
    if type_name.startswith("f"):
        with np.errstate(over="ignore"):
            return np.array(value, f"float{type_name.lstrip('fp')}").tobytes()
    bit_count = max(int(type_name[1:]), 8)
    return (int(value) % (1 << bit_count)).to_bytes(bit_count // 8, "little")


class LaunchArguments(LaunchTensors):
    """The parameters in the order of the entry's declaration, and the tensors that they can reach."""

    def __init__(self, kernel: Any, values: Sequence[Any], is_emulated: bool) -> None:
        super().__init__(kernel.name, is_emulated)
        self.parameters: list[bytes | TensorMapFields] = []
        self._descriptor_layouts: Iterator[Any] = iter(
            getattr(kernel.metadata, "tensordesc_meta", None) or ()
        )
        for (name, type_name), value in zip(kernel.src.signature.items(), values, strict=True):
            self._add_argument(str(name), type_name, value)
        self.add_indirect_tensors()

    def add_pointer(self, name: str, value: Any) -> None:
        if value is None or isinstance(value, int):
            self._add_argument(name, "u64", value or 0)
        else:
            self.parameters.append(struct.pack("<Q", self.add_tensor(name, value)))

    def _add_argument(self, name: str, type_name: Any, value: Any) -> None:
        if isinstance(type_name, tuple):
            for index, (element_type, element) in enumerate(zip(type_name, value, strict=True)):
                self._add_argument(f"{name}[{index}]", element_type, element)
        elif type_name.startswith("*"):
            self.add_pointer(name, value)
        elif type_name.startswith("tensordesc"):
            self._add_descriptor(name, value)
        elif type_name != "constexpr":
            data = _encode_scalar(type_name, value)
            self.parameters.append(data)
            if type_name in ("i64", "u64"):
                self.add_integer(name, data)

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        shape, strides = list(descriptor.shape), list(descriptor.strides)
        fills_with_nan = descriptor.padding == "nan"
        rounds_to_tf32 = getattr(descriptor, "round_f32_to_tf32", None)  # Absent in Triton 3.6.
        layout = next(self._descriptor_layouts, None)
        if layout is None:
            # Without TMA, Triton passes the fields and compiles ordinary loads.
            self.add_pointer(name, descriptor.base)
            self.parameters += [_encode_scalar("i64", value) for value in shape + strides]
            self.parameters += [
                bytes([flag]) for flag in (fills_with_nan, rounds_to_tf32) if flag is not None
            ]
        elif layout["fp4_padded"] or layout.get("is_im2col"):
            raise ValueError(
                f"{self.kernel_name}: argument {name}: im2col and FP4 descriptors are not supported"
            )
        else:
            element_type = nvidia_driver.TMA_TF32 if rounds_to_tf32 else layout["elem_type"]
            self.parameters.append(
                TensorMapFields(
                    address=self.add_tensor(name, descriptor.base),
                    data_type=nvidia_driver.TMA_DTYPE_DEVICE_TO_HOST[element_type],
                    shape=shape[::-1],
                    stride_bytes=[stride * layout["elem_size"] for stride in strides[-2::-1]],
                    box_shape=layout["block_size"][::-1],
                    swizzle=layout["swizzle"],
                    fills_with_nan=fills_with_nan,
                )
            )
        self.parameters += [_encode_scalar("i32", size) for size in shape]
        self.parameters += [_encode_scalar("i64", stride) for stride in strides]

    def pack(self, declarations: Sequence[_ptx.Parameter]) -> bytes:
        encoded = [
            value if isinstance(value, bytes) else _ptx.encode_tensor_map(**vars(value))
            for value in self.parameters
        ]
        actual_sizes = [len(data) for data in encoded]
        declared_sizes = [declaration.byte_count for declaration in declarations]
        if actual_sizes != declared_sizes:
            raise ValueError(
                f"{self.kernel_name}: argument sizes are {actual_sizes}; the kernel declares {declared_sizes}"
            )
        packed = b""
        for declaration, data in zip(declarations, encoded, strict=True):
            packed = packed.ljust(declaration.offset, b"\0") + data
        return packed
