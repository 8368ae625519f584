"""`probe --record` and `--compare`, with the emulator in the role of the GPU."""

import json
import re

import pytest
from conftest import BUILD

CACHE = (BUILD / "CMakeCache.txt").read_text()
BUILT_TARGETS = re.findall(r"gfx\w+", re.findall(r"^CMAKE_HIP_ARCHITECTURES:.*", CACHE, re.MULTILINE)[0])
TARGETS = [target for target in ("gfx942", "gfx950", "gfx1151", "gfx1201") if target in BUILT_TARGETS]


def record_emulator(lanecheck, path, target=TARGETS[0]):
    return lanecheck("probe", "--record", path, "--backend", "amdgcn", "--target", target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_emulator_matches_its_own_recording(lanecheck, tmp_path, target):
    run = record_emulator(lanecheck, tmp_path / "recording.json", target)
    assert run.status == 0, run.out + run.err
    forms = json.loads((tmp_path / "recording.json").read_text())["forms"]
    assert len(forms) == len(run.report["units"]) > 40
    # Equal results would mean that a form did not run.
    assert len({tuple(form["results"]) for form in forms}) == len(forms)


def test_a_changed_bit_is_reported_and_a_nan_payload_is_not(lanecheck, tmp_path):
    path = tmp_path / "recording.json"
    record_emulator(lanecheck, path)
    recording = json.loads(path.read_text())
    results = {form["name"].split()[0]: form["results"] for form in recording["forms"]}
    results["v_exp_f32"][700] ^= 1
    nan_index = next(i for i, bits in enumerate(results["v_sqrt_f32"]) if bits & 0x7FFFFFFF > 0x7F800000)
    results["v_sqrt_f32"][nan_index] ^= 1
    path.write_text(json.dumps(recording))

    run = lanecheck("probe", "--compare", path)
    assert run.status == 1
    assert [unit["name"] for unit in run.report["units"] if not unit["matches"]] == ["v_exp_f32 v16, v32"]
    assert "differs in 1 of 1024 results, first in v16 of thread 700" in run.out

    record_emulator(lanecheck, path).assert_rejected("already exists")
    results["v_exp_f32"].pop()
    path.write_text(json.dumps(recording))
    lanecheck("probe", "--compare", path).assert_rejected("wrong number", "v_exp_f32")
    path.write_text("[]")
    lanecheck("probe", "--compare", path).assert_rejected(str(path), "is not a")
