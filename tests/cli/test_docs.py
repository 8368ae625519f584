"""The manual's commands run and print what it shows, and its links resolve."""

import json
import os
import re
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT, VERSION_1
from safetensors_files import convert_hdf5_to_safetensors, pack_safetensors

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SKIPPED_COMMANDS = re.compile(
    "|".join(
        [
            r"--backend (cuda|hip)|lanecheck bench|benchmarks/|studies/",  # timings, or need a GPU
            r"^make |pip install|install-packages",  # would rebuild what is under test
            r"~/",  # test_plugins.py installs, builds the example and runs it
            r"liblanecheck_(cuda|hip)\.so",  # tests/gpu_backends inspects these, where they are built
            r"-tc=exhaustive|context=65536",  # too slow without a GPU
        ]
    )
)


def extract_steps(page):
    """Each line of an `sh` block, and each `$` line of another block with the output that is shown for it."""
    steps = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "sh":
            steps += [(line, []) for line in block.replace("\\\n", "").splitlines() if line]
        elif block.startswith("$ "):
            command, *expected_lines = block[2:].splitlines()
            steps.append((command, expected_lines))
    return [step for step in steps if not SKIPPED_COMMANDS.search(step[0])]


def compile_output_pattern(expected_lines):
    """The lines in order. An ellipsis stands for anything, and source lines may move."""
    text = re.sub(r"^ *(\.\.\.|…)\n", "...", "\n".join(expected_lines) + "\n", flags=re.MULTILINE)
    pattern = ".*".join(map(re.escape, text.split("...")))
    return re.compile(re.sub(r"\.cu:\d+(\\ )*", r".cu:\\d+ *", pattern), re.DOTALL)


@pytest.fixture
def repository_copy(tmp_path):
    """The files that the pages assume: a built checkout, a dump and a model."""
    for name, directory in {"tests": ROOT / "tests", "examples": ROOT / "examples", "build": BUILD}.items():
        (tmp_path / name).symlink_to(directory)
    (tmp_path / "dump.safetensors").write_bytes(
        pack_safetensors(*convert_hdf5_to_safetensors(VERSION_1 / "rope_cache.h5"))
    )
    (tmp_path / "path/to").mkdir(parents=True)
    (tmp_path / "path/to/config.json").write_text(json.dumps({"hidden_size": 64, "num_attention_heads": 1}))
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if extract_steps(page)], ids=lambda page: page.name)
def test_the_commands_run(page, cache, repository_copy):
    steps = extract_steps(page)
    script = [f'python() {{ "{sys.executable}" -B "$@"; }}', 'python3() { python "$@"; }']
    for number, (command, expected_lines) in enumerate(steps):
        # Output that is shown may be a mismatch's, and is then checked in place of the status.
        script.append(f"{{ {command}\n}} >{number}.out || [ $? = 1 ]" if expected_lines else command)
    environment = {**os.environ, "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}", "XDG_CACHE_HOME": cache}
    subprocess.run(["bash", "-ex", "-c", "\n".join(script)], cwd=repository_copy, env=environment, check=True)
    for number, (command, expected_lines) in enumerate(steps):
        if expected_lines:
            actual_output = (repository_copy / f"{number}.out").read_text()
            assert compile_output_pattern(expected_lines).search(actual_output), (
                f"{command} prints:\n{actual_output}"
            )


def test_the_pages_with_commands_are_found():
    names = {page.stem for page in PAGES if extract_steps(page)}
    assert names >= {"README", "case_files", "ci", "commands", "emulator", "matrices", "tutorial"}


def test_link_targets_exist():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert len(links) > 40
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_exist(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text()):
        assert anchor in list_anchors(page.parent / path if path else page), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
