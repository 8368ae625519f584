"""Public bug reports that were rebuilt in NumPy after the diagnosis was written. See docs/diagnosis.md.

The functions have the form of those in reported_faults. Running this file prints each diagnosis.
"""

import lanecheck
import numpy as np
from builders import run_fused_attention
from reported_faults import (
    BF16,
    E4M3,
    F16,
    F32,
    PAGE_SIZE,
    attend_row,
    build_attention_case,
    compute_frequencies,
    compute_row_scale,
    draw_normal,
    make_attention_inputs,
    make_norm_case,
    make_rope_inputs,
    make_sinks,
    run_attention,
    run_norm,
    run_rope,
)

FAULTS = []


def register_fault(build_case):
    FAULTS.append(build_case)
    return build_case


def build_rope_case(inputs, pairing="neox", **faults):
    return "rope_cache", dict(pairing=pairing), inputs, run_rope(inputs, pairing), run_rope(inputs, **faults)


def build_edited_case(params, inputs, edit_outputs):
    control = run_attention(params, inputs)
    return "paged_attention", params, inputs, control, control | edit_outputs(control)


def merge_splits(row, get_lse):
    """Merges splits of 32 keys with the weights exp(get_lse(split, its correct lse))."""
    splits = np.unique(row.key_index[row.visible] // 32)
    parts = [attend_row(row, visible=row.visible & (row.key_index // 32 == split)) for split in splits]
    weights = np.exp([get_lse(split, lse) for split, (_, lse) in enumerate(parts)])
    return weights @ np.array([output for output, _ in parts]) / weights.sum(), np.log(weights.sum())


@register_fault
def ignore_table_in_prefill():
    """The prefill kernel reads the pool as one contiguous cache. golang-design/accel#10"""
    inputs = make_attention_inputs(101, [70], [20])
    return build_attention_case({}, inputs, block_table=np.arange(inputs["block_table"].size)[None])


@register_fault
def skip_decode_launch():
    """The kernel is never launched, and the output keeps arbitrary contents. flashinfer-ai/flashinfer#177"""
    garbage = draw_normal(np.random.default_rng(1), (2, 8, 64), F16)
    return build_edited_case({}, make_attention_inputs(102, [40, 70]), lambda _: dict(output=garbage))


@register_fault
def ignore_page_size():
    """The kernel assumes pages of one token, so it takes each table entry as a slot. ROCm/aiter#2996"""
    inputs = make_attention_inputs(103, [100, 70])
    caches = {name: inputs[name].copy() for name in ("key_cache", "value_cache")}
    for name, cache in caches.items():
        for table in inputs["block_table"]:
            cache[table[0], : len(table)] = inputs[name].reshape(-1, 2, 64)[table]
    return build_attention_case({}, inputs, seq_lens=-(-inputs["seq_lens"] // PAGE_SIZE), **caches)


@register_fault
def pair_adjacent_channels():
    """Adjacent channels are paired where halves should be. jmaczan/tiny-vllm#4"""
    inputs = make_rope_inputs(104)
    return "rope_cache", {}, inputs, run_rope(inputs), run_rope(inputs, "interleaved")


@register_fault
def read_sine_at_padded_offset():
    """With rotary_dim=96 the sines are read from column 64, not 48. vllm-project/vllm-ascend#12963"""
    inputs = make_rope_inputs(105, rotary_dim=96)
    rows = inputs["cos_sin"].ravel()[inputs["positions"][:, None] * 96 + np.r_[0:48, 64:112]]
    return build_rope_case(inputs, table_rows=rows)


@register_fault
def divide_position_by_frequency():
    """The angle is position / frequency, not their product. xlite-dev/LeetCUDA#289"""
    inputs = make_rope_inputs(106)
    angles = inputs["positions"][:, None] / compute_frequencies(128)
    return build_rope_case(inputs, table_rows=np.hstack([np.cos(angles), np.sin(angles)]))


@register_fault
def tile_table_for_adjacent_pairs():
    """The table is tiled, not repeated, so channel c has column c % 64. xiangking/ark-nlp#47"""
    inputs = make_rope_inputs(107)
    inputs = {name: inputs[name] for name in ("q", "cos_sin", "positions")}
    halves = np.split(inputs["cos_sin"][inputs["positions"]].astype(F32)[:, None], 2, axis=-1)
    q = inputs["q"].astype(F32)
    partners = q[..., np.arange(128) ^ 1] * np.tile([-1, 1], 64)
    control, faulty = (
        dict(q_out=(q * expand(halves[0]) + partners * expand(halves[1])).astype(F32).astype(BF16))
        for expand in (lambda x: np.repeat(x, 2, -1), lambda x: np.tile(x, 2))
    )
    return "rope_cache", dict(pairing="interleaved"), inputs, control, faulty


@register_fault
def ignore_query_rope_offset():
    """Inline RoPE rotates the query by another position than its own. flashinfer-ai/flashinfer#847"""
    inputs, control = run_fused_attention(1, 64)
    caches = {name: control[name] for name in ("key_cache", "value_cache")}
    tables = {name: np.roll(inputs[name], 20, axis=0) for name in ("cos_cache", "sin_cache")}
    unrotated = {name: tensor for name, tensor in inputs.items() if name not in ("key", "value")}
    query = inputs["query"].astype(F32)
    query = query / np.sqrt((query * query).mean(-1, keepdims=True) + 1e-6)
    first, second = np.split(query, 2, axis=-1)
    cos, sin = (table[63].astype(F32) for table in tables.values())
    query = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(BF16)
    lengths = dict(seq_lens=np.array([64]), cumulative_sequence_length=np.array([0, 1]))
    faulty = run_attention({}, unrotated | caches | lengths | dict(query=query))
    return "paged_attention", dict(do_rotary=1), inputs, control, control | faulty


@register_fault
def divide_by_reciprocal_rms():
    """The head is divided by rsqrt, not multiplied by it. mosaicml/llm-foundry#371"""
    params, inputs = make_norm_case(109, deviation=2.0)
    faulty = run_norm(params, inputs, lambda x, eps: x * np.sqrt((x * x).mean(-1, keepdims=True) + F32(eps)))
    return "qk_norm_cache", params, inputs, run_norm(params, inputs), faulty


@register_fault
def read_boundary_block_at_negative_offset():
    """A row is copied from two sources, and the block that spans both reads the second at negative offsets.

    sgl-project/sglang#15522
    """
    inputs = make_rope_inputs(110)
    values = inputs["v"].copy()
    values[..., 64:80] = np.roll(inputs["v"][..., 112:].reshape(-1, 16), 1, axis=0).reshape(12, 2, 16)
    return "rope_cache", {}, inputs, run_rope(inputs), run_rope(inputs | dict(v=values))


@register_fault
def shorten_page_stride():
    """The page stride is computed for heads that are 4 elements narrower. ovg-project/kvcached#424"""
    inputs = make_rope_inputs(111)
    control = run_rope(inputs)
    faulty = dict(control)
    for name, rows in (("key_cache", control["k_out"]), ("value_cache", inputs["v"])):
        faulty[name] = inputs[name].copy()
        for slot, row in zip(inputs["slot_mapping"], rows, strict=True):
            start = slot // PAGE_SIZE * PAGE_SIZE * 2 * 124 + slot % PAGE_SIZE * 256
            faulty[name].reshape(-1)[start : start + 256] = row.ravel()
    return "rope_cache", {}, inputs, control, faulty


@register_fault
def read_token_scales_with_dense_stride():
    """Per-token scales of padded pages are read with the stride of compact ones. vllm-project/vllm#49716"""
    inputs = make_attention_inputs(112, [40, 70], cache_dtype=E4M3)
    rng, shape = np.random.default_rng(112), inputs["key_cache"].shape[:3]
    padded = {name: rng.uniform(0.5, 1.5, (shape[0], 40)).astype(F32) for name in ("key", "value")}

    def run_with_scales(get_scales):
        caches = {f"{name}_cache": inputs[f"{name}_cache"].astype(F32) for name in padded}
        for name, scales in padded.items():
            caches[f"{name}_cache"] *= get_scales(scales).reshape(*shape, 1)
        return run_attention({}, inputs | caches)

    control = run_with_scales(lambda scales: scales[:, :32])
    faulty = run_with_scales(lambda scales: scales.ravel()[: shape[0] * 32])
    scales = {
        f"{name[0]}_scale": scales[:, :32].reshape(shape).transpose(0, 2, 1)
        for name, scales in padded.items()
    }
    return "paged_attention", {}, inputs | scales, control, faulty


@register_fault
def write_block_first_cache_as_kv_first():
    """A cache of shape (blocks, 2, ...) is written as (2, blocks, ...). LMCache/LMCache#2494"""
    inputs = make_rope_inputs(113)
    control = run_rope(inputs)
    pool = np.stack([inputs["key_cache"], inputs["value_cache"]], axis=1)
    pool.reshape(2, -1, 2, 128)[:, inputs["slot_mapping"]] = np.stack([control["k_out"], inputs["v"]])
    return "rope_cache", {}, inputs, control, control | dict(key_cache=pool[:, 0], value_cache=pool[:, 1])


@register_fault
def include_junk_in_scale():
    """The largest magnitude is taken over a wider view, with uninitialised columns. kekzl/imp#91"""
    params, inputs = make_norm_case(114, per_token=True)
    junk = np.random.default_rng(114).uniform(3, 30, (12, 2, 1)).astype(F32)
    faulty = run_norm(params, inputs, compute_scale=lambda amax: compute_row_scale(np.maximum(amax, junk)))
    return "qk_norm_cache", params, inputs, run_norm(params, inputs), faulty


@register_fault
def read_values_with_key_stride():
    """V is a view of packed QKV, and is read with dense K's token stride. FlashML-org/FreeToken#354"""
    inputs = make_rope_inputs(115, cache_dtype=E4M3)
    packed = np.concatenate([inputs[name] for name in "qkv"], axis=1)
    values = packed.ravel()[6 * 128 :][: inputs["v"].size].reshape(inputs["v"].shape)
    return "rope_cache", {}, inputs, run_rope(inputs), run_rope(inputs | dict(v=values))


@register_fault
def merge_with_unwritten_lse():
    """The splits' lse is not stored, so the merge reads arbitrary values. flashinfer-ai/flashinfer#50"""
    rng = np.random.default_rng(116)
    inputs = make_attention_inputs(116, [100, 130])
    return build_attention_case({}, inputs, lambda row: merge_splits(row, lambda *_: rng.normal()))


@register_fault
def store_lse_transposed():
    """The combine kernel stores lse with its head and batch axes exchanged.

    vllm-project/flash-attention#87
    """
    inputs = make_attention_inputs(117, [40, 70, 55])
    return build_edited_case(dict(lse_base="e"), inputs, lambda out: dict(lse=out["lse"].T.reshape(3, 8)))


@register_fault
def store_empty_lse_at_dense_offset():
    """An empty sequence's lse goes to its offset in (b, h), and the layout is (h, b).

    Dao-AILab/flash-attention#2842
    """

    def edit_outputs(outputs):
        lse = outputs["lse"].T.copy()
        lse[:, 1] = 0
        lse.reshape(-1)[8:16] = -np.inf
        return dict(lse=lse.T.copy())

    return build_edited_case(dict(lse_base="e"), make_attention_inputs(118, [40, 0, 55, 61]), edit_outputs)


@register_fault
def store_partial_lse_with_other_strides():
    """The splits store lse as (split, head), and the merge reads (head, split).

    Dao-AILab/flash-attention#2388
    """
    inputs, partial_lse = make_attention_inputs(119, [128]), np.zeros((4, 8))

    def store_lse(row):
        return merge_splits(row, lambda split, lse: partial_lse.__setitem__((split, row.head), lse) or lse)

    run_attention({}, inputs, store_lse)
    return build_attention_case(
        {}, inputs, lambda row: merge_splits(row, lambda split, _: partial_lse.reshape(8, 4)[row.head, split])
    )


@register_fault
def combine_with_zero_batch_stride():
    """The output's batch stride is 0, so every sequence writes sequence 0.

    vllm-project/flash-attention#176
    """

    def edit_outputs(outputs):
        output = np.zeros_like(outputs["output"])
        output[:3] = outputs["output"][6:]
        return dict(output=output)

    return build_edited_case({}, make_attention_inputs(120, [40, 70, 55], [3, 3, 3]), edit_outputs)


@register_fault
def exponentiate_fully_masked_tile():
    """A first tile of 32 keys that is outside a row's window gives NaN. vllm-project/vllm#4405"""

    def attend(row):
        return attend_row(row) if row.visible[:32].any() else (np.nan, np.nan)

    return build_attention_case(dict(local_window_size=24), make_attention_inputs(121, [80], [64]), attend)


@register_fault
def multiply_values_outside_window():
    """V is loaded outside the window, where it holds NaN. vllm-project/vllm#30887"""
    inputs = make_attention_inputs(122, [70, 20])
    inputs["value_cache"][inputs["block_table"][0, 1]] = np.nan

    def attend(row):
        output, lse = attend_row(row)
        return output + 0 * row.values[: row.length].sum(0), lse

    return build_attention_case(dict(local_window_size=24), inputs, attend)


@register_fault
def compute_only_window_many_rows():
    """The loop over query rows ends at the window's size, and the rest is stale. nntrainer/nntrainer#3989"""

    def edit_outputs(outputs):
        stale = draw_normal(np.random.default_rng(1), (8, 8, 64), F16)
        return dict(output=np.concatenate([outputs["output"][:32], stale]))

    return build_edited_case(dict(local_window_size=32), make_attention_inputs(123, [40], [40]), edit_outputs)


@register_fault
def pass_window_size_as_left_extent():
    """The window's size is passed where size - 1 is expected. ROCm/ATOM#118"""

    def attend(row):
        return attend_row(row, visible=row.visible | (row.key_index == row.position - 16))

    return build_attention_case(dict(local_window_size=16), make_attention_inputs(124, [40], [30]), attend)


@register_fault
def show_first_block_to_every_query():
    """The first 16 keys have no causal bound, so early queries see later tokens.

    gittensor-ai-lab/sparkinfer#605
    """
    inputs = make_attention_inputs(125, [40], [40])
    return build_attention_case(
        {}, inputs, lambda row: attend_row(row, visible=row.visible | (row.key_index < 16))
    )


@register_fault
def keep_default_scales():
    """The host's copies of k_scale and v_scale stay 1. vllm-project/vllm#34863"""
    inputs = make_attention_inputs(126, [40, 70], cache_dtype=E4M3)
    inputs |= dict(k_scale=np.array([0.4], F32), v_scale=np.array([0.07], F32))
    return build_attention_case({}, inputs, k_scale=1.0, v_scale=1.0)


@register_fault
def count_sink_twice_after_mask_hole():
    """The sink is counted twice where the keys before the window span several splits.

    ROCm/rocm-libraries#12229
    """
    inputs = make_attention_inputs(127, [200, 40, 150]) | dict(head_sink=make_sinks())
    return build_attention_case(
        dict(local_window_size=32),
        inputs,
        lambda row: attend_row(row, sink=row.sink + np.log(2) * (row.length > 96)),
    )


@register_fault
def index_sink_by_row():
    """Rows are (head, query), and the sink's index is row % heads. modular/modular#6591"""
    inputs = make_attention_inputs(128, [40], [3]) | dict(head_sink=make_sinks())
    return build_attention_case(
        {},
        inputs,
        lambda row: attend_row(row, sink=float(make_sinks()[(row.head * 3 + row.query_index) % 8])),
    )


@register_fault
def add_sink_to_empty_partial_row():
    """The sink is added where a row has no key in the first tile and a maximum of -1e5, and overflows.

    NVIDIA/TensorRT-LLM#19220
    """

    def attend(row):
        first_tile = (row.length - row.query_count - 31) // 64
        return attend_row(row) if row.visible[: (first_tile + 1) * 64].any() else (np.nan, np.nan)

    inputs = make_attention_inputs(129, [162], [8]) | dict(head_sink=make_sinks())
    return build_attention_case(dict(local_window_size=32), inputs, attend)


@register_fault
def drop_sink_with_quantized_cache():
    """The FP8 kernel takes no sinks. kekzl/imp#1345"""
    inputs = make_attention_inputs(130, [40, 70], cache_dtype=E4M3) | dict(head_sink=make_sinks())
    inputs |= dict(k_scale=np.array([0.8], F32), v_scale=np.array([0.6], F32))
    return build_attention_case({}, inputs, lambda row: attend_row(row, sink=-np.inf))


if __name__ == "__main__":
    for build_case in FAULTS:
        with np.errstate(all="ignore"):
            op, params, inputs, control_outputs, faulty_outputs = build_case()
        print(build_case.__name__, "control:", lanecheck.check(op, inputs, control_outputs, **params).verdict)
        print(
            lanecheck.check(op, inputs, faulty_outputs, diagnosis_time=3600, **params).diagnosis, flush=True
        )
