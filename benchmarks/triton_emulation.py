"""Times emulate_gpu beside Triton's interpreter, on three bf16 kernels.

Times are CPU seconds of one thread, best of several launches, so other load on the machine matters little.
Compilation is not timed.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import lanecheck
import torch
import triton
import triton.language as tl

Launcher = Callable[[], object]


@triton.jit
def rotate_heads(x: tl.tensor, table: tl.tensor, HEAD_COUNT: tl.constexpr, PAIR_COUNT: tl.constexpr) -> None:
    token, pair = tl.program_id(0), tl.arange(0, PAIR_COUNT)[None, :]
    cos = tl.load(table + token * 2 * PAIR_COUNT + pair)
    sin = tl.load(table + token * 2 * PAIR_COUNT + PAIR_COUNT + pair)
    x += (token * HEAD_COUNT + tl.arange(0, HEAD_COUNT)[:, None]) * 2 * PAIR_COUNT + pair
    first, second = tl.load(x).to(tl.float32), tl.load(x + PAIR_COUNT).to(tl.float32)
    tl.store(x, first * cos - second * sin)
    tl.store(x + PAIR_COUNT, second * cos + first * sin)


@triton.jit
def normalise_rows(x: tl.tensor, weight: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * WIDTH + channel).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-6)
    tl.store(out + tl.program_id(0) * WIDTH + channel, row * scale * tl.load(weight + channel).to(tl.float32))


@triton.jit
def decode_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, pages: tl.tensor, out: tl.tensor, PAGE_COUNT: tl.constexpr
) -> None:
    """Each program has one KV head with 16 query heads of size 128. A page has 32 keys."""
    head, channel = tl.program_id(0), tl.arange(0, 128)[None, :]
    query_offset = (head * 16 + tl.arange(0, 16)[:, None]) * 128 + channel
    queries = tl.load(q + query_offset)
    maximum = tl.full((16,), -float("inf"), tl.float32)
    total, weighted = tl.zeros((16,), tl.float32), tl.zeros((16, 128), tl.float32)
    for page_index in range(PAGE_COUNT):
        row = (tl.load(pages + page_index) * tl.num_programs(0) + head) * 32 + tl.arange(0, 32)[:, None]
        logits = tl.dot(queries, tl.load(k + row * 128 + channel).T) * 0.088
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        weights, correction = tl.exp(logits - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total, maximum = total * correction + tl.sum(weights, 1), new_maximum
        weighted = tl.dot(
            weights.to(tl.bfloat16), tl.load(v + row * 128 + channel), weighted * correction[:, None]
        )
    tl.store(out + query_offset, weighted / total[:, None])


def make_launchers(scale: int) -> dict[str, Launcher]:
    def make_input(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16)

    token_count, row_count, head_count = 512 * scale, 256 * scale, 8 * scale
    heads, table = make_input(token_count, 32, 128), torch.rand(token_count, 128)
    rows, weight, normalised = make_input(row_count, 4096), make_input(4096), make_input(row_count, 4096)
    q, out = make_input(head_count, 16, 128), make_input(head_count, 16, 128)
    k, v = make_input(64, head_count, 32, 128), make_input(64, head_count, 32, 128)
    pages = torch.randperm(64, dtype=torch.int32)
    return {
        f"RoPE, {token_count}×32×128": lambda: rotate_heads[(token_count,)](heads, table, 32, 64),
        f"RMSNorm, {row_count}×4096": lambda: normalise_rows[(row_count,)](rows, weight, normalised, 4096),
        f"Decode, {16 * head_count}/{head_count}/128, 2K keys": lambda: decode_attention[(head_count,)](
            q, k, v, pages, out, 64
        ),
    }


def measure_seconds(
    launch: Launcher, repeat_count: int, clock: Callable[[], float] = time.process_time
) -> float:
    times = []
    for _ in range(repeat_count):
        start = clock()
        launch()
        times.append(clock() - start)
    return min(times)


def measure_interpreter(scale: int) -> dict[str, float]:
    """Triton reads TRITON_INTERPRET when it is imported, so this takes another process."""
    command = [sys.executable, __file__, "--scale", str(scale)]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "1"})
    return dict(json.loads(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of programs")
    parser.add_argument("--target", default="sm90")
    parser.add_argument("--skip-interpreter", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    launchers = make_launchers(options.scale)
    if triton.knobs.runtime.interpret:
        print(json.dumps({name: measure_seconds(launch, 2) for name, launch in launchers.items()}))
        return

    interpreter_seconds = {} if options.skip_interpreter else measure_interpreter(options.scale)
    core_count = len(os.sched_getaffinity(0))
    print(f"Triton {triton.__version__}; ms (G lane-instructions/s)")
    for name, launch in launchers.items():
        cells = []
        for label, check in (("unchecked", False), ("checked", True)):
            with lanecheck.emulate_gpu(options.target, check=check, threads=1) as gpu:
                seconds = measure_seconds(launch, 7)
            cells.append(
                f"{label} {seconds * 1e3:.1f} ({gpu.launches[-1].lane_instruction_count / seconds / 1e9:.2f})"
            )
        if interpreter_seconds:
            ratio = interpreter_seconds[name] / seconds
            cells.append(f"interpreter {interpreter_seconds[name] * 1e3:.0f}, {ratio:.0f}×")
        torch.set_num_threads(core_count)
        with lanecheck.emulate_gpu(options.target):
            cells.append(
                f"{core_count} threads {measure_seconds(launch, 7, time.perf_counter) * 1e3:.1f} elapsed"
            )
        torch.set_num_threads(1)
        print(f"{name}: {'; '.join(cells)}")
    print(f"peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
