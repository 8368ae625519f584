"""check_equivalence. A kernel's `fault` parameter selects a faulty line, which a comment names."""

import runpy
from pathlib import Path

import lanecheck
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from lanecheck import assert_equivalent, check_equivalence

ROOT = Path(__file__).parents[2]


def find_line(marker):
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))


def get_cause(result):
    """Returns the kind and the line numbers."""
    assert result.verdict == "mismatch", result
    return result.diagnosis.kind, [each["line"] for each in result.details["diagnosis"]["lines"]]


def make_input(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


@triton.jit
def scale_values(x, out, factor, count, block: tl.constexpr, fault: tl.constexpr):
    index = tl.arange(0, block)
    values = tl.load(x + index, index < count).to(tl.float32) * factor
    if fault == "truncation":
        values = values.to(tl.bfloat16, fp_downcast_rounding="rtz")  # truncation
    elif fault == "shift":
        values = (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif fault == "overflow":
        values = (values * 65536).to(tl.float16).to(tl.float32) / 65536  # overflow
    elif fault == "cancellation":
        values = (values + 100).to(tl.bfloat16).to(tl.float32) - 100  # cancellation
    elif fault == "loss":
        bits = values.to(tl.bfloat16).to(tl.int16, bitcast=True)
        values = (bits + (count > 0).to(tl.int16) * 128).to(tl.bfloat16, bitcast=True).to(tl.float32) / 2
    tl.store(out + index, values, index < count)  # scale store


def run_scale(x, factor=0.3, fault="", out=None, count=None):
    out = torch.empty_like(x) if out is None else out
    scale_values[(1,)](x, out, factor, count or x.numel(), 256, fault)
    return out


def compute_scale(x):
    return (x.float() * 0.3).to(torch.bfloat16)


def test_correct_kernel_passes_a_narrow_limit_and_reports_its_rounding():
    result = assert_equivalent(run_scale, compute_scale, make_input(256))
    assert result.verdict == "bounded" and 0 < result.details["bound_width"]["out"] < 1e-4
    assert 1e-3 < result.details["rounding"]["out"]["error"] < 2.5e-3
    assert abs(result.details["rounding"]["out"]["bias"]) < 5e-4


def test_scale_error_of_a_thousandth_fails_in_bf16():
    with pytest.raises(lanecheck.Mismatch, match=r"scaled \(confirmed\).* 1\.001 times"):
        assert_equivalent(lambda x: run_scale(x, 0.3003), compute_scale, make_input(256))


def test_mask_constants_do_not_widen_the_limit():
    x = make_input(256)
    x[torch.arange(256) % 4 > 0] = -1e30
    assert check_equivalence(run_scale, compute_scale, x)
    wrong_where_finite = check_equivalence(run_scale, lambda x: x * torch.where(x < -1e9, 0.3, 0.3003), x)
    assert wrong_where_finite.details["differences"][0]["count"] > 55


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("truncation", "truncation"), ("overflow", "narrow-overflow"), ("cancellation", "rounding-amplified")],
)
def test_rounding_fault_fails_with_its_line_unless_allowed(fault, kind):
    arguments = (lambda x: run_scale(x, 3.3 if fault == "overflow" else 0.3, fault),)
    arguments += (lambda x: x * (3.3 if fault == "overflow" else 0.3), make_input(256))
    assert get_cause(check_equivalence(*arguments)) == (kind, [find_line(fault)])
    assert check_equivalence(*arguments, allow=[kind])


def test_truncation_by_a_shift_fails():
    result = check_equivalence(lambda x: run_scale(x, fault="shift"), compute_scale, make_input(256))
    assert get_cause(result)[0] == "truncation"


def test_lost_values_give_no_verdict_on_small_errors_only():
    x = make_input(256, dtype=torch.float32)
    result = check_equivalence(lambda x: run_scale(x, fault="loss"), compute_scale, x)
    assert result.verdict == "skipped" and "uses the bits of a rounded value" in result.reason
    assert check_equivalence(lambda x: run_scale(x, 0.6, "loss"), compute_scale, x).verdict == "mismatch"


