"""`lanecheck inspect` on sample_kernels.cu."""

from fnmatch import fnmatch

import pytest
from conftest import BUILD

TARGETS = {"amd": ["gfx1151", "gfx942"], "nvidia": ["sm80", "sm90"]}
for_each_vendor = pytest.mark.parametrize("vendor", TARGETS)


def get_library_path(name):
    return BUILD / f"lib/lib{name}.so"


def find_kernels(run, name):
    kernels = [kernel for kernel in run.report["kernels"] if kernel["name"] == name]
    assert len(kernels) == 2, run.out + run.err
    return kernels


@for_each_vendor
def test_reports_each_kernel_for_each_target(lanecheck, vendor):
    run = lanecheck("inspect", get_library_path(f"sample_{vendor}"))
    assert run.status == 0
    assert [kernel["target"] for kernel in find_kernels(run, "scale_elements")] == TARGETS[vendor]
    for kernel in find_kernels(run, "scale_elements"):
        assert 2 <= kernel["registers"] <= 8
        assert 5 <= kernel["instructions"] <= 32
        assert kernel["shared_bytes"] == kernel["scratch_bytes"] == kernel["spills"] == 0
    for kernel in find_kernels(run, "swap_through_shared"):
        reserved = 1024 if kernel["target"] == "sm90" else 0
        assert kernel["shared_bytes"] == 2048 + reserved
    for kernel in find_kernels(run, "index_local_array"):
        assert 400 <= kernel["scratch_bytes"] <= 416
        assert kernel["spills"] == 0
    for kernel in find_kernels(run, "spill_registers"):
        assert kernel["spills"] >= 8


@pytest.mark.parametrize(
    ("vendor", "name", "fault"),
    [
        *((vendor, "spill_registers", "spills") for vendor in TARGETS),
        *((vendor, "index_local_array", "scratch") for vendor in TARGETS),
        ("amd", "narrow_product", "v_fma_mixlo_f16"),
        ("amd", "compute_dot", "dot2"),
        ("amd", "truncate_pair", "rtz"),
    ],
)
def test_strict_rejects(lanecheck, vendor, name, fault):
    run = lanecheck("inspect", get_library_path(f"sample_{vendor}"), "--strict", "--kernel", name)
    assert run.status == 1
    assert fault in run.out
    for kernel in find_kernels(run, name):
        assert fault in kernel["faults"][0]


def test_strict_rejects_flushed_subnormals(lanecheck):
    run = lanecheck("inspect", get_library_path("flushing_amd"), "--strict", "--kernel", "scale_elements")
    assert run.status == 1
    assert [kernel["faults"] for kernel in find_kernels(run, "scale_elements")] == [
        ["flushed subnormals"]
    ] * 2


def test_builtin_flags_and_device_layer_avoid_the_hazards(lanecheck):
    run = lanecheck("inspect", get_library_path("sample_amd"), "--strict", "--kernel", "*_safely")
    assert run.status == 0, run.out
    assert len(run.report["kernels"]) == 4


@for_each_vendor
def test_comparison_classifies_each_kernel(lanecheck, vendor):
    builds = get_library_path(f"altered_{vendor}"), "--against", get_library_path(f"sample_{vendor}")
    run = lanecheck("inspect", *builds)
    assert run.status == 1
    expected = {
        "scale_elements": "changed",
        "call_function": "changed",
        "store_in_altered": "added",
        "store_in_original": "removed",
    }
    assert expected.keys() < {kernel["name"] for kernel in run.report["kernels"]}
    for kernel in run.report["kernels"]:
        assert kernel["comparison"] == expected.get(kernel["name"], "identical"), kernel
    assert (
        lanecheck(
            "inspect", *builds, "--kernel", "swap_through_shared", "--target", TARGETS[vendor][0]
        ).status
        == 0
    )


def test_a_change_of_mode_alone_is_a_change(lanecheck):
    run = lanecheck("inspect", get_library_path("flushing_amd"), "--against", get_library_path("sample_amd"))
    assert [kernel["comparison"] for kernel in find_kernels(run, "swap_through_shared")] == ["changed"] * 2


@for_each_vendor
def test_a_missing_tool_is_named(lanecheck, vendor):
    run = lanecheck("inspect", get_library_path(f"sample_{vendor}"), PATH="/nowhere")
    run.assert_rejected({"amd": "llvm-objdump", "nvidia": "cuobjdump"}[vendor], status=3)


def test_rejects_bad_input(lanecheck):
    lanecheck("inspect", "absent.so").assert_rejected("cannot read", "absent.so")
    lanecheck("inspect", __file__).assert_rejected("not an ELF file")
    lanecheck("inspect", get_library_path("lanecheck_fake_timer")).assert_rejected("no machine code")
    lanecheck("inspect", get_library_path("sample_amd"), "--strict", "--kernel", "typo").assert_rejected(
        "no kernel"
    )


def test_of_builtin_nvidia_kernels_only_two_use_local_memory(lanecheck):
    for kernel in lanecheck("inspect", get_library_path("lanecheck_cuda")).report["kernels"]:
        expected = []
        if fnmatch(kernel["name"], "attention::flash<*, 1, 256> >"):
            expected = ["spills", "scratch"]  # Widening 8-bit tiles needs over 255 registers.
        if kernel["target"] == "sm80" and fnmatch(kernel["name"], "attention::flash<*, 1, 64> >"):
            expected = ["spills", "scratch"]  # sm80 widens FP8 in software, and ptxas allots 128 registers.
        if fnmatch(kernel["name"], "attention::xqa<*"):
            expected = ["scratch"]  # The levels of its tree that do not fit in shared memory.
        if fnmatch(kernel["name"], "attention::xqa<*, 1, 256>, 1>") or (
            kernel["target"] == "sm80" and fnmatch(kernel["name"], "attention::xqa<*, 2, 64>, 2>")
        ):
            expected = ["spills", "scratch"]  # Ten warps and the merge kernel leave 128 registers.
        assert kernel["faults"] == expected, kernel["name"]
