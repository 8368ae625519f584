"""Times the usual PyTorch references on one CPU core beside the exact models. Needs lanecheck on PATH."""

import functools
import json
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable

import references
import torch

PREFILL = "paged_attention tokens=4096 context=4096 q_heads=8 kv_heads=2 head_dim=128 dtype=f16"
CASES: dict[str, list[Callable[[], references.Reference]]] = {
    "rope_cache tokens=4096 q_heads=32 kv_heads=32 head_dim=96": [references.make_rope_cache],
    "qk_norm_cache tokens=2048 q_heads=64 kv_heads=4 index_heads=4 cache_dtype=fp8 index_cache_dtype=fp8": [
        references.make_qk_norm_cache
    ],
    "paged_attention batch=1 context=65536 q_heads=24 kv_heads=4 head_dim=256 block_size=128 dtype=f16": [
        references.make_decode
    ],
    PREFILL: [references.make_prefill, references.make_prefill_sdpa],
    f"{PREFILL} kernel=portable": [references.make_prefill, references.make_prefill_sdpa],
}
NARROWED_VALUES = 1 << 20  # as in benchmarks/numerics.cpp


def measure_median_seconds(run: references.Reference) -> float:
    return statistics.median(timeit.repeat(run, number=1, repeat=5))


@functools.cache
def measure_reference_seconds(make_reference: Callable[[], references.Reference]) -> float:
    return measure_median_seconds(make_reference())


def measure_model_seconds(case: str, thread_count: int) -> float:
    with tempfile.NamedTemporaryFile() as report:
        command = ["lanecheck", "bench", *case.split(), "--backend", "cpu", "--threads", str(thread_count)]
        subprocess.run([*command, "--json", report.name], check=True, capture_output=True)
        with open(report.name) as file:
            return float(json.load(file)["cases"][0]["seconds"])


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'PyTorch ms':>11}{'model ms':>10}{'ratio':>7}{'2 threads':>11}  case")
    for case, reference_makers in CASES.items():
        model_time, two_thread_time = measure_model_seconds(case, 1), measure_model_seconds(case, 2)
        for make_reference in reference_makers:
            torch_seconds = measure_reference_seconds(make_reference)
            print(
                f"{torch_seconds * 1e3:11.1f}{model_time * 1e3:10.1f}{torch_seconds / model_time:7.2f}"
                f"{model_time / two_thread_time:10.2f}x  {case}, against {make_reference.__name__}",
                flush=True,
            )
    values, codes = torch.randn(NARROWED_VALUES), torch.empty(NARROWED_VALUES, dtype=torch.float8_e4m3fn)
    rate = NARROWED_VALUES / measure_median_seconds(lambda: codes.copy_(values))
    print(f"PyTorch narrows {rate / 1e9:.2f} G values/s from f32 to e4m3fn")


if __name__ == "__main__":
    main()
