"""The traced emulator's findings, on the kernels of tests/plugins/accesses.cu."""

import subprocess

import pytest
from conftest import BUILD, ROOT

PLUGIN = BUILD / "lib/libaccesses.so"
SOURCE = (ROOT / "tests/plugins/accesses.cu").read_text().splitlines()
WIDTHS = [1, 2, 4, 8, 16, 23]


def find_source_line(comment):
    (number,) = [i + 1 for i, text in enumerate(SOURCE) if text.endswith("// " + comment)]
    return f"accesses.cu:{number}"


@pytest.fixture
def collect_findings(lanecheck):
    def run(kernel, *arguments):
        result = lanecheck("lanes", "rope_cache", *arguments, "--plugin", PLUGIN, KERNEL=kernel)
        assert result.case["verdict"] == "mismatch", result.out
        return result.case["findings"]

    return run


def get_only_text(findings, kind, comment=None):
    (finding,) = findings
    assert finding["kind"] == kind
    assert comment is None or finding["source"] == find_source_line(comment)
    return finding["text"]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("access,tensor", [("load", "q"), ("store", "q_out")])
def test_each_width_is_checked_to_the_last_byte(collect_findings, access, tensor, width):
    assert collect_findings(f"{access}_inside_{width}") == []
    text = get_only_text(collect_findings(f"{access}_beyond_{width}"), "out-of-bounds", f"{access}_at_end")
    assert f"-byte {access}" in text and text.endswith(f"0 bytes past the end of {tensor}")


@pytest.mark.parametrize("width", [2, 4, 8, 16])
def test_misaligned(collect_findings, width):
    assert f"requires {width}-byte" in get_only_text(
        collect_findings(f"misaligned_{width}"), "misaligned-address", "misaligned"
    )


def test_library_calls(collect_findings):
    assert collect_findings("library_inside") == []
    findings = [(f["kind"], f["source"]) for f in collect_findings("library_beyond")]
    assert findings == [("out-of-bounds", find_source_line(name)) for name in ("memcpy", "memmove", "memset")]


@pytest.mark.parametrize(
    "kernel,arguments,expected_text",
    [
        ("through_a_call", [], "past the end of q_out"),
        ("gap", ["strides=padded"], "in the gap after q[0,0,127]"),
        ("unused_page", ["pool=huge"], "a page that the case does not use"),
        ("wild", [], "outside device memory"),
        ("host_pointer", [], "outside device memory"),
        ("store_to_input", [], "which is read-only"),
        ("static_overrun", [], "byte 256 of __shared__ before"),
        ("dynamic_overrun", [], "byte 256 of dynamic shared memory"),
    ],
)
def test_out_of_bounds_access(collect_findings, kernel, arguments, expected_text):
    assert expected_text in get_only_text(collect_findings(kernel, *arguments), "out-of-bounds", kernel)


def test_an_input_that_is_also_the_output_may_be_stored(collect_findings):
    assert collect_findings("store_to_input", "in_place=1") == []


@pytest.mark.parametrize(
    "kernel",
    [
        "syncwarp_within_wave",
        "syncthreads",
        "same_value",
        "same_lane",
        "atomic_with_fence",
        "clear_barrier_add",
        "copy_with_barrier",
    ],
)
def test_ordered_accesses_are_no_race(collect_findings, kernel):
    assert collect_findings(kernel) == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kernel",
    [
        "no_barrier",
        "shuffle_as_barrier",
        "syncwarp_32_apart",
        "overwrite_after_reads",
        "blocks_overlap",
        "atomic_without_fence",
        "atomic_with_block_fence",
        "atomic_then_load",
        "clear_then_add",
        "copy_without_barrier",
    ],
)
def test_races_are_found_in_any_order(collect_findings, kernel, seed):
    assert {f["kind"] for f in collect_findings(kernel, f"seed={seed}")} == {"missing-barrier-race"}


