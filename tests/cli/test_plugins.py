"""Users' kernels, built outside the checkout against an installed lanecheck."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT

CASES = ROOT / "examples/plugin/cases.toml"
WAVE64_CASE = ["qk_norm_cache", "caches=false", "index_heads=0"]


def read_cmake_cache(name):
    match = re.search(rf"^{name}:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return match[1] if match and "NOTFOUND" not in match[1] else ""


NVCC = read_cmake_cache("CMAKE_CUDA_COMPILER")
OLD_CXX = os.environ.get("LANECHECK_OLD_CXX")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="no CUDA compiler")


def run_command(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_checked(*command):
    process = run_command(*command)
    assert process.returncode == 0, process.stdout
    return process.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after installing, as a tree that is copied to a GPU host is."""
    directory = tmp_path_factory.mktemp("tree")
    run_checked("cmake", "--install", BUILD, "--prefix", directory / "installed", "--strip")
    return (directory / "installed").rename(directory / "moved tree")


def configure_project(source, directory, prefix, *extra_options):
    shutil.copytree(source, directory / "source")
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CUDA_COMPILER={NVCC}", *extra_options]
    output = run_checked(
        "cmake",
        "-GNinja",
        "--no-warn-unused-cli",
        "-S",
        directory / "source",
        "-B",
        directory / "build",
        *options,
    )
    assert "Warning" not in output, output
    return directory / "build"


def make_project_fixture(path):
    @pytest.fixture(scope="module")
    def build_project(prefix, tmp_path_factory):
        build = configure_project(ROOT / path, tmp_path_factory.mktemp("project"), prefix)
        run_checked("cmake", "--build", build, "-j2")
        return build

    return build_project


example = make_project_fixture("examples/plugin")
wave64 = make_project_fixture("examples/wave64")
shim = make_project_fixture("tests/shim")


@pytest.mark.parametrize("target", ["sm90", "gfx950"])
@pytest.mark.parametrize(
    "op,verdict", [("rope_cache", "exact"), ("qk_norm_cache", "exact"), ("paged_attention", "bounded")]
)
def test_the_examples_pass(lanecheck, example, op, verdict, target):
    plugin = example / f"lib{op}_emu.so"
    result = lanecheck("verify", "--matrix", CASES, "--op", op, "--plugin", plugin, "--target", target)
    assert result.status == 0, result.out
    assert {case["verdict"] for case in result.report["cases"]} - {"exact"} == {verdict} - {"exact"}
    assert "accesses outside a tensor" not in result.report["unchecked_rules"]


def test_the_installed_program_runs_an_example_over_smoke(prefix, example, cache):
    command = [prefix / "bin/lanecheck", "verify", "--plugin", example / "librope_cache_emu.so"]
    process = run_command(*command, "--op", "rope_cache", "--goldens", cache / "installed")
    assert process.returncode == 2 and "cases were skipped" in process.stdout, process.stdout
    assert "only 16-bit caches in the flash layout" in process.stdout


def test_the_headers_need_no_other_package(prefix):
    headers = list((prefix / "include").rglob("*.h"))
    assert headers
    for header in headers:
        for name in re.findall(r"#include <(\w+/[^>]+)>", header.read_text()):
            assert name.startswith("hip/"), header


def test_an_element_is_traced_through_shared_memory(lanecheck, example):
    case = ["qk_norm_cache", "cache_dtype=e4m3fn", "index_heads=0", "index_type=int64"]
    result = lanecheck(
        "explain", *case, "--at", "q_out[0,5]", "--plugin", example / "libqk_norm_cache_emu.so"
    )
    actions = [step["action"] for step in result.case["explanation"]["steps"]]
    assert actions[0] == "store"
    assert actions.index("shared load") < actions.index("shared store") < actions.index("shuffle")


def test_a_kernel_that_is_wrong_only_at_wave64(lanecheck, wave64):
    def verify_on_target(target):
        return lanecheck("verify", *WAVE64_CASE, "--plugin", wave64 / "libqk_norm_emu.so", "--target", target)

    assert verify_on_target("sm90").case["verdict"] == "exact"
    assert verify_on_target("gfx1151").case["verdict"] == "exact"
    assert verify_on_target("gfx942").case["verdict"] == "mismatch"


