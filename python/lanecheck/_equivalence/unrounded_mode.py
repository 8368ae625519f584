"""Evaluates the PyTorch operations between launches on unrounded values."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _ptx
from .._gpu.launch_tensors import count_spanned_bytes
from .operators import (
    NARROW_FORMATS,
    TAGGED_FORMATS,
    EagerDispatchMode,
    is_allocation_operator,
    is_metadata_operator,
    list_mutated_tensors,
    list_tensors,
    map_leaves,
)
from .source_lines import SourcePosition, find_caller

# Reading the gaps of a strided view is faster than a call for each of its rows.
_MAX_READ_OVERHEAD = 16


@dataclass(frozen=True)
class Rounding:
    """The inexact operations of one source line, in one format and mode."""

    position: SourcePosition
    format: str
    mode: str
    has_overflow: bool


def _count_spanned_elements(tensor: Any) -> int:
    return int(count_spanned_bytes(tensor) // tensor.element_size())


def split_into_spans(tensor: Any, *companions: Any, max_overhead: int = 1) -> Iterator[tuple[Any, ...]]:
    """Yields views of `tensor` with few gaps, each with the same views of `companions`."""
    if tensor.numel() == 0:
        return
    if _count_spanned_elements(tensor) <= max_overhead * tensor.numel():
        yield (tensor, *companions)
        return
    dimension = max(range(tensor.dim()), key=lambda index: tensor.stride(index) * (tensor.shape[index] > 1))
    for views in zip(*(each.unbind(dimension) for each in (tensor, *companions)), strict=True):
        yield from split_into_spans(*views, max_overhead=max_overhead)


def read_unrounded_values(run: _ptx.UnroundedRun, tensor: Any) -> tuple[Any, bool]:
    """Returns the f32 values, and whether any differs from its bits."""
    if tensor.is_contiguous():
        array, is_tagged = run.read_values(tensor.data_ptr(), tensor.numel(), TAGGED_FORMATS[tensor.dtype])
        return torch.from_numpy(array).view(tensor.shape), bool(is_tagged.any())
    values = torch.zeros(tensor.shape, dtype=torch.float32)
    has_tags = False
    for view, destination in split_into_spans(tensor.detach(), values, max_overhead=_MAX_READ_OVERHEAD):
        arrays = run.read_values(view.data_ptr(), _count_spanned_elements(view), TAGGED_FORMATS[view.dtype])
        span, tags = (torch.from_numpy(each).as_strided(view.shape, view.stride()) for each in arrays)
        destination.copy_(span)
        has_tags = has_tags or bool(tags.any())
    return values, has_tags


def erase_tags(shadow: _ptx.UnroundedRun | _ptx.ValueTrace, tensor: Any) -> None:
    for (view,) in split_into_spans(tensor.detach()):
        shadow.erase_tags(view.data_ptr(), count_spanned_bytes(view))


class UnroundedMode(EagerDispatchMode):
    """Runs each operator as usual, for its results' dtypes and layouts, and in f32, for their values."""

    def __init__(self, run: _ptx.UnroundedRun, rounded_positions: Collection[SourcePosition]) -> None:
        super().__init__()
        self._run, self._rounded_positions = run, rounded_positions
        self.roundings: set[Rounding] = set()
        self.loss_positions: set[SourcePosition] = set()
        # Tags are keyed by address, so no memory may be reused during the call.
        self._live_tensors: list[Any] = []

    def record_bit_access(self, tensor: Any) -> None:
        """For code that reads the bits of `tensor`, and so cannot see its unrounded values."""
        with torch._C._DisableTorchDispatch():
            for (view,) in split_into_spans(tensor.detach(), max_overhead=_MAX_READ_OVERHEAD):
                if self._run.read_tags(view.data_ptr(), count_spanned_bytes(view)).any():
                    self.loss_positions.add(find_caller())

    def _store_values(self, tensor: Any, values: Any) -> None:
        tensor = tensor.detach()
        if tensor.shape != values.shape:
            self.loss_positions.add(find_caller())
            return
        if tensor.dtype not in NARROW_FORMATS:
            tensor.copy_(values)
            erase_tags(self._run, tensor)
            return
        position, format_name = find_caller(), NARROW_FORMATS[tensor.dtype]
        for view, source in split_into_spans(tensor, values):
            span = torch.zeros(_count_spanned_elements(view), dtype=torch.float32)
            span.as_strided(view.shape, view.stride()).copy_(source)
            self._run.write_values(view.data_ptr(), torch._C.TensorBase.numpy(span), format_name)
        rounded, is_finite = tensor.float(), values.isfinite()
        if ((rounded != values) & is_finite).any():
            has_overflow = bool((is_finite & ~rounded.isfinite()).any())
            self.roundings.add(Rounding(position, format_name, "nearest_even", has_overflow))
        if position in self._rounded_positions:
            erase_tags(self._run, tensor)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run_operator(operator, args, kwargs or {})
        self._live_tensors += [tensor.detach() for tensor in list_tensors(result)]
        return result

    def _run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_metadata_operator(operator) or is_allocation_operator(operator):
            return operator(*args, **kwargs)

        needs_wide_run = False

        def widen_argument(value: Any) -> Any:
            nonlocal needs_wide_run
            if isinstance(value, torch.dtype) and value in NARROW_FORMATS:
                needs_wide_run = True
                return torch.float32
            if not isinstance(value, torch.Tensor):
                return value
            if value.dtype not in TAGGED_FORMATS:
                self.record_bit_access(value)
                return value.clone() if any(value is tensor for tensor in mutated_tensors) else value
            values, has_tags = read_unrounded_values(self._run, value)
            needs_wide_run = needs_wide_run or has_tags or value.dtype in NARROW_FORMATS
            return values

        mutated_tensors = list_mutated_tensors(operator, args, kwargs)
        wide_args, wide_kwargs = map_leaves(widen_argument, (args, kwargs))
        # A second run would advance the generator, and so change later random numbers.
        if not needs_wide_run or torch.Tag.nondeterministic_seeded in operator.tags:
            for tensor in mutated_tensors:
                erase_tags(self._run, tensor)
            return operator(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            wide_result = operator(*wide_args, **wide_kwargs)
        result = operator(*args, **kwargs)
        destinations = list_tensors(result) or mutated_tensors
        sources = list_tensors(wide_result) or list_mutated_tensors(operator, wide_args, wide_kwargs)
        for destination, source in zip(destinations, sources, strict=True):
            self._store_values(destination, source)
        return result if destinations else wide_result