def test_unwritten_element_is_reported_with_the_store():
    kind, lines = get_cause(
        check_equivalence(lambda x: run_scale(x, count=255), compute_scale, make_input(256))
    )
    assert (kind, lines[0]) == ("not-written", find_line("scale store"))


def test_broken_rule_is_a_mismatch():
    result = check_equivalence(lambda x: run_scale(x, count=256), compute_scale, make_input(255))
    assert get_cause(result)[0] == "out-of-bounds"


def test_values_pass_unrounded_through_pytorch_between_launches():
    def run_pipeline(x, factor=0.3):
        y = run_scale(x).view(16, 16).T.contiguous() * 1.1  # host rounding
        y[:, ::2] += 1
        return run_scale(torch.cat([y[8:], y[:8]]), factor).float().sum(0).half()

    def compute_pipeline(x):
        y = (x * 0.3).view(16, 16).T * 1.1
        y[:, ::2] += 1
        return y.sum(0) * 0.3

    x = make_input(256)
    lines = [each.line for each in assert_equivalent(run_pipeline, compute_pipeline, x).rank_roundings()]
    assert {find_line("host rounding"), find_line("scale store")} <= set(lines)
    assert check_equivalence(lambda x: run_pipeline(x, 0.3003), compute_pipeline, x).verdict == "mismatch"


def test_values_that_leave_pytorch_give_no_verdict():
    def run_through_list(x):
        return torch.tensor(run_scale(x).tolist())  # list conversion

    result = check_equivalence(run_through_list, compute_scale, make_input(256))
    assert result.verdict == "skipped" and f":{find_line('list conversion')} " in result.reason


def test_changed_arguments_are_compared_and_the_callers_are_kept():
    def run_in_place(x, count=256):
        run_scale(x, out=x, count=count)

    def compute_in_place(x):
        x[:200] *= 0.3

    x = make_input(256)
    original = x.clone()
    assert check_equivalence(lambda x: run_in_place(x, 200), compute_in_place, x)
    assert (
        get_cause(check_equivalence(lambda x: run_in_place(x, 201), compute_in_place, x))[0] == "stray-write"
    )
    assert (
        get_cause(check_equivalence(lambda x: run_in_place(x, 199), compute_in_place, x))[0] == "not-written"
    )
    assert check_equivalence(lambda x: run_scale(x, out=x), compute_scale, x)
    assert not check_equivalence(lambda x: run_scale(x, out=x).clone(), compute_scale, x)
    assert torch.equal(x, original)


def test_arguments_keep_their_strides_and_aliasing():
    def run_checked(views):
        assert views["odd"].stride() == (2,) and views["odd"].data_ptr() == views["all"].data_ptr() + 2
        return run_scale(views["all"])

    x = make_input(256)
    assert check_equivalence(run_checked, lambda views: views["all"] * 0.3, {"all": x, "odd": x[1::2]})


@pytest.mark.parametrize(
    ("kernel_fn", "reference_fn", "reason"),
    [
        (compute_scale, compute_scale, "launched no kernel"),
        (lambda x: run_scale(x, 0.0), lambda x: x * 0, "no finite value but zero"),
        (lambda x: run_scale(x, float("nan")), lambda x: x * float("nan"), "no finite value but zero"),
        (lambda x: run_scale(x, 0.0), lambda x: (x * 0.3 + 1e6) - 1e6, "admits zeros"),
    ],
)
def test_check_that_shows_nothing_gives_no_verdict(kernel_fn, reference_fn, reason):
    with pytest.raises(lanecheck.Mismatch, match=reason) as error_info:
        assert_equivalent(kernel_fn, reference_fn, make_input(256))
    assert error_info.value.result.verdict == "skipped"


def test_outputs_without_a_reference_are_listed():
    def run_twice(x):
        return run_scale(x), run_scale(x)

    x = make_input(256)
    assert assert_equivalent(run_twice, lambda x: (x * 0.3, None), x).unchecked == ("out1",)
    assert get_cause(check_equivalence(run_scale, lambda x: x[None] * 0.3, x))[0] == "wrong-shape"
    with pytest.raises(ValueError, match="returns 2 values, and reference_fn returns 1"):
        check_equivalence(run_twice, compute_scale, x)


