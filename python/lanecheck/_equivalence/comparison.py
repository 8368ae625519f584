"""Compares the unrounded outputs with the reference, under limits that the reference determines."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from .arguments import Call, Tensors, widen_tensor
from .noise import Noise
from .operators import NARROW_FORMATS, compute_addresses, view_bits
from .reference import Reference
from .sampling import sample_positions
from .selections import has_distinct_values

# The least limit, relative to an element plus the median of its row. The unrounded run computes in f32, and
# by another algorithm than the reference, so this is 256 of its roundings.
BASE_LIMIT = 2.0**-16
# The standard deviation of the noise that measures the reference's sensitivity: 32 roundings of f32.
_NOISE_AMPLITUDE = 2.0**-19
_NOISE_PAIR_COUNT = 4
_DEVIATION_FACTOR = 4
_MIN_ROW_LENGTH = 16
_MEDIAN_SAMPLE_COUNT = 15
# Lower values stand for minus infinity in masks, and so must not set a scale.
_MAX_MASK_VALUE = -(2.0**13)


def compute_rms(values: Any) -> float:
    return float(torch.linalg.vector_norm(values.double())) / math.sqrt(max(values.numel(), 1))


def _compute_row_medians(magnitudes: Any, is_sampled: bool = False) -> Any:
    """Medians of the nonzero values, so that padding does not set a row's scale."""
    row_dimension = max(magnitudes.dim() - 1, 0)
    while row_dimension > 0 and math.prod(magnitudes.shape[row_dimension:]) < _MIN_ROW_LENGTH:
        row_dimension -= 1
    rows = magnitudes.reshape(*magnitudes.shape[:row_dimension], -1)
    if is_sampled and rows.shape[-1] > _MEDIAN_SAMPLE_COUNT:
        rows = rows[..., sample_positions(rows.shape[-1], _MEDIAN_SAMPLE_COUNT)]
    medians = rows.masked_fill(rows == 0, math.nan).nanmedian(-1).values
    # A row that cancels to zero in the reference has the rounding errors of any other row in a kernel.
    overall_median = medians.nanmedian().nan_to_num(0)
    medians = torch.where(medians > overall_median * 2.0**-40, medians, overall_median)
    return medians.reshape(medians.shape + (1,) * (magnitudes.dim() - row_dimension))


