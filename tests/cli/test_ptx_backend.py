"""`--backend ptx` runs the CUDA backend's compiled kernels on the emulator."""

import pytest
from conftest import BUILD

pytestmark = pytest.mark.skipif(not (BUILD / "lib/liblanecheck_cuda.so").exists(), reason="no CUDA backend")

ROPE_CASE = ["rope_cache", "head_dim=96", "kernel=wave_per_head"]


@pytest.mark.parametrize(
    ("case", "target"),
    [
        (ROPE_CASE, "sm90"),
        (["rope_cache", "launch=graph"], "sm80"),
        (["qk_norm_cache"], "sm89"),
        (["paged_attention", "kernel=xqa", "context=300"], "sm90"),
        (["paged_attention", "kernel=flash", "context=300"], "sm80"),
    ],
)
def test_the_compiled_kernels_are_exact(lanecheck, case, target):
    run = lanecheck("verify", *case, "--backend", "ptx", "--target", target)
    assert (run.status, run.report["backend"], run.case["verdict"]) == (0, "ptx", "exact"), run.out + run.err


@pytest.mark.parametrize(
    ("settings", "is_hopper_variant"),
    [
        # Two tiles, an unmapped page, and more leaves than the pipeline has stages.
        ("q_heads=6 head_dim=96 context=330 tokens=25 block_size=16 unmapped=some dtype=bf16", True),
        # The two warpgroups start and end at different leaves.
        ("q_heads=1 head_dim=256 context=200 tokens=128 window=40 sinks=1 layout=hnd", True),
        # NaN repeats the tile one token at a time.
        ("q_heads=2 head_dim=64 context=70 tokens=9 data=specials softcap=5", True),
        # Three warpgroups.
        ("q_heads=130 head_dim=128 context=70 tokens=1 block_size=32", True),
        # More tiles than blocks, in a graph that must reset their counter.
        ("q_heads=1 head_dim=64 batch=70 context=3 lengths=ragged launch=graph", True),
        ("q_heads=6 head_dim=64 context=70 tokens=9 cache_dtype=fp8", False),
        ("q_heads=6 head_dim=64 context=70 tokens=9 shared_memory_limit=101376", False),
    ],
)
def test_flash_selects_an_exact_variant_on_sm90(lanecheck, settings, is_hopper_variant):
    case = ["paged_attention", "kernel=flash", "kv_heads=1", *settings.split()]
    run = lanecheck("verify", *case, "--backend", "ptx", "--target", "sm90")
    assert (run.status, run.case["verdict"]) == (0, "exact"), run.out + run.err
    assert ("Hopper variant" in run.case["reason"]) == is_hopper_variant


def test_a_trace_names_tensors_and_source_lines(lanecheck):
    run = lanecheck("explain", *ROPE_CASE, "--backend", "ptx", "--at", "q_out[0,0,16]")
    assert run.status == 0, run.out + run.err
    assert {"q[0,0,16]", "q[0,0,64]"} <= set(run.case["explanation"]["inputs"])
    assert any(".cu:" in step["source"] for step in run.case["explanation"]["steps"])


def test_lanes_hold_the_channels_that_they_hold_from_source(lanecheck):
    def list_channels(backend):
        (launch,) = lanecheck("lanes", *ROPE_CASE, "--backend", backend).case["launches"]
        return [lane["holds"] for lane in launch["lanes"][:32]]

    assert list_channels("ptx") == list_channels("emu")


def test_other_plugins_and_targets_are_rejected(lanecheck):
    plugin = BUILD / "lib/liblanecheck_emu_traced.so"
    lanecheck("verify", "--backend", "ptx", "--plugin", plugin).assert_rejected("backend emu, not cuda")
    lanecheck("verify", "--backend", "ptx", "--target", "gfx942").assert_rejected("NVIDIA")
