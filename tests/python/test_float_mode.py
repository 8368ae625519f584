"""A process that flushes subnormals, as after torch.set_flush_denormal(True)."""

import ctypes
from contextlib import contextmanager

import lanecheck
import numpy as np
from numpy_operators import BF16, make_random_rope_call


@contextmanager
def flush_subnormals():
    libm = ctypes.CDLL("libm.so.6")
    original = (ctypes.c_uint32 * 2)()  # femode_t: the x87 control word, and MXCSR
    libm.fegetmode(original)
    libm.fesetmode((ctypes.c_uint32 * 2)(original[0], original[1] | 0x8040))
    try:
        yield
    finally:
        libm.fesetmode(original)


def is_flushing():
    return bool((np.finfo(np.float32).smallest_normal / np.float32(2)).view(np.uint32) == 0)


def test_subnormal_outputs_are_expected_and_flushed_ones_are_not_exact():
    inputs, _ = make_random_rope_call()
    inputs["q"][0] = np.array(100, np.uint16).view(BF16)
    outputs = lanecheck.reference("rope_cache", inputs)
    flushed_outputs = outputs | {"q_out": outputs["q_out"].copy()}
    flushed_outputs["q_out"][0] = 0
    assert outputs["q_out"][0].view(np.uint16).any()
    with flush_subnormals():
        assert lanecheck.reference("rope_cache", inputs)["q_out"].tobytes() == outputs["q_out"].tobytes()
        assert lanecheck.check("rope_cache", inputs, outputs).verdict == "exact"
        assert lanecheck.check("rope_cache", inputs, flushed_outputs).verdict != "exact"
        assert is_flushing()


def test_verify_calls_the_kernel_in_the_callers_mode():
    modes = set()

    def run_kernel(inputs, outputs, params):
        modes.add(is_flushing())
        for name, values in lanecheck.reference("rope_cache", inputs).items():
            outputs[name][...] = values

    with flush_subnormals():
        assert lanecheck.verify("rope_cache", run_kernel, data="edges")
    assert modes == {True}
