"""The three ways to run the kernel's function: as it is, unrounded, and traced."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from .. import _ptx
from .._gpu.patching import patch_attributes
from .._gpu.results import Launch
from .._gpu.session import emulate_gpu
from .arguments import Arguments, Call, Tensors, widen_tensor
from .operators import TAGGED_FORMATS, view_bits
from .sampling import sample_indices
from .source_lines import SourcePosition, make_position
from .trace import Slice, Trace, TraceMode
from .unrounded_mode import Rounding, UnroundedMode, read_unrounded_values

_SAMPLED_BLOCK_COUNT = 3


@dataclass(frozen=True)
class UnroundedCall:
    call: Call
    values: Tensors  # Of the return values and the changed arguments.
    tagged_names: set[str]
    roundings: list[Rounding]
    loss_positions: list[SourcePosition]


class KernelRunner:
    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, gpu_options: dict[str, Any]
    ) -> None:
        self.function, self.arguments, self.gpu_options = function, arguments, gpu_options
        self._source_lines: dict[SourcePosition, _ptx.SourceLine] = {}
        self._launch_count = 0

    def _run_function(
        self, shadow: Any, make_mode: Callable[[list[Launch]], Any]
    ) -> tuple[Call, list[Launch]]:
        with emulate_gpu(**self.gpu_options) as gpu:
            gpu.settings.shadow = shadow
            tensors = self.arguments.copy_tensors()
            with make_mode(gpu.launches):
                return_value = self.arguments.call_function(self.function, tensors)
        self._launch_count = len(gpu.launches)
        return Call(tensors, self.arguments.name_outputs(return_value)), gpu.launches

    def run_checked(self) -> tuple[Call, list[Launch]]:
        return self._run_function(None, lambda launches: nullcontext())

    def run_unrounded(self, rounded_positions: Collection[SourcePosition] = ()) -> UnroundedCall:
        """`rounded_positions` are those of an earlier call's roundings."""
        run = _ptx.UnroundedRun(
            [line for key, line in self._source_lines.items() if key in rounded_positions]
        )
        mode = UnroundedMode(run, rounded_positions)

        def make_bit_reader(name: str) -> Callable[..., Any]:
            method = getattr(torch.Tensor, name)

            def read_bits(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                mode.record_bit_access(tensor)
                return method(tensor, *args, **kwargs)

            return read_bits

        with ExitStack() as stack:
            # These bypass the dispatcher.
            patch_attributes(
                stack, torch.Tensor, **{name: make_bit_reader(name) for name in ("numpy", "tolist")}
            )
            call, _ = self._run_function(run, lambda launches: mode)

        values, tagged_names = {}, set()
        for name, tensor in call.tensors.items():
            if tensor is None:
                continue
            unrounded, has_tags = (
                read_unrounded_values(run, tensor) if tensor.dtype in TAGGED_FORMATS else (tensor, False)
            )
            if has_tags:
                tagged_names.add(name)
            if has_tags or name in call.returned or self.is_argument_changed(name, tensor):
                values[name] = widen_tensor(unrounded)
        roundings = set(mode.roundings)
        for site in run.list_roundings():
            position = make_position(site.source)
            self._source_lines[position] = site.source
            if site.inexact_count or site.overflow_count:
                roundings.add(Rounding(position, site.format, site.mode, site.overflow_count > 0))
        losses = mode.loss_positions.union(make_position(site.source) for site in run.list_losses())
        return UnroundedCall(
            call,
            values,
            tagged_names,
            sorted(roundings, key=lambda each: (*vars(each).values(),)),
            sorted(losses),
        )

    def is_argument_changed(self, name: str, tensor: Any) -> bool:
        return not torch.equal(view_bits(tensor), view_bits(self.arguments.tensors[name]))

    def _run_traced(self, value_trace: _ptx.ValueTrace) -> Trace:
        mode = TraceMode(value_trace)
        call, _ = self._run_function(value_trace, mode.watch_launches)
        return Trace(value_trace, mode.writes, call)

    @functools.cached_property
    def full_trace(self) -> Trace:
        return self._run_traced(_ptx.ValueTrace())

    @functools.cached_property
    def _sampled_trace(self) -> Trace:
        # A later launch's blocks would read values of an earlier one that were not traced.
        return (
            self._run_traced(_ptx.ValueTrace(_SAMPLED_BLOCK_COUNT))
            if self._launch_count == 1
            else self.full_trace
        )

    def sample_slices(self, output_name: str, is_candidate: Any, count: int) -> Iterator[tuple[int, Slice]]:
        """Yields flat indices of candidates with their slices, if possible from a trace of a few blocks."""
        is_traced = is_candidate & self._sampled_trace.find_traced_elements(output_name)
        for index in sample_indices(is_traced if is_traced.any() else is_candidate, count):
            element_slice = self._sampled_trace.compute_slice(output_name, index)
            if not element_slice.is_complete and self._launch_count == 1:
                element_slice = self.full_trace.compute_slice(output_name, index)
            yield index, element_slice

    def release_traces(self) -> None:
        """They may take gigabytes, and a result refers to this object."""
        for name in ("full_trace", "_sampled_trace"):
            vars(self).pop(name, None)
