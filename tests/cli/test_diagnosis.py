"""`check` identifies the faults of kernels that share no arithmetic with ours."""

from functools import partial

import numpy as np
import pytest
from conftest import DUMPS
from numpy_kernels import encode_fp8, round_to_bf16, run_attention, run_norm, run_rope

SCALES = (0.3, 1.7)


@pytest.fixture
def check_call(lanecheck, tmp_path):
    return lambda recorded_call: lanecheck("check", recorded_call.write_file(tmp_path / "case.h5"))


def make_edited_runner(run_kernel, name, edit_tensor):
    def run_and_edit():
        recorded_call = run_kernel()
        recorded_call.outputs[name] = edit_tensor(recorded_call.outputs[name].copy())
        return recorded_call

    return run_and_edit


def make_assignment(indices, value):
    def edit_tensor(tensor):
        tensor[indices] = value
        return tensor

    return edit_tensor


def view_head_major(pool):
    blocks, size, heads, channels = pool.shape
    return pool.reshape(blocks, heads, size, channels).transpose(0, 2, 1, 3)


def sum_squares_by_half(x):
    return np.repeat((x * x).reshape(*x.shape[:-1], 2, 64).sum(-1), 64, -1)


run_fp8_rope = partial(run_rope, scales=SCALES)
run_wide_rope = partial(run_rope, scales=(1, 1), spread=300)
run_fp8_attention = partial(run_attention, scales=(0.03, 0.047))

