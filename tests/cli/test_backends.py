"""Which backend runs, and what is expected of our own kernels on it."""

import shutil

import pytest
from conftest import BUILD, configure_faulty_plugin, write_text_file

SMALL_ATTENTION = ["paged_attention", "context=2", "q_heads=4"]


@pytest.fixture
def run_on_mock_gpu(lanecheck, writable_installation, tmp_path):
    """Runs an installation whose only GPU backend is tests/plugins/four_gpus.cpp."""

    def run(*arguments, backend="cuda", **extra):
        for name in ("cuda", "hip"):
            (writable_installation / f"lib/liblanecheck_{name}.so").unlink(missing_ok=True)
        (writable_installation / f"lib/liblanecheck_{backend}.so").symlink_to(BUILD / "lib/libfour_gpus.so")
        _, environment = configure_faulty_plugin("", LAUNCH_LOG=str(tmp_path / "log"), **extra)
        return lanecheck(*arguments, "--threads", 1, root=writable_installation, **environment)

    return run


@pytest.mark.parametrize("command", ["verify", "bench"])
def test_a_broken_gpu_is_not_replaced_by_the_cpu(run_on_mock_gpu, command):
    run = run_on_mock_gpu(command, "rope_cache", OPEN_FAILURE="cannot start the GPU: uncorrectable ECC error")
    run.assert_rejected("cuda", "ECC", status=3)


def test_an_absent_gpu_falls_back_to_the_emulator_with_a_reason(run_on_mock_gpu):
    absent = run_on_mock_gpu("verify", "rope_cache", OPEN_FAILURE="no usable NVIDIA GPU or driver")
    assert (absent.status, absent.report["backend"]) == (0, "emu")
    assert "no usable NVIDIA GPU or driver; this lanecheck was built without the hip backend" in absent.out
    other_target = run_on_mock_gpu("verify", "rope_cache", "--target", "sm80")
    assert (other_target.status, other_target.report["backend"]) == (0, "emu")
    assert "the GPU is sm90, not sm80" in other_target.out
    assert run_on_mock_gpu("verify", "rope_cache", "--target", "gfx942", OPEN_FAILURE="broken").status == 0


def test_builtin_kernels_must_declare_the_case_recipe(run_on_mock_gpu):
    case = run_on_mock_gpu("verify", "rope_cache", "tokens=1", "head_dim=2", "--shrink", 0, DECLARE="").case
    assert (case["verdict"], case["diagnosis"]["kind"]) == ("mismatch", "wrong-kernel")


@pytest.mark.parametrize("recipe", ["xqa", "portable"])
def test_a_recipe_that_the_builtin_kernel_lacks_does_not_pass(lanecheck, recipe):
    run = lanecheck("verify", *SMALL_ATTENTION, f"recipe={recipe}", "--backend", "emu")
    run.assert_rejected("nothing ran", f"recipe={recipe}", "mma_tree")


def test_builtin_kernels_may_not_reject_a_case(lanecheck):
    case = [*SMALL_ATTENTION, "kernel=xqa", "expect=xqa", "block_size=1"]
    run = lanecheck("verify", *case, "--backend", "emu", "--shrink", 0)
    assert (run.status, run.case["verdict"]) == (1, "error")
    assert "multiple of 16" in run.case["reason"]


def test_hip_skips_the_recipe_aiter(run_on_mock_gpu, tmp_path):
    matrix = write_text_file(tmp_path, '[[cases]]\nop = "qk_norm_cache"\nrecipe = ["portable", "aiter"]')
    for backend, verdicts in {"hip": ["exact", "skipped"], "cuda": ["exact", "exact"]}.items():
        run = run_on_mock_gpu("verify", "--matrix", matrix, backend=backend)
        assert [case["verdict"] for case in run.report["cases"]] == verdicts


def test_repeats_vary_the_schedule_and_appear_in_the_replay_command(run_on_mock_gpu):
    case = ["rope_cache", "tokens=1", "head_dim=2"]
    assert run_on_mock_gpu("verify", *case, RACE_PERIOD="11").status == 0
    result = run_on_mock_gpu("verify", *case, "--repeat", 11, "--diagnosis-time", 0, RACE_PERIOD="11").case
    assert (result["verdict"], result["repeatable"]) == ("mismatch", False)
    assert result["first_failed_run"] > 1
    assert (
        run_on_mock_gpu(*result["reproducer"]["replay"].split()[1:], "--shrink", 0, RACE_PERIOD="11").status
        == 1
    )


def test_a_case_of_smoke_must_have_a_digest(lanecheck, writable_installation):
    (writable_installation / "share/lanecheck/digests/rope_cache.txt").write_text("")
    verify = ["verify", "--backend", "emu"]
    run = lanecheck(*verify, "--case", "rope_cache", root=writable_installation)
    assert (run.status, run.case["verdict"]) == (1, "error")
    assert "none is committed" in run.case["reason"]
    assert lanecheck(*verify, "rope_cache", root=writable_installation).status == 0
    assert (
        lanecheck(*verify, "--case", "rope_cache", "--target", "sm88", root=writable_installation).status == 0
    )


@pytest.mark.parametrize(
    "component",
    ["bin/lanecheck", "bin/lanecheck-worker", "lib/liblanecheck_lanes.so", "lib/liblanecheck_emu_traced.so"],
)
def test_the_build_digest_covers_each_component(lanecheck, writable_installation, component):
    def get_build_digest():
        return lanecheck("verify", "rope_cache", "--backend", "emu", root=writable_installation).report[
            "build"
        ]

    before = get_build_digest()
    (writable_installation / component).unlink()
    with open(shutil.copy(BUILD / component, writable_installation / component), "ab") as file:
        file.write(b"another build")
    assert get_build_digest() != before


def test_cpu_bench_rejects_plugin(lanecheck):
    lanecheck("bench", "rope_cache", "--backend", "cpu", "--plugin", "absent.so").assert_rejected("--plugin")
