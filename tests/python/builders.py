"""Inputs, f64 references and case files that several test files share."""

import h5py
import lanecheck
import ml_dtypes
import numpy as np

BF16, E4M3, F16, F32 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16, np.float32
HEAD_DIM, BLOCK_SIZE = 128, 16


def narrow_to(values, dtype):
    return np.asarray(values).astype(F32).astype(dtype)


def round_to(values, dtype):
    return narrow_to(values, dtype).astype(float)


def make_normal(seed, shape, dtype=BF16):
    return narrow_to(np.random.default_rng(seed).standard_normal(shape), dtype)


def make_tables(row_count, dtype=BF16):
    angles = np.outer(np.arange(row_count), 1e6 ** -(np.arange(HEAD_DIM // 2) / (HEAD_DIM // 2)))
    return narrow_to(np.cos(angles), dtype), narrow_to(np.sin(angles), dtype)


def rotate_heads(heads, cos, sin):
    first, second = np.split(heads.astype(float), 2, axis=-1)
    cos, sin = cos.astype(float)[:, None], sin.astype(float)[:, None]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def normalize_heads(heads):
    heads = heads.astype(float)
    return heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6)


def compute_logits(query, keys):
    """Causal logits (tokens, heads, keys) in f64. `keys` is (length, D), for one KV head."""
    logits = query.astype(float) @ keys.astype(float).T / np.sqrt(HEAD_DIM)
    last_visible = np.arange(len(keys) - len(query), len(keys))[:, None, None]
    return np.where(np.arange(len(keys)) <= last_visible, logits, -np.inf)


def apply_softmax(logits, values):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights @ values.astype(float) / weights.sum(-1, keepdims=True)


def make_cache(rows):
    return rows.reshape(-1, BLOCK_SIZE, 1, HEAD_DIM).copy()


def make_attention_inputs(query, keys, values):
    """One sequence with one KV head. len(keys) must be a multiple of BLOCK_SIZE."""
    return dict(
        query=query,
        key_cache=make_cache(keys),
        value_cache=make_cache(values),
        block_table=np.arange(len(keys) // BLOCK_SIZE, dtype=np.int32)[None],
        seq_lens=np.array([len(keys)], np.int32),
        cumulative_sequence_length=np.array([0, len(query)], np.int32),
    )


def make_decode_tensors(length, head_count, dtype=BF16, seed=0):
    shapes = (1, head_count, HEAD_DIM), (length, HEAD_DIM), (length, HEAD_DIM)
    return [make_normal([seed, index], shape, dtype) for index, shape in enumerate(shapes)]


def run_fused_attention(token_count, length, gain=1.0, scale_factor=1.0, position_offset=0):
    """Inputs and outputs of a bf16 call with QK-norm and RoPE (do_rotary=1)."""
    query = make_normal(1, (token_count, 8, HEAD_DIM))
    key, value = (make_normal(seed, (token_count, 1, HEAD_DIM)) for seed in (2, 3))
    keys = narrow_to(make_normal(4, (length, HEAD_DIM), F32) * gain, BF16)
    values = make_normal(5, (length, HEAD_DIM))
    weight = np.full(HEAD_DIM, gain, BF16)
    cos, sin = make_tables(length + 1)
    inputs = make_attention_inputs(query, keys, values)
    inputs.update(
        key=key, value=value, cos_cache=cos, sin_cache=sin, q_norm_weight=weight, k_norm_weight=weight
    )

    positions = np.arange(length - token_count, length) + position_offset
    query, key = (
        narrow_to(rotate_heads(normalize_heads(heads) * gain, cos[positions], sin[positions]), BF16)
        for heads in (query, key)
    )
    keys[-token_count:], values[-token_count:] = key[:, 0], value[:, 0]
    output = narrow_to(apply_softmax(compute_logits(query, keys) * scale_factor, values), BF16)
    return inputs, dict(output=output, key_cache=make_cache(keys), value_cache=make_cache(values))


def make_rope_call():
    cos, sin = make_tables(64)
    inputs = dict(q=make_normal(1, (32, 4, HEAD_DIM)), cos=cos, sin=sin, positions=np.arange(32))
    return inputs, lanecheck.reference("rope_cache", inputs)


def make_cache_write_inputs(dtype=BF16):
    k, v = (make_normal(seed, (32, 1, HEAD_DIM)) for seed in (1, 2))
    caches = {name: make_cache(np.zeros(k.shape, dtype)) for name in ("key_cache", "value_cache")}
    return dict(k=k, v=v, slot_mapping=np.arange(32), **caches)


def write_case_file(path, op, inputs, outputs, libver=None, dataset_options=None, **params):
    with h5py.File(path, "w", libver=libver) as file:
        file.attrs.update(format="lanecheck", version=1, op=op)
        file.create_group("params").attrs.update(params)
        for group, tensors in (("inputs", inputs), ("outputs", outputs)):
            for name, tensor in tensors.items():
                data = tensor.view(np.uint16) if tensor.dtype == BF16 else tensor
                dataset = file.create_dataset(f"{group}/{name}", data=data, **(dataset_options or {}))
                if tensor.dtype == BF16:
                    dataset.attrs["dtype"] = "bf16"
    return path


def write_rope_file(path="case.h5", **options):
    return write_case_file(path, "rope_cache", *make_rope_call(), **options)
