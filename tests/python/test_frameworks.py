"""The calls of docs/frameworks.md, with NumPy standing in for each framework's kernel.

Each has the framework's shapes, types and strides, and must fail once one written element is spoilt.
"""

import lanecheck
import ml_dtypes
import numpy as np
import pytest
from numpy_operators import (
    BF16,
    E4M3,
    apply_rms_norm,
    compute_attention,
    make_cos_sin_table,
    make_random_normal,
    quantize_fp8,
    rotate_at_positions,
    to_f32,
)

E5M2 = ml_dtypes.float8_e5m2
T, H, HKV, D, S = 6, 4, 2, 128, 16
POSITIONS = np.array([5, 9, 1, 30, 2, 17])
SLOTS = np.array([20, 3, 47, -1, 16, 15])
LENGTHS = np.array([37, 16, 1], np.int32)
TABLE = np.array([[4, 1, 5], [2, 0, 0], [3, 0, 0]], np.int32)


def make_heads(x):
    return x.reshape(len(x), -1, D)


def make_packed_qkv():
    return np.split(make_random_normal(T, (H + 2 * HKV) * D), [H * D, (H + HKV) * D], 1)


def store_rows(cache, slots, rows):
    cache[np.divmod(slots[slots >= 0], S)] = rows[: len(slots)][slots >= 0]


def rotate_in_place(cos_sin, positions, pairing, **tensors):
    for x in tensors.values():
        x[...] = rotate_at_positions(make_heads(x), cos_sin, positions, pairing).reshape(x.shape)
    return {f"{name}_out": x for name, x in tensors.items()}


def run_decode(query, keys, values, window=None):
    """keys and values are (blocks, S, Hkv, D), already scaled."""
    rows = [
        compute_attention(q, *(x[pages].reshape(-1, HKV, D)[:length] for x in (keys, values)), window)
        for q, pages, length in zip(query, TABLE, LENGTHS, strict=True)
    ]
    return np.stack([row[0] for row in rows]).astype(BF16), np.stack([row[1] for row in rows])


