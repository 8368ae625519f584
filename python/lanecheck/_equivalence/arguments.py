"""Copies a call's arguments, and names its inputs and outputs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree

from .._gpu.launch_tensors import count_spanned_bytes
from .operators import FLOAT_DTYPES, view_unique_elements

Tensors: TypeAlias = dict[str, Any]


def convert_dtype(dtype: Any, precision: Any) -> Any:
    """Returns the dtype that stands for `dtype` in a reference that computes in `precision`."""
    if dtype.is_complex:
        return precision.to_complex()
    return precision if dtype in FLOAT_DTYPES else dtype


def make_tensor(value: Any) -> Any:
    """A NumPy array's tensor shares its memory."""
    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    if array.dtype == object:
        raise TypeError(f"a {type(value).__name__} cannot be compared; outputs must be tensors or arrays")
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def make_array(tensor: Any) -> Any:
    name = str(tensor.dtype).removeprefix("torch.")
    if hasattr(ml_dtypes, name):
        return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy().view(name)
    return tensor.numpy()


def _list_parameter_names(functions: Sequence[Callable[..., Any]], count: int) -> list[str]:
    for function in functions:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # A built-in function.
            continue
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if len(names) >= count:
            return names[:count]
    return [f"arg{index}" for index in range(count)]


@dataclass(frozen=True)
class Call:
    """The tensors of a completed call."""

    arguments: Tensors
    returned: Tensors  # None where the function returned None.

    @property
    def tensors(self) -> Tensors:
        return self.returned | self.arguments


class Arguments:
    """The arguments of a check. Tensors and arrays may be nested in lists, tuples and dictionaries."""

    def __init__(self, args: Sequence[Any], functions: Sequence[Callable[..., Any]]) -> None:
        names = _list_parameter_names(functions, len(args))
        leaves, self._structure = _pytree.tree_flatten_with_path(tuple(args))
        self._leaves = {names[path[0].idx] + _pytree.keystr(path[1:]): leaf for path, leaf in leaves}
        self._return_name = "result" if "out" in names else "out"
        self.tensors: Tensors = {
            name: make_tensor(leaf)
            for name, leaf in self._leaves.items()
            if isinstance(leaf, torch.Tensor | np.ndarray)
        }
        for name, tensor in self.tensors.items():
            if not tensor.is_cpu or tensor.layout != torch.strided:
                raise ValueError(f"argument {name} must be a strided tensor on the CPU")
        self.tensors = self.copy_tensors()

    def copy_tensors(self, precision: Any = None) -> Tensors:
        """Keeps strides, alignment and aliasing, on which a kernel's faults depend."""
        groups: dict[tuple[int, Any], Tensors] = {}
        for name, tensor in self.tensors.items():
            key = (tensor.untyped_storage().data_ptr(), tensor.dtype if precision else None)
            groups.setdefault(key, {})[name] = tensor
        copies = {}
        for group in groups.values():
            copies.update(_copy_views(group, precision))
        return {name: copies[name] for name in self.tensors}

    def call_function(
        self, function: Callable[..., Any], tensors: Tensors, wrap_array: Callable[[Any], Any] = make_array
    ) -> Any:
        """Every call starts from the same state of PyTorch's generator."""
        leaves = [
            wrap_array(tensors[name]) if isinstance(leaf, np.ndarray) else tensors.get(name, leaf)
            for name, leaf in self._leaves.items()
        ]
        state = torch.get_rng_state()
        try:
            return function(*_pytree.tree_unflatten(leaves, self._structure))
        finally:
            torch.set_rng_state(state)

    def name_outputs(self, return_value: Any) -> Tensors:
        leaves = [] if return_value is None else _pytree.tree_leaves(return_value)
        return {
            self._return_name + (str(index) if len(leaves) > 1 else ""): (
                None if leaf is None else make_tensor(leaf)
            )
            for index, leaf in enumerate(leaves)
        }


def _copy_views(views: Tensors, precision: Any) -> Tensors:
    """`views` share one storage. `emulate_gpu` maps only the written pages of a large one."""
    dtypes = {
        name: convert_dtype(view.dtype, precision) if precision else view.dtype
        for name, view in views.items()
    }
    byte_count = max(
        (view.storage_offset() + (count_spanned_bytes(view) // view.element_size() if view.numel() else 0))
        * dtypes[name].itemsize
        for name, view in views.items()
    )
    storage = torch.empty(byte_count, dtype=torch.uint8, device="cuda").untyped_storage()
    copies = {}
    for name, view in views.items():
        copy = torch.zeros(0, dtype=dtypes[name]).set_(
            storage, view.storage_offset(), view.shape, view.stride()
        )
        view_unique_elements(copy).copy_(view_unique_elements(view))
        copies[name] = copy.requires_grad_(view.requires_grad)
    return copies


def widen_tensor(tensor: Any) -> Any:
    """Returns the values as f64, or as int64 if they are integers."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).double()
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def format_element(name: str, shape: Sequence[int], flat_index: int) -> str:
    return f"{name}[{','.join(map(str, np.unravel_index(flat_index, tuple(shape))))}]" if shape else name
