"""The operators as people write them in PyTorch. Each makes its inputs on the default device."""

from collections.abc import Callable

import torch

Reference = Callable[[], object]


def make_normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def rotate_heads(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    pair_count = cos.shape[-1]
    first, second, rest = x[..., :pair_count], x[..., pair_count : 2 * pair_count], x[..., 2 * pair_count :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def make_rope_cache(token_count: int = 4096) -> Reference:
    q, k, v, key_cache, value_cache = (make_normal(token_count, 32, 96) for _ in range(5))
    cos, sin = make_normal(token_count, 1, 48), make_normal(token_count, 1, 48)
    positions, slots = torch.randperm(token_count), torch.randperm(token_count)

    def run_reference() -> object:
        token_cos, token_sin = cos[positions], sin[positions]
        key_cache[slots] = rotate_heads(k, token_cos, token_sin)
        value_cache[slots] = v
        return rotate_heads(q, token_cos, token_sin)

    return run_reference


def make_qk_norm_cache(token_count: int = 2048) -> Reference:
    q, k, v, index_q, index_k = make_normal(token_count, 77, 128).split([64, 4, 4, 4, 1], 1)
    weight, table = make_normal(128), make_normal(token_count, 1, 64)
    positions, slots = torch.randperm(token_count), torch.randperm(token_count)
    key_cache, value_cache = (torch.empty(token_count, 4, 128, dtype=torch.uint8) for _ in range(2))
    index_cache = torch.empty(token_count, 1, 128, dtype=torch.uint8)

    def normalize_and_rotate(x: torch.Tensor) -> torch.Tensor:
        x = x.float()
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())
        return rotate_heads(y, *table[positions].float().chunk(2, -1))

    def quantize_fp8(y: torch.Tensor, per_token: bool) -> torch.Tensor:
        scale = y.abs().amax(-1, keepdim=True) / 448 if per_token else 1
        return (y.bfloat16().float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    def run_reference() -> object:
        key_cache[slots] = quantize_fp8(normalize_and_rotate(k), True)
        value_cache[slots] = quantize_fp8(v.float(), True)
        index_cache[slots] = quantize_fp8(normalize_and_rotate(index_k), False)
        return normalize_and_rotate(q).bfloat16(), normalize_and_rotate(index_q).bfloat16()

    return run_reference


def make_prefill_inputs(token_count: int = 4096) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Q, K and V with 8 query heads and 2 KV heads of 128 channels, as (KV heads, group or 1, tokens, D)."""
    q, k, v = (make_normal(2, head_count, token_count, 128, dtype=torch.float16) for head_count in (4, 1, 1))
    return q, k, v


def make_prefill() -> Reference:
    """The formula of make_decode, with a causal mask."""
    q, k, v = make_prefill_inputs()
    is_masked = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)

    def run_reference() -> object:
        logits = q.float() @ k.float().mT / q.shape[-1] ** 0.5
        return (torch.softmax(logits.masked_fill_(is_masked, -torch.inf), -1) @ v.float()).half()

    return run_reference


def make_prefill_sdpa() -> Reference:
    """In f32, which is faster than f16 on a CPU without instructions for it."""
    q, k, v = make_prefill_inputs()
    return lambda: torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True
    ).half()


def make_decode(context: int = 65536) -> Reference:
    q = make_normal(4, 6, 256, dtype=torch.float16)
    key_cache, value_cache = (make_normal(context // 128, 128, 4, 256, dtype=torch.float16) for _ in range(2))
    table = torch.randperm(context // 128)

    def run_reference() -> object:
        k, v = (cache[table].flatten(0, 1).float().transpose(0, 1) for cache in (key_cache, value_cache))
        return (torch.softmax(q.float() @ k.transpose(1, 2) / 16, -1) @ v).half()

    return run_reference
