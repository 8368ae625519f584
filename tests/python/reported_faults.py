"""Publicly reported kernel faults, rebuilt in NumPy from the reports. No upstream kernel is run.

Each fault's function returns (op, params, inputs, control_outputs, faulty_outputs), and its docstring states
the true cause.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
PAGE_SIZE = 16


def draw_normal(rng, shape, dtype, deviation=1.0):
    return (rng.standard_normal(shape) * deviation).astype(F32).astype(dtype)


def compute_frequencies(rotary_dim):
    return 10000.0 ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def make_table(position_count, rotary_dim, dtype):
    angles = np.arange(position_count)[:, None] * compute_frequencies(rotary_dim)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(F32).astype(dtype)


def rotate_pairs(x, table_rows, pairing="neox"):
    """Rotate x (tokens, heads, D) in f32 by table_rows (tokens, R), which holds cosines and then sines."""
    cos, sin = np.split(table_rows.astype(F32)[:, None], 2, axis=-1)
    pair = np.arange(cos.shape[-1])
    first, second = (pair, pair + len(pair)) if pairing == "neox" else (2 * pair, 2 * pair + 1)
    x = x.astype(F32)
    y = x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def store_rows(cache, slots, rows):
    cache = cache.copy()
    cache.reshape(-1, *rows.shape[1:])[slots] = rows
    return cache


def encode_fp8(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -limit, limit).astype(dtype)


def make_rope_inputs(
    seed,
    head_dim=128,
    rotary_dim=None,
    q_heads=4,
    kv_heads=2,
    dtype=BF16,
    table_dtype=None,
    cache_dtype=None,
    scales=(0.02, 0.03),
    position_count=512,
    token_count=12,
):
    rng = np.random.default_rng(seed)
    cache_shape = (4, PAGE_SIZE, kv_heads, head_dim)
    inputs = dict(
        q=draw_normal(rng, (token_count, q_heads, head_dim), dtype),
        k=draw_normal(rng, (token_count, kv_heads, head_dim), dtype),
        v=draw_normal(rng, (token_count, kv_heads, head_dim), dtype),
        cos_sin=make_table(position_count, rotary_dim or head_dim, table_dtype or dtype),
        positions=rng.integers(1, position_count - 2, token_count),
        slot_mapping=rng.permutation(4 * PAGE_SIZE - 1)[:token_count],
        key_cache=draw_normal(rng, cache_shape, cache_dtype or dtype),
        value_cache=draw_normal(rng, cache_shape, cache_dtype or dtype),
    )
    if cache_dtype:
        inputs |= dict(k_scale=np.array(scales[:1], F32), v_scale=np.array(scales[1:], F32))
    return inputs


def run_rope(inputs, pairing="neox", table_rows=None, encode=encode_fp8):
    table_rows = inputs["cos_sin"][inputs["positions"]] if table_rows is None else table_rows
    q_out, k_out = (
        rotate_pairs(inputs[name], table_rows, pairing).astype(inputs["q"].dtype) for name in "qk"
    )
    outputs = dict(q_out=q_out, k_out=k_out)
    for rows, cache, scale in ((k_out, "key_cache", "k_scale"), (inputs["v"], "value_cache", "v_scale")):
        if scale in inputs:
            rows = encode(rows.astype(F32) / inputs[scale], inputs[cache].dtype)
        outputs[cache] = store_rows(inputs[cache], inputs["slot_mapping"], rows)
    return outputs


def make_norm_case(seed, dtype=BF16, deviation=1.0, per_token=False, token_count=12):
    """Return (params, inputs) for 4 query heads and 2 KV heads. deviation broadcasts over (tokens, 8,
    128).
    """
    rng = np.random.default_rng(seed)
    cache_shape = (4, PAGE_SIZE, 2, 128)
    inputs = dict(
        qkv=draw_normal(rng, (token_count, 8, 128), dtype, deviation).reshape(token_count, -1),
        q_weight=draw_normal(rng, 128, dtype, 0.2),
        k_weight=draw_normal(rng, 128, dtype, 0.2),
        cos_sin=make_table(512, 64, dtype),
        positions=rng.integers(1, 512, token_count),
        slot_mapping=rng.permutation(4 * PAGE_SIZE)[:token_count],
        key_cache=draw_normal(rng, cache_shape, E4M3 if per_token else dtype),
        value_cache=draw_normal(rng, cache_shape, E4M3 if per_token else dtype),
    )
    if per_token:
        inputs |= {name: np.full((2, 4 * PAGE_SIZE), 7, F32) for name in ("k_scale", "v_scale")}
    return dict(q_heads=4, kv_heads=2, eps=1e-6, weight_offset=1), inputs


def normalize_heads(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(eps))


def compute_row_scale(amax):
    return np.where(amax > 0, amax / F32(448), F32(1))


def run_norm(params, inputs, normalize=normalize_heads, compute_scale=compute_row_scale):
    dtype, slots = inputs["qkv"].dtype, inputs["slot_mapping"]
    q, k, v = np.split(inputs["qkv"].reshape(len(slots), 8, 128).astype(F32), [4, 6], axis=1)
    table_rows = inputs["cos_sin"][inputs["positions"]]
    q, k = (
        rotate_pairs(
            normalize(x, params["eps"]) * (params["weight_offset"] + inputs[weight].astype(F32)), table_rows
        )
        for x, weight in ((q, "q_weight"), (k, "k_weight"))
    )
    outputs = dict(q_out=q.astype(dtype).reshape(len(slots), -1))
    for values, cache, scale_name in ((k, "key_cache", "k_scale"), (v, "value_cache", "v_scale")):
        rows = values.astype(dtype)
        if scale_name in inputs:
            scale = compute_scale(np.abs(values).max(-1, keepdims=True))
            rows = encode_fp8(rows.astype(F32) / scale, E4M3)
            outputs[scale_name] = inputs[scale_name].copy()
            outputs[scale_name][:, slots] = scale[..., 0].T
        outputs[cache] = store_rows(inputs[cache], slots, rows)
    return outputs


def make_attention_inputs(
    seed,
    lengths,
    query_counts=None,
    q_heads=8,
    kv_heads=2,
    head_dim=64,
    dtype=F16,
    cache_dtype=None,
    q_deviation=1.0,
):
    """Return a call whose caches already hold every token. Each table row has one more page than the
    longest needs.
    """
    rng = np.random.default_rng(seed)
    query_counts = query_counts or [1] * len(lengths)
    table_width = max(lengths) // PAGE_SIZE + 2
    page_count = len(lengths) * table_width
    cache_shape = (page_count + 1, PAGE_SIZE, kv_heads, head_dim)
    return dict(
        query=draw_normal(rng, (sum(query_counts), q_heads, head_dim), dtype, q_deviation),
        key_cache=draw_normal(rng, cache_shape, cache_dtype or dtype),
        value_cache=draw_normal(rng, cache_shape, cache_dtype or dtype),
        block_table=rng.permutation(page_count).astype(np.int32).reshape(len(lengths), -1),
        seq_lens=np.array(lengths, np.int32),
        cumulative_sequence_length=np.cumsum([0, *query_counts]).astype(np.int32),
    )


def attend_row(row, **changes):
    """Return (output, natural lse) of one query token and head, with the given fields of row replaced."""
    row = SimpleNamespace(**(vars(row) | changes))
    logits = row.logits[row.visible]
    if row.softcap:
        logits = row.softcap * np.tanh(logits / row.softcap)
    maximum = max(logits.max(initial=-np.inf), row.sink)
    if maximum == -np.inf:
        return np.zeros(row.values.shape[-1]), -np.inf
    weights = np.exp(logits - maximum)
    denominator = weights.sum() + np.exp(row.sink - maximum)
    return weights @ row.values[row.visible] / denominator, maximum + np.log(denominator)


def run_attention(params, inputs, attend=attend_row):
    """Evaluate attention in f64, calling attend for each query token and head over every slot in the block
    table.
    """
    query = inputs["query"].astype(float) * inputs.get("q_scale", 1.0)
    _, q_heads, head_dim = query.shape
    kv_heads, starts = inputs["key_cache"].shape[2], inputs["cumulative_sequence_length"]
    scale = params.get("scale", head_dim**-0.5)
    sinks = inputs.get("head_sink", np.full(q_heads, -np.inf)).astype(float)
    output, lse = np.zeros(query.shape), np.zeros(query.shape[:2], F32)
    for sequence, length in enumerate(inputs["seq_lens"]):
        keys, values = (
            inputs[cache][inputs["block_table"][sequence]].reshape(-1, kv_heads, head_dim).astype(float)
            * np.reshape(inputs.get(scale_name, 1.0), (-1, 1))
            for cache, scale_name in (("key_cache", "k_scale"), ("value_cache", "v_scale"))
        )
        key_index, query_count = np.arange(len(keys)), starts[sequence + 1] - starts[sequence]
        for query_index in range(query_count):
            token, position = starts[sequence] + query_index, length - query_count + query_index
            visible = key_index <= (position if params.get("is_causal", 1) else length - 1)
            visible &= key_index > position - params.get("local_window_size", 1 << 30)
            for head in range(q_heads):
                kv_head = head // (q_heads // kv_heads)
                output[token, head], lse[token, head] = attend(
                    SimpleNamespace(
                        query=query[token, head],
                        keys=keys[:, kv_head],
                        values=values[:, kv_head],
                        scale=scale,
                        logits=keys[:, kv_head] @ query[token, head] * scale,
                        visible=visible,
                        key_index=key_index,
                        sink=sinks[head],
                        softcap=params.get("softcap", 0),
                        length=length,
                        position=position,
                        query_index=query_index,
                        query_count=query_count,
                        head=head,
                    )
                )
    outputs = dict(output=output.astype(F32).astype(BF16 if "q_scale" in inputs else inputs["query"].dtype))
    return outputs | dict(lse=lse) if "lse_base" in params else outputs


def build_attention_case(params, inputs, attend=attend_row, **misread_inputs):
    """Return the case tuple. The faulty run uses attend, and reads misread_inputs in place of those
    inputs.
    """
    faulty = run_attention(params, inputs | misread_inputs, attend)
    return "paged_attention", params, inputs, run_attention(params, inputs), faulty


def make_sinks(dtype=F32):
    return np.array([2.3, 0.7, 3.9, 1.1, 4.6, 0.2, 3.1, 1.8], F32).astype(dtype)


def cross_q_and_k_halves():
    """The second half of each Q head is computed from K, and the first half of each K head from Q.

    Source: https://github.com/hpcaitech/ColossalAI/issues/6428
    """
    inputs = make_rope_inputs(1, q_heads=2)
    inputs = {name: inputs[name] for name in ("q", "k", "cos_sin", "positions")}
    q, k = (rotate_pairs(inputs[name], inputs["cos_sin"][inputs["positions"]]).astype(BF16) for name in "qk")
    mixed = np.concatenate([q[..., :64], k[..., 64:]], axis=-1)
    return "rope_cache", {}, inputs, dict(q_out=q, k_out=k), dict(q_out=mixed, k_out=mixed.copy())


def index_table_by_channel():
    """With interleaved pairing, each vector of 8 pairs loads cos and sin at its channel offset, not at
    half of it.

    Source: https://github.com/microsoft/onnxruntime/commit/cee825d34d5
    """
    inputs = make_rope_inputs(2, dtype=F16)
    pair = np.arange(64)
    offsets = inputs["positions"][:, None] * 64 + pair // 8 * 16 + pair % 8
    cos, sin = (np.ascontiguousarray(half) for half in np.split(inputs["cos_sin"], 2, axis=1))
    faulty = run_rope(inputs, "interleaved", np.hstack([cos.ravel()[offsets], sin.ravel()[offsets]]))
    control = run_rope(inputs, "interleaved")
    del inputs["cos_sin"]
    return "rope_cache", dict(pairing="interleaved"), inputs | dict(cos=cos, sin=sin), control, faulty


def copy_unrotated_channels_with_dense_stride():
    """Q is a view of packed QKV, and its channels past rotary_dim=64 are read with the dense output's
    token stride.

    Source: https://github.com/ggml-org/llama.cpp/commit/4d0dcd4a06
    """
    inputs = make_rope_inputs(4, rotary_dim=64)
    packed = np.concatenate([inputs[name] for name in "qkv"], axis=1)
    inputs |= dict(q=packed[:, :4], k=packed[:, 4:6], v=packed[:, 6:])
    control = run_rope(inputs)
    q_out = control["q_out"].copy()
    q_out[..., 64:] = packed.ravel()[: q_out.size].reshape(q_out.shape)[..., 64:]
    return "rope_cache", dict(rotary_dim=64), inputs, control, control | dict(q_out=q_out)


def store_padded_head_without_mask():
    """head_dim=96 is padded to 128 lanes with no mask, so the last head's store writes 32 elements of the
    next slot.

    Source: https://github.com/XPU-Forces/mojo_opset/pull/266
    """
    inputs = make_rope_inputs(5, head_dim=96)
    control = run_rope(inputs)
    faulty = dict(control)
    for cache, rows in (("key_cache", control["k_out"]), ("value_cache", inputs["v"])):
        source, faulty[cache] = np.concatenate([rows.ravel(), np.zeros(32, BF16)]), inputs[cache].copy()
        for token, slot in enumerate(inputs["slot_mapping"]):
            faulty[cache].reshape(-1)[slot * 192 : slot * 192 + 224] = source[token * 192 : token * 192 + 224]
    return "rope_cache", {}, inputs, control, faulty


def write_e4m3_codes_to_e5m2_cache():
    """The writer always encodes E4M3, although the cache's type is E5M2.

    Source: https://github.com/vllm-project/vllm/pull/54341
    """
    inputs = make_rope_inputs(6, cache_dtype=E5M2, scales=(1, 1))
    return (
        "rope_cache",
        {},
        inputs,
        run_rope(inputs),
        run_rope(inputs, encode=lambda x, dtype: encode_fp8(x, E4M3).view(dtype)),
    )


def round_fp8_ties_away():
    """A software E4M3 encoder rounds ties away from zero, not to even.

    Source: https://github.com/sgl-project/sglang/pull/40581
    """
    inputs = make_rope_inputs(8, cache_dtype=E4M3, scales=(2**-5, 2**-5))
    faulty = run_rope(inputs, encode=lambda x, dtype: encode_fp8((x.view(np.uint32) | 1).view(F32), dtype))
    return "rope_cache", {}, inputs, run_rope(inputs), faulty


def truncate_fp8_mantissa():
    """The E4M3 encoder drops the low mantissa bits, which rounds toward zero.

    Source: https://github.com/vllm-project/vllm/pull/49410
    """

    def encode(x, dtype):
        step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(x), 2.0**-6))) - 3)
        return encode_fp8(np.trunc(x / step) * step, dtype)

    inputs = make_rope_inputs(9, cache_dtype=E4M3)
    return "rope_cache", {}, inputs, run_rope(inputs), run_rope(inputs, encode=encode)


def round_fp8_subnormals_twice():
    """Values in E4M3's subnormal range are rounded to 3 mantissa bits and then again to the subnormal step.

    Source: https://github.com/openvinotoolkit/openvino/pull/30057
    """

    def encode(x, dtype):
        mantissa, exponent = np.frexp(x)
        return encode_fp8(np.ldexp(np.rint(mantissa * 16) / 16, exponent), dtype)

    inputs = make_rope_inputs(10, dtype=F16, cache_dtype=E4M3, scales=(16, 16))
    return "rope_cache", {}, inputs, run_rope(inputs), run_rope(inputs, encode=encode)


def read_f32_table_as_bf16():
    """The f32 cos_sin table is read through a pointer of the activation type, bf16.

    Source: https://github.com/sgl-project/sgl-kernel-xpu/pull/287
    """
    inputs = make_rope_inputs(11, table_dtype=F32)
    misread = inputs["cos_sin"].view(BF16).reshape(-1, 128)
    return (
        "rope_cache",
        {},
        inputs,
        run_rope(inputs),
        run_rope(inputs, table_rows=misread[inputs["positions"]]),
    )


def overflow_f16_sum_of_squares():
    """The sum of squares is held in f16. It overflows for the tokens of RMS 40, whose heads become zero.

    Source: https://github.com/xlite-dev/LeetCUDA/pull/335
    """
    params, inputs = make_norm_case(17, F16, np.tile([1, 40, 2], 4)[:, None, None])
    faulty = run_norm(
        params,
        inputs,
        lambda x, eps: x / np.sqrt((x * x).sum(-1, keepdims=True).astype(F16).astype(F32) / 128 + F32(eps)),
    )
    return "qk_norm_cache", params, inputs, run_norm(params, inputs), faulty


def round_inverse_rms_to_bf16():
    """The reciprocal RMS is rounded to bf16 before it multiplies the head, which gives each head a common
    error.

    Source: https://github.com/amd/IRON/pull/139
    """
    params, inputs = make_norm_case(19, token_count=48)
    faulty = run_norm(
        params,
        inputs,
        lambda x, eps: x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + F32(eps))).astype(BF16).astype(F32),
    )
    return "qk_norm_cache", params, inputs, run_norm(params, inputs), faulty


def start_maximum_at_finite_sentinel():
    """The running maximum of q.k starts at -50000, so a row whose products are all lower underflows to
    zero output.

    Source: https://github.com/flashinfer-ai/flashinfer/commit/d7f2c6464
    """
    inputs = make_attention_inputs(20, [24, 9])
    inputs["key_cache"][..., 0] = 256
    inputs["query"][..., 0] = 0
    inputs["query"][1, :, 0] = -256
    return build_attention_case({}, inputs, lambda row: attend_row(row, sink=-50000 * row.scale))


def offset_output_by_padded_query_count():
    """Sequence b's output starts at row 8 * b, the query count rounded up to the tile, although each has 6
    rows.

    Source: https://github.com/flashinfer-ai/flashinfer/commit/4fa40aeea
    """
    inputs = make_attention_inputs(21, [70, 90, 50], [6, 6, 6])
    control = run_attention({}, inputs)
    output = np.zeros((24, 8, 64), F16)
    output.reshape(3, 8, 8, 64)[:, :6] = control["output"].reshape(3, 6, 8, 64)
    return "paged_attention", {}, inputs, control, dict(output=output[:18])


def apply_softcap_after_mask():
    """The mask is applied before the soft cap, so masked slots of the last page get the logit -softcap,
    not -inf.

    Source: https://github.com/flashinfer-ai/flashinfer/commit/f5f7a2a23
    """

    def attend(row):
        loaded = row.key_index < -(-row.length // PAGE_SIZE) * PAGE_SIZE
        return attend_row(row, logits=np.where(row.visible, row.logits, -5e4), visible=loaded)

    return build_attention_case(dict(softcap=3.0), make_attention_inputs(23, [5, 19, 32]), attend)


def leave_lse_unwritten():
    """lse is never stored and keeps the allocation's earlier, arbitrary contents.

    Source: https://github.com/flashinfer-ai/flashinfer/commit/6e3ea8fcc
    """
    params, inputs = dict(lse_base="e"), make_attention_inputs(25, [48, 70])
    control = run_attention(params, inputs)
    return (
        "paged_attention",
        params,
        inputs,
        control,
        control | dict(lse=draw_normal(np.random.default_rng(25), (2, 8), F32)),
    )


def align_causal_mask_top_left():
    """The causal mask ignores the cached prefix: query i sees keys 0 to i, not 0 to past + i.

    Source: https://github.com/pytorch/executorch/pull/21749
    """
    inputs = make_attention_inputs(27, [40, 61], [8, 5])
    return build_attention_case(
        {}, inputs, lambda row: attend_row(row, visible=row.key_index <= row.query_index)
    )


def skip_online_softmax_rescale():
    """The correction exp(old maximum - new maximum) is always 1, so each key is weighted against the
    maximum so far.

    Source: https://github.com/paiml/aprender/issues/2753
    """
    inputs = make_attention_inputs(35, [70, 130])
    return build_attention_case(
        {}, inputs, lambda row: attend_row(row, logits=row.logits - np.maximum.accumulate(row.logits))
    )


def read_one_page_past_length():
    """A length that is a multiple of the page size is taken as one page longer, so 16 stale keys are
    attended to.

    Source: https://github.com/pegainfer-project/pegainfer/issues/291
    """
    return build_attention_case({}, make_attention_inputs(37, [48, 37, 64]), seq_lens=np.array([64, 37, 80]))


def assume_page_pairs_adjacent():
    """Two pages are loaded from one block_table entry, as if each odd logical page followed the even one
    in memory.

    Source: https://github.com/hw-native-sys/pypto/pull/470
    """
    inputs = make_attention_inputs(38, [100, 61])
    page = np.arange(inputs["block_table"].shape[1])
    return build_attention_case({}, inputs, block_table=inputs["block_table"][:, page // 2 * 2] + page % 2)


def use_first_scale_for_all_heads():
    """Per-head k_scale and v_scale are read as scalars, so every KV head uses those of head 0.

    Source: https://github.com/sgl-project/sgl-kernel-xpu/pull/252
    """
    inputs = make_attention_inputs(40, [30, 55, 41], cache_dtype=E4M3)
    inputs |= dict(k_scale=np.array([0.8, 1.3], F32), v_scale=np.array([0.6, 0.9], F32))
    return build_attention_case({}, inputs, k_scale=inputs["k_scale"][:1], v_scale=inputs["v_scale"][:1])


def store_products_in_f16():
    """q.k is stored in f16 before the softmax; products above 65504 become infinite and their rows NaN.

    Source: https://github.com/microsoft/onnxruntime/commit/997c4798cfa
    """
    inputs = make_attention_inputs(42, [30, 55], head_dim=256, q_deviation=48)
    inputs["key_cache"] *= F16(40)
    return build_attention_case(
        dict(scale=1.0), inputs, lambda row: attend_row(row, logits=row.logits.astype(F16).astype(float))
    )


def compute_partial_dots_in_f16():
    """Each four-channel partial product of q.k is computed in f16 before the f32 accumulation.

    Source: https://github.com/ggml-org/llama.cpp/commit/46dba9fce8
    """

    def attend(row):
        products = (row.keys * row.query).astype(F16).reshape(len(row.keys), -1, 4)
        partial = ((products[..., 0] + products[..., 1]) + products[..., 2]) + products[..., 3]
        return attend_row(row, logits=partial.astype(float).sum(-1) * row.scale)

    return build_attention_case({}, make_attention_inputs(43, [70, 130], head_dim=128, q_deviation=8), attend)


def decode_fp8_subnormals_as_normal():
    """E4M3 subnormal codes are decoded with an implicit leading 1, as 2^-7 * (1 + m/8), not 2^-6 * m/8.

    The source decodes block scales; this case decodes V.
    Source: https://github.com/1bit-MONSTER/1bit-MONSTER/issues/300
    """
    inputs = make_attention_inputs(44, [30, 55], cache_dtype=E4M3) | dict(
        k_scale=np.ones(1, F32), v_scale=np.ones(1, F32)
    )
    inputs["value_cache"] = (inputs["value_cache"].astype(F32) / 32).astype(E4M3)
    values = inputs["value_cache"].astype(F32)
    return build_attention_case(
        {}, inputs, value_cache=np.where(np.abs(values) < 2**-6, np.sign(values) * 2**-7 + values / 2, values)
    )


def exclude_sink_from_maximum():
    """The row maximum excludes the sink, so exp(sink - maximum) overflows f32 for a sink of 100 and lse is
    infinite.

    Source: https://github.com/Dao-AILab/flash-attention/pull/2752
    """

    def attend(row):
        output, lse = attend_row(row)
        return (
            (0, np.inf) if np.isinf(np.exp(F32(row.sink - row.logits[row.visible].max()))) else (output, lse)
        )

    inputs = make_attention_inputs(48, [48, 70]) | dict(head_sink=make_sinks())
    inputs["head_sink"][3] = 100
    return build_attention_case(dict(lse_base="e"), inputs, attend)
