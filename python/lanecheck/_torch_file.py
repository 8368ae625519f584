"""Converts a file from torch.save to safetensors, which the C++ reader understands."""

import json
import os
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

_SAFETENSORS_TYPES = {
    "torch.bfloat16": "BF16",
    **{f"torch.{name}": "U8" for name in ("bool", "float4_e2m1fn_x2", "float8_e8m0fnu")},
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "torch.float8_e4m3fn": "F8_E4M3",
    **{f"torch.float8_{name}": f"F8_{name.upper()}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
}


def is_torch_file(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (OSError, NotImplementedError, zipfile.BadZipFile):
        return False  # the C++ reader reports the cause


def _load_dictionary(path: str) -> Mapping[Any, Any]:
    try:
        import torch
    except ImportError:
        raise ValueError(f"is a PyTorch file, but {sys.executable} cannot import torch") from None
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "torch.load(weights_only=True) rejects it; save only dictionaries, tensors, numbers and strings"
        ) from None
    except Exception as error:  # a damaged pickle raises exceptions of any type
        raise ValueError(f"torch.load failed: {' '.join(str(error).split())}") from None
    if not isinstance(contents, Mapping):
        raise ValueError(f"holds a {type(contents).__name__}; save a dictionary with inputs and outputs")
    return contents


def _flatten_entries(contents: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in contents.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield str(key), value


def _format_metadata(key: str, value: Any) -> str:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if key == "omitted" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if not isinstance(value, int | float | str | torch.dtype):
        raise ValueError(f'"{key}" must be named inputs.NAME or outputs.NAME, or be a single value')
    return str(int(value) if isinstance(value, bool) else value)


def _convert_to_tensor(key: str, value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, int | float):  # a scale
        return torch.tensor([value], dtype=torch.float32)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f'"{key}" must be a dense tensor that has data')
    if str(value.dtype) not in _SAFETENSORS_TYPES:
        raise ValueError(f'"{key}" has type {value.dtype}, which no operator takes')
    return value.detach()


def _reject_aliased_outputs(tensors: Mapping[str, Any]) -> None:
    addresses = {key: tensor.data_ptr() for key, tensor in tensors.items() if tensor.numel() > 0}
    outputs = {address: key for key, address in addresses.items() if key.startswith("outputs")}
    for key, address in addresses.items():
        if key.startswith("inputs") and address in outputs:
            raise ValueError(
                f'"{key}" and "{outputs[address]}" are the same memory; clone the input before the call'
            )


def _write_safetensors(tensors: Mapping[str, Any], metadata: Mapping[str, str], stream: IO[bytes]) -> None:
    # In this order, and after a padded header, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].element_size())
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for key, tensor in ordered:
        end = offset + tensor.numel() * tensor.element_size()
        dtype = _SAFETENSORS_TYPES[str(tensor.dtype)]
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    stream.write(struct.pack("<Q", len(text)) + text)
    for _, tensor in ordered:
        elements = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        stream.write(elements.view(sys.modules["torch"].uint8).numpy())
    stream.flush()


def convert_torch_file(path: str, stream: IO[bytes]) -> None:
    """Raises ValueError, without the file's name, if the file does not describe a call."""
    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for key, value in _flatten_entries(_load_dictionary(path)):
        if value is None:
            continue
        if key in tensors or key in metadata:
            raise ValueError(f'"{key}" is given twice')
        if key.startswith(("inputs.", "outputs.", "inputs/", "outputs/")) and not key.endswith(".dtype"):
            tensors[key] = _convert_to_tensor(key, value)
        else:
            metadata[key] = _format_metadata(key, value)
    _reject_aliased_outputs(tensors)
    _write_safetensors(tensors, metadata, stream)


def main() -> None:
    """Converts standard input to standard output for the program. Status 2 means invalid input."""
    stream = sys.stdout.buffer
    sys.stdout = sys.stderr  # keeps anything that PyTorch prints out of the result
    try:
        convert_torch_file("/proc/self/fd/0", stream)
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
