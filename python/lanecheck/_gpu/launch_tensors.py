"""The tensors that a launch can reach."""

import gc
from typing import Any

import numpy as np
import torch

# Linux maps nothing below this, so smaller integers are not pointers.
_MIN_ADDRESS = 1 << 22
_MAX_ADDRESS = 1 << 57


def count_spanned_bytes(tensor: Any) -> int:
    """From the first element of a tensor that is not empty to the end of its last."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last_offset + 1) * tensor.element_size())


def _list_live_tensors(is_cpu: bool) -> list[Any]:
    # Unlike isinstance, type() runs no code of a lazy proxy.
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    return [
        tensor
        for tensor in tensors
        if tensor.is_cpu == is_cpu and not tensor.is_meta and torch._C._has_storage(tensor)
    ]


class LaunchTensors:
    def __init__(self, kernel_name: str, is_emulated: bool) -> None:
        self.kernel_name = kernel_name
        self.tensors: dict[str, Any] = {}
        self._is_emulated = is_emulated
        # Integers, by name, that may hold addresses.
        self._integer_arrays: list[tuple[str, Any]] = []

    def add_integer(self, name: str, data: bytes) -> None:
        """`data` is a 64-bit argument, which may be an address."""
        self._integer_arrays.append((name, np.frombuffer(data, np.int64).reshape(())))

    def add_tensor(self, name: str, value: Any) -> int:
        """Returns the tensor's address."""
        tensor = getattr(value, "base", value)  # triton.reinterpret wraps a tensor.
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{self.kernel_name}: argument {name} is a {type(tensor).__name__}, not a PyTorch tensor"
            )
        if self._is_emulated and not tensor.is_cpu:
            raise ValueError(
                f"{self.kernel_name}: argument {name} is on device {tensor.device}; it must be on the CPU"
            )
        if tensor.numel() > 0:
            required_bytes = tensor.storage_offset() * tensor.element_size() + count_spanned_bytes(tensor)
            if required_bytes > tensor.untyped_storage().nbytes():
                raise ValueError(
                    f"{self.kernel_name}: argument {name} needs {required_bytes} bytes, "
                    f"but its storage has {tensor.untyped_storage().nbytes()}"
                )
            tensor = tensor.detach()
            if tensor.dtype in (torch.int64, torch.uint64):
                unique_elements = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
                self._integer_arrays.append((name, unique_elements.view(torch.int64).numpy(force=True)))
            self.tensors[name] = tensor
        return int(tensor.data_ptr())

    def add_indirect_tensors(self) -> None:
        """Adds the live tensors whose addresses are in a pointer table or an integer argument."""
        storages: dict[int, Any] | None = None
        # add_tensor extends the list, so tables of tables are followed.
        for name, integers in self._integer_arrays:
            flat_indices = np.flatnonzero((integers >= _MIN_ADDRESS) & (integers < _MAX_ADDRESS))
            if flat_indices.size == 0:
                continue
            if storages is None:
                # The largest view of each storage comes last, and so remains.
                tensors = sorted(_list_live_tensors(self._is_emulated), key=torch.numel)
                storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
            addresses = integers.flat[flat_indices]
            order = np.argsort(addresses, kind="stable")
            sorted_addresses = addresses[order]
            for start, tensor in list(storages.items()):
                storage_bytes = tensor.untyped_storage().nbytes()
                first, end = np.searchsorted(sorted_addresses, [start, start + storage_bytes])
                if first == end:
                    continue
                del storages[start]
                # The view that the address came from may no longer exist, so the bounds are the storage's.
                if tensor.nbytes != storage_bytes or not tensor.is_contiguous():
                    tensor = tensor.detach().as_strided([storage_bytes // tensor.element_size()], [1], 0)
                index = np.unravel_index(flat_indices[order[first]], integers.shape)
                self.add_tensor(f"*{name}[{','.join(map(str, index))}]" if index else f"*{name}", tensor)
