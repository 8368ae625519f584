"""Several GPUs, shards, and reports as JSON, JUnit XML and HTML."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from conftest import BUILD, DUMPS, VERSION_1, configure_faulty_plugin, write_text_file

SIZES = '[[cases]]\nop = "rope_cache"\ntokens = [1, 2, 3, 4, 5, 6, 900, 1000]'


def test_every_gpu_of_one_architecture_is_used(writable_installation, cache, tmp_path):
    backend = writable_installation / "lib/liblanecheck_cuda.so"
    backend.unlink(missing_ok=True)
    backend.symlink_to(BUILD / "lib/libfour_gpus.so")
    _, environment = configure_faulty_plugin("", LAUNCH_LOG=str(tmp_path / "log"), XDG_CACHE_HOME=str(cache))
    matrix = write_text_file(
        tmp_path, f'[[cases]]\nop = "rope_cache"\ntokens = 64\nseed = {list(range(200))}'
    )
    command = [writable_installation / "bin/lanecheck", "verify", "--matrix", matrix, "--threads", "4"]
    run = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert run.returncode == 0
    assert "3 GPUs" in run.stdout
    assert set((tmp_path / "log").read_text().split()) == {"0", "1", "3"}


@pytest.fixture
def run_shard(lanecheck, tmp_path):
    def run(shard_spec, *arguments):
        matrix = write_text_file(tmp_path, SIZES)
        report = lanecheck(
            "verify", "--backend", "emu", "--matrix", matrix, "--shard", shard_spec, *arguments
        ).report
        return write_text_file(tmp_path, json.dumps(report), f"shard{len(list(tmp_path.iterdir()))}.json")

    return run


def test_shards_split_by_cost_and_merge(lanecheck, run_shard):
    files = [run_shard("1/2"), run_shard("2/2")]
    largest = [max(c["config"]["tokens"] for c in json.loads(file.read_text())["cases"]) for file in files]
    assert largest == [1000, 900]
    merged = lanecheck("report", *files)
    assert (merged.status, merged.report["summary"]["exact"]) == (0, 8)


def test_merging_rejects_anything_but_one_whole_run(lanecheck, run_shard, tmp_path):
    first, second = run_shard("1/2"), run_shard("2/2")
    lanecheck("report", first).assert_rejected("shard 2/2 is missing")
    lanecheck("report", first, second, first).assert_rejected("shard 1/2 is duplicated")
    lanecheck("report", first, run_shard("2/2", "--traced")).assert_rejected("build")
    lanecheck("report", first, run_shard("2/3")).assert_rejected("number of shards")
    lanecheck("report", first, run_shard("2/2", "--target", "sm80")).assert_rejected("target")
    lanecheck("report", first, run_shard("2/2", "--case", "*tokens=[1-3]")).assert_rejected("selection")
    lanecheck(
        "report", first, write_text_file(tmp_path, second.read_text()[:-9], "cut.json")
    ).assert_rejected("cut.json")


def test_checks_merge(lanecheck, tmp_path):
    names = ["rope_d96_torch_eager.h5", "norm_fp8_aiter.h5"]
    files = [
        write_text_file(tmp_path, json.dumps(lanecheck("check", DUMPS / n).report), f"{n}.json")
        for n in names
    ]
    merged = lanecheck("report", *files)
    assert (merged.status, merged.report["summary"]["exact"]) == (0, 2)
    lanecheck("report", files[0], files[0]).assert_rejected("is duplicated")


def test_shards_match_list_and_reports_show_omissions(lanecheck, tmp_path):
    too_large = '\n[[cases]]\nop = "paged_attention"\ncontext = 70000'
    incompatible = '\n[[cases]]\nop = "qk_norm_cache"'
    matrix = write_text_file(tmp_path, SIZES + too_large + incompatible)
    model = write_text_file(tmp_path, '{"hidden_size": 32, "num_attention_heads": 2}', "config.json")
    files = []
    for shard_spec in (1, 2):
        selection = ["--matrix", matrix, "--model", model, "--shard", f"{shard_spec}/2"]
        report = lanecheck("verify", "--backend", "emu", *selection).report
        listed = [case["id"] for case in lanecheck("list", *selection).report["cases"]]
        assert [case["id"] for case in report["cases"]] == [name for name in listed if "70000" not in name]
        files.append(write_text_file(tmp_path, json.dumps(report), f"{shard_spec}.json"))
    merged = lanecheck("report", *files, "--html", "page.html", "--junit", "junit.xml")
    for text in (merged.out, (tmp_path / "page.html").read_text(), (tmp_path / "junit.xml").read_text()):
        assert "too large for the emulator: 1" in text
        assert "qk_norm_cache cases is left out" in text


def run_in_directory(directory, command_line):
    return subprocess.run(
        [BUILD / "bin/lanecheck", *command_line.split()], cwd=directory, capture_output=True
    ).returncode


@pytest.mark.parametrize(
    "command_line",
    [
        "verify --plugin absent.so --json old",
        "verify --colour --json=old",
        "check absent.h5 --json old",
    ],
)
def test_an_older_report_is_removed_when_a_command_fails(tmp_path, command_line):
    shutil.copy(DUMPS / "rope_d96_torch_eager.h5", tmp_path / "dump.h5")
    assert run_in_directory(tmp_path, "check dump.h5 --json old") == 0
    assert run_in_directory(tmp_path, command_line) == 2
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize(
    "command_line", ["check --json mine", "check mine --json ./mine", "report --json mine absent"]
)
def test_an_input_is_never_removed(tmp_path, command_line):
    user_file = write_text_file(tmp_path, "my data", "mine")
    assert run_in_directory(tmp_path, command_line) == 2
    assert user_file.read_text() == "my data"


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def render_report(lanecheck, tmp_path):
    def render(mode):
        plugin, environment = configure_faulty_plugin(mode, ONLY_TOKENS="1000")
        run = lanecheck(
            "verify", "--matrix", write_text_file(tmp_path, SIZES), *plugin, "--shrink", 0, **environment
        )
        saved = write_text_file(tmp_path, json.dumps(run.report), "run.json")
        assert lanecheck("report", saved, "--html", "page.html", "--junit", "junit.xml").status == 1
        return ParsedPage((tmp_path / "page.html").read_text()), ElementTree.parse(tmp_path / "junit.xml")

    return render


def test_a_mismatch_is_drawn(render_report):
    page, junit = render_report("flip-output")
    cells = [attributes for tag, attributes in page.tags if tag == "a"]
    assert [cell["class"] for cell in cells] == ["exact"] * 7 + ["mismatch"]
    assert ("section", {"id": cells[-1]["href"][1:]}) in page.tags
    assert [(a["x"], a["y"]) for tag, a in page.tags if tag == "rect" and "opacity" in a] == [("65", "0")]
    assert not any("src" in attributes or tag == "link" for tag, attributes in page.tags)
    assert junit.find("testsuite").get("failures") == "1"
    assert "q_out: 1 of 512,000" in junit.find(".//failure").text


def test_a_plugin_message_is_escaped(render_report):
    page, junit = render_report("fail")
    assert "script" not in [tag for tag, _ in page.tags]
    assert "<script>alert(1)</script> &" in page.text
    assert "<script>alert(1)</script> &" in junit.find(".//error").get("message")


@pytest.fixture
def merge_altered_report(lanecheck, tmp_path):
    """Merges and renders two stored shards, after a change to the first and to its first mismatch."""

    def run(change):
        first, second = sorted(VERSION_1.glob("shard_*.json"))
        report = json.loads(first.read_text())
        change(report, next(case for case in report["cases"] if case["verdict"] == "mismatch"))
        path = write_text_file(tmp_path, json.dumps(report), "altered.json")
        return lanecheck("report", path, second, "--html", "page.html", "--junit", "junit.xml")

    return run


def test_names_are_escaped(merge_altered_report, tmp_path):
    name = '"><script>&\uffff'

    def change(report, case):
        for entry in report["cases"]:
            entry["op"] = name
        report["device"] = case["id"] = case["config"]["dtype"] = name
        case["differences"][0]["tensor"] = case["reproducer"]["replay"] = case["diagnosis"]["kind"] = name

    assert merge_altered_report(change).status == 1
    assert "script" not in [tag for tag, _ in ParsedPage((tmp_path / "page.html").read_text()).tags]
    names = [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")]
    assert '"><script>&\ufffd' in names


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        (lambda report, case: report.update(version=2), "altered.json: the report's version is 2"),
        (lambda report, case: report["cases"].remove(case), "contain 5 cases, but the run had 6"),
        (lambda report, case: report["cases"].append(case), "is duplicated"),
        (lambda report, case: report["shard"].update(index=2**32 + 1), "altered.json: the shard's index"),
        (lambda report, case: report["shard"].update(count=1e300), "altered.json: the number of shards"),
        (lambda report, case: case.update(verdict="Mismatch"), "unknown verdict"),
        (lambda report, case: case.pop("verdict"), "altered.json: the report is malformed"),
        (lambda report, case: case["diagnosis"]["exchanges"][0].update(read=2**31 - 1), "a lane in a report"),
    ],
)
def test_a_malformed_report_is_rejected(merge_altered_report, change, expected_text):
    merge_altered_report(change).assert_rejected(expected_text)