def run_self_check(lanecheck, plugin, target, **environment):
    """The lines that the kernels print, and the kinds of the findings."""
    result = lanecheck("lanes", "rope_cache", "--plugin", plugin, "--target", target, **environment)
    return result.err.splitlines(), [finding["kind"] for finding in result.case["findings"]]


def find_source_line(path, comment):
    lines = path.read_text().splitlines()
    (number,) = [index + 1 for index, line in enumerate(lines) if line.endswith(f"// {comment}")]
    return f"{path.name}:{number}"


@pytest.mark.parametrize("standard", [20, 23])
@pytest.mark.parametrize(
    "compiler", [read_cmake_cache("CMAKE_CXX_COMPILER"), *([OLD_CXX] if OLD_CXX else [])]
)
def test_a_plugin_may_use_the_standard_library(lanecheck, prefix, tmp_path, compiler, standard):
    source = ROOT / "tests/shim/standard_library"
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_STANDARD={standard}"]
    build = configure_project(source, tmp_path, prefix, *options)
    run_checked("cmake", "--build", build)
    result = lanecheck("lanes", "rope_cache", "--plugin", build / "libstandard_library_emu.so")
    assert result.err.splitlines() == ["caught 3 ms"]
    (finding,) = result.case["findings"]
    assert finding["kind"] == "out-of-bounds"
    assert finding["source"] == find_source_line(source / "kernel.cu", "overrun")
    assert "byte 16 of __shared__ tile" in finding["text"] and "(in " not in finding["text"]


def test_cuda_syntax(lanecheck, shim):
    lines, findings = run_self_check(lanecheck, shim / "libcuda_syntax_emu.so", "sm90")
    assert findings == []
    plain = "plain <<<1, 1>>>()"
    kernel_names = [
        "templated",
        "deduced",
        "overloaded int",
        plain,
        plain,
        "collectives",
        "conversions",
        "integer_conversions",
        "large_shared",
    ]
    assert [line for line in lines if not line.startswith("checksums")] == [
        f"ran {name}" for name in kernel_names
    ]


@pytest.mark.parametrize(("launch", "expected_kinds"), [("once", []), ("graph", ["wrong-stream"] * 2)])
def test_the_default_stream_fails_under_capture(lanecheck, shim, launch, expected_kinds):
    plugin = shim / "libcuda_syntax_emu.so"
    run = lanecheck("lanes", "rope_cache", f"launch={launch}", "--plugin", plugin, USE_DEFAULT_STREAM="1")
    assert [finding["kind"] for finding in run.case["findings"]] == expected_kinds


def test_large_shared_memory_needs_opting_in(lanecheck, shim):
    _, findings = run_self_check(lanecheck, shim / "libcuda_syntax_emu.so", "sm90", SKIP_OPT_IN="1")
    assert findings == ["launch-limit-exceeded"]


@pytest.mark.parametrize("target", ["gfx941", "gfx942", "gfx950", "gfx1201"])
def test_hip_syntax(lanecheck, shim, target):
    actual = run_self_check(lanecheck, shim / "libhip_syntax_emu.so", target)
    assert actual == (["ran exchanges", "ran fp8_builtins", "ran conversions"], [])


@pytest.mark.parametrize(
    "target,dialect,max_code,pair_code",
    [
        ("gfx942", "fnuz", "7f", "80"),
        ("gfx950", "ocp", "7e", "7f"),
        ("gfx1201", "ocp", "7e", "7f"),
        ("gfx90a", "fnuz", "7f", "7f"),
        ("gfx1151", "ocp", "7e", "7e"),
    ],
)
def test_hip_fp8_pairs_overflow_on_targets_with_fp8_instructions(
    lanecheck, shim, target, dialect, max_code, pair_code
):
    lines, findings = run_self_check(lanecheck, shim / "libhip_syntax_emu.so", target, FP8_DIALECT=dialect)
    assert findings == []
    assert {form: set(codes) for form, *codes in map(str.split, lines)} == {
        "scalar": {max_code},
        "pair": {2 * pair_code},
        "double_pair": {2 * max_code},
        "quad": {4 * max_code},
    }


