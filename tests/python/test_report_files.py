"""--json, --html and --junit replace only reports of their own kind, and text stays text on a terminal."""

import json
import os
import shutil
from pathlib import Path

import lanecheck
import pytest
from builders import make_rope_call, write_rope_file
from numpy_operators import DUMPS

COMMANDS = [
    "golden rope_cache",
    "verify rope_cache --backend emu",
    "check case.h5",
    "list targets",
    "lanes rope_cache",
    "explain rope_cache --at q_out[0,0,0]",
    "bench rope_cache --backend cpu",
    "probe --backend emu --every 512",
    "inspect library.so",
    "report 1.json",
]
FOREIGN_FILES = {
    "text": "notes",
    "json": '{"version": 1, "cases": [], "backend": "mine"}',
    "html": "<!doctype html>\n<title>My page</title>",
    "junit": '<?xml version="1.0"?>\n<testsuites>\n<testsuite name="pytest"/></testsuites>',
}


@pytest.fixture
def check_reports(run_program):
    for name in ("1", "2"):
        assert run_program("check", write_rope_file(f"{name}.h5"), "--json", f"{name}.json").returncode == 0


def assert_file_is_kept(run_program, path, *arguments):
    content = Path(path).read_bytes()
    run = run_program(*arguments)
    assert (run.returncode, "would overwrite" in run.stderr) == (2, True), run.stderr
    assert Path(path).read_bytes() == content


def test_json_option_does_not_overwrite_input(run_program):
    assert_file_is_kept(run_program, write_rope_file(), "check", "case.h5", "--json", "case.h5")


@pytest.mark.parametrize("option", ["--html", "--junit", "--json"])
def test_report_option_does_not_delete_json_report(run_program, check_reports, option):
    """`report --html *.json`, with the option's value omitted."""
    assert_file_is_kept(run_program, "1.json", "report", option, "1.json", "2.json")


@pytest.mark.parametrize("arguments", COMMANDS)
def test_no_command_overwrites_a_foreign_file(run_program, arguments):
    Path("mine").write_text(FOREIGN_FILES["json"])
    Path("link").symlink_to("mine")
    for path in ("mine", "link"):
        assert_file_is_kept(run_program, "mine", *arguments.split(), "--json", path)


@pytest.mark.parametrize("option", ["--html", "--junit", "--json"])
@pytest.mark.parametrize("kind", FOREIGN_FILES)
def test_no_option_overwrites_or_removes_a_foreign_file(run_program, kind, option):
    Path("mine").write_text(FOREIGN_FILES[kind])
    assert_file_is_kept(run_program, "mine", "report", "1.json", option, "mine")
    assert run_program("report", "--unknown-option", f"{option}=mine").returncode == 2
    assert Path("mine").read_text() == FOREIGN_FILES[kind]


def test_listing_does_not_replace_verdicts(run_program, check_reports):
    assert_file_is_kept(run_program, "1.json", "list", "targets", "--json", "1.json")


@pytest.mark.parametrize("option", ["--html", "--junit", "--json"])
def test_report_of_the_same_kind_is_replaced(run_program, check_reports, option):
    Path("merged").touch()
    assert run_program("report", "1.json", option, "merged").returncode == 0
    assert run_program("report", "2.json", option, "merged").returncode == 0
    assert "2.h5" in Path("merged").read_text()
    assert run_program("report", "absent.json", option, "merged").returncode == 2
    assert not Path("merged").exists()


def test_version_1_report_is_replaced_except_by_a_merge(run_program, check_reports):
    shutil.copy(DUMPS.parent / "version_1/shard_1.json", "old.json")
    assert_file_is_kept(run_program, "old.json", "report", "--json", "old.json", "1.json")
    assert run_program("check", "1.h5", "--json", "old.json").returncode == 0
    assert json.loads(Path("old.json").read_text())["backend"] == "file"


def test_two_reports_need_two_files(run_program, check_reports):
    run = run_program("report", "1.json", "--html", "out", "--junit", "./out")
    assert (run.returncode, "named for two reports" in run.stderr) == (2, True)


def test_pipe_receives_single_report(run_program):
    run = run_program("check", write_rope_file(), "pairing=interleaved", "--json", "/dev/stderr")
    assert json.loads(run.stderr)["cases"][0]["diagnosis"]["kind"] == "rope-pairing-swapped"


@pytest.mark.parametrize(("character", "escaped"), [("\x1b", r"\x1b"), ("\n", r"\x0a"), ("\x9b", r"\x9b")])
def test_file_name_control_characters_are_escaped(run_program, character, escaped):
    name = f"café{character}[2J"
    os.rename(write_rope_file(), name)
    runs = [
        run_program("check", name),
        run_program("check", name, "pairing=interleaved", "--json", "1.json"),
        run_program("report", "1.json"),
        run_program("check", name, "pairing=unknown"),
        run_program("golden", "rope_cache", "--out", name + ".d"),
    ]
    for run in runs:
        assert name not in run.stdout + run.stderr
        assert f"café{escaped}[2J" in run.stdout + run.stderr


def test_value_error_escapes_control_characters():
    inputs, outputs = make_rope_call()
    with pytest.raises(ValueError, match=r"\\x1b") as raised:
        lanecheck.check("rope_cache", inputs, outputs | {"\x1b[2J": outputs["q_out"]})
    assert "\x1b" not in str(raised.value)
