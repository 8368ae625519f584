"""Runs the steps of a check, and reports the result."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .._gpu.results import KernelError
from .._gpu.session import emulate_gpu
from .._results import Diagnosis, Verdict
from .api import EquivalenceResult, RoundingContribution
from .arguments import Arguments, format_element
from .causes import Cause, explain_findings, explain_output
from .comparison import Comparison, OutputComparison, ShapeMismatchError, compute_rms
from .hidden_dependencies import SCALE_DIVISOR, propose_arguments
from .kernel_runs import KernelRunner, UnroundedCall
from .reference import Reference
from .rounding import RoundingAnalysis, get_max_error
from .sensitivity import Sensitivity

_MAX_LISTED_ELEMENTS = 5
_MAX_LISTED_LINES = 8
_WEAK_CAUSES = ("unknown", "extra-dependency")


@dataclass
class _Report:
    """Accumulates the text and the entry of a JSON report."""

    id: str
    lines: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    rank_roundings: Callable[[], list[RoundingContribution]] = list

    def add_comparison(self, comparison: Comparison) -> None:
        floats = [output for output in comparison.outputs if not output.is_integer]
        widths = {output.name: output.compute_width() for output in floats}
        limits_used = {output.name: output.compute_limit_used() for output in floats}
        self.details |= {"bound_width": widths, "bound_used": limits_used, "unchecked": comparison.unchecked}
        for output in comparison.outputs:
            name = output.name
            limit = f"a limit of {widths[name]:.2g} of its RMS" if name in widths else "exact comparison"
            wrong_indices = output.is_wrong.flatten().nonzero()[:, 0]
            if len(wrong_indices):
                self.lines.append(
                    f"{name}: {len(wrong_indices):,} of {output.expected.numel():,} elements fail {limit}"
                )
                self._add_difference(output, wrong_indices)
            else:
                ties = f", but for {output.tie_count:,} at ties" if output.tie_count else ""
                self.lines.append(f"{name}: passes {limit}{ties}")
        self.lines += [
            f"{name}: not checked, since the reference returns None" for name in comparison.unchecked
        ]

    def _add_difference(self, output: OutputComparison, wrong_indices: Any) -> None:
        shape, elements = output.expected.shape, []
        for index in wrong_indices[:_MAX_LISTED_ELEMENTS].tolist():
            actual, expected = (each.flatten()[index].item() for each in (output.actual, output.expected))
            coordinates = [*map(int, np.unravel_index(index, tuple(shape)))]
            elements.append({"at": coordinates, "got": actual, "expected": expected})
            self.lines.append(
                f"    {format_element(output.name, shape, index)} is {actual:.8g}, expected {expected:.8g}"
            )
        self.details.setdefault("differences", []).append(
            {
                "tensor": output.name,
                "count": len(wrong_indices),
                "of": output.expected.numel(),
                "first": elements,
            }
        )

    def add_rounding(self, analysis: RoundingAnalysis, comparison: Comparison) -> None:
        self.details["rounding"] = {name: error._asdict() for name, error in analysis.errors.items()}
        for output in comparison.outputs:
            error, bias = analysis.errors[output.name]
            if error and output.is_integer:
                self.lines.append(f"{output.name}: rounding changes {error:.2%} of its elements")
            elif error:
                self.lines.append(f"{output.name}: rounding error {error:.2g} of its RMS, bias {bias:+.2g}")

    def make_mismatch(self, cause: Cause) -> EquivalenceResult:
        diagnosis = Diagnosis(cause.kind, cause.confidence, cause.text)
        self.details["diagnosis"] = vars(diagnosis) | {"lines": [each._asdict() for each in cause.positions]}
        self.lines.append(str(diagnosis))
        self.lines += [position.format_source() for position in cause.positions[:_MAX_LISTED_LINES]]
        return self.make_result("mismatch", diagnosis)

    def make_result(
        self, verdict: Verdict, diagnosis: Diagnosis | None = None, reason: str | None = None
    ) -> EquivalenceResult:
        headline = f"{self.id}: no verdict: {reason}" if reason else f"{self.id}: {verdict}"
        text = "\n".join([headline, *self.lines]).replace("\n", "\n  ")
        details = (
            {"id": self.id, "verdict": verdict, "text": text}
            | self.details
            | ({"reason": reason} if reason else {})
        )
        unchecked = tuple(self.details.get("unchecked", ()))
        return EquivalenceResult(
            self.id, verdict, None, diagnosis, reason, unchecked, details, self.rank_roundings
        )


def _compare_unrounded(runner: KernelRunner, reference: Reference) -> tuple[UnroundedCall, Comparison]:
    unrounded = runner.run_unrounded()
    # An output without tags may be a lost value, which must not pass for a correctly rounded one.
    exact_names = set(unrounded.values) if unrounded.loss_positions else unrounded.tagged_names
    return unrounded, Comparison(reference, unrounded.call, unrounded.values, exact_names)


def _may_result_from_losses(unrounded: UnroundedCall, comparison: Comparison) -> bool:
    """Whether the differences are as small as the roundings that the unrounded run could not omit."""
    max_error = get_max_error(unrounded.roundings)

    def is_small(output: OutputComparison) -> bool:
        if output.is_integer:
            return bool(output.is_wrong.double().mean() <= math.sqrt(max_error)) and comparison.is_sensitive(
                output, max_error
            )
        errors = (output.actual - output.expected)[output.is_wrong]
        expected = output.select_written(output.expected)
        return bool(errors.norm() <= max_error * compute_rms(expected) * math.sqrt(expected.numel()))

    return bool(unrounded.loss_positions) and all(map(is_small, comparison.list_wrong_outputs()))


def _report_differences(
    report: _Report,
    runner: KernelRunner,
    reference: Reference,
    unrounded: UnroundedCall,
    comparison: Comparison,
) -> EquivalenceResult:
    report.add_comparison(comparison)
    sensitivity = Sensitivity(reference)
    causes = (
        explain_output(runner.full_trace, sensitivity, each) for each in comparison.list_wrong_outputs()
    )
    cause = next(causes)
    if cause.kind in _WEAK_CAUSES:
        cause = next((each for each in causes if each.kind not in _WEAK_CAUSES), cause)
    if cause.confidence != "confirmed" and _may_result_from_losses(unrounded, comparison):
        report.lines += [position.format_source() for position in unrounded.loss_positions]
        return report.make_result(
            "skipped",
            reason=f"{', '.join(map(str, unrounded.loss_positions))} uses the bits of a rounded value, "
            "which may explain the differences",
        )
    return report.make_mismatch(cause)


def _check_hidden_dependencies(
    report: _Report, runner: KernelRunner, reference: Reference, comparison: Comparison
) -> EquivalenceResult | None:
    """A difference in dependencies fails the check only if the same element is wrong on other arguments."""
    for proposal in propose_arguments(runner, reference, comparison):
        scaled_runner = KernelRunner(runner.function, proposal.arguments, runner.gpu_options)
        scaled_reference = Reference(reference.function, proposal.arguments)
        if scaled_reference.try_evaluate_call() is None:
            continue
        try:
            unrounded, scaled = _compare_unrounded(scaled_runner, scaled_reference)
        except (KernelError, ShapeMismatchError):  # The scaled argument may break a precondition.
            continue
        is_wrong = {output.name: output.is_wrong.flatten() for output in scaled.list_wrong_outputs()}
        if any(name in is_wrong and is_wrong[name][index] for name, index in proposal.elements):
            report.details["scaled_argument"] = proposal.scaled_name
            report.lines.append(
                "the values pass, but the kernel and the reference use different inputs; "
                f"with {proposal.scaled_name} divided by {SCALE_DIVISOR}:"
            )
            return _report_differences(report, scaled_runner, scaled_reference, unrounded, scaled)
    return None


def _run_check(
    report: _Report, runner: KernelRunner, reference: Reference, allowed_faults: Collection[str]
) -> EquivalenceResult:
    try:
        real_call, launches = runner.run_checked()
    except KernelError as error:
        return report.make_mismatch(explain_findings(error))
    report.details["kernels"] = list(dict.fromkeys(launch.name for launch in launches))
    if not launches:
        return report.make_result("skipped", reason="kernel_fn launched no kernel on the emulator")
    try:
        unrounded, comparison = _compare_unrounded(runner, reference)
    except ShapeMismatchError as error:
        return report.make_mismatch(Cause("wrong-shape", "confirmed", str(error)))
    except KernelError as error:
        return report.make_result("skipped", reason=f"only the unrounded run breaks a rule: {error}")
    if comparison.list_wrong_outputs():
        return _report_differences(report, runner, reference, unrounded, comparison)

    informative_outputs = [output for output in comparison.outputs if not output.is_trivial()]
    if not informative_outputs:
        return report.make_result(
            "skipped", reason="the reference returns and writes no finite value but zero"
        )
    for output in informative_outputs:
        if output.is_vacuous():
            report.add_comparison(comparison)
            return report.make_result(
                "skipped", reason=f"the limit of {output.name} admits zeros or unchanged values"
            )
    if (result := _check_hidden_dependencies(report, runner, reference, comparison)) is not None:
        return result

    analysis = RoundingAnalysis(runner, real_call, unrounded, comparison)

    def rank_roundings() -> list[RoundingContribution]:
        with emulate_gpu(**runner.gpu_options):
            return analysis.rank_roundings()

    report.rank_roundings = rank_roundings
    report.add_comparison(comparison)
    report.add_rounding(analysis, comparison)
    fault = analysis.find_fault(allowed_faults)
    return report.make_mismatch(fault) if fault else report.make_result("bounded")


def compute_verdict(
    kernel_fn: Callable[..., Any],
    reference_fn: Callable[..., Any],
    args: Sequence[Any],
    gpu_options: dict[str, Any],
    allowed_faults: Collection[str],
) -> EquivalenceResult:
    """Must be called inside `emulate_gpu`."""
    report = _Report(getattr(kernel_fn, "__name__", "kernel_fn"), details={"target": gpu_options["target"]})
    # Tensors of inference mode could not be differentiated.
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        arguments = Arguments(args, (kernel_fn, reference_fn))
        runner = KernelRunner(kernel_fn, arguments, gpu_options)
        result = _run_check(report, runner, Reference(reference_fn, arguments), allowed_faults)
    runner.release_traces()
    return result
