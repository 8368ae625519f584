"""A run in which most cases are skipped does not pass."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import lanecheck
import pytest

MATRIX = '[[cases]]\nop = "rope_cache"\ntokens = [2, 3, 4, 5]'


def make_kernel(max_token_count):
    def run_kernel(inputs, outputs, params):
        if len(inputs["q"]) > max_token_count:
            raise lanecheck.Unsupported("too many tokens")
        for name, tensor in lanecheck.reference("rope_cache", dict(inputs)).items():
            outputs[name][...] = tensor

    return run_kernel


@pytest.fixture
def matrix(tmp_path):
    path = tmp_path / "matrix.toml"
    path.write_text(MATRIX)
    return path


def test_verify_does_not_pass_with_one_case_run(matrix):
    report = lanecheck.verify("rope_cache", make_kernel(2), matrix=matrix)
    assert (report.summary["exact"], report.failures) == (1, [])
    with pytest.raises(lanecheck.Mismatch, match=r"3 of 4 cases were skipped \(3: too many tokens\)"):
        report.assert_passed()


def test_verify_passes_with_half_of_the_cases_run(matrix):
    assert lanecheck.verify("rope_cache", make_kernel(3), matrix=matrix)


def test_excluded_cases_do_not_count(matrix):
    report = lanecheck.verify(
        "rope_cache", make_kernel(2), matrix=matrix, exclude=["*tokens=[34]", "*tokens=5"]
    )
    assert report
    assert [result.id for result in report.results] == ["rope_cache tokens=2"]
    with pytest.raises(ValueError, match="has no case"):
        lanecheck.cases("rope_cache", matrix=matrix, exclude="*tokens=77")


def test_pytest_fails_each_test_function_that_skips_most_cases(matrix):
    (matrix.parent / "test_kernels.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "import pytest\n"
        "from lanecheck import testing\n"
        "from test_skipped_cases import make_kernel\n"
        "@pytest.mark.parametrize('limit', [2, 3], ids=['low', 'high'])\n"
        "@testing.parametrize('rope_cache', matrix='matrix.toml')\n"
        "def test_kernel(case, limit):\n"
        "    testing.assert_passes(case, make_kernel(limit))\n"
    )
    command = [sys.executable, "-B", "-m", "pytest"]
    output = subprocess.run(command, cwd=matrix.parent, capture_output=True, text=True).stdout
    assert "1 failed, 3 passed, 4 skipped" in output
    assert "3 of 4 cases were skipped" in output


def test_command_and_merged_shards_do_not_pass(run_program):
    """No built-in kernel has the recipe xqa."""
    Path("matrix.toml").write_text(
        '[[cases]]\nop = "rope_cache"\n'
        '[[cases]]\nop = "paged_attention"\nrecipe = "xqa"\nq_heads = 4\ncontext = [2, 3]'
    )
    verify = "verify", "--backend", "emu", "--matrix", "matrix.toml"
    run = run_program(*verify, "--json", "all.json")
    assert (run.returncode, "2 of 3 cases were skipped" in run.stderr) == (2, True)
    assert json.loads(Path("all.json").read_text())["summary"]["exact"] == 1
    assert run_program(*verify, "--op", "rope_cache").returncode == 0
    assert run_program(*verify, "--exclude", "*recipe=xqa*").returncode == 0

    for index in (1, 2):
        run_program(*verify, "--shard", f"{index}/2", "--json", f"{index}.json")
    merged = run_program("report", "1.json", "2.json", "--html", "page.html", "--junit", "junit.xml")
    assert merged.returncode == 2
    junit_error = ElementTree.parse("junit.xml").find(".//error").get("message")
    for text in (merged.stderr, Path("page.html").read_text(), junit_error):
        assert "2 of 3 cases were skipped" in text


def test_shard_with_only_gpu_cases_passes_and_merges(run_program):
    Path("matrix.toml").write_text(
        '[[cases]]\nop = "rope_cache"\n[[cases]]\nop = "paged_attention"\ncontext = 70000'
    )
    for index in (1, 2):
        arguments = "--matrix", "matrix.toml", "--shard", f"{index}/2", "--json", f"{index}.json"
        run = run_program("verify", "--backend", "emu", *arguments)
        assert run.returncode == 0, run.stderr
    assert json.loads(Path("1.json").read_text())["cases"] == []
    assert run_program("report", "1.json").returncode == 2
    merged = run_program("report", "1.json", "2.json")
    assert (merged.returncode, "1 exact" in merged.stdout) == (0, True)
