"""Measures the real run against the unrounded one, and finds the roundings that are faults."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from .api import RoundingContribution
from .arguments import Call, Tensors, format_element, widen_tensor
from .causes import Cause
from .comparison import Comparison, OutputComparison, compute_rms
from .kernel_runs import KernelRunner, UnroundedCall
from .operators import NARROW_FORMATS
from .source_lines import SourcePosition
from .unrounded_mode import Rounding

# The spacing of each format at 1.
_EPSILONS = {name: torch.finfo(dtype).eps for dtype, name in NARROW_FORMATS.items()} | {"tf32": 2.0**-10}
# The RMS relative error of one rounding to nearest, in units of the spacing at 1.
_ROUNDING_RMS = 0.21
# A sum is a narrow accumulator if it is rounded this often, and that costs this many single roundings.
_MIN_ACCUMULATION_DEPTH = 4
_MIN_ACCUMULATION_ERROR = 1.5
# An RMS error of this many spacings is about 40 roundings of the output.
_MAX_ERROR_SPACINGS = 8
_MAX_ERROR = 0.25
_SLICE_COUNT = 3
_DIRECTED_MODES = {"toward_zero": "toward zero", "down": "down", "up": "up"}


class RoundingError(NamedTuple):
    error: float  # Infinite if a finite value becomes infinite or NaN.
    bias: float


def get_max_error(roundings: Collection[Rounding]) -> float:
    """The largest relative RMS error that these roundings explain. Matrix units keep about tf32's bits."""
    epsilon = max([_EPSILONS["tf32"], *(_EPSILONS.get(rounding.format, 0) for rounding in roundings)])
    return min(_MAX_ERROR_SPACINGS * epsilon, _MAX_ERROR)


def _measure_error(output: OutputComparison, values: Any) -> RoundingError:
    """An integer output's error is the fraction of its elements that differ."""
    if values.shape != output.actual.shape:
        return RoundingError(math.inf, 0.0)
    rounded, unrounded = output.select_written(values), output.select_written(output.actual)
    if output.is_integer:
        return RoundingError(int((rounded != unrounded).sum()) / max(rounded.numel(), 1), 0.0)
    if not math.isfinite(float(rounded.sum())):
        # An output that its own format cannot hold is no fault of the kernel.
        is_representable = unrounded.to(output.dtype.to_real()).double().isfinite()
        rounded, unrounded = rounded[is_representable], unrounded[is_representable]
        if not rounded.isfinite().all():
            return RoundingError(math.inf, 0.0)
    rms, magnitude = compute_rms(unrounded), float(torch.linalg.vector_norm(unrounded, 1))
    if rms == 0:
        return RoundingError(0.0, 0.0)
    return RoundingError(
        compute_rms(rounded - unrounded) / rms, float(torch.linalg.vector_norm(rounded, 1)) / magnitude - 1
    )


