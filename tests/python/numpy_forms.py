"""The optional forms of docs/forms.md in NumPy, as kernels for `lanecheck.verify`.

They share no code with the oracles. `fault` plants one mistake.
"""

import ml_dtypes
import numpy as np
from numpy_operators import E4M3, apply_rms_norm, apply_rotary, to_f32

E2M1 = ml_dtypes.float4_e2m1fn


def to_rows(array, axes):
    """(tokens, heads, D), from rank 4."""
    if not axes:
        return array
    ordered = array.transpose([axes.index(axis) for axis in "bthd"])
    return ordered.reshape(-1, *ordered.shape[2:])


def store_rows(output, rows, axes):
    view = output.transpose([axes.index(axis) for axis in "bthd"]) if axes else output
    view[...] = rows.reshape(view.shape)


def view_by_slot(cache, layout, is_key=True):
    """A view whose first axes are block, offset and head."""
    if cache.ndim == 5:
        return cache.transpose(0, 3, 1, 2, 4) if is_key else cache.transpose(0, 2, 4, 1, 3)
    if layout == "non_flash" and not is_key:
        return cache.transpose(0, 3, 1, 2)
    return cache if layout == "flash" else cache.swapaxes(1, 2)


def compute_angles(positions, params, fault):
    pair_count = params["rotary_dim"] // 2
    pairs = np.arange(pair_count, dtype=np.float32)
    theta, factor = np.float32(params["rope_theta"]), np.float32(params["rope_factor"])
    frequencies = theta ** (-pairs / (pair_count - (fault == "frequency_exponent")))
    low, high, length = params["rope_min_turns"], params["rope_max_turns"], params["rope_length"]
    kept = np.float32(params["rope_type"] == "default")
    if params["rope_type"] == "llama3":
        kept = np.clip((frequencies * length / (2 * np.pi) - low) / (high - low), 0, 1)
    if params["rope_type"] == "yarn":
        first, last = (pair_count * np.log(length / (2 * np.pi * n)) / np.log(theta) for n in (high, low))
        first, last = np.floor(first), np.ceil(last)
        kept = 1 - np.clip((pairs - first) / (last - first), 0, 1)
    if fault == "no_frequency_ramp":
        kept = np.round(kept)
    angles = to_f32(positions)[..., None] * to_f32(frequencies * (kept + (1 - kept) / factor))
    return params["rope_gain"] * np.cos(angles), params["rope_gain"] * np.sin(angles)


