"""Serves the ShadowRequest of harness/worker/shadow_protocol.h, for a callable inside `emulate_gpu`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from . import _ptx
from ._arrays import Array, get_address
from ._equivalence.source_lines import make_position
from ._equivalence.trace import TraceMode
from ._equivalence.unrounded_mode import UnroundedMode
from ._gpu.session import get_active_gpu

# Buffer index, byte offset, count and dtype.
ElementRun: TypeAlias = tuple[int, int, int, str]
# The fields of ShadowReply.
ShadowReply: TypeAlias = tuple[str, list[int], list[int], list[tuple[int, int, str, str]]]


@contextmanager
def _enable_shadow(shadow: _ptx.Shadow) -> Iterator[None]:
    settings = get_active_gpu().settings
    settings.shadow = shadow
    try:
        yield
    finally:
        settings.shadow = None


def run_unrounded(
    call_kernel: Callable[[], object], buffers: Mapping[int, Array], runs: list[ElementRun]
) -> ShadowReply:
    unrounded = _ptx.UnroundedRun([])
    with _enable_shadow(unrounded), UnroundedMode(unrounded, ()) as mode:
        call_kernel()
    losses = mode.loss_positions.union(make_position(site.source) for site in unrounded.list_losses())
    arrays = [
        unrounded.read_values(get_address(buffers[index]) + offset, count, dtype)
        for index, offset, count, dtype in runs
    ]
    values, is_unrounded = (np.concatenate(parts) for parts in zip(*arrays, strict=True))
    return (
        str(min(losses, default="")),
        values.view(np.uint32).tolist(),
        np.flatnonzero(~is_unrounded).tolist(),
        [],
    )


def trace_element(
    call_kernel: Callable[[], object], buffers: Mapping[int, Array], element: ElementRun
) -> ShadowReply:
    """A path through one of PyTorch's temporaries makes the trace incomplete."""
    trace = _ptx.ValueTrace()
    with _enable_shadow(trace), TraceMode(trace):
        call_kernel()
    buffer_index, offset, _, dtype = element
    found = trace.find_dependencies(get_address(buffers[buffer_index]) + offset, dtype, True)
    addresses, access_indices, lanes = found.addresses.astype(np.int64), found.access_indices, found.lanes
    cut_indices, cut_lines = found.cut_indices, [str(make_position(line)) for line in found.cut_lines]
    loads = [(access.first_lane, make_position(access.source)) for access in found.accesses]
    inputs = []
    for index, buffer in buffers.items():
        offsets = addresses - get_address(buffer)
        for use in np.flatnonzero((offsets >= 0) & (offsets < len(buffer))):
            first_lane, position = loads[access_indices[use]]
            cut_line = cut_lines[cut_indices[use]] if cut_indices[use] >= 0 else ""
            inputs.append(
                (index, int(offsets[use]), f"lane {first_lane + lanes[use]} at {position}", cut_line)
            )
    is_complete = found.is_complete and found.store_index >= 0 and len(inputs) == len(addresses)
    return "" if is_complete else "the trace is incomplete", [], [], inputs
