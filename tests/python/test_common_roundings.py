"""Roundings that frameworks commonly make are admitted by the bound, or named by the diagnosis."""

import lanecheck
import ml_dtypes
import numpy as np
import pytest
from builders import (
    BF16,
    E4M3,
    F16,
    F32,
    HEAD_DIM,
    apply_softmax,
    compute_logits,
    make_attention_inputs,
    make_cache,
    make_normal,
    make_tables,
    narrow_to,
    normalize_heads,
    rotate_heads,
    round_to,
)

TOKEN_COUNT = 32
TYPE_NAMES = {BF16: "bf16", F16: "f16"}
E4M3_FNUZ = ml_dtypes.float8_e4m3fnuz
FP8_TYPES = [E4M3, E4M3_FNUZ, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
SCALE = F32(0.023)

for_each_activation_type = pytest.mark.parametrize("dtype", TYPE_NAMES)


def assert_rounding_named(result, *phrases):
    assert result.verdict == "mismatch"
    diagnosis = result.diagnosis
    assert (diagnosis.kind, diagnosis.confidence) == ("rounding-point-moved", "confirmed"), diagnosis
    for phrase in phrases:
        assert phrase in diagnosis.text


def quantize_like_eager(rows, scale, cache_type):
    """`(rows / scale).to(cache_type)` in PyTorch eager, which rounds the quotient to the type of `rows`."""
    limit = float(ml_dtypes.finfo(cache_type).max)
    return narrow_to(round_to(rows.astype(F32) / scale, rows.dtype).clip(-limit, limit), cache_type)


def make_rope_cache_write(dtype, cache_type, kernel_scale):
    k, v = (make_normal(seed, (256, 1, HEAD_DIM), dtype) for seed in (1, 2))
    outputs = {
        name: make_cache(quantize_like_eager(rows, kernel_scale, cache_type))
        for name, rows in (("key_cache", k), ("value_cache", v))
    }
    inputs = dict(k=k, v=v, slot_mapping=np.arange(len(k)), k_scale=SCALE, v_scale=SCALE)
    return "rope_cache", inputs | {name: np.zeros_like(cache) for name, cache in outputs.items()}, outputs, {}


def make_attention_cache_write(dtype, cache_type, kernel_scale):
    _, write_inputs, outputs, _ = make_rope_cache_write(dtype, cache_type, kernel_scale)
    query = make_normal(3, (256, 1, HEAD_DIM), dtype)
    keys, values = (cache.astype(float).reshape(-1, HEAD_DIM) * SCALE for cache in outputs.values())
    inputs = make_attention_inputs(query, keys, values)
    inputs |= {name: write_inputs[name] for name in ("key_cache", "value_cache", "k_scale", "v_scale")}
    inputs |= dict(key=write_inputs["k"], value=write_inputs["v"])
    outputs["output"] = narrow_to(apply_softmax(compute_logits(query, keys), values), dtype)
    return "paged_attention", inputs, outputs, {}


def make_qk_norm_cache_write(dtype, cache_type, kernel_scale):
    """The scales are per token. The kernel divides by kernel_scale / SCALE times those that it stores."""
    heads, weight = make_normal(1, (256, 3, HEAD_DIM), dtype), np.zeros(HEAD_DIM, dtype)
    cos, sin = make_tables(len(heads), dtype)
    q, k = np.split(narrow_to(rotate_heads(normalize_heads(heads[:, :2]), cos, sin), dtype), 2, axis=1)
    outputs = dict(q_out=q)
    for name, rows in (("key", k), ("value", heads[:, 2:])):
        scales = abs(rows.astype(F32)).max(-1, keepdims=True) / F32(ml_dtypes.finfo(cache_type).max)
        divisors = scales * (kernel_scale / SCALE)
        outputs[f"{name}_cache"] = make_cache(quantize_like_eager(rows, divisors, cache_type))
        outputs[f"{name[0]}_scale"] = scales.reshape(1, -1)
    inputs = {name: np.zeros_like(tensor) for name, tensor in outputs.items() if name != "q_out"}
    inputs |= dict(qkv=heads.reshape(len(heads), -1), q_weight=weight, k_weight=weight)
    inputs |= dict(cos_sin=np.hstack([cos, sin]), positions=np.arange(256), slot_mapping=np.arange(256))
    return "qk_norm_cache", inputs, outputs, dict(q_heads=1, kv_heads=1)


CACHE_WRITES = [
    *((make_rope_cache_write, cache_type) for cache_type in FP8_TYPES),
    *((make_attention_cache_write, cache_type) for cache_type in FP8_TYPES),
    (make_qk_norm_cache_write, E4M3),
    (make_qk_norm_cache_write, E4M3_FNUZ),
]


@for_each_activation_type
@pytest.mark.parametrize("make_call, cache_type", CACHE_WRITES)
def test_fp8_quotient_rounded_to_activation_type_passes(make_call, cache_type, dtype):
    op, inputs, outputs, params = make_call(dtype, cache_type, SCALE)
    assert lanecheck.check(op, inputs, outputs, **params).verdict == "bounded"


@for_each_activation_type
@pytest.mark.parametrize(
    "make_call", [make_rope_cache_write, make_attention_cache_write, make_qk_norm_cache_write]
)
def test_wrong_fp8_code_or_scale_fails(make_call, dtype):
    op, inputs, outputs, params = make_call(dtype, E4M3, SCALE * F32(1.002))
    assert lanecheck.check(op, inputs, outputs, diagnosis_time=0, **params).verdict == "mismatch"

    op, inputs, outputs, params = make_call(dtype, E4M3, SCALE)
    outputs["value_cache"].view(np.uint8)[0, 0, 0, 0] ^= 1
    assert lanecheck.check(op, inputs, outputs, diagnosis_time=0, **params).verdict == "mismatch"


@pytest.mark.parametrize("make_call", [make_rope_cache_write, make_attention_cache_write])
def test_scale_rounded_to_activation_type_is_diagnosed(make_call):
    op, inputs, outputs, params = make_call(BF16, E4M3, F32(round_to(SCALE, BF16)))
    assert_rounding_named(lanecheck.check(op, inputs, outputs, **params), "scale is rounded to bf16")


def run_qk_norm(dtype, rounds_gain=False, rounds_table=False, gain_factor=1):
    """An in-place call with an f32 table, computed as in PyTorch eager."""
    heads = make_normal(1, (TOKEN_COUNT, 6, HEAD_DIM), dtype)
    weight = narrow_to(make_normal(2, HEAD_DIM, F32) * 0.3, dtype)
    tables = make_tables(TOKEN_COUNT, F32)
    gain = (1 + weight.astype(float)) * gain_factor
    normalized = round_to(normalize_heads(heads[:, :5]), dtype)
    normalized = round_to(normalized * (round_to(gain, dtype) if rounds_gain else gain), dtype)
    updated = heads.copy()
    updated[:, :5] = narrow_to(
        rotate_heads(normalized, *(table.astype(dtype if rounds_table else F32) for table in tables)), dtype
    )
    inputs = dict(qkv=heads.reshape(TOKEN_COUNT, -1), q_weight=weight, k_weight=weight)
    inputs |= dict(cos_sin=np.hstack(tables), positions=np.arange(TOKEN_COUNT))
    return inputs, dict(qkv=updated.reshape(TOKEN_COUNT, -1))


def check_qk_norm(inputs, outputs, **params):
    return lanecheck.check("qk_norm_cache", inputs, outputs, q_heads=4, kv_heads=1, **params)


@for_each_activation_type
def test_gain_rounded_to_activation_type_is_diagnosed(dtype):
    inputs, outputs = run_qk_norm(dtype, rounds_gain=True)
    assert_rounding_named(check_qk_norm(inputs, outputs), f"1 + weight is rounded to {TYPE_NAMES[dtype]}")

    gain = narrow_to(1 + inputs["q_weight"].astype(F32), dtype)
    assert check_qk_norm(inputs | dict(q_weight=gain, k_weight=gain), outputs, weight_offset=0)


@for_each_activation_type
def test_wrong_gain_is_not_diagnosed_as_rounding(dtype):
    gain_factor = 1 + float(ml_dtypes.finfo(dtype).eps)
    result = check_qk_norm(*run_qk_norm(dtype, rounds_gain=True, gain_factor=gain_factor))
    assert result.verdict == "mismatch"
    assert result.diagnosis.kind != "rounding-point-moved"


@for_each_activation_type
def test_rounded_table_of_qk_norm_is_diagnosed(dtype):
    assert_rounding_named(check_qk_norm(*run_qk_norm(dtype, rounds_table=True)), "sines is rounded")
    result = check_qk_norm(*run_qk_norm(dtype, rounds_gain=True, rounds_table=True))
    assert_rounding_named(result, "sines and the gain 1 + weight are rounded")


def run_rope(dtype):
    cos, sin = make_tables(TOKEN_COUNT, dtype)
    q, k, v = (
        make_normal(seed, (TOKEN_COUNT, heads, HEAD_DIM), dtype) for seed, heads in enumerate((4, 1, 1))
    )
    inputs = dict(q=q, k=k, v=v, cos=cos, sin=sin, positions=np.arange(TOKEN_COUNT))
    inputs |= {name: make_cache(np.zeros_like(k)) for name in ("key_cache", "value_cache")}
    inputs["slot_mapping"] = np.arange(TOKEN_COUNT)
    q_out, k_out = (narrow_to(rotate_heads(heads, cos, sin), dtype) for heads in (q, k))
    return inputs, dict(q_out=q_out, k_out=k_out, key_cache=make_cache(k_out), value_cache=make_cache(v))


@for_each_activation_type
def test_f32_table_rounded_to_activation_type_is_diagnosed(dtype):
    """`cos.to(q.dtype)` inside the kernel."""
    inputs, outputs = run_rope(dtype)
    inputs["cos"], inputs["sin"] = make_tables(TOKEN_COUNT, F32)
    result = lanecheck.check("rope_cache", inputs, outputs)
    assert_rounding_named(result, f"pass the table in {TYPE_NAMES[dtype]}")


def widen_tensors(tensors):
    return {
        name: tensor.astype(F32) if tensor.dtype in (BF16, F16) else tensor
        for name, tensor in tensors.items()
    }


@for_each_activation_type
def test_tensors_widened_to_f32_are_diagnosed(dtype):
    """`tensor.float().numpy()` on each tensor of the call."""
    inputs, outputs = map(widen_tensors, run_rope(dtype))
    advice = f"pass them in {TYPE_NAMES[dtype]}"
    assert_rounding_named(lanecheck.check("rope_cache", inputs, outputs), advice)

    outputs["q_out"][3, 1, 5] *= 2
    diagnosis = lanecheck.check("rope_cache", inputs, outputs).diagnosis
    assert diagnosis.kind == "unknown"
    assert advice in diagnosis.text


@for_each_activation_type
def test_rejection_of_widened_tensors_names_their_type(dtype):
    advice = f"pass it in {TYPE_NAMES[dtype]}"
    with pytest.raises(ValueError, match=f"qkv has type f32.*{advice}"):
        check_qk_norm(*map(widen_tensors, run_qk_norm(dtype)))
    op, inputs, outputs, _ = make_attention_cache_write(dtype, E4M3, SCALE)
    with pytest.raises(ValueError, match=f"query has type f32.*{advice}"):
        lanecheck.check(op, widen_tensors(inputs), widen_tensors(outputs))


def test_rejection_of_true_f32_tensors_does_not_suggest_widening():
    with pytest.raises(ValueError, match=r"it must be bf16 or f16$"):
        check_qk_norm(*run_qk_norm(F32))
