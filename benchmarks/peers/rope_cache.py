"""Times a fused Triton kernel for RoPE + KV cache, bf16, 32/32/96, at the sizes of the bench matrix."""

import functools

import torch
import triton
import triton.language as tl
from timing import Launch, measure_launch_seconds, print_result

HEADS = 32
HEAD_DIM = 96
BLOCK_SIZE = 16


@triton.jit
def apply_rope_and_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
    heads_per_program: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    pair = tl.arange(0, padded_half)[None, :]
    mask = pair < half
    head = tl.program_id(1) * heads_per_program + tl.arange(0, heads_per_program)[:, None]
    in_row = head * 2 * half + pair
    row = token * heads * 2 * half + in_row
    slot = tl.load(slots + token)
    cached = slot * heads * 2 * half + in_row
    stored = mask & (slot >= 0)

    position = tl.load(positions + token)
    qa, qb = tl.load(q + row, mask).to(tl.float32), tl.load(q + row + half, mask).to(tl.float32)
    ka, kb = tl.load(k + row, mask).to(tl.float32), tl.load(k + row + half, mask).to(tl.float32)
    va, vb = tl.load(v + row, mask), tl.load(v + row + half, mask)
    cosine = tl.load(cos + position * half + pair, mask).to(tl.float32)
    sine = tl.load(sin + position * half + pair, mask).to(tl.float32)

    tl.store(q_out + row, qa * cosine - qb * sine, mask)
    tl.store(q_out + row + half, qb * cosine + qa * sine, mask)
    ka, kb = ka * cosine - kb * sine, kb * cosine + ka * sine
    tl.store(k_out + row, ka, mask)
    tl.store(k_out + row + half, kb, mask)
    tl.store(key_cache + cached, ka, stored)
    tl.store(key_cache + cached + half, kb, stored)
    tl.store(value_cache + cached, va, stored)
    tl.store(value_cache + cached + half, vb, stored)


def make_launch(tokens: int, heads_per_program: int, warps: int) -> Launch:
    def make_normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    capacity = (-(-tokens // BLOCK_SIZE) + 2) * BLOCK_SIZE
    tensors = [
        *(make_normal(tokens, HEADS, HEAD_DIM) for _ in range(3)),
        *(make_normal(tokens + 63, HEAD_DIM // 2) for _ in range(2)),
        *(torch.randperm(limit, device="cuda")[:tokens] for limit in (tokens + 63, capacity)),
        *(make_normal(rows, HEADS, HEAD_DIM) for rows in (tokens, tokens, capacity, capacity)),
    ]
    kernel = apply_rope_and_cache[tokens, HEADS // heads_per_program]
    padded_half = triton.next_power_of_2(HEAD_DIM // 2)
    return lambda: kernel(*tensors, HEADS, HEAD_DIM // 2, heads_per_program, padded_half, num_warps=warps)


def main() -> None:
    for tokens in (1, 128, 512, 2048, 4096):
        moved_bytes = 7 * tokens * HEADS * HEAD_DIM * 2
        seconds, shape = min(
            (measure_launch_seconds(functools.partial(make_launch, tokens, *shape), moved_bytes), shape)
            for shape in ((4, 1), (8, 2), (16, 4), (32, 8))
        )
        print_result("rope_cache", "Triton", f"tokens={tokens} (heads, warps)={shape}", moved_bytes, seconds)


if __name__ == "__main__":
    main()
