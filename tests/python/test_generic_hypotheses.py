"""`bf16-truncation` and `scaled` are reported only for errors of their own size and shape."""

import lanecheck
import numpy as np
import pytest
from builders import (
    BF16,
    F16,
    F32,
    HEAD_DIM,
    apply_softmax,
    compute_logits,
    make_attention_inputs,
    make_decode_tensors,
    make_normal,
    make_tables,
    narrow_to,
    normalize_heads,
    rotate_heads,
)


def truncate_to_bf16(values):
    return (np.asarray(values).astype(F32).view(np.uint32) & 0xFFFF0000).view(F32).astype(float)


def assert_truncation_confirmed(check):
    diagnosis = check().diagnosis
    assert (diagnosis.kind, diagnosis.confidence) == ("bf16-truncation", "confirmed"), diagnosis
    assert check(bf16_rounding="truncate")


def assert_truncation_not_advised(result):
    assert result.verdict == "mismatch"
    assert result.diagnosis.kind != "bf16-truncation", result.diagnosis
    assert "bf16_rounding" not in result.diagnosis.text


def make_rope_check(compute_output, token_count=16, dtype=BF16):
    """`compute_output` takes the queries, cosines and sines in f64."""
    q, (cos, sin) = make_normal(1, (token_count, 4, HEAD_DIM), dtype), make_tables(1000, dtype)
    positions = 900 + np.arange(token_count)
    q_out = compute_output(*(tensor.astype(float) for tensor in (q, cos[positions], sin[positions])))
    inputs = dict(q=q, cos=cos, sin=sin, positions=positions)
    return lambda **params: lanecheck.check(
        "rope_cache", inputs, dict(q_out=narrow_to(q_out, dtype)), **params
    )


def rotate_with_truncation(heads, cos, sin):
    zeros = np.zeros_like(cos)
    return truncate_to_bf16(
        truncate_to_bf16(rotate_heads(heads, cos, zeros)) + truncate_to_bf16(rotate_heads(heads, zeros, sin))
    )


def make_qk_norm_check(compute_output, dtype=BF16, magnitudes=1):
    """`compute_output` takes Q and K, the gain, the cosines and the sines."""
    heads = narrow_to(make_normal(1, (16, 6, HEAD_DIM), F32) * magnitudes, dtype)
    weight = narrow_to(make_normal(2, HEAD_DIM, F32) * 0.3, dtype)
    cos, sin = make_tables(16, dtype)
    updated = heads.copy()
    updated[:, :5] = narrow_to(
        compute_output(heads[:, :5].astype(float), 1 + weight.astype(float), cos, sin), dtype
    )
    inputs = dict(qkv=heads.reshape(16, -1), q_weight=weight, k_weight=weight)
    inputs |= dict(cos_sin=np.hstack([cos, sin]), positions=np.arange(16))
    outputs = dict(qkv=updated.reshape(16, -1))
    return lambda **params: lanecheck.check("qk_norm_cache", inputs, outputs, q_heads=4, kv_heads=1, **params)


def make_attention_check(query, keys, values, output, **replaced_inputs):
    inputs = make_attention_inputs(query, keys, values) | replaced_inputs
    outputs = dict(output=narrow_to(output, BF16))
    return lambda **params: lanecheck.check("paged_attention", inputs, outputs, **params)


@pytest.mark.parametrize("token_count", [1, 16])
def test_truncated_rope_result_is_confirmed(token_count):
    assert_truncation_confirmed(
        make_rope_check(lambda *tensors: truncate_to_bf16(rotate_heads(*tensors)), token_count)
    )


def test_truncation_of_every_rope_step_is_confirmed():
    assert_truncation_confirmed(make_rope_check(rotate_with_truncation))


def test_truncation_of_every_qk_norm_step_is_confirmed():
    def compute_output(heads, gain, cos, sin):
        return rotate_with_truncation(
            truncate_to_bf16(truncate_to_bf16(normalize_heads(heads)) * gain), cos, sin
        )

    assert_truncation_confirmed(make_qk_norm_check(compute_output))


def test_truncated_probabilities_and_output_are_confirmed():
    query, keys, values = make_decode_tensors(256, 128)
    logits = compute_logits(query, keys)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    output = truncate_to_bf16(
        truncate_to_bf16(weights) @ values.astype(float) / weights.sum(-1, keepdims=True)
    )
    assert_truncation_confirmed(make_attention_check(query, keys, values, output))