def test_numpy_reference_is_widened():
    def compute_in_numpy(x):
        return np.concatenate([x.numpy() * 0.1]).astype(np.float16) * 3

    x = make_input(256, dtype=torch.float16)
    assert check_equivalence(run_scale, compute_in_numpy, x)
    assert not check_equivalence(lambda x: run_scale(x, 0.3003), compute_in_numpy, x)
    assert check_equivalence(lambda x: run_scale(torch.from_numpy(x)), lambda x: x * 0.3, x.numpy())


def test_invalid_calls_are_refused():
    buffer = make_input(256)

    def compute_in_global(x):
        return buffer.copy_(x * 0.3)  # global write

    x = make_input(256)
    with pytest.raises(ValueError, match=f"test_equivalence.py:{find_line('global write')}"):
        check_equivalence(run_scale, compute_in_global, x)
    with pytest.raises(ValueError, match="reference_fn launches the kernel scale_values"):
        check_equivalence(run_scale, run_scale, x)
    with pytest.raises(ValueError, match="allow contains 'scaled'"):
        check_equivalence(run_scale, compute_scale, x, allow=["scaled"])
    assert torch.get_default_dtype() == torch.float32


@triton.jit
def rotate_halves(x, angles, out, fault: tl.constexpr):
    column = tl.arange(0, 128)
    row = tl.program_id(0) * 128
    partner = column ^ (32 if fault else 64)  # partner index
    angle = tl.load(angles + tl.program_id(0) * 64 + column % 64)
    other = tl.load(x + row + partner)  # partner load
    sine = tl.where(column < 64, -1.0, 1.0) * tl.sin(angle)
    tl.store(out + row + column, tl.load(x + row + column) * tl.cos(angle) + other * sine)


@pytest.mark.parametrize("is_differentiable", [True, False])
def test_wrong_index_is_traced_through_a_copy_to_its_load(is_differentiable):
    def run_rope(x, angles, fault=False):
        out = torch.empty(x.shape, dtype=x.dtype)
        rotate_halves[(len(x),)](x.contiguous(), angles, out, fault)
        return out.clone()

    def compute_rope(x, angles):
        first, second = (x if is_differentiable else x.detach()).chunk(2, -1)
        angles = angles if is_differentiable else angles.detach()
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    x, angles = make_input(128, 3).T, torch.rand(3, 64) + 0.2
    x[0, 80], angles[0, 48] = 100, 1.57  # The element with the largest error is explained.
    assert check_equivalence(run_rope, compute_rope, x, angles)
    result = check_equivalence(lambda x, angles: run_rope(x, angles, True), compute_rope, x, angles)
    text = result.diagnosis.text
    if not is_differentiable:
        assert text.startswith("out[0,112] does not use x[0,48]")
    else:
        kind, lines = get_cause(result)
        assert (kind, lines[0]) == ("wrong-dependency", find_line("partner load"))
        assert find_line("partner index") in lines[:3]
        assert text.startswith("out[0,112] uses x[0,80], loaded by lane 16 at test_equivalence.py:")
        assert "the reference uses x[0,48]" in text


@triton.jit
def attend(q, k, v, out, key_count, fault: tl.constexpr):
    column = tl.arange(0, 32)
    tile = column[:, None] * 32 + column[None, :]
    queries = tl.load(q + tile)
    maximum, total = tl.full([32], -1e30, tl.float32), tl.zeros([32], tl.float32)
    sums = tl.zeros([32, 32], tl.float32)
    for start in range(0, key_count, 32):
        scores = tl.dot(queries, tl.trans(tl.load(k + start * 32 + tile)))
        if fault == "lost key":
            scores = tl.where(start + column[None, :] < key_count - 1, scores, -1e30)  # lost key
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        sums = sums * decay[:, None] + tl.dot(weights.to(tl.bfloat16), tl.load(v + start * 32 + tile))
        if fault == "accumulator":
            sums = sums.to(tl.bfloat16).to(tl.float32)  # accumulator
        maximum, total = new_maximum, total * decay + tl.sum(weights, 1)
    tl.store(out + tile, sums / total[:, None])


def check_attention(q, k, fault):
    def run_attention(q, k, v):
        out = torch.empty_like(q)
        attend[(1,)](q, k, v, out, len(k), fault, num_stages=1, num_warps=1)
        return out

    return check_equivalence(
        run_attention, lambda q, k, v: (q @ k.T).softmax(-1) @ v, q, k, make_input(*k.shape)
    )


