"""Draws docs/performance.svg: bandwidth against size, for our kernels, a plain pass and the peers."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"rope_cache": "RoPE + cache", "qk_norm_cache": "QK-norm + caches", "paged_attention": "Decode"}
STYLES = {
    "plain pass": ("_", "#888888"),
    "lanecheck": ("o", "#0072b2"),
    "Triton": ("^", "#009e73"),
    "torch.compile": ("s", "#cc79a7"),
    "FlashAttention 2": ("x", "#d55e00"),
    "cuDNN": ("+", "#e69f00"),
    "vLLM": ("v", "#009e73"),
}

Points = dict[tuple[str, str], list[tuple[float, float]]]


def read_points(bench: Path, peers: Path) -> Points:
    """(bytes, µs) by operator and contender. Prefill and kernels that must be asked for are left out."""
    points: Points = defaultdict(list)
    for case in json.loads(bench.read_text())["cases"]:
        if "kernel=" not in case["id"] and case["kernel"] != "flash":
            points[case["op"], "lanecheck"].append((case["bytes"], case["seconds"] * 1e6))
            points[case["op"], "plain pass"].append((case["bytes"], case["plain_seconds"] * 1e6))
    for entry in map(json.loads, peers.read_text().splitlines()):
        points[entry["op"], entry["peer"]].append((entry["bytes"], entry["us"]))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="from lanecheck bench --json")
    parser.add_argument("peers", type=Path, help="what the scripts in benchmarks/peers printed")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    points = read_points(arguments.bench, arguments.peers)

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lanecheck", "font.size": 9})
    figure, panels = plt.subplots(1, len(TITLES), figsize=(10, 3.3), sharey=True, layout="constrained")
    for panel, (op, title) in zip(panels, TITLES.items(), strict=True):
        for name, (marker, color) in STYLES.items():
            if matching_points := points[op, name]:
                sizes, rates = zip(
                    *((size / 1e6, size / us / 1e6) for size, us in matching_points), strict=True
                )
                panel.scatter(sizes, rates, s=22, marker=marker, color=color, alpha=0.8, label=name)
        panel.set(title=title, xscale="log", xlabel="MB moved", ylim=(0, 4.8))
        panel.grid(alpha=0.25)
        panel.legend(loc="upper left", fontsize=7)
    panels[0].set_ylabel("TB/s")
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
