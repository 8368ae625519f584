"""Looks for wrong dependencies of right elements, such as a lost key whose weight is small."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

from .arguments import Arguments, Tensors
from .causes import compare_dependencies
from .comparison import Comparison, OutputComparison
from .kernel_runs import KernelRunner
from .operators import view_unique_elements
from .reference import Reference
from .sampling import sample_indices
from .sensitivity import Sensitivity

_SAMPLE_COUNT = 3
# Effects over the limit, each with the fraction of an argument's dependencies that may be smaller by chance.
# Losing one of those would change some other element.
_CHANCE_FRACTIONS = ((1.0, 0.3), (2.0**-10, 0.002))
# A factor keeps an argument's signs and symmetries, which a kernel may assume.
SCALE_DIVISOR = 16
# Smaller inputs make negligible weights visible only if the weights are exponentials.
_EXPONENTIAL_OPERATOR = re.compile(r"exp2?$|softmax|attention")


@dataclass(frozen=True)
class Proposal:
    """Arguments on which a difference in dependencies may change a value."""

    scaled_name: str
    arguments: Arguments
    elements: list[tuple[str, int]]


def _find_hidden_effects(
    sensitivity: Sensitivity, output: OutputComparison, flat_indices: list[int]
) -> Tensors:
    """Returns the effects of the arguments of which many are below the elements' limit."""
    limit = float(output.limit.flatten()[flat_indices].median())
    return {
        name: effect
        for name, effect in (sensitivity.compute_effects(output.name, flat_indices) or {}).items()
        if any(
            (effect[effect > 0] < ratio * limit).double().mean() > fraction
            for ratio, fraction in _CHANCE_FRACTIONS
        )
    }


def propose_arguments(
    runner: KernelRunner, reference: Reference, comparison: Comparison
) -> Iterator[Proposal]:
    if not any(map(_EXPONENTIAL_OPERATOR.search, reference.operator_names)):
        return
    sensitivity = Sensitivity(reference)
    elements: dict[str, list[tuple[str, int]]] = {}
    for output in comparison.outputs:
        if output.is_integer:
            continue

        is_written = output.expected.isfinite() & (
            output.expected != (0 if output.initial is None else output.initial)
        )
        probed_indices = sample_indices(is_written, _SAMPLE_COUNT)
        if not probed_indices or not _find_hidden_effects(sensitivity, output, probed_indices):
            continue
        for index, element_slice in runner.sample_slices(output.name, is_written, _SAMPLE_COUNT):
            effects = _find_hidden_effects(sensitivity, output, [index])
            for difference in compare_dependencies(sensitivity, element_slice, effects, 0):
                elements.setdefault(difference.argument, []).append((output.name, index))
    for name, differing_elements in elements.items():
        arguments = copy.copy(runner.arguments)
        arguments.tensors = arguments.copy_tensors()
        scaled = view_unique_elements(arguments.tensors[name])
        scaled.copy_(scaled.double() / SCALE_DIVISOR)
        yield Proposal(name, arguments, differing_elements)
