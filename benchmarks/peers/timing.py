"""Times a peer by the method of `lanecheck bench`, which docs/performance.md describes."""

import json
import statistics
from collections.abc import Callable

import torch

ROTATED_BYTES = 1 << 30
MAX_COPY_COUNT = 1024
MIN_LAUNCH_COUNT = 8
WARMUP_REPLAY_COUNT = 3
TIMED_REPLAY_COUNT = 21

Launch = Callable[[], object]


def measure_launch_seconds(make_launch: Callable[[], Launch], moved_bytes: int) -> float:
    """`make_launch` allocates one set of buffers and returns a function that runs the peer on them."""
    copies = [make_launch() for _ in range(min(max(ROTATED_BYTES // moved_bytes, 2), MAX_COPY_COUNT))]
    launches = copies * -(-MIN_LAUNCH_COUNT // len(copies))
    copies[0]()  # Compiles, which is not allowed under capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Results are kept, so that a peer which allocates its outputs does not write one buffer in L2.
        results = [launch() for launch in launches]

    milliseconds = []
    for _ in range(WARMUP_REPLAY_COUNT + TIMED_REPLAY_COUNT):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return float(statistics.median(milliseconds[WARMUP_REPLAY_COUNT:])) / 1000 / len(results)


def print_result(op: str, peer: str, case: str, moved_bytes: int, seconds: float) -> None:
    """A line of JSON, for benchmarks/plot.py."""
    entry = {"us": round(seconds * 1e6, 2), "peer": peer, "op": op, "case": case, "bytes": moved_bytes}
    print(json.dumps(entry), flush=True)
