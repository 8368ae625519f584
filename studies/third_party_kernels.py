"""Checks third-party code through the Python package, with no tolerance given.

Each must pass, and with an injected fault must fail with that cause. Uses the GPU if there is one; without,
set TRITON_INTERPRET=1. Needs PyTorch, Triton and Transformers. The results are in docs/python.md.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import lanecheck
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.gemma3 import modeling_gemma3 as gemma
from transformers.models.glm import modeling_glm as glm
from transformers.models.llama import modeling_llama as llama

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/triton"
sys.path.append(str(EXAMPLE))
from rope_kernel import rope_cache  # noqa: E402

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = (torch.bfloat16, torch.float16)
TOKEN_COUNT = 33
BACKENDS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
if ON_GPU:
    BACKENDS += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]

# A name, the cause that must be found (None for right code), and the results.
Row = tuple[str, str | None, list[lanecheck.Result]]


def make_normal(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def make_tables(like: torch.Tensor, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """cos and sin, (1, tokens, D), at scattered positions."""
    rotary = llama.LlamaRotaryEmbedding(transformers.LlamaConfig(head_dim=head_dim)).to(DEVICE)
    cos, sin = rotary(like, torch.randint(100_000, (1, TOKEN_COUNT), device=DEVICE))
    return cos, sin


def check_rope(module: Any, dtype: torch.dtype, head_dim: int) -> lanecheck.Result:
    q, k = make_normal(dtype, 1, 8, TOKEN_COUNT, head_dim), make_normal(dtype, 1, 2, TOKEN_COUNT, head_dim)
    cos, sin = make_tables(q, head_dim)
    q_out, k_out = module.apply_rotary_pos_emb(q, k, cos, sin)
    q, k, q_out, k_out = (x[0].transpose(0, 1) for x in (q, k, q_out, k_out))
    inputs = dict(q=q, k=k, cos=cos[0], sin=sin[0], positions=torch.arange(TOKEN_COUNT))
    return lanecheck.check("rope_cache", inputs, dict(q_out=q_out, k_out=k_out))


@torch.no_grad()  # type: ignore[untyped-decorator]
def check_norm_and_rope(norm_class: Any, dtype: torch.dtype, head_dim: int) -> lanecheck.Result:
    qkv = make_normal(dtype, TOKEN_COUNT, 12 * head_dim)
    cos, sin = make_tables(qkv, head_dim)
    norms = [norm_class(head_dim, eps=1e-6).to(DEVICE, dtype) for _ in "qk"]
    for norm in norms:
        norm.weight.normal_(0, 0.5)

    def run_layer(qkv: torch.Tensor, **_: torch.Tensor) -> None:
        q, k, _v = qkv.view(1, TOKEN_COUNT, 12, head_dim).transpose(1, 2).split([8, 2, 2], 1)
        q[...], k[...] = gemma.apply_rotary_pos_emb(norms[0](q), norms[1](k), cos, sin)

    cos_sin = torch.cat([table[0, :, : head_dim // 2] for table in (cos, sin)], 1)
    inputs = dict(qkv=qkv, cos_sin=cos_sin, positions=torch.arange(TOKEN_COUNT))
    inputs |= dict(q_weight=norms[0].weight, k_weight=norms[1].weight)
    return lanecheck.check_call("qk_norm_cache", run_layer, inputs, q_heads=8, kv_heads=2, eps=1e-6)


def check_attention(backend: SDPBackend, dtype: torch.dtype, length: int, fault: bool) -> lanecheck.Result:
    query = make_normal(dtype, 1, 8, 128)
    key_cache, value_cache = (make_normal(dtype, length // 16 + 2, 16, 2, 128) for _ in "kv")
    table = torch.randperm(len(key_cache), device=DEVICE)[None]
    kv_head = torch.arange(8, device=DEVICE) % 2 if fault else torch.arange(8, device=DEVICE) // 4
    keys, values = (
        cache[table].flatten(1, 2)[:, :length, kv_head].transpose(1, 2) for cache in (key_cache, value_cache)
    )
    with sdpa_kernel(backend):
        output = torch.nn.functional.scaled_dot_product_attention(query[:, :, None], keys, values)
    inputs = dict(query=query, key_cache=key_cache, value_cache=value_cache, block_table=table)
    inputs["seq_lens"] = torch.tensor([length])
    return lanecheck.check("paged_attention", inputs, {"output": output[:, :, 0]})


def run_always_neox(inputs: Mapping[str, Any], outputs: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    rope_cache(inputs, outputs, {**params, "pairing": "neox"})


def generate_rows() -> Iterator[Row]:
    sizes = [(dtype, head_dim) for dtype in DTYPES for head_dim in (64, 128, 256)]
    yield "apply_rotary_pos_emb", None, [check_rope(llama, *size) for size in sizes]
    yield "  GLM's in its place", "rope-pairing-swapped", [check_rope(glm, *size) for size in sizes]
    yield "Gemma3RMSNorm with RoPE", None, [check_norm_and_rope(gemma.Gemma3RMSNorm, *size) for size in sizes]
    yield (
        "  Llama's in its place",
        "wrong-parameter",
        [check_norm_and_rope(llama.LlamaRMSNorm, *size) for size in sizes],
    )

    lengths = [(dtype, length) for dtype in DTYPES for length in (37, 4099)]
    for backend in BACKENDS:
        yield backend.name, None, [check_attention(backend, *size, fault=False) for size in lengths]
        yield (
            "  KV head = h % Hkv",
            "gqa-head-map",
            [check_attention(backend, *size, fault=True) for size in lengths],
        )

    options: dict[str, Any] = dict(device=DEVICE, graphs=ON_GPU, matrix=EXAMPLE / "cases.toml")
    types = "*" if ON_GPU else "* dtype=f16 *"
    report = lanecheck.verify("rope_cache", rope_cache, case=types, **options)
    yield "the Triton example", None, [result for result in report.results if result.verdict != "skipped"]
    report = lanecheck.verify("rope_cache", run_always_neox, case=f"{types}pairing=interleaved*", **options)
    yield "  pairing ignored", "rope-pairing-swapped", report.results


def main() -> int:
    torch.manual_seed(0)
    machine = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{machine}, PyTorch {torch.__version__}, Transformers {transformers.__version__}")
    unexpected_results = []
    for name, cause, results in generate_rows():
        outcomes: Counter[str] = Counter()
        for result in results:
            diagnosis = result.diagnosis
            detail = f"{diagnosis.kind} ({diagnosis.confidence})" if diagnosis else result.recipe or ""
            outcomes[f"{result.verdict} {detail}".strip()] += 1
            if not (diagnosis and diagnosis.kind == cause if cause else result):
                unexpected_results.append(result)
        print(
            f"{name:26}", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()), flush=True
        )
    print(*unexpected_results, f"{len(unexpected_results)} unexpected results", sep="\n")
    return 1 if unexpected_results else 0


if __name__ == "__main__":
    sys.exit(main())