@pytest.mark.parametrize("target,dialect", [("gfx942", "ocp"), ("gfx950", "fnuz"), ("gfx1201", "fnuz")])
def test_hip_fp8_dialect_must_match_the_target(lanecheck, shim, target, dialect):
    plugin = shim / "libhip_syntax_emu.so"
    result = lanecheck("lanes", "rope_cache", "--plugin", plugin, "--target", target, FP8_DIALECT=dialect)
    findings = result.case["findings"]
    assert {finding["kind"] for finding in findings} == {"instruction-not-on-target"}
    assert findings[0]["source"] == find_source_line(ROOT / "tests/shim/amd.hip", "first conversion")


def test_fp8_builtins_on_a_target_without_them(lanecheck, shim):
    _, findings = run_self_check(lanecheck, shim / "libhip_syntax_emu.so", "gfx1151")
    assert set(findings) == {"instruction-not-on-target"}


@needs_nvcc
def test_the_same_sources_build_for_cuda(example):
    assert len(list(example.glob("lib*_cuda.so"))) == 3


@needs_nvcc
def test_the_cuda_build_runs_on_the_emulator(lanecheck, example, prefix):
    plugin = example / "librope_cache_cuda.so"
    run = lanecheck("verify", "rope_cache", "--plugin", plugin, "--backend", "ptx", root=prefix)
    assert (run.status, run.case["verdict"]) == (0, "exact"), run.out + run.err


@needs_nvcc
def test_a_compiled_kernel_without_a_recipe_is_also_checked_unrounded(lanecheck, example, prefix):
    plugin = ["--plugin", example / "libpaged_attention_cuda.so", "--backend", "ptx"]
    case = [
        "paged_attention",
        "form=seq_lens",
        "q_heads=8",
        "kv_heads=1",
        "head_dim=64",
        "context=100",
        "batch=16",
    ]
    run = lanecheck("verify", *case, *plugin, root=prefix)
    assert (run.status, run.case["verdict"]) == (0, "bounded"), run.out + run.err
    assert run.case["bound_width"]["output"] < 2**-11  # One rounding to f16.


@needs_nvcc
def test_a_plugin_reports_the_errors_of_its_own_cuda_runtime(shim):
    """With no GPU visible every launch fails, and the plugin's launch() does not look."""
    script = f"""
import ctypes as c
class Plugin(c.Structure):
    _fields_ = [("version", c.c_int32), ("backend", c.c_char_p), ("plan", c.c_void_p),
                ("launch", c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p))]
entry = c.CDLL({str(shim / "libcuda_syntax_cuda.so")!r}).lanecheck_plugin
entry.restype = c.POINTER(Plugin)
call, answer = c.create_string_buffer(1024), c.create_string_buffer(1024)
print(entry().contents.launch(call, answer), c.string_at(c.addressof(answer) + 128).decode())
"""
    status, message = run_command("env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", script).stdout.split(
        " ", 1
    )
    assert status == "2" and "CUDA" in message


UNSUPPORTED = {
    "ptx.cu": '__global__ void k(int* p) { asm volatile("mov.u32 %0, %%laneid;" : "=r"(*p)); }',
    "wmma.cu": "#include <mma.h>",
    "allocation.cu": "void f(void** p) { cudaMalloc(p, 4); }",
    "texture.cu": "__global__ void k(cudaTextureObject_t t) {}",
    "directed_rounding.cu": "__global__ void k(float* p) { *p = __fadd_rz(*p, 1); }",
    "narrow_mask.hip": "__global__ void k(int* p) { *p = __shfl_xor_sync(0xffffffff, *p, 1); }",
}


def test_what_is_not_supported_does_not_compile(prefix, tmp_path):
    source = tmp_path / "given"
    source.mkdir()
    lines = ["cmake_minimum_required(VERSION 3.25)", "project(p CXX)", "find_package(lanecheck REQUIRED)"]
    for name, code in UNSUPPORTED.items():
        (source / name).write_text(code + "\n")
        lines.append(f"lanecheck_add_plugin({Path(name).stem} SOURCES {name})")
    (source / "CMakeLists.txt").write_text("\n".join(lines))
    build = configure_project(source, tmp_path, prefix)
    output = run_command("ninja", "-C", build, "-k0", "-j2").stdout
    assert not list(build.glob("*.so"))
    for name in UNSUPPORTED:
        assert re.search(rf"^FAILED: .*/{Path(name).stem}\.cpp\.o", output, re.MULTILINE), output
    assert "HIP requires a 64-bit mask in __shfl_xor_sync" in output
