"""Explains a wrong element by the difference between the kernel's dependencies and the reference's."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .._gpu.results import KernelError
from .arguments import format_element
from .comparison import OutputComparison, compute_rms
from .index_statements import list_index_statements
from .sampling import sample_indices
from .sensitivity import Sensitivity
from .source_lines import SourcePosition, list_unique
from .trace import Access, Slice, Trace

# A dependency whose effect is below this fraction of the limit may have underflowed in f32.
_MIN_EFFECT = 2.0**-10
_MIN_SCALED_ELEMENTS = 16
_WRONG_SLICE_COUNT = 4
_OTHER_SLICE_COUNT = 6
# By the rank of a description.
_DEPENDENCY_KINDS = ("wrong-dependency", "missing-dependency", "missing-dependency", "extra-dependency")


@dataclass(frozen=True)
class Cause:
    kind: str
    confidence: str
    text: str
    positions: list[SourcePosition] = field(default_factory=list)  # The most likely first.


@dataclass(frozen=True)
class DependencyDifference:
    argument: str
    extra_loads: Any  # Rows of `Slice.loads`.
    missing_indices: Any


def compare_dependencies(
    sensitivity: Sensitivity, element_slice: Slice, effects: dict[str, Any], min_effect: float
) -> list[DependencyDifference]:
    differences = []
    for name, effect in effects.items():
        loads = element_slice.loads[name]
        loads = loads[loads[:, 3] < 0]
        is_missing = (effect > min_effect) & element_slice.is_complete
        is_missing[loads[:, 0]] = False
        extra_loads, missing_indices = loads[effect[loads[:, 0]] == 0], is_missing.nonzero()[:, 0]
        # An argument may hold its values twice, as some rotary tables do.
        values = sensitivity.inputs[name].flatten()
        if not torch.equal(values[extra_loads[:, 0]].unique(), values[missing_indices].unique()):
            extra_loads = extra_loads[extra_loads[:, 0].argsort(stable=True)]
            differences.append(DependencyDifference(name, extra_loads, missing_indices))
    return differences


def _find_missing_dependencies(
    sensitivity: Sensitivity, element_slice: Slice, output_name: str, flat_index: int
) -> list[DependencyDifference]:
    """For an output that autograd cannot differentiate."""
    differences = []
    for name, values in sensitivity.inputs.items() if element_slice.is_complete else ():
        loads = element_slice.loads[name]
        is_unused = torch.ones(values.numel(), dtype=torch.bool)
        # A large change reaches the element through a maximum too, so discarded loads count as used.
        is_unused[loads[:, 0]] = False
        if name == output_name and element_slice.store is None:
            continue
        index = sensitivity.find_dependency(output_name, flat_index, name, is_unused.nonzero()[:, 0])
        if index is not None:
            differences.append(DependencyDifference(name, loads[:0], torch.tensor([index])))
    return differences


def _format_elements(name: str, shape: Any, flat_indices: Any) -> str:
    other_count = len(flat_indices.unique()) - 1
    return format_element(name, shape, int(flat_indices[0])) + (
        f" and {other_count} more" if other_count else ""
    )


def explain_findings(error: KernelError) -> Cause:
    first, *others = (SourcePosition(finding.path, finding.line) for finding in error.findings)
    positions = list_unique([first, *list_index_statements(first), *others])
    return Cause(error.findings[0].kind, "confirmed", str(error), positions)


def _make_store_cause(kind: str, text: str, store: Access) -> Cause:
    return Cause(kind, "confirmed", text, list_unique([store.position, *store.list_index_positions()]))


@dataclass(frozen=True)
class _Description:
    """One argument's difference, in words."""

    rank: int  # Lower for stronger evidence.
    text: str
    access: Access | None = None  # The load that is most likely wrong.
    cut_position: SourcePosition | None = None


