"""Seeded damage to each kind of file that we read. It must be refused in one line, or work, and a wrong
result must never pass. FUZZ_ROUNDS multiplies the effort; FUZZ_SEED draws other damage.
"""

import json
import os
import shutil
import subprocess
from collections import Counter
from random import Random
from xml.etree import ElementTree

import h5py
import pytest
from conftest import BUILD, VERSION_1, configure_faulty_plugin, write_text_file
from mutations import mutate_bytes, mutate_hdf5, mutate_json, mutate_text
from safetensors_files import convert_hdf5_to_safetensors, pack_safetensors

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
SEED = os.environ.get("FUZZ_SEED", "")
GOLDENS = sorted(VERSION_1.glob("*.h5"))


@pytest.fixture
def run_fuzzer(request, cache, tmp_path):
    """`damage(random, path)` writes a file, and returns the statuses that the command may then give.

    The files of failed trials remain in the test's directory.
    """

    def run_trials(trial_count, command, write_mutated_file, is_valid_run=lambda run: True):
        statuses, failures = Counter(), []
        for trial in range(trial_count * ROUNDS):
            path = tmp_path / f"trial {trial}"
            allowed_statuses = write_mutated_file(Random(f"{SEED} {request.node.name} {trial}"), path)
            run = subprocess.run(
                ["timeout", "60", BUILD / "bin/lanecheck", *command, path, "--threads", "1"],
                env={**os.environ, "XDG_CACHE_HOME": cache},
                cwd=tmp_path,
                capture_output=True,
            )
            statuses[run.returncode] += 1
            lines = [line for line in run.stderr.splitlines() if b"left out for this model" not in line]
            if (
                run.returncode in allowed_statuses
                and len(lines) == (run.returncode == 2)
                and is_valid_run(run)
            ):
                path.unlink()
            else:
                failures.append(f"{path}: status {run.returncode}: {run.stderr[:300]}")
        print(request.node.name, dict(statuses))
        assert not failures, "\n".join(failures)
        assert 0 < statuses[2] < statuses.total()

    return run_trials


@pytest.fixture(scope="module")
def corrupted_goldens(tmp_path_factory):
    """The goldens with every output element wrong, so that no reading of them may pass."""
    directory = tmp_path_factory.mktemp("spoilt")
    for golden in GOLDENS:
        with h5py.File(shutil.copyfile(golden, directory / golden.name), "r+") as file:
            for output in file["outputs"].values():
                output[...] = (output[...].view("u1") ^ 0x41).view(output.dtype)
    return sorted(directory.iterdir())


def choose_golden(random, corrupted_goldens):
    files, allowed_statuses = (corrupted_goldens, {1, 2}) if random.random() < 0.2 else (GOLDENS, {0, 1, 2})
    return random.choice(files), allowed_statuses


def test_hdf5_structure(run_fuzzer, corrupted_goldens):
    def write_mutated_file(random, path):
        source, allowed_statuses = choose_golden(random, corrupted_goldens)
        while not mutate_hdf5(random, shutil.copyfile(source, path)):
            pass
        return allowed_statuses

    # HDF5 itself wrote these files, so a crash in the reader's child process would be ours.
    run_fuzzer(150, ["check"], write_mutated_file, lambda run: b"crashes or hangs" not in run.stderr)


@pytest.mark.usefixtures("hdf5_crash_environment")
def test_hdf5_bytes(run_fuzzer, corrupted_goldens):
    def write_mutated_file(random, path):
        source, allowed_statuses = choose_golden(random, corrupted_goldens)
        path.write_bytes(mutate_bytes(random, source.read_bytes()))
        return allowed_statuses

    run_fuzzer(100, ["check"], write_mutated_file)


def serialize_mutated_json(random, value):
    if random.random() < 0.25:
        return mutate_text(random, json.dumps(value))
    return json.dumps(mutate_json(random, value)).encode()


def test_safetensors(run_fuzzer, corrupted_goldens):
    stored_goldens = [path for path in corrupted_goldens if "generated" not in path.name]

    def write_mutated_file(random, path):
        header, data = convert_hdf5_to_safetensors(random.choice(stored_goldens))
        if random.random() < 0.7:
            path.write_bytes(pack_safetensors(serialize_mutated_json(random, header), data))
        else:
            path.write_bytes(mutate_bytes(random, pack_safetensors(header, data)))
        return {1, 2}

    run_fuzzer(60, ["check"], write_mutated_file)


MODEL = {
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "llama",
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": None,
        "multi_query": False,
        "rope_parameters": {"partial_rotary_factor": 0.5},
        "rms_norm_eps": 1e-5,
        "attn_logit_softcapping": 50.0,
        "query_pre_attn_scalar": 144,
        "sliding_window": 4096,
    },
}


def test_model_configurations(run_fuzzer):
    def write_mutated_file(random, path):
        path.write_bytes(serialize_mutated_json(random, MODEL))
        return {0, 2}

    run_fuzzer(60, ["list", "--model"], write_mutated_file)


def test_reports(run_fuzzer, tmp_path):
    first, second = sorted(VERSION_1.glob("shard_*.json"))
    report = json.loads(first.read_text())

    def write_mutated_file(random, path):
        path.write_bytes(serialize_mutated_json(random, report))
        return {1, 2}

    command = ["report", "--html", "page.html", "--junit", "junit.xml", second]
    run_fuzzer(
        100,
        command,
        write_mutated_file,
        lambda run: run.returncode == 2 or ElementTree.parse(tmp_path / "junit.xml"),
    )


def test_journals(lanecheck, tmp_path):
    """A resumed run gives the report of an uninterrupted one, however its journal is corrupted."""
    log = tmp_path / "launches"
    plugin, environment = configure_faulty_plugin(
        "fail", ONLY_TOKENS="3", LAUNCH_LOG=str(log), XDG_CACHE_HOME=str(tmp_path)
    )
    matrix = write_text_file(tmp_path, '[[cases]]\nop = "rope_cache"\nhead_dim = 2\ntokens = [1, 2, 3]')
    command = ["verify", "--matrix", matrix, *plugin, "--threads", "1", "--shrink", "0", "--resume"]
    complete_report = lanecheck(*command, **environment).report

    # A report that cannot be written leaves the journal behind.
    failing_command = [BUILD / "bin/lanecheck", *command, "--json", matrix / "report.json"]
    assert subprocess.run(failing_command, env={**os.environ, **environment}).returncode == 3
    (journal,) = (tmp_path / "lanecheck/runs").iterdir()
    intact_journal = journal.read_text()

    def count_resumed_launches(journal_bytes):
        journal.write_bytes(journal_bytes)
        log.write_text("")
        assert lanecheck(*command, **environment).report == complete_report, journal_bytes
        return len(log.read_text().split())

    assert count_resumed_launches(intact_journal.encode()) == 0
    # One bit would give the failing case the result of one that passed.
    first_two = intact_journal[: intact_journal.rindex("\n")]
    assert count_resumed_launches(first_two.replace("tokens=2", "tokens=3").encode()) == 2
    for trial in range(10 * ROUNDS):
        count_resumed_launches(mutate_text(Random(f"{SEED} {trial}"), intact_journal))