def _find_uninitialised(tensor: Any) -> Any:
    """Returns which elements hold the pattern of `torch.empty`. One or two bytes could do so by chance."""
    if tensor.element_size() < 4 or tensor.is_complex():
        return torch.tensor(False)
    if tensor.is_floating_point() and not tensor.sum().isnan():
        return torch.tensor(False)
    pattern = view_bits(torch.empty(8 // tensor.element_size(), dtype=tensor.dtype))
    return (view_bits(tensor) == pattern[0]) | (view_bits(tensor) == pattern[-1])


@dataclass
class OutputComparison:
    """One output. Its tensors are f64, or int64 if both functions give integers."""

    name: str
    dtype: Any  # The kernel's.
    actual: Any
    expected: Any
    initial: Any  # An argument's values before the call, or None.
    is_unspecified: Any  # The reference leaves these elements uninitialised.
    limit: Any = field(init=False)
    is_wrong: Any = field(init=False)
    tie_count: int = 0

    def __post_init__(self) -> None:
        if self.actual.is_floating_point() or self.expected.is_floating_point():
            self.actual, self.expected = self.actual.double(), self.expected.double()
        self.set_limit(self._compute_base_limit(is_sampled=True))

    @property
    def is_integer(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @functools.cached_property
    def _is_written(self) -> Any:
        """Where the reference writes a finite value other than a mask's. None if it does so everywhere."""
        expected = self.expected
        if self.initial is None and expected.numel() > 0 and not self.is_unspecified.any():
            minimum, maximum = expected.aminmax()
            if minimum > _MAX_MASK_VALUE and maximum < math.inf:
                return None
        is_written = expected.isfinite() & ~self.is_unspecified
        if self.initial is not None:
            is_written &= expected != self.initial
        is_unmasked = is_written & (expected > _MAX_MASK_VALUE)
        return is_unmasked if is_unmasked.any() else is_written

    def select_written(self, values: Any) -> Any:
        return values if self._is_written is None else values[self._is_written]

    def _compute_row_scales(self, magnitudes: Any, is_sampled: bool = False) -> Any:
        if self._is_written is None:
            return _compute_row_medians(magnitudes, is_sampled)
        scales = _compute_row_medians(magnitudes * self._is_written, is_sampled)
        return scales * self._is_written.any(-1, keepdim=True)

    def _compute_base_limit(self, is_sampled: bool) -> Any:
        if self.is_integer or self.expected.numel() == 0:
            return torch.zeros(()).expand(self.expected.shape)
        magnitudes = self.expected.abs()
        if self._is_written is not None:
            magnitudes.nan_to_num_(0, 0)
        row_scales = self._compute_row_scales(magnitudes, is_sampled)
        # GPUs flush subnormal f32 values.
        return magnitudes.mul_(BASE_LIMIT).add_(row_scales * BASE_LIMIT + torch.finfo(torch.float32).tiny)

    def _match_values(self, expected: Any) -> Any:
        is_match = (self.actual - expected).abs_() <= self.limit
        if not is_match.all():
            is_match |= (self.actual == expected) | (self.actual.isnan() & expected.isnan())
        return is_match

    def set_limit(self, limit: Any) -> None:
        self.limit = limit
        self.is_wrong = ~(self._match_values(self.expected) | self.is_unspecified)

    def apply_samples(self, pairs: list[tuple[Any, Any]], single_precision: Any) -> None:
        """`pairs` has the reference's values under opposite noise. `single_precision` may be None."""

        def measure_deviation(sample: Any) -> Any:
            return (sample - self.expected).abs().nan_to_num(0, 0)

        limit = self._compute_base_limit(is_sampled=False)
        if not self.is_integer and pairs:
            # At most one of a pair crosses a tie, so the smaller deviation excludes the jump.
            deviations = torch.stack([torch.minimum(*map(measure_deviation, pair)) for pair in pairs])
            deviation = deviations.square().mean(0).sqrt()
            limit = limit + _DEVIATION_FACTOR * (deviation + self._compute_row_scales(deviation))
        if not self.is_integer and single_precision is not None:
            # Rows of a discontinuous output may differ only by jumps.
            f32_error = self._compute_row_scales(measure_deviation(single_precision))
            limit = limit + torch.minimum(2 * _DEVIATION_FACTOR * f32_error, 16 * limit)
        self.set_limit(limit)

        samples = [sample for pair in pairs for sample in pair]
        is_tied = torch.zeros_like(self.is_wrong)
        for sample in samples:
            is_tied |= self._match_values(sample) & sample.isfinite()
        if self.is_integer and self.actual.dim() > 0 and self.dtype.itemsize > 1:
            # Each of two tied indices matches some sample, even if the kernel returns one of them twice.
            is_selection = torch.stack([*map(has_distinct_values, [self.expected, *samples])]).all(0)
            is_tied &= (has_distinct_values(self.actual) | ~is_selection)[..., None]
        self.tie_count = int((self.is_wrong & is_tied).sum())
        self.is_wrong &= ~is_tied

    def accept_correct_roundings(self) -> None:
        """For an output that integer code rounded, which the unrounded run cannot undo."""
        lower, upper = ((self.expected + sign * self.limit).to(self.dtype).double() for sign in (-1, 1))
        self.is_wrong &= ~((lower <= self.actual) & (self.actual <= upper))

    def compute_width(self) -> float:
        rms = compute_rms(self.select_written(self.expected))
        return compute_rms(self.select_written(self.limit)) / rms if rms and not self.is_integer else 0.0

    def compute_limit_used(self) -> float:
        if self.is_integer:
            return 0.0
        ratios = self.select_written((self.actual - self.expected).abs_().div_(self.limit))
        return float(ratios.max().nan_to_num(math.inf, math.inf)) if ratios.numel() else 0.0

    def is_trivial(self) -> bool:
        """Whether the reference writes no finite value other than zero."""
        return not self.select_written(self.expected).count_nonzero()

    def is_vacuous(self) -> bool:
        """Whether zeros, or an argument that the kernel leaves unchanged, would pass."""
        if self.initial is None and self.compute_width() < 1:
            return False
        baselines = [self.expected] if self.initial is None else [self.expected, self.expected - self.initial]
        return any(self.select_written(baseline.abs() <= self.limit).all() for baseline in baselines)


class ShapeMismatchError(Exception):
    """The kernel's output and the reference's have different shapes."""


def _find_returned_elements(argument: Any, kernel_call: Call, reference_call: Call) -> Any:
    """Returns which elements of `argument` are compared as part of a return value."""
    is_returned = torch.tensor(False)
    for name, output in kernel_call.returned.items():
        if output is None or reference_call.returned[name] is None:
            continue
        if output.untyped_storage().data_ptr() == argument.untyped_storage().data_ptr():
            is_returned = is_returned | torch.isin(compute_addresses(argument), compute_addresses(output))
    return is_returned


class Comparison:
    """All outputs of one unrounded call."""

    def __init__(self, reference: Reference, call: Call, values: Tensors, exact_names: set[str]) -> None:
        """`values` has the unrounded values of the call's outputs and of the arguments that it changed.

        The outputs in `exact_names` must meet the limit. The others may instead be correctly rounded.
        """
        self._reference, self._call, self._values = reference, call, values
        self.unchecked: list[str] = []
        self.outputs = self._compare_outputs()
        # A selection may depend on an earlier one.
        for _ in range(len(self.outputs)):
            if not any(self._adopt_ties(output) for output in self.list_wrong_outputs()):
                break
            self.outputs = self._compare_outputs()
        # The derived limit is at least the base limit, so only a failure needs it.
        if self.list_wrong_outputs():
            self.derive_limits()
        for output in self.list_wrong_outputs():
            if output.dtype in NARROW_FORMATS and output.name not in exact_names:
                output.accept_correct_roundings()

    def list_wrong_outputs(self) -> list[OutputComparison]:
        return [output for output in self.outputs if output.is_wrong.count_nonzero()]

    def _adopt_ties(self, output: OutputComparison) -> bool:
        return not output.expected.is_floating_point() and self._reference.selections.adopt_ties(
            output.expected, output.actual, BASE_LIMIT
        )

    def _compare_outputs(self) -> list[OutputComparison]:
        call, reference_call = self._call, self._reference.evaluate_call()
        if len(call.returned) != len(reference_call.returned):
            raise ValueError(
                f"kernel_fn returns {len(call.returned)} values, and reference_fn returns "
                f"{len(reference_call.returned)}; return None in place of an output that has no reference"
            )
        outputs = []
        self.unchecked = []
        for name, expected in reference_call.tensors.items():
            tensor = call.tensors[name]
            if expected is None:
                self.unchecked += [] if tensor is None else [name]
                continue
            if tensor is None or tensor.shape != expected.shape:
                actual_shape = "is None" if tensor is None else f"has shape {list(tensor.shape)}"
                raise ShapeMismatchError(
                    f"{name} {actual_shape}; the reference's has shape {list(expected.shape)}"
                )
            if expected.dtype in NARROW_FORMATS:
                raise ValueError(
                    f"reference_fn returns {name} as {expected.dtype} from code that cannot be widened to "
                    "f64; convert with Tensor.to or ndarray.astype, or not at all"
                )
            initial = None
            is_unspecified = _find_uninitialised(expected)
            if name in call.arguments:
                initial = widen_tensor(self._reference.arguments.tensors[name])
                is_changed = not torch.equal(view_bits(widen_tensor(expected)), view_bits(initial))
                if not is_changed and name not in self._values:
                    continue
                is_unspecified = torch.tensor(False)
                if not is_changed:
                    # An in-place kernel may have an out-of-place reference.
                    is_unspecified = _find_returned_elements(tensor, call, reference_call)
                    if is_unspecified.all():
                        continue
            actual = self._values.get(name, initial)
            outputs.append(
                OutputComparison(name, tensor.dtype, actual, widen_tensor(expected), initial, is_unspecified)
            )
        return outputs

    def _sample_outputs(self, **options: Any) -> Tensors:
        """Omits the outputs that the changed reference does not give in their usual shape."""
        call = self._reference.try_evaluate_call(**options)
        tensors = call.tensors if call else {}
        samples = {output: widen_tensor(tensor) for output, tensor in tensors.items() if tensor is not None}
        return {
            output.name: samples[output.name].to(output.expected.dtype)
            for output in self.outputs
            if output.name in samples and samples[output.name].shape == output.expected.shape
        }

    def derive_limits(self) -> None:
        pairs = [
            [self._sample_outputs(noise=Noise(sign * _NOISE_AMPLITUDE, seed)) for sign in (1, -1)]
            for seed in range(_NOISE_PAIR_COUNT)
        ]
        single_precision = self._sample_outputs(precision=torch.float32)
        for output in self.outputs:
            name = output.name
            if output.expected.numel() > 0:
                output.apply_samples(
                    [
                        (first[name], second[name])
                        for first, second in pairs
                        if name in first and name in second
                    ],
                    single_precision.get(name),
                )

    def is_sensitive(self, output: OutputComparison, amplitude: float) -> bool:
        """Whether relative errors of `amplitude` change any element of an integer output."""
        samples = (self._sample_outputs(noise=Noise(sign * amplitude, 0)) for sign in (1, -1))
        return any(
            output.name not in sample or not torch.equal(sample[output.name], output.expected)
            for sample in samples
        )
