"""`lanecheck bench --against`, on the backend of fake_timer.cpp."""

import shutil

import pytest
from conftest import BUILD

CASE = "rope_cache", "tokens=1", "q_heads=1", "kv_heads=1", "head_dim=16"
EMULATOR = BUILD / "lib/liblanecheck_emu.so"


@pytest.fixture
def run_bench(lanecheck, tmp_path):
    for behaviour in "fast", "slow", "idle":
        shutil.copy(BUILD / "lib/liblanecheck_fake_timer.so", tmp_path / f"{behaviour}.so")
    return lambda plugin, against: lanecheck(
        "bench", *CASE, "--plugin", plugin, "--against", against, WRAPPED_EMULATOR=str(EMULATOR)
    )


@pytest.mark.parametrize(
    ("plugin", "against", "ratio"),
    [("fast.so", "slow.so", 0.5), ("slow.so", "fast.so", 2), ("fast.so", "fast.so", 1)],
)
def test_alternating_rounds_cancel_clock_drift(run_bench, plugin, against, ratio):
    # The clock halves its speed during the run, and loses 3% within a turn.
    run = run_bench(plugin, against)
    assert run.status == 0, run.out + run.err
    baseline = run.case["against"]
    assert baseline["ratio"] == pytest.approx(ratio, rel=0.035)
    assert run.case["seconds"] / baseline["seconds"] == pytest.approx(ratio, rel=0.035)
    assert baseline["least_ratio"] < ratio < baseline["greatest_ratio"]
    assert f"{baseline['ratio']:.3f}" in run.out


@pytest.mark.parametrize(("plugin", "against"), [("idle.so", "fast.so"), ("fast.so", "idle.so")])
def test_nothing_is_timed_if_either_build_is_wrong(run_bench, plugin, against):
    run = run_bench(plugin, against)
    assert run.status == 1
    assert run.case["verdict"] == "mismatch"
    assert "seconds" not in run.case
    assert ("in idle.so" in run.out) == (against == "idle.so")


def test_rejects_what_cannot_be_compared(run_bench, lanecheck):
    run_bench("fast.so", "absent.so").assert_rejected("absent.so")
    run_bench("fast.so", EMULATOR).assert_rejected("built for backend emu")
    lanecheck("bench", *CASE, "--backend", "cpu", "--against", "fast.so").assert_rejected("--backend cpu")
