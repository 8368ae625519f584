"""Inside emulate_gpu, `verify` also judges the unrounded run, and diagnoses with the trace."""

import re

import lanecheck
import pytest
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["dropped_count"])
def attend(query, keys, values, output, table, lengths, scale, dropped_count):
    head, channel, position = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 128)
    is_cached = position < tl.load(lengths)
    rows = (tl.load(table + position // 16, is_cached, 0) * 16 + position % 16)[:, None] * 64 + channel
    products = tl.load(keys + rows, is_cached[:, None], 0).to(tl.float32) * tl.load(
        query + head * 64 + channel
    )
    logits = tl.sum(products, 1) * scale
    logits = tl.where(position < tl.load(lengths) - dropped_count, logits, -float("inf"))  # mask
    weights = tl.exp(logits - tl.max(logits))
    rounded_weights = weights.to(tl.bfloat16).to(tl.float32)
    sums = tl.sum(rounded_weights[:, None] * tl.load(values + rows, is_cached[:, None], 0), 0)
    tl.store(output + head * 64 + channel, sums / tl.sum(weights))


def verify_attention(scale_factor=1.0, dropped_count=0):
    def launch_attention(inputs, outputs, params):
        tensors = [inputs[name] for name in ("query", "key_cache", "value_cache")]
        indices = inputs["block_table"], inputs["seq_lens"]
        attend[(2,)](*tensors, outputs["output"], *indices, scale_factor / 8, dropped_count)

    settings = {"form": "seq_lens", "dtype": "bf16", "batch": 1, "context": 100, "block_size": 16}
    (case,) = lanecheck.cases(
        "paged_attention", device="cuda", q_heads=2, kv_heads=1, head_dim=64, **settings
    )
    return case.verify(launch_attention)


def test_a_right_kernel_passes_a_bound_far_below_its_rounding(gpu):
    result = verify_attention()
    assert result.verdict == "bounded", result
    assert result.details["bound_width"]["output"] < 2**-8 / 16  # A 16th of one rounding to bf16.


def test_a_scale_that_is_off_by_a_thousandth_fails_in_bf16(gpu):
    result = verify_attention(scale_factor=1.001)
    assert result.verdict == "mismatch"
    assert "outside the bound in the unrounded run" in str(result)
    assert result.diagnosis.kind == "unknown"


def test_a_lost_key_is_traced_to_its_mask(gpu):
    text = str(verify_attention(dropped_count=1))
    mask_line = attend.starting_line_number + next(
        index for index, line in enumerate(attend.raw_src) if line.endswith("# mask\n")
    )
    assert re.search(
        r"output\[0,0,\d+\] does not use key_cache\[\d+,3,0,\d+\], which the oracle uses", text
    ), text
    assert f"discarded at test_verify_unrounded.py:{mask_line}" in text


@triton.jit
def rotate(x, out, cos, sin, positions, uses_xor: tl.constexpr):
    channel = tl.arange(0, 128)
    mask = channel < 96
    partner = channel ^ 48 if uses_xor else (channel + 48) % 96
    angle = tl.load(positions) * 48 + channel % 48
    rotated = tl.load(x + partner, mask & (partner < 96), 0) * tl.where(channel < 48, -1, 1)
    total = tl.load(x + channel, mask).to(tl.float32) * tl.load(cos + angle) + rotated * tl.load(sin + angle)
    tl.store(out + channel, total, mask)


@pytest.mark.parametrize("uses_xor", [False, True])
def test_a_wrong_partner_is_traced_to_its_load(gpu, uses_xor):
    def launch_rotation(inputs, outputs, params):
        for name in "qk":
            tables = inputs["cos"], inputs["sin"], inputs["positions"]
            rotate[(1,)](inputs[name], outputs[name + "_out"], *tables, uses_xor)

    settings = {"head_dim": 96, "tokens": 1, "q_heads": 1, "kv_heads": 1, "caches": False}
    result = lanecheck.cases("rope_cache", device="cuda", **settings)[0].verify(launch_rotation)
    assert result.verdict == ("mismatch" if uses_xor else "exact"), result
    pattern = (
        r"q_out\[0,0,16\] uses q\[0,0,32\], loaded by lane 16 at \w+\.py:\d+; the oracle uses q\[0,0,64\]"
    )
    assert bool(re.search(pattern, str(result))) == uses_xor, result
