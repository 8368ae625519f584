"""The quick part of the fault zoo: one case for each fault that names one. `make zoo` runs the rest."""

import sys

import pytest
from conftest import BUILD, ROOT

sys.path.append(str(ROOT / "tests/zoo"))
from zoo import PLUGIN, load_faults  # noqa: E402

QUICK = [fault for fault in load_faults() if fault.quick]


@pytest.fixture
def verify_fault(lanecheck):
    # The default time limit would make a result depend on the machine's load.
    def run(fault, *, is_enabled=True, diagnosis_time=3600):
        case = [fault.op, *fault.quick.split(), "--target", fault.target]
        number = str(fault.number if is_enabled else 0)
        return lanecheck(
            "verify",
            *case,
            "--plugin",
            BUILD / "lib" / PLUGIN,
            "--shrink",
            0,
            "--diagnosis-time",
            diagnosis_time,
            LANECHECK_FAULT=number,
        )

    return run


def test_the_ci_subset_has_every_kind():
    assert {fault.kind for fault in QUICK} == {fault.kind for fault in load_faults()}


@pytest.mark.parametrize("fault", QUICK, ids=lambda fault: fault.name)
def test_a_fault_is_caught_and_named(verify_fault, fault):
    assert verify_fault(fault, is_enabled=False).case["verdict"] == "exact"
    run = verify_fault(fault)
    assert run.status == 1
    assert (run.case["diagnosis"]["kind"], run.case["diagnosis"]["confidence"]) == (
        fault.kind,
        "confirmed",
    ), run.out


def find_fault(name):
    return next(fault for fault in QUICK if fault.name == name)


@pytest.mark.parametrize(("head_dim", "verdict"), [(96, "mismatch"), (128, "exact")])
def test_xor_finds_the_partner_only_at_a_span_that_is_a_power_of_two(lanecheck, head_dim, verdict):
    case = ["rope_cache", f"head_dim={head_dim}", "kernel=wave_per_head", "--plugin", BUILD / "lib" / PLUGIN]
    assert (
        lanecheck("verify", *case, LANECHECK_FAULT=str(find_fault("xor-partner").number)).case["verdict"]
        == verdict
    )


def test_a_finding_follows_the_fault_that_explains_it(verify_fault):
    lines = verify_fault(find_fault("xor-partner")).case["diagnosis"]["text"].splitlines()
    assert lines[0] == "partner lane found by XOR with 12, which is not a power of two"
    assert lines[-1].startswith("shuffle-inactive-lane: ")


def test_diagnosis_can_be_turned_off(verify_fault):
    run = verify_fault(find_fault("always-neox"), diagnosis_time=0)
    assert run.status == 1
    assert run.case["diagnosis"]["kind"] == "unknown"
