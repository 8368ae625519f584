"""Follows an output element back to the arguments, through launches and PyTorch's copies."""

import functools
import math
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import _ptx
from .._gpu.launch_tensors import count_spanned_bytes
from .._gpu.results import Launch
from .arguments import Call
from .index_statements import list_index_statements
from .operators import (
    TAGGED_FORMATS,
    EagerDispatchMode,
    compute_addresses,
    get_operator_name,
    is_allocation_operator,
    is_copy_operator,
    is_metadata_operator,
    list_mutated_tensors,
    list_tensors,
    map_leaves,
    view_bits,
)
from .source_lines import SourcePosition, list_unique, make_position, make_positions
from .unrounded_mode import erase_tags, split_into_spans

# The most slices for one element. PyTorch's operations between launches need one for each value.
_MAX_SLICE_COUNT = 256
_PARTIAL_WRITE_OPERATORS = (
    "index_copy",
    "index_fill",
    "index_put",
    "masked_fill",
    "masked_scatter",
    "scatter",
)
_INTEGER_FORMATS = {1: "uint8", 4: "int32", 8: "int64"}


def _find_elements(tensor: Any, addresses: Any) -> Any:
    """Returns the flat index of the element that contains each byte, or -1."""
    offsets = (addresses - tensor.data_ptr()) // tensor.element_size()
    is_inside = (offsets >= 0) & (tensor.numel() > 0)
    flat_indices = torch.zeros_like(addresses)
    for dimension in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        size, stride = tensor.shape[dimension], tensor.stride(dimension)
        if size > 1 and stride > 0:
            coordinates = (offsets // stride).clamp_(max=size - 1)
            offsets -= coordinates * stride
            flat_indices += coordinates * math.prod(tensor.shape[dimension + 1 :])
    return torch.where(is_inside & (offsets == 0), flat_indices, -1)


class HostWrite:
    """One result of a PyTorch operation."""

    def __init__(self, destination: Any, operator: Any, args: Any, kwargs: Any, launch_count: int) -> None:
        self.destination, self.launch_count = destination, launch_count

        self._operator, self._args, self._kwargs = operator, args, kwargs

    @functools.cached_property
    def origins(self) -> list[tuple[Any, Any]] | None:
        """For each source, its dtype and the address that each element comes from. None if that is unknown.

        The address of a constant is 0.
        """
        sources = [each for each in list_tensors((self._args, self._kwargs)) if each.is_floating_point()]
        name = get_operator_name(self._operator)
        if name == "copy":
            sources = [self._args[1]]
        elif name == "_to_copy":
            sources = [self._args[0]]
        elif name in ("zero", "fill") or name.endswith("_like") or name.startswith("new_"):
            return []
        elif is_copy_operator(self._operator) and sources:
            return self._run_on_addresses(sources)
        elif sources and torch.Tag.pointwise not in self._operator.tags:
            return None
        shape = self.destination.shape
        return [(source.dtype, compute_addresses(source).expand(shape).flatten()) for source in sources]

    def _run_on_addresses(self, sources: list[Any]) -> list[tuple[Any, Any]] | None:
        def replace_argument(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                return compute_addresses(value).double()  # Exact, since addresses have 47 bits.
            return 0.0 if isinstance(value, float) else value

        args, kwargs = map_leaves(replace_argument, (self._args, self._kwargs))
        accumulates = get_operator_name(self._operator) == "index_put" and args[3:] == [True]
        if accumulates or "reduce" in kwargs or len({source.dtype for source in sources}) > 1:
            return None
        return [(sources[0].dtype, self._operator(*args, **kwargs).long().flatten())]


class TraceMode(EagerDispatchMode):
    """Records PyTorch's writes. It keeps their tensors alive, since the trace is keyed by address."""

    def __init__(self, value_trace: _ptx.ValueTrace) -> None:
        super().__init__()
        self._value_trace = value_trace
        self._launches: list[Launch] = []
        self._live_tensors: list[Any] = []
        self.writes: list[HostWrite] = []

    def watch_launches(self, launches: list[Launch]) -> "TraceMode":
        self._launches = launches
        return self

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_partial = get_operator_name(operator) in _PARTIAL_WRITE_OPERATORS
        old_bits = view_bits(args[0]).clone() if is_partial else None
        result = operator(*args, **kwargs)
        self._live_tensors += [tensor.detach() for tensor in list_tensors(result)]
        if is_metadata_operator(operator) or is_allocation_operator(operator):
            return result
        for destination in list_tensors(result):
            self.writes.append(HostWrite(destination.detach(), operator, args, kwargs, len(self._launches)))
        for destination in list_mutated_tensors(operator, args, kwargs):
            if not is_partial:
                erase_tags(self._value_trace, destination)
                continue
            bits = view_bits(destination)
            for address in compute_addresses(bits)[bits != old_bits].tolist():
                self._value_trace.erase_tags(address, bits.element_size())
        return result


@dataclass(frozen=True)
class Access:
    """One lane's load or store."""

    warp_access: _ptx.TracedAccess
    lane: int  # In the warp access.

    @property
    def position(self) -> SourcePosition:
        return make_position(self.warp_access.source)

    def list_index_positions(self) -> list[SourcePosition]:
        """The lines that compute the address and the mask."""
        return list_unique(
            [*list_index_statements(self.position), *make_positions(self.warp_access.index_lines)]
        )

    def __str__(self) -> str:
        access = self.warp_access
        return (
            f"lane {access.first_lane + self.lane} at {self.position} "
            f"(thread {access.first_thread + self.lane} of block {tuple(access.block)} of {access.kernel})"
        )


@dataclass
class Slice:
    """What one output element depends on. Each load is an index in `accesses`, a lane and a cut index."""

    store: Access | None = None
    is_complete: bool = True
    accesses: list[_ptx.TracedAccess] = field(default_factory=list)
    cut_positions: list[SourcePosition] = field(default_factory=list)
    positions: list[SourcePosition] = field(default_factory=list)
    truncated_positions: list[SourcePosition] = field(default_factory=list)
    accumulation_depths: dict[SourcePosition, int] = field(default_factory=dict)
    # By argument: rows of flat index, access index, lane and cut index. An index is -1 if there is none.
    loads: dict[str, Any] = field(default_factory=dict)

    def get_access(self, load: Any) -> Access | None:
        """None if only PyTorch read the element."""
        return Access(self.accesses[int(load[1])], int(load[2])) if load[1] >= 0 else None


class Trace:
    def __init__(self, value_trace: _ptx.ValueTrace, writes: list[HostWrite], call: Call) -> None:
        self._value_trace, self._writes, self._call = value_trace, writes, call

    def _get_output(self, output_name: str) -> Any:
        tensor = self._call.tensors[output_name].detach()
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    def find_traced_elements(self, output_name: str) -> Any:
        """Excludes those of the blocks that a sampled trace omits."""
        tensor = self._get_output(output_name)
        is_traced = torch.ones(tensor.shape, dtype=torch.bool)
        for view, destination in split_into_spans(tensor, is_traced):
            tags = self._value_trace.read_tags(view.data_ptr(), count_spanned_bytes(view))
            last_tags = tags[view.element_size() - 1 :: view.element_size()]
            destination.copy_(
                torch.from_numpy(last_tags != _ptx.UNKNOWN_NODE).as_strided(view.shape, view.stride())
            )
        return is_traced

    def compute_slice(self, output_name: str, flat_index: int) -> Slice:
        tensor = self._get_output(output_name)
        element = tensor[tuple(map(int, np.unravel_index(flat_index, tuple(tensor.shape))))]
        builder = _SliceBuilder(self._value_trace, self._writes)
        builder.follow_values(
            torch.tensor([[element.data_ptr(), -1, 0, -1]]), tensor.dtype, len(self._writes)
        )
        leaves = torch.cat(builder.leaves)
        for name, argument in self._call.arguments.items():
            flat_indices = _find_elements(argument, leaves[:, 0])
            builder.slice.loads[name] = torch.column_stack([flat_indices, leaves[:, 1:]])[flat_indices >= 0]
        return builder.slice


class _SliceBuilder:
    """Its `loads` are rows as in `Slice.loads`, with an address in place of the flat index."""

    def __init__(self, value_trace: _ptx.ValueTrace, writes: list[HostWrite]) -> None:
        self._value_trace, self._writes = value_trace, writes
        self._slice_count = 0
        self.slice = Slice()
        self.leaves = [torch.zeros(0, 4, dtype=torch.int64)]

    def follow_values(self, loads: Any, dtype: Any, write_count: int) -> None:
        """Follows elements that either a launch or one of the first `write_count` writes produced."""
        launch_count = (
            self._writes[write_count].launch_count if write_count < len(self._writes) else sys.maxsize
        )
        format_name = TAGGED_FORMATS.get(dtype) or _INTEGER_FORMATS.get(dtype.itemsize, "uint8")
        unwritten: list[int] = []
        for index, load in enumerate(loads.tolist()):
            if self._slice_count >= _MAX_SLICE_COUNT:
                self.slice.is_complete = False
                unwritten += range(index, len(loads))
                break
            dependencies = self._value_trace.find_dependencies(load[0], format_name, True)
            if dependencies.store_index < 0:
                self.slice.is_complete &= dependencies.is_complete
                unwritten.append(index)
                continue
            store = dependencies.accesses[dependencies.store_index]
            if store.launch_index >= launch_count:  # The value that PyTorch read was overwritten since.
                self.slice.is_complete = False
                unwritten.append(index)
                continue
            self._slice_count += 1
            self.slice.store = self.slice.store or Access(store, dependencies.store_lane)
            self._add_dependencies(dependencies, load[3])
        self._follow_writes(loads[unwritten], write_count)

    def _add_dependencies(self, dependencies: _ptx.Dependencies, outer_cut_index: int) -> None:
        result = self.slice
        addresses, access_indices, lanes, cut_indices = (
            torch.from_numpy(array.astype(np.int64))
            for array in (
                dependencies.addresses,
                dependencies.access_indices,
                dependencies.lanes,
                dependencies.cut_indices,
            )
        )
        cut_indices = torch.where(cut_indices < 0, outer_cut_index, cut_indices + len(result.cut_positions))
        loads = torch.stack([addresses, access_indices + len(result.accesses), lanes, cut_indices], 1)
        accesses = dependencies.accesses
        result.accesses += accesses
        result.cut_positions += map(make_position, dependencies.cut_lines)
        result.positions += make_positions(dependencies.lines)
        result.truncated_positions += map(make_position, dependencies.truncated_lines)
        result.is_complete &= dependencies.is_complete
        for source, depth in dependencies.accumulators:
            position = make_position(source)
            result.accumulation_depths[position] = max(depth, result.accumulation_depths.get(position, 0))
        launch_indices = torch.tensor([access.launch_index for access in accesses])[access_indices]
        for launch_index in launch_indices.unique().tolist():
            write_count = sum(write.launch_count <= launch_index for write in self._writes)
            self._follow_writes(loads[launch_indices == launch_index], write_count)

    def _follow_writes(self, loads: Any, write_count: int) -> None:
        """Follows elements that no launch wrote."""
        for write_index in reversed(range(write_count)):
            if len(loads) == 0:
                return
            write = self._writes[write_index]
            flat_indices = _find_elements(write.destination, loads[:, 0])
            is_written = flat_indices >= 0
            if not is_written.any():
                continue
            written, loads = loads[is_written], loads[~is_written]
            if write.origins is None:
                self.slice.is_complete = False
            for dtype, origins in write.origins or ():
                sources = torch.column_stack([origins[flat_indices[is_written]], written[:, 1:]])
                sources = sources[sources[:, 0] > 0]
                if write.launch_count == 0:
                    self._follow_writes(sources, write_index)
                else:
                    self.follow_values(sources, dtype, write_index)
        self.leaves.append(loads)
