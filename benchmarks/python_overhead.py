"""Times the module's calls.

By default: lanecheck.check on a large case, and the part of it that is not the C++ check itself.
With --calls: each public call on a small and a large input, which needs PyTorch and Triton but no GPU.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import lanecheck
import ml_dtypes
import numpy as np
from lanecheck import _arrays, _core

SMALL_TOKEN_COUNT, LARGE_TOKEN_COUNT, HEAD_COUNT, HEAD_DIM = 16, 4096, 32, 96
EXAMPLE = Path(__file__).parents[1] / "examples/equivalence/rms_norm.py"


def make_rope_inputs(token_count: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    rows = random.standard_normal((token_count, HEAD_COUNT, HEAD_DIM), np.float32).astype(ml_dtypes.bfloat16)
    inputs: dict[str, Any] = {name: rows.copy() for name in "qkv"}
    inputs |= {
        name: np.zeros_like(rows).reshape(-1, 16, HEAD_COUNT, HEAD_DIM)
        for name in ("key_cache", "value_cache")
    }
    inputs |= {name: random.permutation(token_count) for name in ("positions", "slot_mapping")}
    return inputs | {"cos_sin": rows[:, 0].copy()}


def print_cpu_time(name: str, size: str, call: Callable[[], object]) -> None:
    """The lesser of two runs, since the first may compile or import."""
    durations = []
    for _ in range(2):
        start = time.process_time()
        call()
        durations.append(time.process_time() - start)
    print(f"{min(durations) * 1e3:10.1f} CPU ms  {name}, {size}", flush=True)


def time_operator_calls(token_count: int, path: Path) -> None:
    op = "rope_cache"
    inputs = make_rope_inputs(token_count)
    outputs = lanecheck.reference(op, inputs)
    settings: dict[str, Any] = dict(
        tokens=token_count, q_heads=HEAD_COUNT, kv_heads=HEAD_COUNT, head_dim=HEAD_DIM
    )

    def run_model(inputs: Mapping[str, Any], outputs: Mapping[str, Any], params: Mapping[str, Any]) -> None:
        for name, values in lanecheck.reference(op, inputs).items():
            outputs[name][...] = values

    def return_outputs(**arguments: Any) -> dict[str, Any]:
        return outputs

    calls: dict[str, Callable[[], object]] = {
        "reference": lambda: lanecheck.reference(op, inputs),
        "check": lambda: lanecheck.check(op, inputs, outputs).assert_passed(),
        "check_call": lambda: lanecheck.check_call(op, return_outputs, inputs).assert_passed(),
        "save": lambda: lanecheck.save(path, op, inputs, outputs),
        "load": lambda: lanecheck.load(path),
        "verify": lambda: lanecheck.verify(op, run_model, **settings).assert_passed(),
    }
    for name, call in calls.items():
        print_cpu_time(name, f"{token_count} tokens", call)


def time_emulated_calls(row_count: int) -> None:
    import torch

    example = runpy.run_path(str(EXAMPLE))
    x, weight = torch.randn(row_count, 1024).bfloat16(), torch.randn(1024).bfloat16()

    def emulate_kernel() -> None:
        with lanecheck.emulate_gpu():
            example["run_kernel"](x, weight)

    size = f"RMSNorm of {row_count} x 1024"
    print_cpu_time("emulate_gpu", size, emulate_kernel)
    print_cpu_time(
        "check_equivalence",
        size,
        lambda: lanecheck.assert_equivalent(example["run_kernel"], example["run_reference"], x, weight),
    )


def time_public_calls() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for token_count in (SMALL_TOKEN_COUNT, LARGE_TOKEN_COUNT):
            time_operator_calls(token_count, Path(directory, "case.h5"))
    print_cpu_time("cases", "smoke", lambda: lanecheck.cases("paged_attention"))
    print_cpu_time("cases", "full", lambda: lanecheck.cases("paged_attention", matrix="full"))
    for row_count in (8, 1024):
        time_emulated_calls(row_count)


def time_check_overhead(devices: list[str]) -> None:
    host_inputs = make_rope_inputs(LARGE_TOKEN_COUNT)
    core_durations: list[float] = []
    check = _core.check

    def time_check(*arguments: Any) -> str:
        start = time.perf_counter()
        result = check(*arguments)
        core_durations.append(time.perf_counter() - start)
        return result

    for device in devices:
        arrays = _arrays.make_array_factory(device)
        inputs = {name: arrays.convert_tensor(_arrays.to_tensor(x)) for name, x in host_inputs.items()}
        outputs = lanecheck.reference("rope_cache", inputs)
        core_durations.clear()
        added = []
        with mock.patch.object(_core, "check", time_check):
            for _ in range(5):
                start = time.perf_counter()
                lanecheck.assert_matches("rope_cache", inputs, outputs)
                added.append(time.perf_counter() - start - core_durations[-1])
        core, extra = statistics.median(core_durations), statistics.median(added)
        print(f"{device:6} C++ {core * 1e3:7.1f} ms, Python adds {extra * 1e3:7.2f} ms ({extra / core:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="*", default=["numpy"], help="numpy, or devices of PyTorch")
    parser.add_argument("--calls", action="store_true", help="time each public call")
    arguments = parser.parse_args()
    if arguments.calls:
        time_public_calls()
    else:
        time_check_overhead(arguments.devices)


if __name__ == "__main__":
    main()
