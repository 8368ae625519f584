"""RoPE with a paged cache write, in Triton: one program for each head of each token."""

from collections.abc import Mapping
from typing import Any

import lanecheck
import torch
import triton
import triton.language as tl


@triton.jit
def rotate_head(
    x: tl.tensor,
    x_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    table_strides: tl.tuple,
    positions: tl.tensor,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    interleaved: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    x += token * x_strides[0] + head * x_strides[1]
    out += token * out_strides[0] + head * out_strides[1]

    pair = tl.arange(0, width)
    first = 2 * pair if interleaved else pair
    second = first + (1 if interleaved else pairs)
    mask = pair < pairs
    position = tl.load(positions + token)
    cosine = tl.load(cos + position * table_strides[0] + pair, mask).to(tl.float32)
    sine = tl.load(sin + position * table_strides[1] + pair, mask).to(tl.float32)
    first_values, second_values = (
        tl.load(x + first, mask).to(tl.float32),
        tl.load(x + second, mask).to(tl.float32),
    )
    tl.debug_barrier()  # out may be x
    tl.store(out + first, first_values * cosine - second_values * sine, mask)
    tl.store(out + second, second_values * cosine + first_values * sine, mask)

    rest = 2 * pairs + tl.arange(0, width)
    tl.store(out + rest, tl.load(x + rest, rest < head_dim), rest < head_dim)


@triton.jit
def store_head(
    x: tl.tensor,
    x_strides: tl.tuple,
    cache: tl.tensor,
    cache_strides: tl.tuple,
    slots: tl.tensor,
    block_size: tl.constexpr,
    head_dim: tl.constexpr,
    width: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + token).to(tl.int64)
    channel = tl.arange(0, width)
    mask = channel < tl.where(slot >= 0, head_dim, 0)
    row = tl.load(x + token * x_strides[0] + head * x_strides[1] + channel, mask)
    cache += slot // block_size * cache_strides[0] + slot % block_size * cache_strides[1]
    tl.store(cache + head * cache_strides[2] + channel, row, mask)


def rope_cache(
    inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor], params: Mapping[str, Any]
) -> None:
    cos, sin, pairs = inputs["cos"], inputs["sin"], params["rotary_dim"] // 2
    if cos.shape[1] != pairs:
        raise lanecheck.Unsupported("tables must have one column for each pair")
    if params["layout"] != "flash" or "k_scale" in inputs:
        raise lanecheck.Unsupported("caches must be 16-bit, in the flash layout")
    head_dim = params["head_dim"]
    width = triton.next_power_of_2(head_dim)

    tables = (cos, sin, (cos.stride(0), sin.stride(0)), inputs["positions"])
    for x, out in ((inputs["q"], outputs["q_out"]), (inputs["k"], outputs["k_out"])):
        interleaved = params["pairing"] == "interleaved"
        rotate_head[x.shape[:2]](
            x, x.stride(), out, out.stride(), *tables, head_dim, pairs, interleaved, width
        )

    if "key_cache" in outputs:
        slots = inputs["slot_mapping"]
        for x, cache in ((outputs["k_out"], outputs["key_cache"]), (inputs["v"], outputs["value_cache"])):
            store_head[x.shape[:2]](
                x, x.stride(), cache, cache.stride(), slots, cache.shape[1], head_dim, width
            )
