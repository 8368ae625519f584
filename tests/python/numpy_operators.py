"""The operators in NumPy, independent of the models, as substitutes for a user's kernels."""

from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
DUMPS = ROOT / "tests/data/dumps"
BF16 = ml_dtypes.bfloat16
E4M3 = ml_dtypes.float8_e4m3fn

_generator = np.random.default_rng(7)


def make_random_normal(*shape, dtype=BF16):
    return _generator.standard_normal(shape, np.float32).astype(dtype)


def to_f32(array):
    return np.asarray(array).astype(np.float32)


def make_cos_sin_table(rows, width, dtype=np.float32):
    angles = np.outer(np.arange(rows), 10000.0 ** -(np.arange(0, width, 2) / width))
    return np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(dtype)


def apply_rotary(x, cos, sin, pairing="neox"):
    """x is (tokens, heads, D); cos and sin are (tokens, pairs). The result is f32."""
    pair_count = cos.shape[1]
    first = slice(0, pair_count) if pairing == "neox" else slice(0, 2 * pair_count, 2)
    second = slice(pair_count, 2 * pair_count) if pairing == "neox" else slice(1, 2 * pair_count, 2)
    y, cos, sin = to_f32(x), to_f32(cos)[:, None], to_f32(sin)[:, None]
    with np.errstate(all="ignore"):
        first_values, second_values = y[..., first].copy(), y[..., second].copy()
        y[..., first], y[..., second] = (
            first_values * cos - second_values * sin,
            second_values * cos + first_values * sin,
        )
    return y


def rotate_at_positions(x, table, positions, pairing="neox"):
    return apply_rotary(x, *np.split(table[positions], 2, 1), pairing)


def apply_rms_norm(x, gain, eps=1e-6):
    return to_f32(x) / np.sqrt(np.mean(to_f32(x) ** 2, -1, keepdims=True) + np.float32(eps)) * to_f32(gain)


def quantize_fp8(x, scale, dtype=E4M3):
    max_finite = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        return np.clip(to_f32(x) / scale, -max_finite, max_finite).astype(dtype)


def compute_attention(query, keys, values, window=None):
    """One token's (H, D) over (length, Hkv, D). Returns the output and the natural log of the denominator."""
    group = len(query) // keys.shape[1]
    keys, values = (np.repeat(to_f32(x)[-(window or len(x)) :], group, 1) for x in (keys, values))
    logits = np.einsum("hd,thd->ht", to_f32(query), keys) / np.sqrt(query.shape[1])
    weights = np.exp(logits)
    return np.einsum("ht,thd->hd", weights, values) / weights.sum(1, keepdims=True), np.log(weights.sum(1))


def make_random_rope_call(token_count=5, head_dim=96, head_count=2):
    """Inputs and correct outputs of rope_cache."""
    table = make_cos_sin_table(64 + token_count, head_dim, BF16)
    block_count = token_count // 16 + 3
    inputs = {
        "q": make_random_normal(token_count, 2 * head_count, head_dim),
        "k": make_random_normal(token_count, head_count, head_dim),
        "v": make_random_normal(token_count, head_count, head_dim),
        "cos_sin": table,
        "positions": np.arange(token_count) + 3,
        "slot_mapping": np.arange(token_count) + 14,
        "key_cache": make_random_normal(block_count, 16, head_count, head_dim),
        "value_cache": make_random_normal(block_count, 16, head_count, head_dim),
    }
    outputs = {
        f"{x}_out": rotate_at_positions(inputs[x], table, inputs["positions"]).astype(BF16) for x in "qk"
    }
    for name, rows in (("key_cache", outputs["k_out"]), ("value_cache", inputs["v"])):
        outputs[name] = inputs[name].copy()
        outputs[name].reshape(-1, head_count, head_dim)[inputs["slot_mapping"]] = rows
    return inputs, outputs
