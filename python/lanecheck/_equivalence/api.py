"""The public functions. They import PyTorch and Triton when they are called."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .._gpu.session import AutotunePolicy, emulate_gpu, get_active_gpu, is_emulating
from .._results import Result

ROUNDING_FAULTS = ("truncation", "narrow-accumulator", "narrow-overflow", "rounding-amplified")


@dataclass(frozen=True)
class RoundingContribution:
    """The error that the roundings of one source line cause on their own, in the output that has most."""

    path: str
    line: int
    formats: tuple[str, ...]
    output: str
    error: float  # RMS, over the output's RMS.
    bias: float  # The mean change of magnitude, over the mean magnitude.


@dataclass(frozen=True, repr=False)
class EquivalenceResult(Result):
    _rank_roundings: Callable[[], list[RoundingContribution]] = field(default=list, compare=False)

    def rank_roundings(self) -> list[RoundingContribution]:
        """Runs the kernel once for each source line that rounds, and returns the largest error first."""
        return self._rank_roundings()


def check_equivalence(
    kernel_fn: Callable[..., Any],
    reference_fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    autotune: AutotunePolicy = "first",
    timeout: float = 600,
    allow: Iterable[str] = (),
) -> EquivalenceResult:
    """Compares `kernel_fn(*args)` on the emulator with `reference_fn(*args)` in f64, under a derived limit.

    Each function gets copies of `args`. Its return values and the arguments that it changes are compared.
    `target` defaults to that of the enclosing `emulate_gpu`, or else "sm90". `autotune` and `timeout` are
    those of `emulate_gpu`. `allow` lists the kinds of rounding fault that the kernel has by design.
    """
    allowed_faults = frozenset([allow] if isinstance(allow, str) else allow)
    for kind in allowed_faults.difference(ROUNDING_FAULTS):
        raise ValueError(f"allow contains {kind!r}; it may contain only {', '.join(ROUNDING_FAULTS)}")
    for name, function in (("kernel_fn", kernel_fn), ("reference_fn", reference_fn)):
        if not callable(function):
            raise TypeError(f"{name} is a {type(function).__name__}; it must be a function of *args")
    if autotune == "all":
        raise ValueError("autotune is 'all', but a check compares one configuration; pass each index in turn")
    if target is None:
        target = get_active_gpu().device.target if is_emulating() else "sm90"
    gpu_options: dict[str, Any] = {"target": target, "autotune": autotune, "timeout": timeout}
    with emulate_gpu(**gpu_options):
        from .verdict import compute_verdict

        return compute_verdict(kernel_fn, reference_fn, args, gpu_options, allowed_faults)


def assert_equivalent(
    kernel_fn: Callable[..., Any], reference_fn: Callable[..., Any], *args: Any, **options: Any
) -> EquivalenceResult:
    """As `check_equivalence`, but raises `Mismatch` unless the verdict is `bounded`."""
    __tracebackhide__ = True
    result = check_equivalence(kernel_fn, reference_fn, *args, **options)
    result.assert_passed()
    return result
