"""All cases, and the digests of their results."""

import hashlib

import matrix_cases
import tensor_copy_cases

# The result of a kernel that a GPU aborts.
FAULT = "fault"
ENCODINGS_NAME = "tensor_map_encodings"


def generate_cases():
    yield from matrix_cases.generate_cases()
    yield from tensor_copy_cases.generate_cases()


def encode_descriptions(function):
    """A refused description gives 128 zeros. The emulator refuses interleaving, which the driver accepts."""
    descriptions = (item for item in tensor_copy_cases.generate_descriptions() if item.interleave == 0)
    return b"".join(description.encode(function, 0) or bytes(128) for description in descriptions)


def compute_digest(data):
    return hashlib.sha256(data).hexdigest()[:16]
