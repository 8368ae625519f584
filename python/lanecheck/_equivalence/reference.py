"""Evaluates the user's reference in one precision, with its internal roundings removed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ml_dtypes
import numpy as np
import torch

from .._gpu.patching import patch_attributes
from .._gpu.session import get_active_gpu
from .arguments import Arguments, Call, Tensors, convert_dtype, make_array
from .noise import Noise
from .operators import (
    FLOAT_DTYPES,
    NARROW_FORMATS,
    EagerDispatchMode,
    get_operator_name,
    is_allocation_operator,
    is_exact_operator,
    is_metadata_operator,
    list_mutated_tensors,
    list_tensors,
    map_leaves,
)
from .selections import SelectionLog, is_selection
from .source_lines import find_caller

_aten = torch.ops.aten

# An attribute of a widened storage: the dtype that the reference takes it to have.
_NOMINAL_DTYPE = "_lanecheck_nominal_dtype"
# An attribute of a storage that the reference takes for a view, although it holds a rounded copy.
_IS_ROUNDED_COPY = "_lanecheck_is_rounded_copy"


class UnsupportedReferenceError(ValueError):
    def __init__(self, action: str) -> None:
        position = find_caller()
        super().__init__(
            f"reference_fn cannot be evaluated in f64: it {action} at {position}\n{position.format_source()}"
        )


class _PrecisionMode(EagerDispatchMode):
    """Every floating-point tensor has the dtype `precision`, whichever the reference asks for."""

    def __init__(self, precision: Any, noise: Noise | None, selections: SelectionLog) -> None:
        super().__init__()
        self.precision, self.noise, self.selections = precision, noise, selections
        self.operator_names: set[str] = set()

    def _convert_argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = convert_dtype(value.dtype, self.precision)
            return value if dtype == value.dtype else value.to(dtype)
        return convert_dtype(value, self.precision) if isinstance(value, torch.dtype) else value

    def _reinterpret_bits(self, tensor: Any, dtype: Any) -> Any:
        if tensor.dtype not in FLOAT_DTYPES:
            return tensor.view(dtype)
        nominal_dtype = getattr(tensor.untyped_storage(), _NOMINAL_DTYPE, None)
        if dtype in (nominal_dtype, tensor.dtype):
            return tensor.view(tensor.dtype)
        if nominal_dtype is None and dtype.itemsize >= 4:
            nominal_dtype = torch.float32 if dtype.itemsize == 4 else tensor.dtype
        if nominal_dtype is None:
            raise UnsupportedReferenceError(f"views a computed value as {dtype}")
        bits = tensor.to(nominal_dtype, copy=True).view(dtype)
        setattr(bits.untyped_storage(), _IS_ROUNDED_COPY, True)
        return bits

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is _aten.view.dtype:
            return self._reinterpret_bits(*args)
        if operator is _aten.lift_fresh.default:
            return self._convert_argument(args[0])
        if is_metadata_operator(operator):
            return operator(*args, **kwargs)
        for tensor in list_mutated_tensors(operator, args, kwargs):
            is_copy = hasattr(tensor.untyped_storage(), _IS_ROUNDED_COPY)
            if is_copy or tensor.dtype != convert_dtype(tensor.dtype, self.precision):
                raise UnsupportedReferenceError(
                    f"writes to a {tensor.dtype} tensor that is a global or a view of another dtype"
                )
        self.operator_names.add(get_operator_name(operator))
        requested_dtype = kwargs.get("dtype")
        args, kwargs = map_leaves(self._convert_argument, (args, kwargs))
        if is_selection(operator, args):
            return self.selections.run_selection(operator, args, kwargs, self.noise)
        result = operator(*args, **kwargs)

        if get_operator_name(operator) == "_to_copy" and requested_dtype in NARROW_FORMATS:
            setattr(result.untyped_storage(), _NOMINAL_DTYPE, requested_dtype)
            limit = torch.finfo(requested_dtype).max
            if requested_dtype.itemsize == 1 and bool((result.abs() > limit).any()):
                result.clamp_(-limit, limit)  # GPUs saturate.
        if self.noise and not (is_exact_operator(operator) or is_allocation_operator(operator)):
            for tensor in list_tensors(result):
                self.noise.perturb_tensor(tensor)
        return result


def _make_array_class(precision: Any, noise: Noise | None) -> Any:
    """Does for NumPy what `_PrecisionMode` does for PyTorch, on the arrays that derive from an argument."""
    array_dtype = np.dtype(f"float{8 * precision.itemsize}")

    def convert_array_dtype(dtype: Any) -> Any:
        name = np.dtype(dtype).name
        return array_dtype if name.startswith(("float", "bfloat")) and "e8m0" not in name else dtype

    class ReferenceArray(np.ndarray[Any, Any]):
        def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
            result = super().astype(convert_array_dtype(dtype), *args, **kwargs)
            if np.dtype(dtype).name.startswith("float8_e") and result.dtype == array_dtype:
                limit = float(ml_dtypes.finfo(dtype).max)
                return result.clip(-limit, limit)
            return result

        def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
            if kwargs.get("dtype") is not None:
                kwargs = {**kwargs, "dtype": convert_array_dtype(kwargs["dtype"])}
            result = super().__array_function__(function, types, args, kwargs)
            return result.view(ReferenceArray) if type(result) is np.ndarray else result

        def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
            is_rounded = context and context[0] not in (np.maximum, np.minimum, np.absolute, np.negative)
            if noise and is_rounded and array.dtype == np.float64 and min(array.strides, default=0) >= 0:
                with torch._C._DisableTorchDispatch():
                    noise.perturb_tensor(torch.from_numpy(array))
            return array[()] if return_scalar else array.view(ReferenceArray)

    return ReferenceArray


class Reference:
    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self.function, self.arguments = function, arguments
        self.selections = SelectionLog()
        self.operator_names: set[str] = set()

    def evaluate_call(
        self, precision: Any = torch.float64, noise: Noise | None = None, inputs: Tensors | None = None
    ) -> Call:
        """`inputs` defaults to copies of the arguments."""
        if inputs is None:
            inputs = self.arguments.copy_tensors(precision)
        for name, tensor in inputs.items():
            setattr(tensor.untyped_storage(), _NOMINAL_DTYPE, self.arguments.tensors[name].dtype)
            if noise:
                noise.perturb_tensor(tensor, is_input=True)
        array_class = _make_array_class(precision, noise)
        convert_to_numpy = torch.Tensor.numpy
        launches = get_active_gpu().launches
        launch_count = len(launches)
        self.selections.start_run()
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(precision)
            patch_attributes(
                stack,
                torch.Tensor,
                numpy=lambda tensor, **kwargs: convert_to_numpy(tensor, **kwargs).view(array_class),
            )
            mode = stack.enter_context(_PrecisionMode(precision, noise, self.selections))
            return_value = self.arguments.call_function(
                self.function, inputs, lambda tensor: make_array(tensor).view(array_class)
            )
        self.operator_names |= mode.operator_names
        if len(launches) > launch_count:
            raise ValueError(
                f"reference_fn launches the kernel {launches[-1].name}; it must use only PyTorch or NumPy"
            )
        return Call(inputs, self.arguments.name_outputs(return_value))

    def try_evaluate_call(self, **options: Any) -> Call | None:
        """For changed inputs or precision, which the reference's own assertions may reject."""
        try:
            return self.evaluate_call(**options)
        except (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            return None
