"""safetensors files, written without the library, which refuses to write bad ones."""

import json
import struct

import h5py


def pack_safetensors(header, data):
    text = header if isinstance(header, bytes | bytearray) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def convert_hdf5_to_safetensors(path):
    """The header and the data of the same case."""
    with h5py.File(path) as file:
        metadata = {name: str(value) for name, value in file["params"].attrs.items()}
        metadata |= {"op": file.attrs["op"], "version": "1"}
        header, data = {"__metadata__": metadata}, b""
        for group in ("inputs", "outputs"):
            for name, dataset in file[group].items():
                values = dataset[...]
                header[f"{group}.{name}"] = {
                    "dtype": f"{values.dtype.kind.upper()}{8 * values.itemsize}",
                    "shape": list(values.shape),
                    "data_offsets": [len(data), len(data) + values.nbytes],
                }
                data += values.tobytes()
                if "dtype" in dataset.attrs:
                    metadata[f"{group}.{name}.dtype"] = dataset.attrs["dtype"]
    return header, data
