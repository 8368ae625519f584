"""Verifies LLM inference kernels against bit-accurate models, and diagnoses mismatches."""

from ._calls import assert_matches, check, check_call, reference
from ._core import VERSION as __version__
from ._equivalence.api import (
    EquivalenceResult,
    RoundingContribution,
    assert_equivalent,
    check_equivalence,
)
from ._files import CaseFile, load, save
from ._gpu.results import Finding, KernelError, Launch
from ._gpu.session import EmulatedGpu, capture_launches, emulate_gpu
from ._launcher import Kernel, Unsupported
from ._results import Diagnosis, Mismatch, Report, Result
from ._verify import Case, cases, verify

__all__ = [
    "Case",
    "CaseFile",
    "Diagnosis",
    "EmulatedGpu",
    "EquivalenceResult",
    "Finding",
    "Kernel",
    "KernelError",
    "Launch",
    "Mismatch",
    "Report",
    "Result",
    "RoundingContribution",
    "Unsupported",
    "__version__",
    "assert_equivalent",
    "assert_matches",
    "capture_launches",
    "cases",
    "check",
    "check_call",
    "check_equivalence",
    "emulate_gpu",
    "load",
    "reference",
    "save",
    "verify",
]
