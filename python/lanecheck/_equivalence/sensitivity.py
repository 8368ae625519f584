"""Finds the argument elements on which an element of the reference's output depends."""

import functools
from typing import Any

import torch

from .arguments import Tensors, widen_tensor
from .comparison import compute_rms
from .operators import FLOAT_DTYPES
from .reference import Reference


class Sensitivity:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.inputs: Tensors = {
            name: tensor.detach().double()
            for name, tensor in reference.arguments.tensors.items()
            if tensor.dtype in FLOAT_DTYPES and tensor.numel() > 0
        }
        self._scales = {name: compute_rms(tensor.nan_to_num(0, 0, 0)) for name, tensor in self.inputs.items()}

    @functools.cached_property
    def _graph(self) -> tuple[Tensors, Tensors]:
        """The leaves and the outputs of a differentiable run."""
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in self.inputs.items()}
        # Saving copies lets the reference overwrite its intermediate values.
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.detach().clone(), lambda copy: copy
        )
        with torch.enable_grad(), hooks:
            inputs = {
                name: each.clone() for name, each in (self._reference.arguments.tensors | leaves).items()
            }
            call = self._reference.try_evaluate_call(inputs=inputs)
        return leaves, call.tensors if call else {}

    def compute_effects(self, output_name: str, flat_indices: list[int]) -> Tensors | None:
        """For each flattened argument, how much the elements' sum changes if a value changes by its RMS.

        Returns None if autograd cannot tell.
        """
        leaves, outputs = self._graph
        output = outputs.get(output_name)
        if output is None or not output.requires_grad or output.is_complex() or not leaves:
            return None
        try:
            with torch.enable_grad():
                total = output.flatten()[flat_indices].sum()
            gradients = torch.autograd.grad(total, [*leaves.values()], retain_graph=True, allow_unused=True)
        except RuntimeError:  # An operator has no derivative.
            return None
        if all(gradient is None or not gradient.count_nonzero() for gradient in gradients):
            return None  # The output is piecewise constant.
        return {
            name: torch.zeros(leaf.numel())
            if gradient is None
            else gradient.flatten().abs().nan_to_num_(0).mul_(self._scales[name] or 1)
            for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
        }

    def find_dependency(self, output_name: str, flat_index: int, name: str, candidates: Any) -> int | None:
        """Bisects the flat indices `candidates` of an argument for one whose change changes the element."""

        def evaluate_element(changed_indices: Any) -> Any:
            inputs = self._reference.arguments.copy_tensors(torch.float64)
            values = self.inputs[name].flatten().clone()
            values[changed_indices] = values[changed_indices] * -0.75 + self._scales[name] * 0.5
            inputs[name] = values.view(inputs[name].shape)
            call = self._reference.try_evaluate_call(inputs=inputs)
            return widen_tensor(call.tensors[output_name]).flatten()[flat_index] if call else None

        original = evaluate_element(candidates[:0])

        def has_effect(indices: Any) -> bool:
            value = evaluate_element(indices)
            return value is not None and bool((value - original).abs() > 1e-9 * original.abs())

        if original is None or len(candidates) == 0 or not has_effect(candidates):
            return None
        while len(candidates) > 1:
            first_half, second_half = candidates.tensor_split(2)
            candidates = first_half if has_effect(first_half) else second_half
        return int(candidates[0]) if has_effect(candidates) else None