@pytest.mark.parametrize("token_count", [1, 16])
@pytest.mark.parametrize("factor", [0.998, 0.9972, 0.996, 0.99])
def test_factor_under_1_is_not_diagnosed_as_truncation(factor, token_count):
    check = make_rope_check(lambda *tensors: rotate_heads(*tensors) * factor, token_count)
    assert_truncation_not_advised(check())


@pytest.mark.parametrize(
    "distort", [truncate_to_bf16, lambda values: values * 1.001], ids=["truncation", "factor"]
)
def test_one_token_suffices_to_reject_small_bias(distort):
    heads, weight = make_normal(1, (1, 3, HEAD_DIM)), narrow_to(make_normal(2, HEAD_DIM, F32) * 0.3, BF16)
    tables = [table[-1:] for table in make_tables(1000)]
    inputs = dict(cos_sin=np.hstack(tables), positions=np.zeros(1, np.int32))
    q_out = narrow_to(distort(rotate_heads(heads[:, :1], *tables)), BF16)
    assert (
        lanecheck.check("rope_cache", inputs | dict(q=heads[:, :1]), dict(q_out=q_out)).verdict == "mismatch"
    )

    updated = heads.copy()
    normalized = normalize_heads(heads[:, :2]) * (1 + weight.astype(float))
    updated[:, :2] = narrow_to(distort(rotate_heads(normalized, *tables)), BF16)
    inputs |= dict(qkv=heads.reshape(1, -1), q_weight=weight, k_weight=weight)
    result = lanecheck.check("qk_norm_cache", inputs, dict(qkv=updated.reshape(1, -1)), q_heads=1, kv_heads=1)
    assert result.verdict == "mismatch"


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("head_count, unmasked_count", [(8, 31), (8, 20), (64, 31)])
def test_unmasked_keys_are_not_diagnosed_as_truncation(head_count, unmasked_count, truncates):
    """The zero rows enlarge the denominator. Declaring truncation would hide that."""
    for seed in range(3):
        query, keys, values = make_decode_tensors(1024, head_count, seed=seed)
        keys[-unmasked_count:] = values[-unmasked_count:] = 0
        output = apply_softmax(compute_logits(query, keys), values)
        seq_lens = np.array([1024 - unmasked_count], np.int32)
        check = make_attention_check(
            query, keys, values, truncate_to_bf16(output) if truncates else output, seq_lens=seq_lens
        )
        assert_truncation_not_advised(check())


def test_truncation_is_not_advised_beside_one_wrong_head():
    query, keys, values = make_decode_tensors(256, 128)
    output = apply_softmax(compute_logits(query, keys), values)
    output[0, 7] *= 0.98
    assert_truncation_not_advised(make_attention_check(query, keys, values, truncate_to_bf16(output))())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_scaled_is_not_inferred_from_four_elements(dtype):
    def compute_output(*tensors):
        output = rotate_heads(*tensors)
        output[:, 2, 9] *= 1.05
        return output

    result = make_rope_check(compute_output, token_count=4, dtype=dtype)()
    assert result.diagnosis.kind == "unknown", result.diagnosis


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("magnitudes", [np.geomspace(1e-3, 1e-1, 16)[:, None, None], 0.4])
def test_factor_for_each_token_is_only_likely(dtype, magnitudes):
    """The norm uses the mean magnitude, a formula that no hypothesis has."""

    def compute_output(heads, gain, cos, sin):
        return rotate_heads(heads / abs(heads).mean(-1, keepdims=True) * gain, cos, sin)

    diagnosis = make_qk_norm_check(compute_output, dtype, magnitudes)().diagnosis
    assert (diagnosis.kind, diagnosis.confidence) == ("scaled", "likely"), diagnosis
    assert "does not identify the faulty step" in diagnosis.text


def test_flushed_values_are_not_taken_for_a_row_of_zeros():
    q = np.random.default_rng(0).standard_normal((3, 1, 64)).astype(np.float32)
    q[0] = 0
    tables = {"cos": np.ones((1, 32), np.float32), "sin": np.zeros((1, 32), np.float32)}
    flushed = q.copy()
    flushed[1] *= 0  # Keeps the signs.
    inputs = {"q": q, "positions": np.zeros(3, np.int64), **tables}
    result = lanecheck.check("rope_cache", inputs, {"q_out": flushed})
    assert result.verdict == "mismatch"
    assert result.diagnosis.kind != "permuted"