FAULTS = [
    ("xor-partner-non-pow2", "XOR with 12", partial(run_rope, partner=lambda c, _: c ^ 48)),
    ("xor-partner-non-pow2", "XOR with 24", partial(run_rope, target="gfx942", partner=lambda c, _: c ^ 48)),
    (
        "wave-size-mismatch",
        "modulo 32",
        partial(run_rope, 128, 64, "gfx942", partner=lambda _, correct_partner: correct_partner % 64),
    ),
    ("wave-size-mismatch", "each half", partial(run_norm, squares=sum_squares_by_half)),
    ("rope-pairing-swapped", "as interleaved", partial(run_rope, interleaved=True)),
    ("rope-pairing-swapped", "as interleaved", partial(run_norm, interleaved=True)),
    (
        "partial-rotary-ignored",
        "all 128",
        partial(run_rope, 128, 32, table=lambda t: np.hstack([t, np.roll(t, -1, 0)])),
    ),
    (
        "fp8-dialect-misread",
        "as e4m3fnuz",
        partial(run_fp8_rope, encode=lambda y: encode_fp8(y, fnuz=True)[0]),
    ),
    (
        "fp8-dialect-misread",
        "as e4m3fnuz",
        partial(run_fp8_attention, k_scale=lambda s: s / 2, v_scale=lambda s: s / 2),
    ),
    (
        "fp8-max-wrong",
        "clamped to 240",
        partial(run_wide_rope, encode=lambda y: encode_fp8(y.clip(-240, 240))[0]),
    ),
    ("fp8-max-wrong", "over 240", partial(run_norm, fp8_max=240)),
    (
        "fp8-not-saturated",
        "448",
        partial(run_wide_rope, encode=lambda y: encode_fp8(y)[0] | np.uint8(abs(y) > 464)),
    ),
    (
        "fnuz-negative-zero",
        "0x80",
        partial(
            run_fp8_rope,
            target="gfx942",
            spread=0.01,
            encode=lambda y: encode_fp8(y, True)[0] | np.uint8(y < 0) << 7,
        ),
    ),
    ("kv-scale-miscounted", "twice", partial(run_fp8_rope, scale=lambda s: s * s)),
    ("kv-scale-miscounted", "v_scale is not applied", partial(run_fp8_attention, v_scale=lambda s: 1)),
    ("kv-scale-miscounted", "k_scale is applied twice", partial(run_fp8_attention, k_scale=lambda s: s * s)),
    (
        "rounding-point-moved",
        "declare p_dtype=e4m3fn",
        partial(run_attention, round_weights=lambda p: encode_fp8(p)[1]),
    ),
    ("bf16-truncation", "declare bf16_rounding=truncate", partial(run_rope, truncate=True)),
    (
        "bf16-truncation",
        "declare bf16_rounding=truncate",
        partial(run_attention, (40,) * 16, shape=(32, 8, 128), truncate=True),
    ),
    ("padding-slot-written", "in slot 47", partial(run_rope, slots=lambda slots: slots % 48)),
    ("cache-layout-mismatch", "written in layout hnd", partial(run_rope, pages=view_head_major)),
    ("cache-layout-mismatch", "read in layout hnd", partial(run_attention, pages=view_head_major)),
    (
        "masked-value-leak",
        "unseen",
        make_edited_runner(
            partial(run_attention, poison=True), "output", make_assignment(np.s_[1, :, ::3], np.nan)
        ),
    ),
    (
        "empty-sequence-output",
        "0 / 0",
        make_edited_runner(partial(run_attention, (9, 0)), "output", make_assignment(1, np.nan)),
    ),
    (
        "empty-sequence-output",
        "never written",
        make_edited_runner(partial(run_attention, (9, 0)), "output", make_assignment(1, 123)),
    ),
    ("window-off-by-one", "acts as 21", partial(run_attention, window=20, acting_window=21)),
    ("gqa-head-map", "head 1 reads 1 for 0", partial(run_attention, kv_head=lambda head: head % 2)),
    ("permuted", "head 0 holds head 3", make_edited_runner(run_rope, "q_out", lambda q: q[:, ::-1])),
    (
        "permuted",
        "channel 0 holds channel 88",
        make_edited_runner(run_rope, "q_out", lambda q: np.roll(q, 8, -1)),
    ),
    ("permuted", "token 0 holds token 1", make_edited_runner(run_attention, "output", lambda out: out[::-1])),
    (
        "permuted",
        "slot 3 acts as 19",
        partial(run_rope, slots=lambda slots: np.where(slots < 0, -1, (slots + 16) % 48)),
    ),
    ("permuted", "wrong partners", partial(run_rope, partner=lambda c, _: 95 - c)),
    (
        "scaled",
        "head 2 times 0.5",
        make_edited_runner(run_rope, "q_out", lambda q: q * np.array([1, 1, 0.5, 1])[:, None]),
    ),
    ("scaled", "each tensor", make_edited_runner(run_attention, "output", lambda out: out * 1.1)),
    ("scaled", "each channel", make_edited_runner(run_rope, "k_out", lambda k: k * np.linspace(0.5, 2, 96))),
    ("wrong-parameter", "off by +1", partial(run_rope, positions=lambda positions: positions + 1)),
    ("wrong-parameter", "eps acts as 1e-05", partial(run_norm, spread=0.01, eps=1e-5)),
    ("wrong-parameter", "weight_offset acts as 0", partial(run_norm, offset=0)),
    ("wrong-parameter", "scale acts as 0.1,", partial(run_attention, scale=0.1)),
    ("not-written", "all hold 7", make_edited_runner(run_rope, "q_out", make_assignment(np.s_[:, 3], 7))),
    (
        "not-written",
        "before the call",
        partial(run_rope, slots=lambda slots: np.where(slots == 9, -1, slots)),
    ),
    (
        "not-written",
        "equal their input",
        make_edited_runner(run_rope, "q_out", lambda _: run_rope().inputs["q"]),
    ),
    (
        "wrong-keys",
        "keys 32-47 (page 2) missing",
        partial(run_attention, (300,), keys=lambda j: j[j // 16 != 2]),
    ),
    ("wrong-keys", "1 less", partial(run_attention, keys=lambda j: j[:-1])),
    (
        "wrong-keys",
        "keys 0-31 (pages 0-1) counted twice",
        partial(run_attention, (300,), keys=lambda j: np.r_[j, j[:32]]),
    ),
]


@pytest.mark.parametrize(
    "kind, expected_text, run_kernel",
    FAULTS,
    ids=[f"{kind}: {expected_text}" for kind, expected_text, _ in FAULTS],
)
def test_a_fault_is_diagnosed_with_its_inferred_parameters(check_call, kind, expected_text, run_kernel):
    run = check_call(run_kernel())
    assert run.status == 1, run.out + run.err
    diagnosis = run.case["diagnosis"]
    assert (diagnosis["kind"], diagnosis["confidence"]) == (kind, "confirmed"), run.out
    assert expected_text in diagnosis["text"]


@pytest.mark.parametrize(
    "kind, run_kernel",
    [
        ("empty-split-merged", make_edited_runner(run_attention, "output", make_assignment(1, np.nan))),
        ("not-written", make_edited_runner(run_rope, "q_out", make_assignment(np.s_[:, 3], 0))),
    ],
)
def test_nan_or_zero_that_other_faults_also_give_is_only_likely(check_call, kind, run_kernel):
    diagnosis = check_call(run_kernel()).case["diagnosis"]
    assert (diagnosis["kind"], diagnosis["confidence"]) == (kind, "likely")


def test_wrong_partner_diagnosis_lists_lanes_and_channels(check_call):
    run = check_call(run_rope(partner=lambda c, _: c ^ 48))
    assert "in channels 16-47 and 64-95 of every head" in run.out
    exchanges = run.case["diagnosis"]["exchanges"]
    assert len(exchanges) == 16
    assert exchanges[0] == {"lane": 4, "read": 8, "should_read": 16}


def test_two_faults_with_equal_outputs_are_tied(check_call):
    run = check_call(run_attention(scales=(0.03, 0.5), lengths=(1,), v_scale=lambda s: s * s))
    diagnosis = run.case["diagnosis"]
    assert diagnosis["confidence"] == "tied"
    kinds = {diagnosis["kind"], *(tie["kind"] for tie in diagnosis["ties"])}
    assert kinds == {"kv-scale-miscounted", "fp8-dialect-misread"}


@pytest.mark.parametrize("run_kernel", [run_rope, run_fp8_rope, run_norm, run_attention, run_fp8_attention])
def test_a_correct_result_has_no_diagnosis(check_call, run_kernel):
    run = check_call(run_kernel())
    assert run.case["verdict"] == "bounded", run.out
    assert "diagnosis" not in run.case


@pytest.mark.parametrize("dump", sorted(DUMPS.glob("*.h5")), ids=lambda path: path.stem)
def test_recorded_kernels_have_no_diagnosis(lanecheck, dump):
    run = lanecheck("check", dump)
    assert run.status == 0
    assert "diagnosis" not in run.case


@pytest.mark.parametrize("noise", [0.1, 2])
@pytest.mark.parametrize("corrupt_fraction", [0.002, 0.05, 1])
@pytest.mark.parametrize(
    "run_kernel, name", [(run_rope, "q_out"), (run_norm, "q_out"), (run_attention, "output")]
)
def test_random_corruption_is_unknown(check_call, run_kernel, name, corrupt_fraction, noise):
    random = np.random.default_rng(4)

    def add_noise(x):
        return round_to_bf16(
            x
            + (random.random(x.shape) < corrupt_fraction) * random.normal(size=x.shape) * noise * 4 * x.std()
        )

    run = check_call(make_edited_runner(run_kernel, name, add_noise)())
    assert run.case["diagnosis"]["kind"] == "unknown", run.out
    assert "of the elements there are wrong" in run.case["diagnosis"]["text"]


def test_a_known_fault_with_additional_corruption_is_not_confirmed(check_call):
    run = check_call(
        make_edited_runner(partial(run_rope, interleaved=True), "q_out", make_assignment((2, 1, 5), 9))()
    )
    assert run.case["diagnosis"]["kind"] == "unknown", run.out
