"""One call of an operator, on the caller's own tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from . import _core
from ._arrays import Array, get_address, infer_array_factory, to_tensor
from ._results import Result

Arrays: TypeAlias = Mapping[str, Array]
Tensors: TypeAlias = dict[str, _core.Tensor]
Value: TypeAlias = int | float | str


def _drop_absent_arrays(arrays: Arrays, role: str) -> Arrays:
    if not isinstance(arrays, Mapping):
        raise ValueError(f"the {role}s must be a dictionary of arrays by name, not a {type(arrays).__name__}")
    return {name: array for name, array in arrays.items() if array is not None}


def _convert_arrays(arrays: Arrays, role: str) -> Tensors:
    tensors = {}
    for name, array in _drop_absent_arrays(arrays, role).items():
        try:
            tensors[name] = to_tensor(array)
        except ValueError as error:
            raise ValueError(f"{role} {name}: {error}") from None
    return tensors


def _find_overwritten_inputs(inputs: Arrays, outputs: Arrays) -> dict[str, str]:
    """The inputs that start where an output does, with that output's name."""
    output_by_address = {
        get_address(array): name for name, array in _drop_absent_arrays(outputs, "output").items()
    }
    output_by_address.pop(0, None)
    addresses = {name: get_address(array) for name, array in _drop_absent_arrays(inputs, "input").items()}
    return {
        name: output_by_address[address]
        for name, address in addresses.items()
        if address in output_by_address
    }


def _convert_parameter(value: Any) -> Value:
    if getattr(value, "ndim", None) == 0 and not isinstance(value, type):
        value = value.item()
    if isinstance(value, int):
        return int(value)
    return value if isinstance(value, float) else str(value)


def _join_names(names: Iterable[str]) -> str:
    return names if isinstance(names, str) else ",".join(names)


def validate_diagnosis_time(diagnosis_time: float) -> None:
    if not diagnosis_time >= 0:
        raise ValueError(f"diagnosis_time is {diagnosis_time}; it must be at least 0")


def _build_contents(
    op: str, arrays: Arrays, before: Tensors, after: Tensors, params: dict[str, Any]
) -> _core.Contents:
    params = {**params, "omitted": _join_names(params.get("omitted") or ()) or None}
    values = {key: _convert_parameter(value) for key, value in params.items() if value is not None}
    attributes: dict[str, str] = {
        key: str(values.pop(key)) for key in ("recipe", "target", "omitted") if key in values
    }
    attributes.setdefault("target", infer_array_factory(arrays.values()).get_target())
    return _core.Contents({"op": op, **attributes}, values, before, after)


def make_contents(op: str, inputs: Arrays, outputs: Arrays, params: dict[str, Any]) -> _core.Contents:
    before, after = _convert_arrays(inputs, "input"), _convert_arrays(outputs, "output")
    for name, output in _find_overwritten_inputs(inputs, outputs).items():
        raise ValueError(
            f"input {name} and output {output} are the same memory, so what it held before the call is lost; "
            "copy it before the call, or use check_call"
        )
    return _build_contents(op, inputs, before, after, params)


def check(
    op: str,
    inputs: Arrays,
    outputs: Arrays,
    *,
    recipe: str | None = None,
    target: str | None = None,
    omitted: Iterable[str] = (),
    diagnosis_time: float = _core.DEFAULT_DIAGNOSIS_TIME,
    **params: object,
) -> Result:
    """Checks the outputs of a call. `inputs` are the tensors as they were before it, caches included.

    Each output that the call writes must be in `outputs` or be named in `omitted`. The search for the cause
    of a mismatch stops after `diagnosis_time` seconds.
    """
    validate_diagnosis_time(diagnosis_time)
    params.update(recipe=recipe, target=target, omitted=omitted)
    return Result.parse(
        _core.check(make_contents(op, inputs, outputs, params), {}, {}, set(), diagnosis_time)
    )


def assert_matches(
    op: str,
    inputs: Arrays,
    outputs: Arrays,
    *,
    recipe: str | None = None,
    target: str | None = None,
    omitted: Iterable[str] = (),
    diagnosis_time: float = _core.DEFAULT_DIAGNOSIS_TIME,
    **params: object,
) -> Result:
    """As `check`, but raises `Mismatch` with the diagnosis."""
    __tracebackhide__ = True
    result = check(
        op,
        inputs,
        outputs,
        recipe=recipe,
        target=target,
        omitted=omitted,
        diagnosis_time=diagnosis_time,
        **params,
    )
    result.assert_passed()
    return result


def check_call(
    op: str,
    fn: Callable[..., Arrays | None],
    inputs: Arrays,
    *,
    recipe: str | None = None,
    target: str | None = None,
    omitted: Iterable[str] = (),
    diagnosis_time: float = _core.DEFAULT_DIAGNOSIS_TIME,
    **params: object,
) -> Result:
    """Copies the inputs, calls `fn(**inputs)` and checks its outputs.

    `fn` returns its outputs by name, and need not return the caches. Every other input must be unchanged,
    unless it is returned as an output. An output that the kernel does not make is returned as None,
    or named in `omitted`.
    """
    validate_diagnosis_time(diagnosis_time)
    before = {name: tensor.clone() for name, tensor in _convert_arrays(inputs, "input").items()}
    returned = fn(**inputs)
    outputs = {} if returned is None else returned
    after = _convert_arrays(outputs, "output")
    overwritten = _find_overwritten_inputs(inputs, outputs)
    inputs_after = _convert_arrays(
        {name: array for name, array in inputs.items() if name not in overwritten}, "input"
    )
    params.update(recipe=recipe, target=target, omitted=omitted)
    contents = _build_contents(op, inputs, before, after, params)
    aliases = {output: name for name, output in overwritten.items()}
    returned_as_none = {name for name, array in outputs.items() if array is None}
    return Result.parse(_core.check(contents, inputs_after, aliases, returned_as_none, diagnosis_time))


def reference(
    op: str, inputs: Arrays, *, recipe: str | None = None, target: str | None = None, **params: object
) -> dict[str, Array]:
    """The model's outputs, whole caches included: PyTorch tensors if an input is one, else NumPy arrays."""
    before = _convert_arrays(inputs, "input")
    outputs = _core.reference(
        _build_contents(op, inputs, before, {}, {**params, "recipe": recipe, "target": target})
    )
    arrays = infer_array_factory(inputs.values())
    return {name: arrays.convert_tensor(tensor) for name, tensor in outputs.items()}
