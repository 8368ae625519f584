"""Attention with the roundings that real kernels make, for one sequence and one KV head."""

import lanecheck
import numpy as np
from builders import F32, compute_logits, make_attention_inputs, narrow_to, round_to


def truncate_to_bf16(values):
    return (np.asarray(values).astype(F32).view(np.uint32) & 0xFFFF0000).view(F32).astype(float)


def run_softmax(logits, values, split_count=1, round_weights=None, round_results=None, factor=1.0):
    """Rounds each weight, each split's result and the output. The denominator sums unrounded weights."""
    dtype = values.dtype
    round_weights = round_weights or (lambda x: round_to(x, dtype))
    round_results = round_results or (lambda x: round_to(x, dtype))
    numerator = denominator = 0
    row_maximum = logits.max(-1, keepdims=True)
    for split_logits, split_values in zip(
        np.array_split(logits, split_count, -1), np.array_split(values, split_count), strict=True
    ):
        maximum = split_logits.max(-1, keepdims=True)
        weights = np.exp(split_logits - maximum)
        total = weights.sum(-1, keepdims=True)
        result = round_weights(weights) @ split_values.astype(float) / total
        split_weight = total * np.exp(maximum - row_maximum)
        numerator = numerator + split_weight * (round_results(result) if split_count > 1 else result)
        denominator = denominator + split_weight
    return narrow_to(round_results(factor * numerator / denominator), dtype)


def run_attention(query, keys, values, **options):
    return run_softmax(compute_logits(query, keys), values, **options)


def check_attention(query, keys, values, output, length=None, diagnosis_time=3600, **params):
    """The long diagnosis time keeps the result independent of the machine's load."""
    inputs = make_attention_inputs(query, keys, values)
    if length is not None:
        inputs["seq_lens"] = np.array([length], np.int32)
    return lanecheck.check(
        "paged_attention", inputs, dict(output=output), diagnosis_time=diagnosis_time, **params
    )


def get_attention_verdict(*arguments, **params):
    """Skips the diagnosis, which takes most of the time of a mismatch."""
    return check_attention(*arguments, diagnosis_time=0, **params).verdict
