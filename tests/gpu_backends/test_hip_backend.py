"""The properties of the HIP backend that can be tested without an AMD GPU."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from conftest import BUILD, ROOT

CACHE = (BUILD / "CMakeCache.txt").read_text()
TARGETS = re.findall(r"gfx\w+", re.findall(r"^CMAKE_HIP_ARCHITECTURES:.*", CACHE, re.MULTILINE)[0])


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    report = tmp_path_factory.mktemp("inspect") / "report.json"
    command = [BUILD / "bin/lanecheck", "inspect", BUILD / "lib/liblanecheck_hip.so", "--json", report]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads(report.read_text())["kernels"]


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_is_built(kernels, target):
    names = {kernel["name"].split("<")[0].split("::")[-1] for kernel in kernels if kernel["target"] == target}
    assert names >= {"pair_per_lane", "wave_per_head", "group_per_head", "prologue", "portable", "probe"}


def test_no_kernel_has_spills_scratch_or_a_hazard_to_its_bits(kernels):
    assert [kernel for kernel in kernels if kernel["faults"]] == []


@pytest.mark.skipif("gfx1151" not in TARGETS, reason="gfx1151 is not built")
def test_wave_per_head_at_96_needs_no_more_than_flydsl(kernels):
    # 96 channels on a wave of 32 give a lane four.
    name = re.compile(r"rope::wave_per_head<\w+, 4, \w+>")
    variants = [
        kernel for kernel in kernels if kernel["target"] == "gfx1151" and name.fullmatch(kernel["name"])
    ]
    assert len(variants) == 4
    for kernel in variants:
        assert kernel["registers"] <= 35
        assert kernel["shared_bytes"] == 0


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
@pytest.mark.parametrize("command", ["verify", "bench", "probe"])
def test_the_runtime_loads_and_reports_a_missing_gpu(lanecheck, command):
    lanecheck(command, "--backend", "hip").assert_rejected("no usable AMD GPU", status=3)


def find_rocm(directory, **environment):
    return subprocess.run(
        [ROOT / "scripts/find-rocm", directory], env=environment, capture_output=True, text=True
    )


def test_an_installed_rocm_is_used(tmp_path):
    rocm = re.findall(r"^LANECHECK_ROCM:\w+=(.*)", CACHE, re.MULTILINE)[0]
    assert find_rocm(tmp_path, ROCM_PATH=rocm).stdout == rocm + "\n"
    assert list(tmp_path.iterdir()) == []
    assert "ROCM_PATH" in find_rocm(tmp_path, ROCM_PATH=str(tmp_path)).stderr


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="ROCm is installed")
def test_the_script_reports_missing_micromamba(tmp_path):
    (tmp_path / "realpath").symlink_to("/usr/bin/realpath")
    run = find_rocm(tmp_path, PATH=str(tmp_path))
    assert (run.returncode, run.stdout) == (3, "")
    assert "micromamba" in run.stderr


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="ROCm is installed")
def test_a_directory_that_the_script_did_not_create_is_preserved(tmp_path):
    (tmp_path / "realpath").symlink_to("/usr/bin/realpath")
    (tmp_path / "rocm/mine").mkdir(parents=True)
    run = find_rocm(tmp_path, PATH=str(tmp_path))
    assert (run.returncode, (tmp_path / "rocm/mine").exists()) == (3, True)
    assert "not made by this script" in run.stderr
