"""Times whole commands, each with an empty cache of goldens, and finds their peak memory.

Needs psutil and h5py, and for `prefill` PyTorch and the lanecheck module.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import h5py
import psutil

ROPE = "rope_cache q_heads=32 kv_heads=32 head_dim=96"
QK_NORM = "qk_norm_cache q_heads=64 kv_heads=4 index_heads=4 cache_dtype=fp8"
# Each with a tenth of itself, to show how the cost grows.
CASES = (
    *(f"{op} tokens={tokens}" for op in (ROPE, QK_NORM) for tokens in (1638, 16384)),
    *(f"paged_attention context={context}" for context in (6554, 65536)),
)
PREFILL = "paged_attention tokens=4096 context=4096 q_heads=8 kv_heads=2"
CAPTURE = Path(__file__).parents[1] / "tests/data/h100/scenarios_capture.h5"


def get_resident_bytes(process: psutil.Process) -> int:
    """With the workers, and each shared page counted once."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        return sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True)))
    return 0


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(
    arguments_text: str, *more_arguments: Path | str, note: str = "", expected_status: int = 0
) -> None:
    with tempfile.TemporaryDirectory() as cache:
        start, cpu_start, peak_bytes = time.perf_counter(), get_child_cpu_seconds(), 0
        command = ["lanecheck", *arguments_text.split(), *map(str, more_arguments)]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": cache})
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_resident_bytes(process))
            time.sleep(0.05)
        seconds, cpu_seconds = time.perf_counter() - start, get_child_cpu_seconds() - cpu_start
    if process.returncode != expected_status:
        raise subprocess.CalledProcessError(process.returncode, command)
    print(
        f"{seconds:8.2f} s{cpu_seconds:8.2f} CPU s{peak_bytes / 1e6:8.0f} MB  {arguments_text} {note}",
        flush=True,
    )


def flip_output_bit(golden: Path, name: str, bit: int) -> None:
    """Also removes the recipe, so that `check` tries them all and then computes the bound."""
    with h5py.File(golden, "r+") as file:
        del file.attrs["recipe"]
        output = file["outputs"][name][()]
        output.view("u2").flat[0] ^= 1 << bit
        file["outputs"][name][()] = output


def write_golden(case: str, directory: Path) -> Path:
    time_command(f"golden {case} --out", directory)
    (golden,) = directory.iterdir()
    return golden


def time_cases(backend: str) -> None:
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory:
            golden = write_golden(case, Path(directory))
            time_command("check", golden)
            time_command(f"verify {case} --backend {backend} --plain --goldens", Path(directory))
            if case.startswith("paged_attention"):
                flip_output_bit(golden, "output", 0)
                time_command("check", golden, note="against the bound")
            else:
                flip_output_bit(golden, "q_out", 14)
                time_command("check", golden, note="with a mismatch", expected_status=1)


def time_prefill() -> None:
    """Checks a prefill as a user's dump would have it: with its inputs, and without a recipe."""
    import lanecheck
    import torch

    for head_dim in (128, 256):
        with tempfile.TemporaryDirectory() as directory:
            call = lanecheck.load(
                write_golden(f"{PREFILL} head_dim={head_dim}", Path(directory)), device="cpu"
            )
            q, k, v = (
                call.inputs[name].unflatten(1, (-1, head_dim)).transpose(0, 1)[None].float()
                for name in ("query", "key", "value")
            )
            sdpa = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            dump = Path(directory, "dump.h5")
            for source, output in (
                ("the model", call.outputs["output"]),
                ("SDPA", sdpa[0].transpose(0, 1).flatten(1).half()),
            ):
                lanecheck.save(dump, call.op, call.inputs, call.outputs | {"output": output}, **call.params)
                time_command("check", dump, note=f"with the output of {source}")


def time_tools(build: Path) -> None:
    """The commands that give no golden and no verdict on one, each on a small and a large input."""
    time_command("--version")
    for matrix in ("smoke", "full"):
        time_command(f"list --matrix {matrix}")
    for token_count in (4, 256):
        time_command(f"lanes {ROPE} tokens={token_count}")
        time_command(f"explain {ROPE} tokens={token_count} --at q_out[0,0,16]")
        time_command(f"bench {ROPE} tokens={token_count} --backend cpu")
    for context in (64, 1024):
        time_command(f"lanes paged_attention context={context}")
        time_command(f"explain paged_attention context={context} --at output[0,16]")
    time_command("probe --backend emu --every 512")
    for library in ("libsample_nvidia.so", "liblanecheck_cuda.so", "liblanecheck_hip.so"):
        time_command("inspect", build / "lib" / library, note=library)
    time_command("run --", build / "tests/interpose/scenarios", "rotate", note="scenarios")
    time_command("check", CAPTURE, note="a capture")
    time_command("explain --launch 1 --at param1[8]", CAPTURE, note="a capture")
    for matrix in ("smoke", "full"):
        with tempfile.TemporaryDirectory() as directory:
            report = Path(directory, "report.json")
            time_command(f"verify --matrix {matrix} --op rope_cache --backend emu --json", report)
            time_command("report", report, "--html", report.with_suffix(".html"), note=matrix)


def time_matrices(backend: str) -> None:
    for matrix in ("smoke", "full"):
        time_command(f"golden --matrix {matrix}")
        time_command(f"verify --matrix {matrix} --backend {backend}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cases", "prefill", "tools", "matrices"])
    parser.add_argument("--backend", default="emu")
    parser.add_argument(
        "--build", type=Path, default="build", help="for `tools`: a build with CUDA, HIP and tests"
    )
    arguments = parser.parse_args()
    match arguments.what:
        case "cases":
            time_cases(arguments.backend)
        case "prefill":
            time_prefill()
        case "tools":
            time_tools(arguments.build)
        case "matrices":
            time_matrices(arguments.backend)


if __name__ == "__main__":
    main()