class _OutputExplainer:
    def __init__(self, trace: Trace, sensitivity: Sensitivity, output: OutputComparison) -> None:
        self._sensitivity, self._output = sensitivity, output
        self._get_slice = functools.cache(functools.partial(trace.compute_slice, output.name))

    def _format_element(self, flat_index: int) -> str:
        return format_element(self._output.name, self._output.expected.shape, flat_index)

    def _iterate_other_slices(self, flat_index: int) -> Iterator[tuple[int, Slice]]:
        """Starts with the nearest right element."""
        output = self._output
        is_written = (
            torch.ones_like(output.is_wrong) if output.initial is None else output.expected != output.initial
        )
        right_indices = (is_written & ~output.is_wrong).flatten().nonzero()[:, 0]
        nearest = right_indices[(right_indices - flat_index).abs().argsort()[:1]].tolist()
        for index in [*nearest, *sample_indices(is_written, _OTHER_SLICE_COUNT)]:
            yield index, self._get_slice(index)

    def _describe_difference(self, flat_index: int, difference: DependencyDifference) -> _Description:
        name, extra_loads, missing_indices = (
            difference.argument,
            difference.extra_loads,
            difference.missing_indices,
        )
        element, element_slice = self._format_element(flat_index), self._get_slice(flat_index)
        shape = self._sensitivity.inputs[name].shape
        missing = _format_elements(name, shape, missing_indices) if len(missing_indices) else None
        if len(extra_loads):
            access = element_slice.get_access(extra_loads[0])
            text = f"{element} uses {_format_elements(name, shape, extra_loads[:, 0])}, "
            text += f"loaded by {access or 'PyTorch'}; the reference "
            # An extra dependency alone says least, since its terms may cancel.
            return (
                _Description(0, f"{text}uses {missing}", access)
                if missing
                else _Description(3, f"{text}does not", access)
            )

        text = f"{element} does not use {missing}; the reference does"
        other_slices = (other for _, other in self._iterate_other_slices(flat_index))
        for loading_slice in itertools.chain([element_slice], other_slices):
            loads = loading_slice.loads[name]
            if len(loads) == 0:
                continue
            nearest = loads[(loads[:, 0] - missing_indices[0]).abs().argmin()]
            access = loading_slice.get_access(nearest)
            if loading_slice is element_slice and nearest[0] == missing_indices[0]:
                # A zero factor that discards it may result from another difference.
                cut_position = element_slice.cut_positions[int(nearest[3])]
                text += f". It is loaded by {access or 'PyTorch'} and discarded at {cut_position}"
                return _Description(2, text, access, cut_position)
            text += f". {format_element(name, shape, int(nearest[0]))} is loaded by {access or 'PyTorch'}"
            return _Description(1, text, access)
        return _Description(1, text)

    def _explain_differences(
        self, flat_index: int, differences: list[DependencyDifference]
    ) -> tuple[int, Cause]:
        element_slice = self._get_slice(flat_index)
        descriptions = sorted(
            (self._describe_difference(flat_index, each) for each in differences), key=lambda each: each.rank
        )
        rank = descriptions[0].rank
        descriptions = [each for each in descriptions if each.rank <= max(rank, 1)]
        texts = [each.text for each in descriptions]
        accesses = [each.access for each in descriptions if each.access]
        if element_slice.store and all(each.rank == 0 for each in descriptions):
            # The value may be right for another element.
            texts.append(f"it is stored by {element_slice.store}")
            accesses.append(element_slice.store)

        # A line that also computes the index of a correct load is a less likely cause.
        shared_positions = {
            position
            for name in self._sensitivity.inputs.keys() - {each.argument for each in differences}
            for load in element_slice.loads[name][:1]
            if (access := element_slice.get_access(load))
            for position in access.list_index_positions()
        }
        positions = [
            position
            for each in descriptions
            if each.cut_position
            for position in (each.cut_position, *list_index_statements(each.cut_position))
        ]
        for access in accesses:
            positions += [access.position, *access.list_index_positions()]
        positions[1:] = sorted(positions[1:], key=shared_positions.__contains__)
        return rank, Cause(_DEPENDENCY_KINDS[rank], "likely", "\n".join(texts), list_unique(positions))

    def _find_store_fault(self, flat_index: int) -> Cause | None:
        output, element_slice = self._output, self._get_slice(flat_index)
        element, store = self._format_element(flat_index), element_slice.store
        if store and output.initial is not None:
            expected, initial = (
                each.flatten()[flat_index].double() for each in (output.expected, output.initial)
            )
            if torch.isclose(expected, initial, rtol=0, atol=0, equal_nan=True):
                text = f"{element} is stored by {store}; the reference leaves it unchanged"
                return _make_store_cause("stray-write", text, store)
        if store or not element_slice.is_complete:
            return None
        for index, other_slice in self._iterate_other_slices(flat_index):
            if other_slice.store:
                text = f"no launch writes {element}; "
                text += f"{self._format_element(index)} is stored by {other_slice.store}"
                return _make_store_cause("not-written", text, other_slice.store)
        return None

    def _find_truncation(self, flat_index: int) -> Cause | None:
        output, positions = self._output, self._get_slice(flat_index).truncated_positions
        max_error = 4 * torch.finfo(torch.bfloat16).eps * compute_rms(output.select_written(output.expected))
        if (
            not positions
            or not compute_rms(output.select_written(output.actual - output.expected)) <= max_error
        ):
            return None
        text = (
            f"the low 16 bits of the f32 value from {positions[0]} are discarded, which truncates it to bf16"
        )
        return Cause("truncation", "confirmed", text, list_unique(positions))

    def _find_common_factor(self) -> float | None:
        output = self._output
        actual, expected, limit = (
            each[output.is_wrong] for each in (output.actual, output.expected, output.limit)
        )
        if output.is_integer or len(expected.unique()) < _MIN_SCALED_ELEMENTS:
            return None
        factor = float((actual * expected).sum() / expected.square().sum())
        return factor if factor and compute_rms(actual / factor - expected) < compute_rms(limit) else None

    def find_cause(self) -> Cause:
        output = self._output
        errors = ((output.actual - output.expected).abs().double() * output.is_wrong).nan_to_num(0, 0)
        largest = [int(errors.argmax())] if errors.any() else []
        indices = list(dict.fromkeys(largest + sample_indices(output.is_wrong, _WRONG_SLICE_COUNT)))
        ranked_causes = []
        for index in indices:
            if cause := self._find_truncation(index) or self._find_store_fault(index):
                return cause
            element_slice = self._get_slice(index)
            effects = self._sensitivity.compute_effects(output.name, [index])
            differences = []
            if effects is not None:
                min_effect = _MIN_EFFECT * float(output.limit.flatten()[index])
                differences = compare_dependencies(self._sensitivity, element_slice, effects, min_effect)
            elif index == indices[0]:
                differences = _find_missing_dependencies(self._sensitivity, element_slice, output.name, index)
            if differences:
                ranked_causes.append(self._explain_differences(index, differences))

        # A zero factor or a cancellation may occur in one element by chance.
        if 2 * len(ranked_causes) <= len(indices):
            ranked_causes = [each for each in ranked_causes if each[0] <= 1]
        rank, cause = min(ranked_causes, key=lambda each: each[0], default=(len(_DEPENDENCY_KINDS), None))
        positions = list_unique(self._get_slice(indices[0]).positions)
        if rank >= _DEPENDENCY_KINDS.index("extra-dependency") and (factor := self._find_common_factor()):
            text = f"the wrong elements of {output.name} are {factor:.6g} times the reference's"
            return Cause("scaled", "confirmed", text, positions)
        text = f"the trace finds no wrong input of {self._format_element(indices[0])}"
        return cause or Cause("unknown", "none", text, positions)


def explain_output(trace: Trace, sensitivity: Sensitivity, output: OutputComparison) -> Cause:
    return _OutputExplainer(trace, sensitivity, output).find_cause()
