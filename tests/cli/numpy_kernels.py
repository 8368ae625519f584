"""The three operators in NumPy, with roundings that follow none of our recipes, and injectable faults."""

from dataclasses import dataclass, field

import h5py
import numpy as np


def round_to_bf16(x, truncate=False):
    bits = np.asarray(x, np.float32).view(np.uint32)
    if not truncate:
        bits = bits + 0x7FFF + (bits >> 16 & 1)
    return np.where(np.isnan(x), np.nan, (bits & 0xFFFF0000).view(np.float32)).astype(np.float64)


def encode_fp8(x, fnuz=False):
    """The nearest E4M3 code, saturating."""
    codes = np.arange(128 if fnuz else 127)
    values = np.where(codes < 8, codes, (8 + codes % 8) * 2.0 ** (codes // 8 - 1)) * 2.0 ** (
        -10 if fnuz else -9
    )
    midpoints = (values[1:] + values[:-1]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
    code = np.where(below % 2 == 0, below, above)
    negative = np.signbit(x) & ((code > 0) | (not fnuz))
    return (code | negative << 7).astype(np.uint8), np.copysign(values[code], x)


@dataclass
class RecordedCall:
    """Float64 arrays are stored as bf16, and uint8 ones as the target's E4M3."""

    op: str
    inputs: dict
    outputs: dict
    params: dict = field(default_factory=dict)
    target: str = "sm90"

    def write_file(self, path):
        with h5py.File(path, "w") as file:
            file.attrs.update(format="lanecheck", version=1, op=self.op, target=self.target)
            file.create_group("params").attrs.update(self.params)
            for group, tensors in ("inputs", self.inputs), ("outputs", self.outputs):
                for name, tensor in tensors.items():
                    is_bf16 = tensor.dtype == np.float64
                    bits = (
                        (round_to_bf16(tensor).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
                        if is_bf16
                        else tensor
                    )
                    file[f"{group}/{name}"] = bits
                    if is_bf16:
                        file[f"{group}/{name}"].attrs["dtype"] = "bf16"
        return path


def apply_rope(x, cos, sin, partner=None, interleaved=False):
    pairs = cos.shape[-1]
    c = np.arange(2 * pairs)
    pair, first = (c // 2, c % 2 == 0) if interleaved else (c % pairs, c < pairs)
    correct_partner = c ^ 1 if interleaved else (c + pairs) % (2 * pairs)
    with_idle_lanes = np.concatenate([x, np.full_like(x, 7)], -1)
    other = with_idle_lanes[..., correct_partner if partner is None else partner(c, correct_partner)]
    y = x.copy()
    y[..., c] = (
        round_to_bf16(x[..., c] * cos[:, None, pair]) + np.where(first, -other, other) * sin[:, None, pair]
    )
    return y


def make_angle_tables(random, pairs):
    angles = random.uniform(0, 2 * np.pi, (64, pairs))
    return round_to_bf16(np.cos(angles)), round_to_bf16(np.sin(angles))


def return_unchanged(x):
    return x


def run_rope(head_dim=96, pairs=48, target="sm90", scales=None, spread=1, tokens=6, **faults):
    random = np.random.default_rng(1)
    q, k, v = (round_to_bf16(spread * random.normal(size=(tokens, heads, head_dim))) for heads in (4, 2, 2))
    cos, sin = make_angle_tables(random, pairs)
    positions = random.permutation(50)[:tokens] + 1
    slots = np.array([3, 17, -1, 40, 21, 9])[:tokens]
    before = round_to_bf16(random.normal(size=(3, 16, 2, head_dim)))
    inputs = dict(q=q, k=k, v=v, cos=cos, sin=sin, positions=positions, slot_mapping=slots)

    rows = faults.get("positions", return_unchanged)(positions)
    angles = [faults.get("table", return_unchanged)(table)[rows] for table in (cos, sin)]
    rope_options = {key: faults[key] for key in ("partner", "interleaved") if key in faults}
    q_out, k_out = (
        round_to_bf16(apply_rope(x, *angles, **rope_options), faults.get("truncate")) for x in (q, k)
    )
    outputs = dict(q_out=q_out, k_out=k_out)
    for name, x, scale in zip(("key", "value"), (k_out, v), scales or (None, None), strict=True):
        cache = before
        if scale:
            inputs[f"{name[0]}_scale"] = np.float32([scale])
            cache = encode_fp8(before)[0] | 1
            x = faults.get("encode", lambda y: encode_fp8(y, target == "gfx942")[0])(
                x / faults.get("scale", return_unchanged)(np.float32(scale))
            )
        inputs[f"{name}_cache"], outputs[f"{name}_cache"] = cache, cache.copy()
        pages = faults.get("pages", return_unchanged)(outputs[f"{name}_cache"])
        for token, slot in enumerate(faults.get("slots", return_unchanged)(slots)):
            if slot >= 0:
                pages[slot // 16, slot % 16] = x[token]
    return RecordedCall("rope_cache", inputs, outputs, dict(rotary_dim=2 * pairs), target)


def run_norm(
    spread=1,
    eps=1e-6,
    offset=1,
    squares=lambda x: (x * x).sum(-1, keepdims=True),
    fp8_max=448,
    **rope_options,
):
    random = np.random.default_rng(2)
    qkv = round_to_bf16(spread * random.normal(size=(5, 8, 128)))
    weights = round_to_bf16(random.normal(size=(2, 128)) / 4)
    cos, sin = make_angle_tables(random, 32)
    positions = random.permutation(64)[:5]
    slots = np.array([4, 30, 7, 19, 2])

    def normalize_and_rotate(x, weight):
        normalized = round_to_bf16(x / np.sqrt(squares(x) / 128 + eps))
        return apply_rope(normalized * (offset + weight), cos[positions], sin[positions], **rope_options)

    inputs = dict(qkv=qkv.reshape(5, -1), q_weight=weights[0], k_weight=weights[1], positions=positions)
    inputs |= dict(cos_sin=np.hstack([cos, sin]), slot_mapping=slots)
    outputs = dict(q_out=normalize_and_rotate(qkv[:, :4], weights[0]).reshape(5, -1))
    for name, y in ("key", normalize_and_rotate(qkv[:, 4:6], weights[1])), ("value", qkv[:, 6:]):
        cache, scales = np.ones((2, 16, 2, 128), np.uint8), np.ones((2, 32), np.float32)
        inputs |= {f"{name}_cache": cache.copy(), f"{name[0]}_scale": scales.copy()}
        scale = np.float32(np.abs(y).max(-1) / fp8_max)
        cache[slots // 16, slots % 16], scales[:, slots] = encode_fp8(y / scale[..., None])[0], scale.T
        outputs |= {f"{name}_cache": cache, f"{name[0]}_scale": scales}
    return RecordedCall("qk_norm_cache", inputs, outputs, dict(q_heads=4, kv_heads=2))


def run_attention(
    lengths=(300, 41), window=0, scales=None, poison=False, shape=(8, 2, 64), block_size=16, **faults
):
    random = np.random.default_rng(3)
    q_heads, kv_heads, head_dim = shape
    width = -(-max(lengths) // block_size)
    table = 1 + random.permutation(len(lengths) * width).reshape(-1, width).astype(np.int32)
    query = round_to_bf16(random.normal(size=(len(lengths), q_heads, head_dim)))
    inputs = dict(query=query, block_table=table, seq_lens=np.int32(lengths))
    pools = []
    for name, scale in zip(("key", "value"), scales or (None, None), strict=True):
        pool = stored = round_to_bf16(
            random.standard_normal((table.size + 1, block_size, kv_heads, head_dim), np.float32)
        )
        if scale:
            stored, pool = encode_fp8(pool / scale)
            stored[stored == 0x80] = 0  # so that no dialect reads NaN
            pool = pool * faults.get(f"{name[0]}_scale", return_unchanged)(scale)
            inputs[f"{name[0]}_scale"] = np.float32([scale])
        if poison and name == "value":
            pool[table[1, lengths[1] // block_size], lengths[1] % block_size + 1 :, :, ::3] = np.nan
        inputs[f"{name}_cache"] = stored
        pools.append(faults.get("pages", return_unchanged)(pool))

    output = np.zeros_like(query)
    for b, length in enumerate(lengths):
        size = faults.get("acting_window", window) or length
        keys = faults.get("keys", return_unchanged)(np.arange(max(length - size, 0), length))
        for head in range(q_heads if length else 0):
            kv_head = faults.get("kv_head", lambda h: h // (q_heads // kv_heads))(head)
            k, v = (pool[table[b, keys // block_size], keys % block_size, kv_head] for pool in pools)
            logits = k @ query[b, head] * faults.get("scale", head_dim**-0.5)
            weights = np.exp(logits - logits.max())
            output[b, head] = faults.get("round_weights", round_to_bf16)(weights) @ v / weights.sum()
    outputs = dict(output=round_to_bf16(output, faults.get("truncate")))
    return RecordedCall("paged_attention", inputs, outputs, dict(local_window_size=window))
