"""Properties of PyTorch's operators and dtypes, for the dispatch modes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Each element of the result is an element of an argument, or a constant.
_COPY_OPERATORS = {
    *("_to_copy", "_unsafe_index", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy", "embedding"),
    *("fill", "flip", "gather", "index", "index_copy", "index_fill", "index_put", "index_select"),
    *("masked_fill", "masked_scatter", "masked_select", "repeat", "roll", "scatter", "stack", "take"),
    *("tril", "triu", "where", "zero"),
}
# These round nothing either, but read the values.
_ORDER_OPERATORS = {
    *("abs", "amax", "amin", "aminmax", "clamp", "clamp_max", "clamp_min", "cummax", "cummin", "kthvalue"),
    *("max", "maximum", "median", "min", "minimum", "neg", "relu", "sort", "topk"),
}

# The formats whose roundings the unrounded run omits, with lanecheck's names.
NARROW_FORMATS = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2: "e5m2",
    torch.float8_e5m2fnuz: "e5m2fnuz",
}
TAGGED_FORMATS = {**NARROW_FORMATS, torch.float32: "f32"}
FLOAT_DTYPES = frozenset([*TAGGED_FORMATS, torch.float64])
INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class EagerDispatchMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default imports Dynamo, which takes seconds. `emulate_gpu` disables compilation anyway."""
        return False


@functools.cache
def get_operator_name(operator: Any) -> str:
    """An in-place operator has the name of its functional form."""
    return str(operator.overloadpacket.__name__).removesuffix("_")


def is_copy_operator(operator: Any) -> bool:
    return get_operator_name(operator) in _COPY_OPERATORS


def is_exact_operator(operator: Any) -> bool:
    return is_copy_operator(operator) or get_operator_name(operator) in _ORDER_OPERATORS


@functools.cache
def is_metadata_operator(operator: Any) -> bool:
    return bool(operator.is_view) or torch.Tag.inplace_view in operator.tags


def is_allocation_operator(operator: Any) -> bool:
    return "empty" in get_operator_name(operator)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """For an operator's arguments, on which PyTorch's `tree_map` takes longer than the operator."""
    if isinstance(value, list | tuple):
        return [map_leaves(function, element) for element in value]
    if isinstance(value, dict):
        return {key: map_leaves(function, element) for key, element in value.items()}
    return function(value)


def list_tensors(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def list_mutated_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    schema = operator._schema
    if not schema.is_mutable:
        return []
    return list_tensors(
        [
            args[index] if index < len(args) else kwargs.get(parameter.name)
            for index, parameter in enumerate(schema.arguments)
            if parameter.alias_info is not None and parameter.alias_info.is_write
        ]
    )


def view_unique_elements(tensor: Any) -> Any:
    """Undoes `expand`, whose result cannot be written."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def view_bits(tensor: Any) -> Any:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().view(INTEGER_DTYPES[real.element_size()])


def compute_addresses(tensor: Any) -> Any:
    """Returns the address of each element, in the tensor's shape."""
    addresses = torch.tensor(tensor.data_ptr())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = addresses[..., None] + torch.arange(size) * (stride * tensor.element_size())
    return addresses