def get_rotation(inputs, params, token_count, fault):
    """cos and sin, as (tokens, pairs)."""
    if params["rope_theta"]:
        tables = compute_angles(inputs["positions"], params, fault)
    else:
        tables = np.split(inputs["cos_sin"], 2, -1) if "cos_sin" in inputs else (inputs["cos"], inputs["sin"])
        tables = [table[inputs.get("positions", ...)] for table in tables]
        if "cos" in inputs:
            tables = [table[..., : params["rotary_dim"] // 2] for table in tables]
    pair_count = tables[0].shape[-1]
    sections = np.zeros(pair_count, int)
    if params["mrope_section"]:
        sizes = [int(size) for size in params["mrope_section"].split(",")]
        if bool(params["mrope_interleaved"]) != (fault == "section_order"):
            sections[1 : 3 * sizes[1] : 3], sections[2 : 3 * sizes[2] : 3] = 1, 2
        else:
            sections = np.repeat([0, 1, 2], sizes)
    tables = [
        table.reshape(-1, token_count, pair_count)[sections, :, np.arange(pair_count)].T for table in tables
    ]
    return [np.roll(table, 1, 0) for table in tables] if fault == "table_row" else tables


def get_max_code(dtype):
    return 127 if dtype == np.int8 else 6 if dtype == np.uint8 else float(ml_dtypes.finfo(dtype).max)


def encode_codes(values, dtype, fault):
    values = np.clip(values, -get_max_code(dtype) - (dtype == np.int8), get_max_code(dtype))
    if dtype == np.int8:
        return (np.trunc if fault == "truncated_codes" else np.rint)(values)
    if dtype != np.uint8:
        return values.astype(dtype)
    low, high = np.moveaxis(values.astype(E2M1).view(np.uint8).reshape(*values.shape[:-1], -1, 2), -1, 0)
    return high | low << 4 if fault == "nibble_order" else low | high << 4


def compute_scales(magnitudes, max_code, dtype, params, fault):
    """Returns the scales as they are stored, and as f32."""
    rounding = params["scale_rounding"]
    if rounding == "auto" and dtype == np.uint8:
        rounding = "pow2_ceil"
    if fault == "scale_rounding":
        rounding = "pow2_ceil" if rounding == "pow2_floor" else "none"
    scales = np.maximum(magnitudes / np.float32(max_code), 0 if fault == "min_scale" else params["min_scale"])
    if rounding == "pow2_ceil":
        scales = np.exp2(np.ceil(np.log2(scales)))
    if rounding == "pow2_floor":
        scales = np.exp2(np.floor(np.log2(magnitudes)) - np.floor(np.log2(max_code)))
    stored = (np.log2(scales) + 127 if dtype == np.uint8 else scales).astype(dtype)
    return stored, scales if dtype == np.uint8 or fault == "unrounded_scale" else to_f32(stored)


def write_cache(inputs, params, prefix, rows, fault):
    cache = view_by_slot(
        inputs["key_cache" if prefix == "k" else "value_cache"], params["layout"], prefix == "k"
    )
    is_split = cache.ndim == 5 and prefix == "v"  # shuffle splits V's offset in two
    block_size = cache.shape[1] * (cache.shape[2] if is_split else 1)
    slots = inputs["slot_mapping"]
    rows, (blocks, offsets) = to_f32(rows)[slots >= 0], np.divmod(slots[slots >= 0], block_size)

    def select_rows(blocks, offsets):
        return (blocks, *np.divmod(offsets, cache.shape[2])) if is_split else (blocks, offsets)

    def store_codes(index, values):
        codes = encode_codes(values, cache.dtype, fault) if cache.itemsize == 1 else values
        cache[index] = codes.reshape(cache[index].shape)

    scales = inputs.get(f"{'k' if fault == 'key_scale_for_values' else prefix}_scale", to_f32([1]))
    if scales.ndim == 1:
        return store_codes(select_rows(blocks, offsets), rows / scales[:, None])
    max_code = get_max_code(cache.dtype)
    if scales.shape == (len(cache), rows.shape[1]):
        for block in set(blocks):
            new_rows, new_offsets = rows[blocks == block], offsets[blocks == block]
            old_scale = scales[block] * (new_offsets.min() > 0)
            scales[block] = np.maximum(abs(new_rows).max((0, 2)) / np.float32(max_code), old_scale)
            old_index = select_rows(
                block, np.arange(0 if fault == "no_requantization" else new_offsets.min())
            )
            old_rows = to_f32(cache[old_index]).reshape(-1, *rows.shape[1:])
            store_codes(old_index, old_rows * (old_scale / scales[block])[:, None])
            store_codes(select_rows(block, new_offsets), new_rows / scales[block][:, None])
        return None

    by_slot = (
        scales.T.reshape(-1, block_size, len(scales))
        if scales.ndim == 2
        else view_by_slot(scales, params["layout"])
    )
    groups = rows.reshape(*rows.shape[:2], by_slot[0, 0, 0].size, -1)
    global_scale = inputs.get(f"{prefix}_global_scale", 1)
    magnitudes = (groups if fault == "signed_maximum" else abs(groups)).max(-1)
    stored, factors = compute_scales(magnitudes / global_scale, max_code, scales.dtype, params, fault)
    by_slot[blocks, offsets] = stored.reshape(by_slot[blocks, offsets].shape)
    return store_codes((blocks, offsets), (groups / (factors * global_scale)[..., None]).reshape(rows.shape))


def run_rope_cache(inputs, outputs, params, fault=None):
    axes = params["axes"]
    rows = {name: to_rows(inputs[name], axes) for name in "qkv" if name in inputs}
    if "q" in rows:
        cos, sin = get_rotation(inputs, params, len(rows["q"]), fault)
        for name in "qk":
            rows[name] = apply_rotary(rows[name], cos, sin, params["pairing"])
            store_rows(outputs[f"{name}_out"], rows[name], "" if fault == "axes_ignored" else axes)
    for prefix in "kv" if "v" in rows else "":
        write_cache(inputs, params, prefix, rows[prefix], fault)


def run_qk_norm_cache(inputs, outputs, params, fault=None):
    qkv, head_counts = inputs["qkv"], [params["q_heads"], params["kv_heads"]]
    heads = qkv.reshape(len(qkv), -1, len(inputs["q_weight"]))
    rows = dict(zip("qkv", np.split(heads, np.cumsum(head_counts), 1), strict=True))
    for name in "qk":
        weight = inputs["q_weight" if fault == "query_weight_for_keys" else f"{name}_weight"]
        rows[name] = apply_rms_norm(rows[name], 1 + to_f32(weight))
        if "positions" in inputs:
            rows[name] = apply_rotary(rows[name], *get_rotation(inputs, params, len(qkv), fault))
    if "key_cache" not in inputs:
        heads[:, : sum(head_counts)] = np.concatenate([rows["q"], rows["k"]], 1)
        return
    outputs["q_out"][...] = rows["q"].reshape(len(qkv), -1)
    for prefix in "kv":
        write_cache(inputs, params, prefix, rows[prefix], fault)


def read_cache(inputs, params, prefix, fault):
    """Dequantised, as (slots, heads, D)."""
    codes = inputs["key_cache" if prefix == "k" else "value_cache"]
    if codes.dtype == np.uint8:
        nibbles = [codes & 15, codes >> 4][:: -1 if fault == "nibble_order" else 1]
        codes = np.stack(nibbles, -1).reshape(*codes.shape[:-1], -1).view(E2M1)
    values = to_f32(view_by_slot(codes, params["layout"]))
    scales = inputs.get(f"{prefix}_scale", to_f32([1]))
    scales = np.exp2(to_f32(scales) - 127) if scales.dtype == np.uint8 else to_f32(scales)
    scales = scales * inputs.get(f"{prefix}_global_scale", 1)
    if fault == "scale_index":
        scales = np.roll(scales, 1, -1)
    if scales.ndim == 2:
        scales = scales[:, None, :, None]
    elif scales.ndim > 2:
        scales = view_by_slot(scales, params["layout"]).reshape(*values.shape[:3], -1)
        scales = np.repeat(scales, values.shape[3] // scales.shape[3], 3)
    with np.errstate(invalid="ignore"):
        return (values * scales).reshape(-1, *values.shape[-2:])


def list_slots(inputs, params, batch_size):
    """For each sequence, the rows of its keys."""
    if "sparse_indices" in inputs:
        return [row[row >= 0] for row in inputs["sparse_indices"]]
    if "cumulative_key_length" in inputs:
        offsets = inputs["cumulative_key_length"]
        return [np.arange(*offsets[index : index + 2]) for index in range(batch_size)]
    if "key_cache" not in inputs:
        return [
            index * inputs["key"].shape[2] + np.arange(length)
            for index, length in enumerate(inputs["seq_lens"])
        ]
    if "kv_indptr" in inputs:
        pages = np.split(inputs["kv_indices"], inputs["kv_indptr"][1:])[:-1]
        if "kv_last_page_len" not in inputs:
            return pages
    size = view_by_slot(inputs["key_cache"], params["layout"]).shape[1]
    if "kv_indptr" in inputs:
        lengths = (np.diff(inputs["kv_indptr"]) - 1) * size + inputs["kv_last_page_len"]
    else:
        pages = inputs["block_table"]
        lengths = inputs.get("seq_lens")
        if lengths is None:
            lengths = inputs["past_seqlens"] + np.diff(
                inputs.get("cumulative_sequence_length", [0, inputs["query"].shape[1]])
            )
    return [
        row[np.arange(n) // size] * size + np.arange(n) % size for row, n in zip(pages, lengths, strict=True)
    ]


def append_rows(inputs, params, slots):
    for prefix, name in (("k", "key"), ("v", "value")):
        if name not in inputs:
            continue
        cache = view_by_slot(inputs[f"{name}_cache"], params["layout"])
        rows = to_rows(inputs[name], params["axes"])
        if cache.dtype == E4M3:
            rows = encode_codes(to_f32(rows) / inputs[f"{prefix}_scale"], E4M3, None)
        cache[np.divmod(slots, cache.shape[1])] = rows


def compute_bias(inputs, params, index, query_count, key_count, fault):
    """(heads, queries, keys), with -inf for a hidden key."""
    distances = np.arange(key_count - query_count, key_count)[:, None] - np.arange(key_count)
    is_visible = (distances >= 0) | (not params["is_causal"])
    if params["window_left"] >= 0:
        is_visible &= distances <= params["window_left"]
    bias = np.zeros((params["num_heads"], query_count, key_count), np.float32)
    new_keys = slice(key_count - query_count, None)
    if "alibi_slopes" in inputs:
        slopes = inputs["alibi_slopes"][:: -1 if fault == "slope_order" else 1]
        bias -= slopes[:, None, None] * abs(distances)
    if "attention_bias" in inputs:
        bias += to_f32(inputs["attention_bias"][index, :, :query_count, :key_count])
    if "qq_bias" in inputs:
        bias[..., new_keys] += inputs["qq_bias"]
    if fault == "scaled_bias":
        bias *= np.float32(params["scale"])

    mask_index = 0 if fault == "first_sequence_mask" else index
    if "tree_mask" in inputs:
        is_visible[:, new_keys] &= inputs["tree_mask"][mask_index, 0] != 0
    elif "mask_indptr" in inputs:
        entries = inputs.get("packed_mask", inputs.get("attention_mask"))[inputs["mask_indptr"][mask_index] :]
        if "packed_mask" in inputs:
            entries = np.unpackbits(entries, bitorder="big" if fault == "bit_order" else "little")
        is_visible &= entries[: is_visible.size].reshape(is_visible.shape) != 0
    elif "attention_mask" in inputs:
        is_visible &= inputs["attention_mask"][mask_index, 0, :query_count, :key_count] != 0
    return np.where(is_visible, bias, -np.inf)


def run_paged_attention(inputs, outputs, params, fault=None):
    axes = params["axes"]
    query = to_f32(to_rows(inputs["query"], axes))
    step = inputs["query"].shape[axes.index("t")] if axes else 1
    first_tokens = inputs.get("cumulative_sequence_length", np.arange(0, len(query) + 1, step))
    tokens = np.split(np.arange(len(query)), first_tokens[1:-1])
    slots = list_slots(inputs, params, len(tokens))
    is_extend = "key" in inputs and "kv_indptr" in inputs
    if "key_cache" not in inputs:
        keys, values = (to_f32(to_rows(inputs[name], axes)) for name in ("key", "value"))
    else:
        if "key" in inputs and not is_extend:
            append_rows(
                inputs,
                params,
                np.concatenate([s[len(s) - len(t) :] for s, t in zip(slots, tokens, strict=True)]),
            )
        keys = read_cache(inputs, params, "k", fault)
        values = read_cache(inputs, params, "v", fault) if "value_cache" in inputs else keys
    if is_extend:
        slots = [np.r_[s, len(keys) + t] for s, t in zip(slots, tokens, strict=True)]
        keys, values = (
            np.concatenate([x, to_f32(inputs[name])]) for x, name in ((keys, "key"), (values, "value"))
        )
    keys, values = (np.nan_to_num(x, posinf=0, neginf=0) for x in (keys, values))  # masked rows hold poison
    width = params["v_head_size"]
    values = values[..., -width:] if fault == "last_latent_channels" else values[..., :width]
    scale = width**-0.5 if fault == "scale_from_value_size" else params["scale"]

    output, lse = np.zeros((*query.shape[:2], width), np.float32), np.zeros(query.shape[:2], np.float32)
    sinks = np.exp(to_f32(inputs.get("head_sink", [-np.inf])))[:, None]
    for index, (rows, key_rows) in enumerate(zip(tokens, slots, strict=True)):
        if fault == "first_key_dropped" and len(key_rows) > len(rows):
            key_rows = key_rows[1:]
        k, v = (np.repeat(x[key_rows], query.shape[1] // x.shape[1], 1) for x in (keys, values))
        logits = np.einsum("qhd,khd->hqk", query[rows], k) * np.float32(scale)
        if params["softcap"]:
            logits = params["softcap"] * np.tanh(logits / params["softcap"])
        weights = np.exp(logits + compute_bias(inputs, params, index, len(rows), len(k), fault))
        sums = weights.sum(-1) + sinks
        with np.errstate(divide="ignore"):
            lse[rows] = np.log(sums).T
        output[rows] = np.einsum("hqk,khd->qhd", weights / np.where(sums > 0, sums, 1)[..., None], v)
    store_rows(outputs["output"], output, "" if fault == "axes_ignored" else axes)
    if "lse" in outputs:
        store_rows(outputs["lse"][..., None], lse, axes and "bhtd")


KERNELS = {
    "rope_cache": run_rope_cache,
    "qk_norm_cache": run_qk_norm_cache,
    "paged_attention": run_paged_attention,
}
