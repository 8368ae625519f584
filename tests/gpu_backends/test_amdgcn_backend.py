"""`--backend amdgcn` and `lanecheck run` execute HIP's machine code on the emulator."""

import os
import re
import subprocess

import pytest
from conftest import BUILD, ROOT

from tests.cli.conftest import Run

CACHE = (BUILD / "CMakeCache.txt").read_text()
ROCM = re.findall(r"^LANECHECK_ROCM:\w+=(.*)", CACHE, re.MULTILINE)[0]
BUILT_TARGETS = re.findall(r"gfx\w+", re.findall(r"^CMAKE_HIP_ARCHITECTURES:.*", CACHE, re.MULTILINE)[0])
# One for each wave size, of those that are built.
TARGETS = [
    [target for target in choices if target in BUILT_TARGETS][:1]
    for choices in (("gfx942", "gfx950"), ("gfx1151", "gfx1201"))
]
SCENARIOS = BUILD / "tests/interpose/hip/hip_scenarios"
COPY_PLUGIN = ["--backend", "amdgcn", "--plugin", BUILD / "lib/libhip_copy_plugin.so"]
ROPE_CASE = ["rope_cache", "head_dim=96", "kernel=wave_per_head", "--backend", "amdgcn"]
ROW_SUMS = f"{sum(range(32))} {sum(range(32, 64))}\n"

each_wave_size = pytest.mark.parametrize("target", sum(TARGETS, []))


@each_wave_size
def test_the_smoke_matrix_is_exact(lanecheck, target):
    run = lanecheck("verify", "--matrix", "smoke", "--backend", "amdgcn", "--target", target)
    assert run.status == 0, run.out + run.err
    executed = [case for case in run.report["cases"] if case["verdict"] != "skipped"]
    assert {case["verdict"] for case in executed} == {"exact"}
    assert {case["op"] for case in executed} == {"rope_cache", "qk_norm_cache", "paged_attention"}
    assert all(re.search("instructions (published|assumed)", case["evidence"]) for case in executed)


@each_wave_size
def test_a_trace_names_tensors_and_source_lines(lanecheck, target):
    run = lanecheck("explain", *ROPE_CASE, "--target", target, "--at", "q_out[0,0,16]")
    assert run.status == 0, run.out + run.err
    assert {"q[0,0,16]", "q[0,0,64]"} <= set(run.case["explanation"]["inputs"])
    assert any(".cu:" in step["source"] for step in run.case["explanation"]["steps"])


@each_wave_size
def test_lanes_hold_the_channels_that_they_hold_from_source(lanecheck, target):
    def list_channels(backend):
        (launch,) = lanecheck("lanes", *ROPE_CASE[:-1], backend, "--target", target).case["launches"]
        return [lane["holds"] for lane in launch["lanes"][: launch["wave_size"]]]

    assert list_channels("amdgcn") == list_channels("emu")


def test_other_plugins_and_targets_are_rejected(lanecheck):
    plugin = BUILD / "lib/liblanecheck_emu_traced.so"
    lanecheck("verify", "--backend", "amdgcn", "--plugin", plugin).assert_rejected("backend emu, not hip")
    lanecheck("verify", "--backend", "amdgcn", "--target", "sm90").assert_rejected("AMD targets")
    lanecheck("verify", *COPY_PLUGIN, "--target", "gfx950").assert_rejected("--offload-arch=gfx950")


def test_copies_and_fills_of_a_plugin_are_executed_and_checked(lanecheck):
    def explain_element(element):
        return lanecheck("explain", "rope_cache", *COPY_PLUGIN, "--at", element).case["explanation"]

    assert explain_element("q_out[1,2,67]")["inputs"] == ["q[1,2,67]"]
    assert explain_element("k_out[1,0,5]")["value"] == "0"
    assert lanecheck("lanes", "rope_cache", *COPY_PLUGIN).case["findings"] == []
    (finding,) = lanecheck("lanes", "rope_cache", *COPY_PLUGIN, EXTRA_BYTE="1").case["findings"]
    assert finding["kind"] == "out-of-bounds" and "hipMemset" in finding["text"]


@pytest.fixture
def run(cache, tmp_path):
    def run_scenario(*arguments, target="gfx1151", **environment):
        process = subprocess.run(
            [BUILD / "bin/lanecheck", "run", "--target", target, "--", SCENARIOS, *arguments],
            env={**os.environ, "XDG_CACHE_HOME": str(cache), **environment},
            capture_output=True,
            text=True,
            timeout=300,
        )
        return Run(process, tmp_path / "no report")

    return run_scenario


def test_a_kernel_that_is_right_at_one_wave_size_is_wrong_at_the_other(run):
    narrow, wide = run("properties"), run("properties", target="gfx942")
    assert narrow.out == "gfx1151 11.5, waves of 32, 65536 bytes\n" + ROW_SUMS
    assert wide.out == f"gfx942 9.4, waves of 64, 65536 bytes\n{sum(range(64))} {sum(range(64))}\n"
    assert (narrow.status, wide.status) == (0, 0)
    assert re.search("sum_rows.* (published|assumed), not measured", wide.err)


def test_a_finding_names_the_lane_and_the_source_line(run):
    lines = (ROOT / "tests/interpose/hip/scenarios.cu").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith("// row load")]
    result = run("overrun", target="gfx942")
    assert result.status == 1
    assert re.search(rf"out-of-bounds in sum_rows.*scenarios.cu:{number}: thread 63 \(lane 63 ", result.err)


def test_a_graph_reads_a_variable_when_it_is_launched(run):
    assert run("graph").out == f"{1000 + sum(range(32))} {1000 + sum(range(32, 64))}\n"


def test_a_module_is_loaded_from_a_file(run, tmp_path):
    bundle = tmp_path / "bundle"
    command = [f"{ROCM}/llvm/bin/llvm-objcopy", "-O", "binary", "-j", ".hip_fatbin", SCENARIOS, bundle]
    subprocess.run(command, check=True)
    assert run("module", bundle).out == "hipErrorNotFound\n" + ROW_SUMS
    bundle.write_bytes(bundle.read_bytes()[:200])
    run("module", bundle).assert_rejected(str(bundle), "damaged")


def test_host_calls_are_reported_under_their_hip_names(run):
    result = run("long_fill")
    assert result.status == 1 and "hipMemset: the destination is 9 bytes" in result.err
    run("unimplemented").assert_rejected("hipIpcCloseMemHandle is not emulated")


def test_missing_code_and_a_missing_disassembler_get_one_line(run, tmp_path):
    run("sums", target="gfx950").assert_rejected("gfx1151, gfx942", "--offload-arch=gfx950")
    run("sums", LLVM_BIN=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)).assert_rejected(
        "llvm-objdump", "install"
    )