@pytest.mark.parametrize(
    "kernel", ["syncthreads", "atomic_with_fence", "blocks_overlap", "uninitialised", "too_much_shared"]
)
def test_the_result_does_not_depend_on_the_thread_count(lanecheck, kernel):
    def verify(thread_count):
        threads = {"LANECHECK_EMULATOR_THREADS": thread_count, "OMP_NUM_THREADS": thread_count}
        result = lanecheck("verify", "rope_cache", "--plugin", PLUGIN, KERNEL=kernel, **threads)
        return result.case["diagnosis"]

    assert verify("3") == verify("1")


@pytest.mark.parametrize("build", ["--plain", "--traced"])
def test_attention_is_exact_on_several_threads(lanecheck, build):
    case = ["paged_attention", "q_heads=8", "head_dim=64", "context=100", "block_size=16", "splits=2"]
    result = lanecheck(
        "verify", *case, "--backend", "emu", build, LANECHECK_EMULATOR_THREADS="3", OMP_NUM_THREADS="3"
    )
    assert result.case["verdict"] == "exact"


def test_an_invalid_thread_count_is_rejected(lanecheck):
    result = lanecheck("verify", "rope_cache", "--backend", "emu", LANECHECK_EMULATOR_THREADS="0")
    assert result.status != 0 and "LANECHECK_EMULATOR_THREADS must be a positive integer" in result.err


def test_a_race_names_both_lines(collect_findings):
    text = collect_findings("no_barrier")[0]["text"]
    assert (
        find_source_line("swap_store") in text
        and find_source_line("swap_load") in text
        and "__shared__ tile" in text
    )


def test_syncwarp_spans_the_targets_wave(collect_findings):
    assert collect_findings("syncwarp_32_apart", "--target", "gfx942") == []


def test_shared_memory_is_uninitialised_again_in_each_block(collect_findings):
    findings = collect_findings("uninitialised")
    assert "byte 20 of __shared__ partial" in get_only_text(
        findings, "uninitialised-shared-read", "uninitialised"
    )
    assert [findings[0][key] for key in ("block", "lane", "count")] == [[1, 0, 0], 4, 1]


@pytest.mark.parametrize("target", ["gfx942", "sm90"])
def test_static_shared_memory_counts_against_the_limit(collect_findings, target):
    get_only_text(
        collect_findings("too_much_shared", "--target", target), "launch-limit-exceeded", "too_much_shared"
    )


def test_a_stripped_library_reports_unchecked_rules(lanecheck, tmp_path):
    def get_unchecked(plugin):
        # The library finds the emulator relative to its own directory, which the copy is not in.
        environment = {"KERNEL": "static_overrun", "LD_LIBRARY_PATH": str(PLUGIN.parent)}
        result = lanecheck("verify", "rope_cache", "--plugin", plugin, **environment)
        return "; ".join(result.report["unchecked_rules"])

    subprocess.run(["strip", PLUGIN, "-o", tmp_path / "stripped.so"], check=True)
    assert "sizes of __shared__ arrays" in get_unchecked(tmp_path / "stripped.so")
    unstripped = get_unchecked(PLUGIN)
    assert "sizes of __shared__ arrays" not in unstripped
    assert all(rule in unstripped for rule in ("lane's own arrays", "host's static", "declared alignment"))


def test_a_finding_becomes_the_diagnosis(lanecheck):
    result = lanecheck("verify", "rope_cache", "--plugin", PLUGIN, KERNEL="no_barrier")
    assert result.status == 1
    assert result.case["diagnosis"]["kind"] == "missing-barrier-race"


def test_reports_list_what_the_untraced_build_leaves_unchecked(lanecheck):
    def get_unchecked(*options):
        result = lanecheck("verify", "--backend", "emu", *options)
        assert result.status == 0
        return "accesses outside a tensor" in result.report["unchecked_rules"]

    shard_arguments = ["--matrix", "full", "--op", "rope_cache", "--shard", "700/1000"]
    assert not get_unchecked("rope_cache")
    assert get_unchecked("rope_cache", "--plain")
    assert get_unchecked(*shard_arguments)
    assert not get_unchecked(*shard_arguments, "--traced")