def gather_rows(cache, pages, length):
    """A sequence's rows of a (blocks, S, Hkv, D) cache, as (length, H, D) in f32."""
    return np.repeat(to_f32(cache[pages]).reshape(-1, HKV, D)[:length], H // HKV, 1)


def make_vllm_rotary_embedding_call():
    q, k, _ = make_packed_qkv()
    inputs = dict(q=q, k=k, cos_sin=make_cos_sin_table(32, 64, BF16), positions=POSITIONS)
    params = dict(head_dim=D, pairing="interleaved")
    return "rope_cache", lambda **x: rotate_in_place(pairing="interleaved", **x), inputs, params


def make_vllm_rotary_embedding_f32_without_key_call():
    inputs = dict(
        q=make_random_normal(T, H * D, dtype=np.float32),
        k=None,
        cos_sin=make_cos_sin_table(32, D),
        positions=POSITIONS,
    )
    return "rope_cache", lambda k, **x: rotate_in_place(pairing="neox", **x), inputs, dict(head_dim=D)


def make_vllm_reshape_and_cache_flash_call():
    def run_kernel(k, v, key_cache, value_cache, slot_mapping, k_scale, v_scale):
        store_rows(key_cache, slot_mapping, quantize_fp8(k, k_scale[:, None]).view(np.uint8))
        store_rows(value_cache, slot_mapping, quantize_fp8(v, v_scale).view(np.uint8))

    _, k, v = map(make_heads, make_packed_qkv())
    cache = np.zeros((3, 2, S, HKV, D), np.uint8)
    inputs = dict(k=k, v=v, key_cache=cache[:, 0], value_cache=cache[:, 1], slot_mapping=SLOTS[:5])
    return "rope_cache", run_kernel, inputs | dict(k_scale=to_f32([0.3, 0.02]), v_scale=to_f32(1.7)), {}


def make_vllm_reshape_and_cache_flash_e5m2_call():
    """vLLM allocates the cache as uint8, and the caller views it as E5M2."""

    def run_kernel(k, v, key_cache, value_cache, slot_mapping, k_scale, v_scale):
        for cache, rows, scale in ((key_cache, k, k_scale), (value_cache, v, v_scale)):
            store_rows(cache.view(np.uint8), slot_mapping, quantize_fp8(rows, scale, E5M2).view(np.uint8))

    op, _, inputs, params = make_vllm_reshape_and_cache_flash_call()
    inputs |= {name: inputs[name].view(E5M2) for name in ("key_cache", "value_cache")}
    return op, run_kernel, inputs | dict(k_scale=to_f32(0.3)), params


def make_vllm_reshape_and_cache_flash_unquantised_call():
    def run_kernel(k, v, key_cache, value_cache, slot_mapping, **_):
        store_rows(key_cache, slot_mapping, k)
        store_rows(value_cache, slot_mapping, v)

    op, _, inputs, params = make_vllm_reshape_and_cache_flash_call()
    inputs |= {name: make_random_normal(3, S, HKV, D) for name in ("key_cache", "value_cache")}
    return op, run_kernel, inputs | dict(k_scale=to_f32(1), v_scale=to_f32(1)), params


def make_vllm_fused_qk_norm_rope_call():
    def run_kernel(qkv, q_weight, k_weight, cos_sin, positions):
        for part, weight in ((qkv[:, : H * 64], q_weight), (qkv[:, H * 64 : (H + HKV) * 64], k_weight)):
            unit = apply_rms_norm(part.reshape(T, -1, 64), weight)
            part[...] = rotate_at_positions(unit, cos_sin, positions, "interleaved").reshape(T, -1)

    inputs = dict(
        qkv=make_random_normal(T, (H + 2 * HKV) * 64),
        q_weight=make_random_normal(64),
        k_weight=make_random_normal(64),
    )
    inputs |= dict(cos_sin=make_cos_sin_table(32, 64), positions=POSITIONS)
    params = dict(q_heads=H, kv_heads=HKV, eps=1e-6, weight_offset=0, pairing="interleaved")
    return "qk_norm_cache", run_kernel, inputs, params


def make_vllm_unified_attention_call():
    def run_kernel(query, key_cache, value_cache, k_scale, v_scale, **_):
        return {
            "output": run_decode(
                query, to_f32(key_cache) * k_scale[0, 0], to_f32(value_cache) * v_scale[0, 0], 8
            )[0]
        }

    inputs = dict(query=make_random_normal(3, H, D), block_table=TABLE, seq_lens=LENGTHS)
    inputs |= dict(cumulative_sequence_length=np.arange(4, dtype=np.int32), head_sink=None)
    inputs |= {name: make_random_normal(6, S, HKV, D, dtype=E4M3) for name in ("key_cache", "value_cache")}
    inputs |= {name: np.broadcast_to(to_f32(0.7), (3, HKV)) for name in ("k_scale", "v_scale")}
    return "paged_attention", run_kernel, inputs, dict(scale=D**-0.5, window_left=7, softcap=0)


def make_vllm_flash_attention_unquantised_call():
    def run_kernel(query, key_cache, value_cache, **_):
        return {"output": run_decode(query, key_cache, value_cache, 8)[0]}

    op, _, inputs, params = make_vllm_unified_attention_call()
    inputs |= {name: make_random_normal(6, S, HKV, D) for name in ("key_cache", "value_cache")}
    inputs |= {name: np.broadcast_to(to_f32(1), (3, HKV)) for name in ("q_scale", "k_scale", "v_scale")}
    return op, run_kernel, inputs, params


def make_vllm_unified_attention_fp8_query_call():
    """The probabilities are multiplied by 256 and rounded to E4M3. The model's activation type is f16."""

    def run_kernel(query, key_cache, value_cache, q_scale, k_scale, v_scale, **_):
        output = np.zeros(query.shape, np.float16)
        for index, (pages, length) in enumerate(zip(TABLE, LENGTHS, strict=True)):
            keys, values = (gather_rows(cache, pages, length) for cache in (key_cache, value_cache))
            logits = np.einsum("hd,thd->ht", to_f32(query[index]), keys) * q_scale * k_scale[0, 0] * D**-0.5
            weights = np.exp(logits - logits.max(1, keepdims=True))
            numerator = np.einsum("ht,thd->hd", to_f32((weights * 256).astype(E4M3)) / 256, values)
            output[index] = numerator * v_scale[0, 0] / weights.sum(1, keepdims=True)
        return {"output": output}

    op, _, inputs, _ = make_vllm_unified_attention_call()
    inputs |= dict(query=make_random_normal(3, H, D, dtype=E4M3), q_scale=to_f32(0.9))
    return op, run_kernel, inputs, dict(p_dtype="e4m3fn", output_dtype="f16")


def make_sglang_rope_with_fused_store_call():
    """Padding tokens name slot 0, and the kernel stores them there."""

    def run_kernel(q, k, v, key_cache, value_cache, slot_mapping, **tables):
        outputs = rotate_in_place(pairing="neox", q=q, k=k, **tables)
        key_cache[slot_mapping], value_cache[slot_mapping] = k.reshape(T, -1), v
        return outputs

    q, k, v = make_packed_qkv()
    inputs = dict(
        q=make_heads(q), k=make_heads(k), v=v, cos_sin=make_cos_sin_table(32, D), positions=POSITIONS
    )
    inputs |= dict(key_cache=make_random_normal(40, HKV * D), value_cache=make_random_normal(40, HKV * D))
    inputs |= dict(slot_mapping=np.array([7, 39, 0, 1, 0, 0]))
    return "rope_cache", run_kernel, inputs, dict(padding_slot=0, padding_slot_mode="unspecified")


def make_sglang_store_cache_call():
    def run_kernel(k, v, key_cache, value_cache, slot_mapping):
        is_stored = slot_mapping != 0
        key_cache[slot_mapping[is_stored]], value_cache[slot_mapping[is_stored]] = k[is_stored], v[is_stored]

    op, _, inputs, _ = make_sglang_rope_with_fused_store_call()
    inputs = {name: inputs[name] for name in ("k", "v", "key_cache", "value_cache", "slot_mapping")}
    return op, run_kernel, inputs | dict(k=inputs["k"].reshape(T, -1)), dict(head_dim=D, padding_slot=0)


def make_flashinfer_rope_call():
    q, k, _ = make_packed_qkv()
    inputs = dict(q=q, k=k, cos_sin=make_cos_sin_table(32, D), positions=POSITIONS.astype(np.int32))
    return "rope_cache", lambda **x: rotate_in_place(pairing="neox", **x), inputs, dict(head_dim=D)


def make_flashinfer_decode_call():
    def run_kernel(query, key_cache, value_cache, k_scale, v_scale, **_):
        keys, values = (
            to_f32(key_cache).swapaxes(1, 2) * k_scale,
            to_f32(value_cache).swapaxes(1, 2) * v_scale,
        )
        output, lse = run_decode(query, keys, values)
        return {"output": output, "lse": to_f32(lse / np.log(2))}

    pages = make_random_normal(6, 2, HKV, S, D, dtype=E5M2)
    inputs = dict(
        query=make_random_normal(3, H, D),
        key_cache=pages[:, 0],
        value_cache=pages[:, 1],
        k_scale=0.3,
        v_scale=1.7,
    )
    paging = dict(kv_indptr=[0, 3, 4, 5], kv_indices=[4, 1, 5, 2, 3], kv_last_page_len=[5, 16, 1])
    inputs |= {name: np.array(values, np.int32) for name, values in paging.items()}
    return "paged_attention", run_kernel, inputs, dict(layout="HND", lse_base=2, window_left=-1)


def make_flashinfer_prefill_call():
    """With `plan`'s default, causal=False, and with sm_scale and logits_soft_cap."""
    qo_indptr, sm_scale, soft_cap = np.array([0, 4, 6, 7], np.int32), 0.2, 5.0

    def run_kernel(query, key_cache, value_cache, **_):
        outputs = []
        for rows, pages, length in zip(np.split(to_f32(query), qo_indptr[1:-1]), TABLE, LENGTHS, strict=True):
            keys, values = (gather_rows(cache, pages, length) for cache in (key_cache, value_cache))
            weights = np.exp(soft_cap * np.tanh(np.einsum("qhd,thd->qht", rows, keys) * sm_scale / soft_cap))
            outputs.append(np.einsum("qht,thd->qhd", weights / weights.sum(-1, keepdims=True), values))
        return {"output": np.concatenate(outputs).astype(BF16)}

    op, _, inputs, _ = make_flashinfer_decode_call()
    pages = make_random_normal(6, 2, S, HKV, D)
    inputs |= dict(query=make_random_normal(7, H, D), key_cache=pages[:, 0], value_cache=pages[:, 1])
    inputs |= dict(cumulative_sequence_length=qo_indptr, k_scale=None, v_scale=None)
    return op, run_kernel, inputs, dict(is_causal=False, scale=sm_scale, softcap=soft_cap)


def make_aiter_fused_qknorm_idxrqknorm_call():
    def run_kernel(qkv, cos_sin, positions, slot_mapping, key_cache, value_cache, index_cache, **weights):
        q, k, v, index_q, index_k = np.split(make_heads(qkv), np.cumsum([H, HKV, HKV, 1]), 1)
        q, k, index_q, index_k = (
            rotate_at_positions(
                apply_rms_norm(x, 1 + to_f32(weights[f"{name}_weight"])), cos_sin, positions
            ).astype(BF16)
            for name, x in dict(q=q, k=k, index_q=index_q, index_k=index_k).items()
        )
        store_rows(key_cache, slot_mapping, k)
        store_rows(value_cache, slot_mapping, v)
        codes = quantize_fp8(index_k[:, 0], 1, ml_dtypes.float8_e4m3fnuz).view(np.uint8)
        index_cache[slot_mapping[slot_mapping >= 0]] = codes[slot_mapping >= 0]
        return {"q_out": q, "index_q_out": index_q}

    inputs = dict(qkv=make_random_normal(T, (H + 2 * HKV + 2) * D), cos_sin=make_cos_sin_table(32, 64, BF16))
    inputs |= {f"{name}_weight": make_random_normal(D) for name in ("q", "k", "index_q", "index_k")}
    inputs |= {name: make_random_normal(3, S, HKV, D) for name in ("key_cache", "value_cache")}
    inputs |= dict(index_cache=np.zeros((3 * S, D), np.uint8), positions=POSITIONS, slot_mapping=SLOTS)
    return "qk_norm_cache", run_kernel, inputs, dict(q_heads=H, kv_heads=HKV, index_heads=1, target="gfx942")


def make_aiter_pa_fwd_asm_call():
    def run_kernel(query, key_cache, value_cache, k_scale, v_scale, **_):
        keys = to_f32(key_cache).transpose(0, 3, 1, 2, 4).reshape(6, S, HKV, D)
        values = to_f32(value_cache).transpose(0, 2, 4, 1, 3).reshape(6, S, HKV, D)
        k_scale, v_scale = (scale.swapaxes(1, 2) for scale in (k_scale, v_scale))
        return {"output": run_decode(query, keys * k_scale, values * v_scale)[0]}

    fnuz = ml_dtypes.float8_e4m3fnuz
    inputs = dict(query=make_random_normal(3, H, D), block_table=TABLE, seq_lens=LENGTHS)
    inputs |= dict(key_cache=make_random_normal(6, HKV, D // 16, S, 16, dtype=fnuz))
    inputs |= dict(value_cache=make_random_normal(6, HKV, S // 16, D, 16, dtype=fnuz))
    inputs |= {name: 0.5 + abs(to_f32(make_random_normal(6, HKV, S, 1))) for name in ("k_scale", "v_scale")}
    return (
        "paged_attention",
        run_kernel,
        inputs,
        dict(layout="shuffle", bf16_rounding="truncate", target="gfx942"),
    )


CALLS = [
    make_vllm_rotary_embedding_call,
    make_vllm_rotary_embedding_f32_without_key_call,
    make_vllm_reshape_and_cache_flash_call,
    make_vllm_reshape_and_cache_flash_e5m2_call,
    make_vllm_reshape_and_cache_flash_unquantised_call,
    make_vllm_fused_qk_norm_rope_call,
    make_vllm_unified_attention_call,
    make_vllm_flash_attention_unquantised_call,
    make_vllm_unified_attention_fp8_query_call,
    make_sglang_rope_with_fused_store_call,
    make_sglang_store_cache_call,
    make_flashinfer_rope_call,
    make_flashinfer_decode_call,
    make_flashinfer_prefill_call,
    make_aiter_fused_qknorm_idxrqknorm_call,
    make_aiter_pa_fwd_asm_call,
]


@pytest.mark.parametrize("make_call", CALLS)
def test_a_correct_kernel_passes(make_call):
    op, run_kernel, inputs, params = make_call()
    result = lanecheck.check_call(op, run_kernel, inputs, **params)
    result.assert_passed()
    assert not result.unchecked


@pytest.mark.parametrize("make_call", CALLS)
def test_a_corrupted_element_fails(make_call):
    op, run_kernel, inputs, params = make_call()

    def corrupt_output(**tensors):
        outputs = run_kernel(**tensors)
        if outputs:
            next(iter(outputs.values())).flat[3] += 1
        elif "qkv" in tensors:
            tensors["qkv"][0, 3] += 1
        else:
            cache = tensors["key_cache"]
            (cache[0, 3, 0] if cache.ndim == 4 else cache[7]).view(np.uint8)[1] ^= 8
        return outputs

    assert lanecheck.check_call(op, corrupt_output, inputs, **params).verdict == "mismatch"


@pytest.mark.parametrize(
    "make_call, name",
    [
        *((make_vllm_flash_attention_unquantised_call, name) for name in ("q_scale", "k_scale", "v_scale")),
        *((make_vllm_reshape_and_cache_flash_unquantised_call, name) for name in ("k_scale", "v_scale")),
    ],
)
@pytest.mark.parametrize("value", [0.5, np.nan])
def test_scale_other_than_1_is_rejected_for_unquantised_tensor(make_call, name, value):
    op, run_kernel, inputs, params = make_call()
    inputs[name] = np.array(inputs[name])
    inputs[name].flat[-1] = value
    with pytest.raises(ValueError, match=f"{name} is given.* holds {value}, and only 1 is accepted"):
        lanecheck.check_call(op, run_kernel, inputs, **params)


def test_qk_norm_cache_accepts_scales_with_trailing_axis():
    _, _, inputs, _ = make_aiter_fused_qknorm_idxrqknorm_call()
    inputs = {name: tensor for name, tensor in inputs.items() if not name.startswith("index")}
    inputs["qkv"] = inputs["qkv"][:, : (H + 2 * HKV) * D]
    inputs |= dict(key_cache=np.zeros((3, HKV, D // 16, S, 16), E4M3))
    inputs |= dict(value_cache=np.zeros((3, HKV, S // 16, D, 16), E4M3))

    def compute_key_scales(shape):
        scales = {name: np.zeros(shape, np.float32) for name in ("k_scale", "v_scale")}
        params = dict(q_heads=H, kv_heads=HKV, layout="shuffle")
        return lanecheck.reference("qk_norm_cache", inputs | scales, **params)["k_scale"]

    np.testing.assert_array_equal(
        compute_key_scales((3, HKV, S, 1)), compute_key_scales((3, HKV, S))[..., None]
    )


def test_flashinfer_prefill_fails_as_causal():
    op, run_kernel, inputs, params = make_flashinfer_prefill_call()
    assert lanecheck.check_call(op, run_kernel, inputs, **params | dict(is_causal=True)).verdict == "mismatch"


def test_padding_slot_is_untouched_by_default():
    op, run_kernel, inputs, _ = make_sglang_rope_with_fused_store_call()
    assert (
        lanecheck.check_call(op, run_kernel, inputs, padding_slot=0).diagnosis.kind == "padding-slot-written"
    )


@pytest.mark.parametrize("cache", ["key_cache", "value_cache"])
@pytest.mark.parametrize("slot, passes", [(0, True), (1, False), (2, False), (38, False), (39, False)])
@pytest.mark.parametrize("column", [0, -1])
def test_only_unspecified_padding_slot_may_hold_anything(cache, slot, passes, column):
    """Real tokens have slots 1 and 39, and no token has slot 2 or 38."""
    op, run_kernel, inputs, params = make_sglang_rope_with_fused_store_call()

    def write_nan(**tensors):
        outputs = run_kernel(**tensors)
        tensors[cache][slot, column] = np.nan
        return outputs

    assert bool(lanecheck.check_call(op, write_nan, inputs, **params)) == passes


@pytest.mark.parametrize("slots", [[7, 39, 0, 1, 0, 0], [7, 39, 2, 1, 3, 4]])
def test_real_token_in_unspecified_padding_slot_fails(slots):
    op, run_kernel, inputs, params = make_sglang_rope_with_fused_store_call()

    def misplace_first_token(slot_mapping, **tensors):
        return run_kernel(slot_mapping=np.r_[0, slot_mapping[1:]], **tensors)

    inputs["slot_mapping"] = np.array(slots)
    assert lanecheck.check_call(op, misplace_first_token, inputs, **params).verdict == "mismatch"


def test_unspecified_padding_slot_is_untouched_without_padding_token():
    op, run_kernel, inputs, params = make_sglang_rope_with_fused_store_call()

    def overwrite_padding_slot(**tensors):
        tensors["value_cache"][0] = 0
        return run_kernel(**tensors)

    inputs["slot_mapping"] = np.arange(1, T + 1)
    assert lanecheck.check_call(op, overwrite_padding_slot, inputs, **params).verdict == "mismatch"


@pytest.mark.parametrize("padding_slot", [-1, 40])
def test_unspecified_padding_slot_must_be_in_cache(padding_slot):
    op, run_kernel, inputs, params = make_sglang_rope_with_fused_store_call()
    inputs["slot_mapping"] = np.arange(T)
    with pytest.raises(ValueError, match=f"padding_slot is {padding_slot}"):
        lanecheck.check_call(op, run_kernel, inputs, **params | dict(padding_slot=padding_slot))
