"""FlashAttention 2, cuDNN and vLLM's Triton kernel, at the sizes that `lanecheck bench` has timed.

The first two run through PyTorch on contiguous K and V, which is an easier job than a paged cache. The
third reads shuffled pages, and needs vllm==0.36.0.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from timing import Launch, measure_launch_seconds, print_result
from torch.nn.attention import SDPBackend, sdpa_kernel
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

# As in vLLM's Triton backend.
VLLM_BLOCK_SIZE = 16
VLLM_SEGMENT_COUNT = 16
VLLM_MIN_UNSPLIT_GRID = 128
VLLM_MAX_SPLIT_TOKENS = 8


class Size(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    batch: int
    context: int
    tokens: int


def read_sizes(report: Path) -> list[Size]:
    configs = [
        case["config"] for case in json.loads(report.read_text())["cases"] if case["op"] == "paged_attention"
    ]
    return sorted(
        {Size(*(config[key] for key in Size._fields)) for config in configs if config["lengths"] == "equal"}
    )


def make_normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def make_sdpa_launch(backend: SDPBackend, size: Size) -> Launch:
    query = make_normal(size.batch, size.tokens, size.q_heads, size.head_dim).transpose(1, 2)
    key, value = (
        make_normal(size.batch, size.context, size.kv_heads, size.head_dim).transpose(1, 2) for _ in range(2)
    )

    def launch() -> torch.Tensor:
        # `is_causal` aligns the mask to the first key, so a step of a few tokens runs with no mask.
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=size.tokens == size.context, enable_gqa=True
            )

    return launch


def make_vllm_launch(size: Size) -> Launch:
    page_count = size.batch * -(-size.context // VLLM_BLOCK_SIZE)
    query = make_normal(size.batch * size.tokens, size.q_heads, size.head_dim)
    key, value = (make_normal(page_count, VLLM_BLOCK_SIZE, size.kv_heads, size.head_dim) for _ in range(2))
    segments = (size.batch * min(size.tokens, VLLM_MAX_SPLIT_TOKENS), size.q_heads, VLLM_SEGMENT_COUNT)
    return functools.partial(
        unified_attention,
        query,
        key,
        value,
        torch.empty_like(query),
        cu_seqlens_q=torch.arange(size.batch + 1, dtype=torch.int32, device="cuda") * size.tokens,
        max_seqlen_q=size.tokens,
        seqused_k=torch.full((size.batch,), size.context, dtype=torch.int32, device="cuda"),
        max_seqlen_k=size.context,
        softmax_scale=size.head_dim**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=torch.randperm(page_count, dtype=torch.int32, device="cuda").view(size.batch, -1),
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=VLLM_MIN_UNSPLIT_GRID // size.kv_heads,
        num_par_softmax_segments=VLLM_SEGMENT_COUNT,
        softmax_segm_output=torch.empty(*segments, 1 << (size.head_dim - 1).bit_length(), device="cuda"),
        softmax_segm_max=torch.empty(segments, device="cuda"),
        softmax_segm_expsum=torch.empty(segments, device="cuda"),
    )


PEERS: dict[str, Callable[[Size], Launch]] = {
    "FlashAttention 2": functools.partial(make_sdpa_launch, SDPBackend.FLASH_ATTENTION),
    "cuDNN": functools.partial(make_sdpa_launch, SDPBackend.CUDNN_ATTENTION),
    "vLLM": make_vllm_launch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="from lanecheck bench --json")
    for size in read_sizes(parser.parse_args().report):
        moved_bytes = (
            4 * size.batch * size.head_dim * (size.context * size.kv_heads + size.tokens * size.q_heads)
        )
        for name, make_launch in PEERS.items():
            seconds = measure_launch_seconds(functools.partial(make_launch, size), moved_bytes)
            print_result(
                "paged_attention" if size.tokens < size.context else "prefill",
                name,
                str(size),
                moved_bytes,
                seconds,
            )


if __name__ == "__main__":
    main()
