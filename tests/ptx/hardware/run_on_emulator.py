"""Runs the cases in the emulator, with all checks, and compares the results with a GPU's digests.

Usage: run_on_emulator.py LIBRARY DIGESTS, where LIBRARY is built from emulator_binding.cpp.
"""

import ctypes
import sys
from pathlib import Path

import corpus
import numpy as np


def allocate_aligned(data):
    storage = np.zeros(len(data) + 256, np.uint8)
    buffer = storage[-storage.ctypes.data % 256 :][: len(data)]
    buffer[:] = np.frombuffer(data, np.uint8)
    return buffer


def run_case(library, case):
    """Returns the output, and the text of the findings. Raises ValueError for refused PTX."""
    buffers = [allocate_aligned(case.input), allocate_aligned(case.output)]
    for description in case.tensor_maps:
        encoded = description.encode(library.encode_map, buffers[description.is_output].ctypes.data)
        buffers[0][description.map_offset :][:128] = np.frombuffer(encoded, np.uint8)
    text = ctypes.c_char_p()
    has_run = library.run_kernel(
        case.format_ptx().encode(),
        (ctypes.c_uint64 * 2)(*(buffer.ctypes.data for buffer in buffers)),
        (ctypes.c_int64 * 2)(*(buffer.size for buffer in buffers)),
        case.block_count,
        case.thread_count,
        case.cluster_size,
        ctypes.byref(text),
    )
    if not has_run:
        raise ValueError(text.value.decode())
    return buffers[1].tobytes(), text.value.decode()


def main(library_path, digest_path):
    library = ctypes.CDLL(library_path)
    lines = Path(digest_path).read_text().splitlines()
    expected = dict(line.split() for line in lines if not line.startswith("#"))
    actual = {
        corpus.ENCODINGS_NAME: (corpus.compute_digest(corpus.encode_descriptions(library.encode_map)), "")
    }
    for case in corpus.generate_cases():
        output, findings = run_case(library, case)
        actual[case.name] = (corpus.FAULT if findings else corpus.compute_digest(output), findings)
    mismatch_count = 0
    for name in sorted(expected.keys() | actual.keys()):
        result, findings = actual.get(name, (None, ""))
        if result != expected.get(name):
            print(f"{name}: the emulator gives {result}, and the GPU gave {expected.get(name)}\n{findings}")
            mismatch_count += 1
    print(f"{len(actual)} results, {mismatch_count} mismatches")
    return 1 if mismatch_count else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
