"""The pytest option, the script runner, the README's example and the operators' verdicts."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import lanecheck
import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "triton"

FILL_KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 32), 1.0)

def run_fill(size):
    out = torch.empty(size, device="cuda")
    fill[(1,)](out)
    return out
"""


def run_python(directory, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=directory, capture_output=True, text=True, timeout=300
    )


def test_readme_example(tmp_path):
    code, output = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)[:2]
    assert len(code.splitlines()) <= 10
    (tmp_path / "rotate.py").write_text(code)
    with pytest.raises(lanecheck.KernelError) as error_info:
        runpy.run_path(str(tmp_path / "rotate.py"))
    pattern = ".*".join(map(re.escape, " ".join(output.split()).split("...")))
    assert re.search(pattern, " ".join(f"KernelError: {error_info.value}".split())), error_info.value


def test_pytest_option_runs_a_file_written_for_cuda(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.get_device_capability() == (8, 0)")
    (tmp_path / "test_fill.py").write_text(
        FILL_KERNEL + "def test_correct(): assert run_fill(32).sum() == 32\ndef test_faulty(): run_fill(31)"
    )
    # An installed package has the plugin as the entry point `lanecheck`.
    plugin = ["-p", "no:lanecheck", "-p", "lanecheck._pytest_plugin"]
    process = run_python(tmp_path, "-m", "pytest", *plugin, "--emulate-gpu", "--emulate-target=sm80")
    assert "1 failed, 1 passed" in process.stdout, process.stdout + process.stderr
    assert "2 launches emulated on sm80" in process.stdout and "test_fill.py:6" in process.stdout


@pytest.mark.parametrize(
    ("statement", "status", "stdout", "message"),
    [
        ("print(int(run_fill(32).sum()), sys.argv[1:]); sys.exit(0)", 0, "32 ['--size']\n", ""),
        ("run_fill(32); sys.exit(7)", 7, "", ""),
        ("try: run_fill(31)\nexcept Exception: sys.exit(0)", 1, "", "out-of-bounds"),
        (
            "import lanecheck\nrun_fill(32)\nwith lanecheck.emulate_gpu(): run_fill(31)",
            1,
            "",
            "out-of-bounds",
        ),
        ("sys.exit(0)", 2, "", "launched no Triton or FlyDSL kernel"),
    ],
)
def test_script_runner(tmp_path, monkeypatch, capsys, statement, status, stdout, message):
    (tmp_path / "script.py").write_text(f"import sys\n{FILL_KERNEL}\n{statement}")
    monkeypatch.setattr(sys, "argv", ["run", "--", str(tmp_path / "script.py"), "--size"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    # pytest's import hook, which runpy cannot use, takes the modules of an installed package with a plugin.
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
    monkeypatch.setattr(sys, "meta_path", finders)
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("lanecheck._gpu", run_name="__main__")
        sys.exit(0)
    captured = capsys.readouterr()
    assert (exit_info.value.code, captured.out) == (status, stdout)
    assert message in captured.err


def test_run_command_reports_a_finding_in_a_module_of_the_working_directory(tmp_path):
    (tmp_path / "script.py").write_text(f"{FILL_KERNEL}\nrun_fill(31)")
    process = run_python(tmp_path, "-m", "lanecheck", "run", "--", sys.executable, "-m", "script")
    assert process.returncode == 1 and "out-of-bounds: script.py:6" in process.stderr, process.stderr


@pytest.fixture
def rope_cache(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from rope_kernel import rope_cache

    return rope_cache


def test_verify_gives_a_verdict_on_a_triton_kernel(gpu, rope_cache):
    case = lanecheck.cases("rope_cache", matrix=EXAMPLE / "cases.toml", device="cuda", case="* dtype=bf16 *")[
        0
    ]
    assert case.verify(rope_cache, graphs=True).verdict == "exact"
    assert gpu.launches

    def overrun_positions(inputs, outputs, params):
        rope_cache({**inputs, "positions": inputs["positions"][:-1]}, outputs, params)

    result = case.verify(overrun_positions)
    assert not result and re.search(r"out-of-bounds: rope_kernel\.py:\d+", str(result))


def test_check_call_gives_a_verdict_on_a_triton_kernel(gpu, rope_cache):
    angles = torch.rand(16, 32, device="cuda") * 6
    inputs = {
        "q": torch.randn(3, 2, 64, device="cuda").bfloat16(),
        "k": torch.randn(3, 1, 64, device="cuda").bfloat16(),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": torch.tensor([5, 0, 15], device="cuda"),
    }

    def make_kernel(pairing):
        def rotate(q, k, cos, sin, positions):
            outputs = {"q_out": torch.empty_like(q), "k_out": torch.empty_like(k)}
            rope_cache(
                inputs, outputs, {"head_dim": 64, "rotary_dim": 64, "layout": "flash", "pairing": pairing}
            )
            return outputs

        return rotate

    assert lanecheck.check_call("rope_cache", make_kernel("neox"), inputs)
    assert not lanecheck.check_call("rope_cache", make_kernel("interleaved"), inputs)
