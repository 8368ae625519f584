"""Holds paged_attention's bound to attention kernels on a GPU. See docs/attention_bound.md.

    PYTHONPATH=build/python python studies/attention_bound.py

Exits with 1 on a false alarm, or if a kernel ran no case. Planted faults are counted as detected or missed.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import lanecheck
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Array = NDArray[np.floating]

# How PyTorch and cuDNN decline a call. Any other error, such as a lack of memory, ends the study.
UNSUPPORTED_ERRORS = ("No available kernel", "No viable backend", "No execution plans")
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
PATTERNS = [
    "normal",
    "peaked",
    "flat",
    "nearly flat",
    "same-signed",
    "constant",
    "two logits",
    "keys as values",
    "opposed halves",
    "one key dominates",
    "outlier channels",
    "large logits",
]
# The first key's share of each row's weight. In f16 the other keys' weights are then subnormal.
SINKS = {f"sink of {fraction:.1%}": fraction for fraction in (0.5, 0.8, 0.9, 0.97, 0.99, 0.999)}


class Fault(StrEnum):
    NONE = ""
    LAST_KEY = "last key lost"
    RANDOM_KEY = "random key lost"
    HEAD_FACTOR = "one head times 1.01"
    SCALE = "scale times 1.02"


@dataclass(frozen=True)
class Case:
    seed: int
    pattern: str
    dtype: str
    q_heads: int
    kv_heads: int
    head_dim: int
    queries: int
    length: int
    gain: float = 0  # of the norm; 0 without norm and rotation
    fault: Fault = Fault.NONE

    @property
    def causal(self) -> bool:
        """PyTorch aligns its mask to the first key, so only a whole prefill can be causal."""
        return self.queries == self.length


@dataclass(frozen=True)
class Outcome:
    case: Case
    kernel: str
    verdict: str  # lanecheck's, or "unsupported"
    bound_used: float = 0
    detail: str = ""


def make_varied_case(seed: int, pattern: str) -> Case:
    generate = random.Random(seed)
    kind = generate.choice(["decode", "decode", "long decode", "several tokens", "prefill"])
    if kind == "prefill":
        queries = length = round(2 ** generate.uniform(3, 10))
    elif kind == "long decode":
        queries, length = 1, generate.choice([16384, 34000, 65536])
    else:
        queries, length = (
            1 if kind == "decode" else generate.randint(2, 8),
            round(2 ** generate.uniform(3.5, 14)),
        )
    kv_heads = generate.choice([1, 2])
    return Case(
        seed,
        pattern,
        list(TYPES)[seed % 2],
        kv_heads * generate.choice([1, 4, 6]),
        kv_heads,
        generate.choice([64, 96, 128, 256]),
        queries,
        length,
    )


def make_fused_case(seed: int) -> Case:
    generate = random.Random(seed)
    dtype, head_dim = generate.choice(["bf16", "bf16", "f16"]), generate.choice([64, 128, 256])
    queries, length = generate.choice([(1, 1024), (1, 4096), (4, 300), (128, 128)])
    return Case(
        seed,
        "normal",
        dtype,
        generate.choice([4, 8]),
        1,
        head_dim,
        queries,
        length,
        generate.choice([1, 2, 3, 5]),
    )


def make_sink_case(seed: int) -> Case:
    generate = random.Random(seed)
    dtype = "bf16" if seed // len(SINKS) % 4 == 3 else "f16"
    head_dim, length = generate.choice([64, 128, 256]), generate.choice([4096, 16384, 34000, 65536])
    return Case(
        seed, list(SINKS)[seed % len(SINKS)], dtype, 4, 1, head_dim, generate.choice([1, 1, 4]), length
    )


def add_sink(case: Case, q: Array, k: Array, v: Array) -> None:
    """Kernels walk the keys from either end, so the sink is the first key or the last."""
    generate = random.Random(-case.seed)
    index, spread = generate.choice([0, 0, -1]), generate.choice([1, 1, 2, 0.25])
    v += generate.choice([0, 0, 1])
    v[index] *= generate.choice([0, 0.05])
    q *= spread
    q[..., 0], k[..., 0], k[index] = 4, 0, 0
    odds = SINKS[case.pattern] / (1 - SINKS[case.pattern])
    k[index, :, 0] = (np.log(case.length * odds) + spread**2 / 2) * case.head_dim**0.5 / 4


def add_model_features(case: Case, q: Array, k: Array, v: Array) -> None:
    """As in trained models: correlated channels, repeated tokens, outliers, a sink and peaked logits."""
    generator = np.random.default_rng([case.seed, 1])
    for x in (k, v):
        rank = generator.choice([1, 4, 16])
        factors = generator.standard_normal((*x.shape[:2], rank), np.float32)
        x += (
            factors
            @ generator.standard_normal((rank, case.head_dim), np.float32)
            * generator.choice([0, 1])
            / rank**0.5
        )
        x += generator.standard_normal(x.shape[1:]) * generator.choice([0, 0.3, 1])
    if generator.random() < 0.3:
        v[:] = v[generator.zipf(1.3, case.length) % case.length]
    q += generator.standard_normal(q.shape[1:]) * generator.choice([0, 1])
    q *= generator.choice([0.5, 1, 2, 4, 8]) / np.sqrt(q.var() * k.var(axis=0).mean())
    outliers = 1 + generator.choice(case.head_dim - 1, generator.choice([0, 2, 4]), replace=False)
    k[..., outliers] = generator.uniform(-30, 30, len(outliers)) + 3 * k[..., outliers]
    v[..., outliers] *= generator.choice([10, 50])
    if generator.random() < 0.6:
        # Channel 0 gives the first key a logit near the logarithm of the other keys' sum.
        q[..., 0], k[..., 0] = 4 + generator.standard_normal(q.shape[:2]) / 2, 0
        spread = np.sqrt((q[..., 1:] ** 2 * k[..., 1:].var(axis=(0, 1))).mean())
        logit = min(np.log(case.length) + spread**2 / 2, spread * np.sqrt(2 * np.log(case.length)) + 3)
        k[0] = k.mean(axis=0)
        k[0, :, 0] = (logit + generator.uniform(-1, 3)) * case.head_dim**0.5 / 4
        v[0] *= generator.choice([0.05, 0.2, 1])


def make_inputs(case: Case) -> list[torch.Tensor]:
    """Q, K and V, each (tokens, heads, D)."""
    generator = np.random.default_rng(case.seed)
    q: Array = generator.standard_normal((case.queries, case.q_heads, case.head_dim), np.float32)
    k: Array = generator.standard_normal((case.length, case.kv_heads, case.head_dim), np.float32)
    v: Array = generator.standard_normal(k.shape, np.float32)
    position = np.arange(case.length)[:, None, None]
    match case.pattern:
        case "realistic":
            add_model_features(case, q, k, v)
        case "peaked":
            q *= 4
        case "flat":
            q *= 0
        case "nearly flat":
            q, v = q / 1000, k
        case "same-signed":
            v = 3 + v / 4
        case "constant":
            q[:] = k[:] = v[:] = 0.37
        case "two logits":
            k[:] = np.where(position % 2, 0.125, 0.25)
            v = np.where(position % 2, -1, 1) + v / 64
        case "keys as values":
            v = k
        case "opposed halves":
            v = np.where(position < case.length // 2, 1.3, -1.3) + v / 8
        case "one key dominates":
            q, v = 1 + q / 4, 1 + v / 4
            k[0] = 15 / case.head_dim**0.5
        case "outlier channels":
            k[..., :2] = 30 + 8 * k[..., :2]
            v[..., :2] *= 100
        case "large logits":
            q, k = q + 4, 4 + k / 4
        case sink if sink in SINKS:
            add_sink(case, q, k, v)
    k *= case.gain or 1
    return [torch.from_numpy(x).to(TYPES[case.dtype]) for x in (q, k, v)]


def apply_prologue(case: Case, query: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The query after norm and rotation, and the inputs for both. Seeds vary the rounding points."""
    dtype, half = query.dtype, case.head_dim // 2
    angles = torch.outer(torch.arange(case.length).double(), 1e6 ** -(torch.arange(half).double() / half))
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    generator = torch.Generator().manual_seed(case.seed)
    weight = (case.gain * (1 + torch.randn(case.head_dim, generator=generator) / 8)).to(dtype)
    inputs = dict(q_norm_weight=weight, k_norm_weight=weight, cos_cache=cos, sin_cache=sin)

    rounding = case.seed % 3  # 0: only the result; 1: after the weight too; 2: after each operation
    x = query.float() * (query.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    x = x.to(dtype) * weight if rounding == 2 else x * weight
    x = x.to(dtype).float() if rounding == 1 else x
    first, second = x.chunk(2, -1)
    cos, sin = cos[-case.queries :, None], sin[-case.queries :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(dtype), inputs


def run_sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    q, k, v = (x.transpose(0, 1).contiguous()[None] for x in (q, k, v))
    with sdpa_kernel(backend):
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=scale, enable_gqa=True
        )
    return output[0].transpose(0, 1)


def run_eager(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """Matrix products in the activation type, and a softmax in f32."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * scale
    if causal:
        logits += torch.full_like(logits, -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", logits.float().softmax(-1).to(q.dtype), v)


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Callable[[Tensor, Tensor, Tensor, bool, float], Tensor]  # Q, K and V are (tokens, heads, D)
    declarations: dict[str, Any] = field(default_factory=dict)


KERNELS = [
    Kernel("FlashAttention 2", partial(run_sdpa, SDPBackend.FLASH_ATTENTION)),
    Kernel("cuDNN", partial(run_sdpa, SDPBackend.CUDNN_ATTENTION)),
    Kernel("eager", run_eager, dict(qk_rounding="logits")),
]


def run_with_fault(case: Case, kernel: Kernel, device: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if case.fault in (Fault.RANDOM_KEY, Fault.LAST_KEY):
        dropped_keys = (
            case.length - 1
            if case.fault == Fault.LAST_KEY
            else random.Random(case.seed).randrange(case.length)
        )
        k, v = (x[torch.arange(case.length) != dropped_keys] for x in (k, v))
    scale = case.head_dim**-0.5 * (1.02 if case.fault == Fault.SCALE else 1)
    output = kernel.run(q.to(device), k.to(device), v.to(device), case.causal, scale).contiguous().cpu()
    if case.fault == Fault.HEAD_FACTOR:
        output[:, case.seed % case.q_heads] *= 1.01
    return output


def check_output(case: Case, name: str, inputs: dict[str, Tensor], output: Tensor, **params: Any) -> Outcome:
    try:
        result = lanecheck.check("paged_attention", inputs, dict(output=output), **params)
    except ValueError as error:
        if "the bound is too wide" not in str(error):
            raise
        return Outcome(case, name, "skipped", detail=str(error))
    return Outcome(
        case, name, result.verdict, result.details.get("bound_used", {}).get("output", 0), repr(result)
    )


def run_case(kernels: list[Kernel], device: str, case: Case) -> list[Outcome]:
    q, k, v = make_inputs(case)
    # The whole sequence is one page.
    inputs = dict(
        query=q,
        key_cache=k[None],
        value_cache=v[None],
        cumulative_sequence_length=torch.tensor([0, case.queries]),
        seq_lens=torch.tensor([case.length]),
        block_table=torch.tensor([[0]]),
    )
    if case.gain:
        q, prologue_inputs = apply_prologue(case, q)
        inputs |= prologue_inputs
    outcomes = []
    for kernel in kernels:
        if case.fault and kernel.declarations:
            continue
        try:
            output = run_with_fault(case, kernel, device, q, k, v)
        except RuntimeError as error:
            if not any(parts in str(error) for parts in UNSUPPORTED_ERRORS):
                raise
            outcomes.append(Outcome(case, kernel.name, "unsupported", detail=str(error)))
            continue
        params = dict(is_causal=case.causal, do_rotary=bool(case.gain), **kernel.declarations)
        outcomes.append(check_output(case, kernel.name, inputs, output, **params))
    return outcomes


def print_summary(name: str, outcomes: list[Outcome]) -> bool:
    """Returns whether the kernel ran, and raised no false alarm."""
    executed = [o for o in outcomes if o.kernel == name and o.verdict != "unsupported"]
    correct = [o for o in executed if not o.case.fault]
    false_alarms = [o for o in correct if o.verdict == "mismatch"]
    realistic = [o for o in correct if o.case.pattern == "realistic"]
    for label, group in (("all", correct), ("realistic", realistic)):
        counts = {v: sum(o.verdict == v for o in group) for v in ("exact", "bounded", "skipped", "mismatch")}
        bound_used = max((o.bound_used for o in group), default=0)
        print(f"{name}, {label}: {counts}; largest bound_used {bound_used:.2f}")
    for key in sorted({(o.case.fault, o.case.dtype, o.case.gain) for o in executed if o.case.fault}):
        verdicts = [o.verdict for o in executed if (o.case.fault, o.case.dtype, o.case.gain) == key]
        print(
            f"  {key[0]}, {key[1]}, gain {key[2]}: {verdicts.count('mismatch')} of {len(verdicts)} rejected"
        )
    for outcome in false_alarms:
        print(f"  {outcome.case}\n  {outcome.detail}")
    return bool(correct) and not false_alarms


def make_faulty_cases(seed: int) -> list[Case]:
    decode = partial(Case, seed, "normal", q_heads=8, kv_heads=1, head_dim=128, queries=1)
    return [
        decode("bf16", length=65536, fault=Fault.LAST_KEY),
        decode("bf16", length=65536, fault=Fault.RANDOM_KEY),
        decode("f16", length=65536, fault=Fault.RANDOM_KEY),
        decode("bf16", length=[1024, 8192, 65536][seed % 3], fault=Fault.HEAD_FACTOR),
        *(decode("bf16", length=1024, gain=gain, fault=Fault.SCALE) for gain in (1, 3, 5)),
    ]


def main(kernels: list[Kernel]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--realistic", type=int, default=520, help="cases with outliers, sinks and peaks")
    parser.add_argument("--patterns", type=int, default=240, help="cases on which rounding errors line up")
    parser.add_argument("--sinks", type=int, default=48, help="long rows with an attention sink")
    parser.add_argument("--fused", type=int, default=90, help="cases with a norm and a rotation")
    parser.add_argument("--faults", type=int, default=20, help="cases for each planted fault")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="a file for the outcome of each call")
    args = parser.parse_args()

    cases = [case for seed in range(args.faults) for case in make_faulty_cases(seed)]
    cases += [make_sink_case(seed) for seed in range(args.sinks)]
    cases += [make_varied_case(seed, PATTERNS[seed // 2 % len(PATTERNS)]) for seed in range(args.patterns)]
    cases += [make_varied_case(args.patterns + seed, "realistic") for seed in range(args.realistic)]
    cases += [make_fused_case(seed) for seed in range(args.fused)]
    os.environ["OMP_NUM_THREADS"] = "1"
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = [o for group in pool.map(partial(run_case, kernels, args.device), cases) for o in group]
    if args.json:
        args.json.write_text(json.dumps([asdict(outcome) for outcome in outcomes]))

    device_name = torch.cuda.get_device_name() if args.device == "cuda" else args.device
    print(f"{device_name}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    verdicts = [print_summary(kernel.name, outcomes) for kernel in kernels]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(KERNELS))