class RoundingAnalysis:
    def __init__(
        self, runner: KernelRunner, real_call: Call, unrounded: UnroundedCall, comparison: Comparison
    ) -> None:
        self._runner, self._comparison, self.roundings = runner, comparison, unrounded.roundings
        self._real_values = {
            output.name: widen_tensor(real_call.tensors[output.name]) for output in comparison.outputs
        }
        self._contributions: dict[SourcePosition, RoundingContribution] = {}
        self.errors = self._measure_errors(self._real_values)

    def _measure_errors(self, values: Tensors) -> dict[str, RoundingError]:
        return {
            output.name: _measure_error(output, values.get(output.name, output.initial))
            for output in self._comparison.outputs
        }

    def _measure_contribution(self, position: SourcePosition) -> RoundingContribution:
        if position not in self._contributions:
            errors = self._measure_errors(self._runner.run_unrounded([position]).values)
            name = max(errors, key=errors.__getitem__)
            formats = tuple(
                dict.fromkeys(each.format for each in self.roundings if each.position == position)
            )
            self._contributions[position] = RoundingContribution(*position, formats, name, *errors[name])
        return self._contributions[position]

    def rank_roundings(self) -> list[RoundingContribution]:
        positions = dict.fromkeys(rounding.position for rounding in self.roundings)
        return sorted(map(self._measure_contribution, positions), key=lambda each: -each.error)

    def find_fault(self, allowed_kinds: Collection[str]) -> Cause | None:
        is_error_explained = "rounding-amplified" in allowed_kinds
        for cause in (*self._find_overflows(), *self._find_truncations(), *self._find_accumulators()):
            if cause.kind not in allowed_kinds:
                return cause
            is_error_explained |= cause.kind != "truncation"
        return None if is_error_explained else self._find_amplification()

    def _make_cause(self, kind: str, position: SourcePosition, action: str) -> Cause:
        contribution = self._measure_contribution(position)
        effect = (
            f"gives {contribution.output} an error of {contribution.error:.2g} of its RMS "
            f"and a bias of {contribution.bias:+.2g}"
            if math.isfinite(contribution.error)
            else f"makes finite elements of {contribution.output} infinite or NaN"
        )
        return Cause(kind, "confirmed", f"{position} {action}, which alone {effect}", [position])

    def _find_overflows(self) -> Iterator[Cause]:
        """A mask's large negative constant overflows harmlessly, so only the effect counts."""
        for rounding in self.roundings:
            if rounding.has_overflow and self._measure_contribution(rounding.position).error > get_max_error(
                [rounding]
            ):
                yield self._make_cause("narrow-overflow", rounding.position, f"overflows {rounding.format}")

    def _find_truncations(self) -> Iterator[Cause]:
        """Matrix units truncate to tf32 by definition."""
        for rounding in self.roundings:
            is_directed = rounding.mode in _DIRECTED_MODES and rounding.format != "tf32"
            if is_directed and self._is_significant(rounding):
                action = f"rounds {_DIRECTED_MODES[rounding.mode]} to {rounding.format}"
                yield self._make_cause("truncation", rounding.position, action)

    def _is_significant(self, rounding: Rounding) -> bool:
        """Compilers convert to FP8 through a truncation to f16, which the same line's rounding exceeds."""
        epsilon = _EPSILONS.get(rounding.format, 0)
        is_first_step = any(
            other.position == rounding.position and _EPSILONS.get(other.format, 0) > 16 * epsilon
            for other in self.roundings
        )
        return not is_first_step and self._measure_contribution(rounding.position).error > 0

    def _find_accumulators(self) -> Iterator[Cause]:
        # For each line, the error that makes its narrowest format a fault.
        thresholds = {
            each.position: (_MIN_ACCUMULATION_ERROR * _ROUNDING_RMS * _EPSILONS[each.format], each.format)
            for each in sorted(self.roundings, key=lambda each: _EPSILONS.get(each.format, 0))
            if each.format in NARROW_FORMATS.values()
        }
        for output in self._comparison.outputs:
            # The trace is needed only if the error is large enough.
            error = self.errors[output.name].error
            if output.is_integer or all(error <= threshold for threshold, _ in thresholds.values()):
                continue
            is_rounded = self._real_values[output.name] != output.actual
            for index, element_slice in self._runner.sample_slices(output.name, is_rounded, _SLICE_COUNT):
                for position, (threshold, format_name) in thresholds.items():
                    depth = element_slice.accumulation_depths.get(position, 0)
                    if (
                        depth >= _MIN_ACCUMULATION_DEPTH
                        and self._measure_contribution(position).error > threshold
                    ):
                        element = format_element(output.name, output.expected.shape, index)
                        action = f"rounds a sum for {element} to {format_name} {depth} times in succession"
                        yield self._make_cause("narrow-accumulator", position, action)

    def _find_amplification(self) -> Cause | None:
        max_error = get_max_error(self.roundings)
        for output in self._comparison.outputs:
            error = self.errors[output.name].error
            if output.is_integer:
                if error == 0 or self._comparison.is_sensitive(output, max_error):
                    continue
                text = f"rounding changes {error:.2%} of the integers in {output.name}, which has no ties"
            elif error <= max_error or self._is_output_rounding(output, error):
                continue
            else:
                text = f"rounding gives {output.name} an error of {error:.2g} of its RMS, "
                text += f"where its formats explain {max_error:.2g}"
            largest = [each for each in self.rank_roundings()[:1] if each.error > 0]
            positions = [SourcePosition(each.path, each.line) for each in largest]
            text += "".join(f"; {position} contributes most" for position in positions)
            return Cause("rounding-amplified", "confirmed", text, positions)
        return None

    @staticmethod
    def _is_output_rounding(output: OutputComparison, error: float) -> bool:
        """Subnormal outputs have large relative errors in any kernel."""
        return error <= 2 * _measure_error(output, output.actual.to(output.dtype.to_real()).double()).error
