"""Relative errors that stand for the roundings of another evaluation of the reference."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .operators import view_unique_elements

_HASH_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


@dataclass(frozen=True)
class Noise:
    """Opposite amplitudes with one seed give opposite errors."""

    amplitude: float  # The standard deviation.
    seed: int

    def _compute_factors(self, keys: Any) -> Any:
        for multiplier in _HASH_MULTIPLIERS:
            keys = ((keys ^ (keys >> 32)) + self.seed + 1) * multiplier
        return 1 + keys.double() * (math.sqrt(3) * self.amplitude / 2.0**63)

    def perturb_tensor(self, tensor: Any, is_input: bool = False) -> None:
        """As with a rounding, equal magnitudes stay equal, so that `p == q` is no tie.

        Integers stay exact, since an error in an index would hide a kernel's off-by-one fault.
        """
        tensor = view_unique_elements(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        if tensor.dtype != torch.float64:
            return
        is_inexact = (tensor.frac() != 0) & tensor.isfinite()
        if is_input and is_inexact.any():
            is_inexact = tensor.isfinite()
        factors = self._compute_factors(tensor.abs().view(torch.int64))
        tensor.copy_(torch.where(is_inexact, tensor * factors, tensor))

    def break_ties(self, scores: Any) -> Any:
        """Returns a copy in which equal scores differ."""
        factors = self._compute_factors(torch.arange(scores.numel()).view(scores.shape))
        return scores * factors + (factors - 1) * torch.finfo(torch.float32).tiny
