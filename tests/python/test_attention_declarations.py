"""A declaration of cheaper arithmetic is advised only for that arithmetic, and admits no fault."""

import numpy as np
import pytest
from attention_kernels import (
    check_attention,
    get_attention_verdict,
    run_attention,
    run_softmax,
    truncate_to_bf16,
)
from builders import BF16, E4M3, F16, HEAD_DIM, compute_logits, make_decode_tensors, narrow_to, round_to

SCALE = HEAD_DIM**-0.5


def run_truncating(query, keys, values, **options):
    rounding = dict(round_weights=truncate_to_bf16, round_results=truncate_to_bf16)
    return run_attention(query, keys, values, split_count=2, **rounding, **options)


def run_fp8_probabilities(query, keys, values, **options):
    return run_attention(query, keys, values, round_weights=lambda x: round_to(x, E4M3), **options)


def run_fp8_query(query, keys, values, **options):
    return run_attention(narrow_to(query, E4M3), keys, values, **options)


def run_scaled_query(query, keys, values, **options):
    return run_attention(round_to(query.astype(float) * SCALE, query.dtype) / SCALE, keys, values, **options)


def run_rounded_logits(query, keys, values, **options):
    dots = round_to(compute_logits(query, keys) / SCALE, query.dtype)
    return run_softmax(round_to(dots * SCALE, query.dtype), values, **options)


def run_rounded_products(query, keys, values, **options):
    dots = round_to(query.astype(float)[:, :, None] * keys.astype(float), query.dtype).sum(-1)
    return run_softmax(round_to(round_to(dots, query.dtype) * SCALE, query.dtype), values, **options)


KERNELS = {
    "bf16_rounding=truncate": run_truncating,
    "p_dtype=e4m3fn": run_fp8_probabilities,
    "q_dtype=e4m3fn": run_fp8_query,
    "qk_rounding=scaled_query": run_scaled_query,
    "qk_rounding=logits": run_rounded_logits,
    "qk_rounding=products": run_rounded_products,
}


def parse_declaration(declaration):
    return dict([declaration.split("=")])


def make_peaked_tensors(head_count, dtype, magnitude):
    query, keys, values = make_decode_tensors(1024, head_count, dtype)
    return *(narrow_to(tensor.astype(float) * magnitude, dtype) for tensor in (query, keys)), values


@pytest.mark.parametrize("declaration", KERNELS)
def test_undeclared_arithmetic_is_named_and_passes_once_declared(declaration):
    tensors = make_peaked_tensors(64, BF16, 3 if declaration.startswith("qk_rounding") else 1)
    output = KERNELS[declaration](*tensors)
    result = check_attention(*tensors, output)
    assert result.verdict == "mismatch"
    assert f"declare {declaration}" in result.diagnosis.text, result
    assert check_attention(*tensors, output, **parse_declaration(declaration)).verdict == "bounded"


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_logits_in_activation_type_are_diagnosed(dtype):
    """Eager attention, with logits of standard deviation 4."""
    tensors = make_peaked_tensors(8, dtype, 2)
    result = check_attention(*tensors, run_rounded_logits(*tensors))
    assert result.verdict == "mismatch"
    assert "declare qk_rounding=logits" in result.diagnosis.text, result


@pytest.mark.parametrize("declaration", KERNELS)
def test_declaration_allows_no_fault(declaration):
    query, keys, values = make_decode_tensors(1024, 8)
    params, length = parse_declaration(declaration), 1024 - 31
    keys[length:] = values[length:] = 0

    def get_verdict(key_count, factor=1):
        output = KERNELS[declaration](query, keys[:key_count], values[:key_count], factor=factor)
        return get_attention_verdict(query, keys, values, output, length, **params)

    assert get_verdict(length) in ("exact", "bounded")
    assert get_verdict(length - 1) == "mismatch", "the last key is lost"
    assert get_verdict(length, factor=0.96) == "mismatch"
    assert get_verdict(1024) == "mismatch", "31 keys are not masked"


@pytest.mark.parametrize("unmasked_count", [7, 15, 31])
def test_unmasked_keys_are_not_confirmed_as_truncation(unmasked_count):
    query, keys, values = make_decode_tensors(1024, 32 if unmasked_count < 31 else 8)
    keys[-unmasked_count:] = values[-unmasked_count:] = 0
    output, length = run_attention(query, keys, values), 1024 - unmasked_count
    result = check_attention(query, keys, values, output, length)
    assert result.verdict == "mismatch"
    assert "declare" not in result.diagnosis.text, result
    if unmasked_count == 31:
        assert (
            get_attention_verdict(query, keys, values, output, length, bf16_rounding="truncate") == "mismatch"
        )


@pytest.mark.parametrize("deviation", [0.01, 0.03])
@pytest.mark.parametrize("magnitude", [1, 3])
def test_unrelated_logit_errors_produce_no_advice(deviation, magnitude):
    """The errors are about as large as those of FP8 probabilities."""
    query, keys, values = make_peaked_tensors(8, F16, magnitude)
    logits = compute_logits(query, keys)
    output = run_softmax(logits + np.random.default_rng(0).normal(0, deviation, logits.shape), values)
    result = check_attention(query, keys, values, output)
    assert result.verdict == "mismatch"
    assert "declare" not in result.diagnosis.text, result


def test_invalid_declarations_are_rejected():
    query, keys, values = make_decode_tensors(16, 1)
    output = query.copy()
    with pytest.raises(ValueError, match="output_dtype is .f32.; it must be one of bf16, f16$"):
        check_attention(query, keys, values, output, output_dtype="f32")
    with pytest.raises(ValueError, match="does not apply: it computes logits in f32"):
        check_attention(query, keys, values, output, qk_rounding="logits", recipe="portable")
    with pytest.raises(ValueError, match="query already has the FP8 type e4m3fn"):
        check_attention(narrow_to(query, E4M3), keys, values, output, q_dtype="e4m3fn")