def test_lost_key_of_negligible_weight_is_found():
    q, k = make_input(32, 32).abs(), make_input(64, 32)
    k[-1] = -1
    assert check_attention(q, k, "")
    result = check_attention(q, k, "lost key")
    kind, lines = get_cause(result)
    assert (kind, lines[0]) == ("missing-dependency", find_line("lost key"))
    assert result.details["scaled_argument"] == "k"


def test_narrow_accumulator_fails_with_its_line():
    q, k = make_input(32, 32) / 8, make_input(1024, 32)
    assert check_attention(q, k, "")
    assert get_cause(check_attention(q, k, "accumulator")) == (
        "narrow-accumulator",
        [find_line("accumulator")],
    )


@triton.jit
def select_top_two(x, values, indices, fault: tl.constexpr):
    column, row = tl.arange(0, 32), tl.program_id(0)
    scores = tl.load(x + row * 32 + column).to(tl.float32)
    first = tl.max(tl.where(scores == tl.max(scores), column, 0))
    rest = tl.where(column == first, -1e30, scores)
    second = tl.max(tl.where((scores if fault else rest) == tl.max(rest), column, 0))
    tl.store(indices + row * 2, first)
    tl.store(indices + row * 2 + 1, second)
    tl.store(values + row, first + 0.5 * tl.max(rest))


def test_ties_may_be_broken_in_any_order_but_not_by_repeating_an_index():
    def run_top_two(x, fault=False):
        values, indices = torch.empty(len(x)), torch.empty(len(x), 2, dtype=torch.int32)
        select_top_two[(len(x),)](x, values, indices, fault, num_warps=1)
        return values, indices

    def compute_top_two(x):
        scores, indices = x.sort(descending=True, stable=True)
        return indices[:, 0] + 0.5 * scores[:, 1], indices[:, :2]

    x = make_input(4, 32)
    x[1, [3, 9]], x[2, 5:] = 4.5, 5.5
    assert check_equivalence(run_top_two, compute_top_two, x)
    assert not check_equivalence(lambda x: run_top_two(x, True), compute_top_two, x[:2])
    almost_tied = torch.ones(32).index_fill(0, torch.tensor(3), 1.001)
    assert not check_equivalence(run_top_two, lambda x: compute_top_two(x * almost_tied), x)


@triton.jit
def quantize_values(x, codes, scale, offset):
    index = tl.arange(0, 256)
    tl.store(codes + index, tl.floor(tl.load(x + index).to(tl.float32) / scale + offset).to(tl.int8))


def test_quantised_codes_may_flip_only_at_ties():
    def check_codes(x, offset):
        def run_quantize(x):
            codes = torch.empty(256, dtype=torch.int8)
            quantize_values[(1,)](x, codes, 0.25, offset)
            return codes

        return check_equivalence(run_quantize, lambda x: (x / 0.25).round().to(torch.int8), x)

    x = make_input(256, dtype=torch.float32)
    x[:3] = torch.tensor([0.5, 2.5, 6.499]) / 4
    assert "2 at ties" in repr(check_codes(x, 0.5)) and check_codes(x, 0.5)
    assert check_codes(x, 0.502).verdict == "mismatch"


def test_equal_inputs_are_no_tie():
    def run_sign(x, y):
        return run_scale(torch.where(x > y, 1, -1).to(x.dtype))

    def compute_sign(x, y):
        return (x / 3 - y / 3).sign() * 0.3

    x = make_input(256)
    y = -x
    assert check_equivalence(run_sign, compute_sign, x, y)
    y[7] = x[7]
    assert check_equivalence(run_sign, compute_sign, x, y).verdict == "mismatch"


def test_example(monkeypatch):
    directory = ROOT / "examples" / "equivalence"
    monkeypatch.syspath_prepend(directory)
    source = (directory / "test_rms_norm.py").read_text()
    assert source.split('"""\n\n')[1] in (ROOT / "docs" / "equivalence.md").read_text()
    runpy.run_path(str(directory / "test_rms_norm.py"))["test_rms_norm"](1000)
