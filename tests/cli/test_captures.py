"""`check`, `explain` and `lanes` on launches that `run --capture` recorded on an H200."""

import random

import h5py
import pytest
from conftest import ROOT

# `scenarios rotation`, `gather` and `tensor_map` of tests/interpose/programs. The first launches twice.
CAPTURE = ROOT / "tests/data/h100/scenarios_capture.h5"


def test_every_launch_has_the_bits_of_the_gpu_without_any_tool(lanecheck):
    run = lanecheck("check", CAPTURE, PATH="/nonexistent")
    assert run.status == 0, run.out + run.err
    assert [(case["kernel"], case["verdict"]) for case in run.report["cases"]] == [
        ("rotate_pairs", "exact"),
        ("rotate_pairs", "exact"),
        ("gather_rows", "exact"),
        ("load_box", "exact"),
    ]


def test_explain_follows_an_element_through_the_shuffle(lanecheck):
    run = lanecheck("explain", CAPTURE, "--at", "param1[8]", "--launch", 1)
    assert run.status == 0, run.out + run.err
    explanation = run.case["explanation"]
    assert explanation["inputs"] == ["param0[8-11]", "param0[72-75]"]
    assert explanation["value"] == explanation["expected"]
    assert all(step["source"].startswith("scenarios.cu:") for step in explanation["steps"])


def test_lanes_shows_the_partners_of_the_shuffle(lanecheck):
    (launch,) = lanecheck("lanes", CAPTURE, "--launch", 2).case["launches"]
    assert launch["partner_distances"] == [16]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["check", CAPTURE, "--launch", 5], "launches 1 to 4"),
        (["check", CAPTURE, "--target", "sm80"], "captured on sm90"),
        (["check", CAPTURE, "--recipe", "fp32"], "is a capture"),
        (["explain", CAPTURE, "--at", "q[0]"], 'no tensor "q", but param0, param1'),
        (["explain", CAPTURE, "--at", "param1[256]"], "no element [256]"),
        (["lanes", "rope_cache", "--launch", 1], "only to a capture"),
    ],
)
def test_invalid_arguments_are_rejected(lanecheck, arguments, text):
    lanecheck(*arguments).assert_rejected(text)


def test_a_foreign_file_is_rejected(lanecheck, tmp_path):
    with h5py.File(tmp_path / "foreign.h5", "w") as file:
        file["launches"] = [1, 2, 3]
    for command in (["check"], ["lanes"], ["explain", "--at", "x[0]"]):
        lanecheck(*command, "foreign.h5").assert_rejected("foreign.h5")


def test_a_corrupted_file_is_rejected_or_replays_unchanged(lanecheck, tmp_path, hdf5_crash_environment):
    original = CAPTURE.read_bytes()
    generator = random.Random(1)
    refused_count = 0
    for round_index in range(12):
        damaged = bytearray(original)
        index = generator.randrange(len(original))
        if round_index % 4 == 0:
            del damaged[index:]
        else:
            damaged[index : index + 8] = generator.randbytes(8)
        (tmp_path / "damaged.h5").write_bytes(damaged)
        run = lanecheck("check", "damaged.h5")
        if run.status != 0:
            run.assert_rejected("damaged.h5")
            refused_count += 1
    assert refused_count >= 6
