"""Faults that leave each element of attention's output within its bound."""

import functools

import lanecheck
import ml_dtypes
import numpy as np
import pytest
from attention_kernels import (
    check_attention,
    get_attention_verdict,
    run_attention,
    run_softmax,
    truncate_to_bf16,
)
from builders import (
    BF16,
    BLOCK_SIZE,
    E4M3,
    F16,
    HEAD_DIM,
    apply_softmax,
    compute_logits,
    make_cache,
    make_decode_tensors,
    make_normal,
    narrow_to,
    round_to,
    run_fused_attention,
)


def add_sink(query, keys, values, odds):
    """Gives key 0 the value 0, and `odds` times the weight of the other keys in head 0."""
    direction = query[0, 0].astype(float)
    keys[0] = direction * np.log(len(keys) * 1.65 * odds) * np.sqrt(HEAD_DIM) / (direction**2).sum()
    values[0] = 0


@pytest.mark.parametrize(("dtype", "unmasked_count"), [(BF16, 15), (BF16, 5), (F16, 1)])
def test_batch_does_not_hide_wrong_sequence(dtype, unmasked_count):
    """The zero rows that fill the last page of sequence 3 are not masked."""
    batch_size, length = 16, 512
    sequences = [make_decode_tensors(length, 32, dtype, seed) for seed in range(batch_size)]
    for rows in sequences[3][1:]:
        rows[-unmasked_count:] = 0
    query, keys, values = (np.concatenate(tensors) for tensors in zip(*sequences, strict=True))
    inputs = dict(
        query=query,
        key_cache=make_cache(keys),
        value_cache=make_cache(values),
        block_table=np.arange(batch_size * length // BLOCK_SIZE, dtype=np.int32).reshape(batch_size, -1),
        seq_lens=np.full(batch_size, length, np.int32),
    )
    outputs = dict(output=np.concatenate([run_attention(*tensors) for tensors in sequences]))
    assert lanecheck.check("paged_attention", inputs, outputs)
    inputs["seq_lens"][3] -= unmasked_count
    assert lanecheck.check("paged_attention", inputs, outputs, diagnosis_time=0).verdict == "mismatch"


@functools.cache
def check_correct_fused_call(gain):
    return lanecheck.check("paged_attention", *run_fused_attention(1, 1024, gain), do_rotary=1)


@pytest.mark.parametrize(("gain", "scale_factor"), [(1, 1.02), (1, 0.98), (3, 1.02), (3, 1.1), (5, 1.02)])
def test_fused_attention_rejects_scale_error(gain, scale_factor):
    assert check_correct_fused_call(gain)
    result = lanecheck.check(
        "paged_attention", *run_fused_attention(1, 1024, gain, scale_factor), do_rotary=1
    )
    assert result.verdict == "mismatch"
    assert result.diagnosis.kind in ("wrong-parameter", "unknown"), result


@pytest.mark.parametrize("gain", [5, 6, 8])
def test_fused_prefill_with_keys_of_negligible_weight_passes(gain):
    """Edge keys have weights below 1e-45, where single precision underflows."""
    result = lanecheck.check("paged_attention", *run_fused_attention(128, 128, gain), do_rotary=1)
    assert result, result


@pytest.mark.parametrize("seed", range(8))
def test_bf16_attention_rejects_missing_newest_key_at_8192(seed):
    query, keys, values = make_decode_tensors(8192, 8, seed=seed)
    result = check_attention(query, keys, values, run_attention(query, keys[:-1], values[:-1]))
    assert result.verdict == "mismatch"
    assert result.diagnosis.kind in ("wrong-keys", "unknown"), result


@pytest.mark.parametrize("position", [0, 40000, 65535])
def test_bf16_attention_rejects_one_lost_key_at_65536(position):
    query, keys, values = make_decode_tensors(65536, 8)
    logits = compute_logits(query, keys)
    logits[..., position] = -np.inf
    assert get_attention_verdict(query, keys, values, run_softmax(logits, values)) == "mismatch"


def test_bf16_attention_rejects_one_key_beyond_window():
    query, keys, values = make_decode_tensors(16384, 8)

    def get_verdict(start, end):
        output = run_attention(query, keys[start:end], values[start:end])
        return get_attention_verdict(query, keys, values, output, 16383, local_window_size=16382)

    assert get_verdict(1, 16383) in ("exact", "bounded")
    assert get_verdict(0, 16383) == "mismatch"
    assert get_verdict(1, 16384) == "mismatch"


@pytest.mark.parametrize(
    ("length", "factor", "seed"),
    [(1024, 1.01, 0), (8192, 0.99, 0), (65536, 1.01, 0), (65536, 1.01, 1), (65536, 0.99, 2)],
)
def test_bf16_attention_rejects_factor_in_one_head(length, factor, seed):
    query, keys, values = make_decode_tensors(length, 8, seed=seed)
    factors = np.where(np.arange(8) == 5, factor, 1)[:, None]
    result = check_attention(query, keys, values, run_attention(query, keys, values, factor=factors))
    assert result.verdict == "mismatch"
    assert "head 5" in str(result)
    assert result.diagnosis.kind in ("scaled", "unknown"), result


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_attention_rejects_unbiased_noise_within_the_element_bound(dtype):
    """The noise is 1.5 roundings' worth of the row's RMS in every channel, with random signs."""
    query, keys, values = make_decode_tensors(1024, 8, dtype)
    exact = apply_softmax(compute_logits(query, keys), values)
    roundoff = float(ml_dtypes.finfo(dtype).eps) / 2
    noise = (
        np.sign(make_normal(9, exact.shape, float)) * roundoff * np.sqrt((exact**2).mean(-1, keepdims=True))
    )
    assert check_attention(query, keys, values, narrow_to(exact + 0.5 * noise, dtype))
    result = check_attention(query, keys, values, narrow_to(exact + 1.5 * noise, dtype), diagnosis_time=0)
    assert result.verdict == "mismatch"
    assert "noisy" in str(result)


def test_bf16_attention_rejects_truncation_in_32_rows():
    query, keys, values = make_decode_tensors(8192, 32)
    output = run_attention(query, keys, values, round_results=truncate_to_bf16)
    result = check_attention(query, keys, values, output)
    assert (result.verdict, result.diagnosis.kind) == ("mismatch", "bf16-truncation")


def test_check_does_not_pass_zeroed_head():
    query, keys, values = make_decode_tensors(8192, 8, F16)
    add_sink(query, keys, values, odds=1e4)
    output = run_attention(query, keys, values)
    output[0, 0] = 0
    with pytest.raises(ValueError, match="zeros would pass too, for 1 of its 8 heads from head 0"):
        check_attention(query, keys, values, output)


def test_check_does_not_pass_when_radius_exceeds_values():
    """Beside a sink, FP8 holds the other weights in a few subnormal steps."""
    query, keys, values = make_decode_tensors(1504, 1, F16)
    add_sink(query, keys, values, odds=0.08)
    output = run_attention(query, keys, values, round_weights=lambda x: round_to(x, E4M3))
    with pytest.raises(ValueError, match="its radius exceeds the values"):
        check_attention(query, keys, values, output, p_dtype="e4m3fn")


def test_false_positive_rate_is_below_stated_tail():
    """The limits are 6.5 standard deviations. With 43 tests a call, the stated tail at 4.5 is below 2%."""
    generator = np.random.default_rng(0)
    bound_usages = []
    for seed in range(200):
        dtype, length = (BF16, F16)[seed % 2], generator.choice([32, 128, 512])
        query, keys, values = make_decode_tensors(length, 8, dtype, seed)
        query = narrow_to(query.astype(float) * generator.choice([0.25, 1, 4, 16]), dtype)
        values = narrow_to(values + make_normal(seed, HEAD_DIM, float) * generator.choice([0, 1, 8]), dtype)
        # Each weight is rounded twice, as when a tile's factor is applied in the activation type.
        unit = generator.uniform(0.5, 1, (8, 1))
        output = run_attention(
            query,
            keys,
            values,
            split_count=generator.choice([1, 2, 8]),
            round_weights=lambda x, unit=unit, dtype=dtype: round_to(round_to(x * unit, dtype) / unit, dtype),
        )
        result = check_attention(query, keys, values, output)
        assert result, result
        bound_usages.append(result.details.get("bound_used", {}).get("output", 0))
    assert np.median(bound_usages) > 0.1
    assert np.mean(np.array(bound_usages) > 4.5 / 6.5) < 0.02
