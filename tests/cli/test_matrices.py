"""Our kernels over the committed matrices, and how matrices expand."""

import itertools

import pytest
from conftest import write_text_file


@pytest.mark.parametrize("target", ["sm90", "sm80", "gfx942", "gfx1151"])
def test_smoke_is_exact(lanecheck, target):
    run = lanecheck("verify", "--backend", "emu", "--target", target)
    assert run.status == 0, run.out
    assert run.report["summary"]["exact"] == len(run.report["cases"]) > 80


@pytest.mark.parametrize("op", ["rope_cache", "qk_norm_cache", "paged_attention"])
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_full_is_exact(lanecheck, op, target):
    run = lanecheck("verify", "--backend", "emu", "--target", target, "--matrix", "full", "--op", op)
    assert run.status == 0, run.out
    assert run.report["summary"]["exact"] == len(run.report["cases"]) >= 1000


def test_8_bit_caches_are_exact_with_steps_of_8_products(lanecheck):
    """The kernels reorder such a cache's channels, which changes bits only on sm80 to sm89."""
    globs = ["--case", "*cache_dtype=int8*context=150*", "--case", "*cache_dtype=e4m3fn*context=150*"]
    run = lanecheck("verify", "--backend", "emu", "--target", "sm80", "--matrix", "full", *globs)
    assert run.status == 0, run.out
    assert run.report["summary"]["exact"] == len(run.report["cases"]) > 20


def test_lanes_shows_upstreams_plan_at_96(lanecheck):
    run = lanecheck("lanes", "rope_cache", "head_dim=96", "kernel=wave_per_head", "--target", "gfx1151")
    assert run.status == 0
    assert "width 4, 24 lanes, partners 12 apart" in run.out


AXES = {
    "head_dim": [64, 96, 128],
    "dtype": ["bf16", "f16"],
    "tokens": [1, 2, 3, 4],
    "layout": ["flash", "hnd", "shuffle"],
    "block_size": [4, 16],
}
PAIRS = '[[cases]]\nop = "rope_cache"\npairs = 1\n' + "".join(f"{k} = {v}\n" for k, v in AXES.items())


def test_pairwise_coverage_needs_fewer_cases_than_the_product(lanecheck, tmp_path):
    configs = [
        c["config"] for c in lanecheck("list", "--matrix", write_text_file(tmp_path, PAIRS)).report["cases"]
    ]
    assert len(configs) < 30
    for a, b in itertools.combinations(AXES, 2):
        impossible = {("shuffle", 4)} if (a, b) == ("layout", "block_size") else set()
        assert {(c[a], c[b]) for c in configs} == set(itertools.product(AXES[a], AXES[b])) - impossible


def test_adding_settings_preserves_cases(lanecheck, tmp_path):
    before = lanecheck("list", "--matrix", write_text_file(tmp_path, PAIRS)).out.splitlines()
    extended_matrix = PAIRS + '[[cases.added]]\nhead_dim = [256]\npairing = ["neox", "interleaved"]\n'
    run = lanecheck("list", "--matrix", write_text_file(tmp_path, extended_matrix))
    assert run.out.splitlines()[: len(before)] == before
    assert {c["config"]["tokens"] for c in run.report["cases"] if c["config"]["head_dim"] == 256} == {
        1,
        2,
        3,
        4,
    }


def test_target_selects_only_supported_cases(lanecheck, tmp_path):
    text = (
        '[[cases]]\nop = "rope_cache"\nkernel = "wave_per_head"\nhead_dim = [128, 136]\ncache_dtype = "fp8"'
    )
    matrix = write_text_file(tmp_path, text)
    assert lanecheck("list", "--matrix", matrix).out == "rope_cache cache_dtype=e4m3fn kernel=wave_per_head\n"
    wave64_cases = lanecheck("list", "--matrix", matrix, "--target", "gfx942").report["cases"]
    assert [(c["config"]["head_dim"], c["config"]["cache_dtype"]) for c in wave64_cases] == [
        (128, "e4m3fnuz"),
        (136, "e4m3fnuz"),
    ]


def test_settings_override_those_of_a_matrix(lanecheck, tmp_path):
    text = '[[cases]]\nop = "rope_cache"\nhead_dim = [32, 96]\ndtype = ["bf16", "f16"]\n'
    matrix = write_text_file(tmp_path, text + '[[cases]]\nop = "qk_norm_cache"')
    run = lanecheck(
        "verify", "rope_cache", "dtype=f16", "rotary_dim=64", "--matrix", matrix, "--backend", "emu"
    )
    assert (run.case["id"], run.case["verdict"]) == (
        "rope_cache dtype=f16 head_dim=96 rotary_dim=64",
        "exact",
    )
    (line,) = run.report["selection"]["left_out"]
    assert "(2): rotary_dim is 64" in line


def test_builtin_kernels_skip_other_conventions(lanecheck):
    cases = lanecheck("verify", "--backend", "emu", "--matrix", "conventions").report["cases"]
    assert {case["op"] for case in cases} == {"rope_cache", "qk_norm_cache", "paged_attention"}
    assert {(case["verdict"], "do not implement" in case["reason"]) for case in cases} == {("skipped", True)}


@pytest.mark.parametrize("settings", ["tokens=2048", "tokens=262144 window=4096"])
def test_a_long_context_within_the_work_limit_is_listed(lanecheck, settings):
    run = lanecheck("list", "paged_attention", "context=262144", "head_dim=64", *settings.split())
    assert "context=262144" in run.case["id"]


def test_a_glob_matches_default_settings(lanecheck):
    cases = lanecheck("list", "--op", "rope_cache", "--case", "*dtype=bf16*head_dim=128*").report["cases"]
    assert "rope_cache" in [c["id"] for c in cases]
    assert {c["config"]["head_dim"] for c in cases} == {128}


@pytest.mark.parametrize("topic", ["keys", "recipes"])
def test_a_listed_topic_takes_an_operator(lanecheck, topic):
    assert {row["op"] for row in lanecheck("list", topic, "rope_cache").report[topic]} == {"rope_cache"}
    lanecheck("list", topic, "rope_cache", "head_dim=96").assert_rejected("one operator and no settings")


@pytest.mark.parametrize("spelling", ["BF16", "bfloat16", "torch.bfloat16"])
def test_a_matrix_may_have_a_bom_crlf_and_dtype_aliases(lanecheck, tmp_path, spelling):
    text = f'[[cases]]\r\nop = "rope_cache"\r\ndtype = ["{spelling}", "fp16"]\r\nhead_dim = 96.0\r\n'
    path = tmp_path / "my matrix.toml"
    path.write_bytes(b"\xef\xbb\xbf" + text.encode())
    assert (
        lanecheck("list", "--matrix", path).out
        == "rope_cache head_dim=96\nrope_cache dtype=f16 head_dim=96\n"
    )


@pytest.mark.parametrize(
    ("text", "expected_texts"),
    [
        ('[[cases]]\nop = "rope_cache"\nhead_dims = 64', ["matrix.toml:1", 'unknown key "head_dims"']),
        ('[[cases]]\nop = "rope"', ['unknown operator "rope"']),
        ('[[cases]]\nop = "rope_cache"\nhead_dim = [64', ["matrix.toml:3"]),
        ('[[cases]]\nop = "rope_cache"\nhead_dim = []', ["head_dim is an empty list"]),
        ('[[cases]]\nop = "rope_cache"\npairs = "1"', ["without quotes"]),
        ('[[case]]\nop = "rope_cache"', ["[[cases]]"]),
        ('[[cases]]\nop = "rope_cache"\nrotary_dim = [64, 256]', ["rotary_dim is 256"]),
        (PAIRS + "rotary_dim = [64, 256]", ["no valid case has rotary_dim=256"]),
        (PAIRS + "size = [{ tokens = 1 }]", ["tokens is set by both"]),
    ],
)
def test_a_bad_matrix_is_rejected(lanecheck, tmp_path, text, expected_texts):
    lanecheck("list", "--matrix", write_text_file(tmp_path, text)).assert_rejected(*expected_texts)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("rope_cache head_dim=95", "rotary_dim is 95"),
        ("rope_cache head_dim=abc", 'head_dim is "abc"'),
        ("rope_cache tokens=0", 'tokens is "0"'),
        ("rope_cache colour=red", 'unknown key "colour"'),
        ("rope_cache dtype=f64", "must be one of bf16, f16"),
        ("rope_cache head_dim", "key=value"),
        ("rope_cache head_dim=136 kernel=wave_per_head", "no width"),
        ("rope_cache layout=shuffle block_size=4", "block_size"),
        ("rope_cache tokens=4000000 q_heads=1024 head_dim=4096", "the limit is 128"),
        ("paged_attention context=262144 tokens=262144", "the limit is 4.4e+12"),
        ("paged_attention query_dtype=fp8", "form=cached"),
        ("paged_attention data=near_eps", "qk_norm=1"),
        ("rope_cache padding_slot=0", "slots=padded"),
        ("rope_cache rope_theta=0.5", "greater than 1"),
        ("rope_cache colour=red --matrix smoke", 'unknown key "colour"'),
        ("rope_cache --op rope_cache", "not both"),
        ("paged_attention kernel=xqa --target gfx942", "kernel=xqa needs an NVIDIA GPU from sm80 on"),
        ("paged_attention kernel=flash block_size=8", "a block_size that is a multiple of 16"),
        ("--case nothing", "no case"),
        ("--case rope_cache --case nothing", 'matches "nothing"'),
        (
            "paged_attention head_dim=64 recipe=xqa",
            "paged_attention head_dim=64 recipe=xqa: recipe xqa does not",
        ),
        ("--matrix absent.toml", "no such file"),
        ("--target h100", "unknown target"),
        ("--shard 3/2", "--shard"),
        ("--colour", "--colour"),
    ],
)
def test_a_bad_selection_is_rejected(lanecheck, arguments, expected_text):
    lanecheck("verify", "--backend", "emu", *arguments.split()).assert_rejected(expected_text)


def test_a_missing_gpu_is_status_3(lanecheck):
    lanecheck("verify", "--backend", "cuda", CUDA_VISIBLE_DEVICES="").assert_rejected(status=3)


def test_probe_agrees_with_the_emulator_on_a_sample(lanecheck):
    run = lanecheck("probe", "--backend", "emu", "--every", 383)
    assert run.status == 0, run.out
    assert len(run.report["units"]) == 18
    assert "only 2 of 512" in run.out


def test_bench_times_the_model_without_a_gpu(lanecheck):
    run = lanecheck("bench", "rope_cache", "tokens=2", "--backend", "cpu")
    assert run.status == 0
    assert run.case["bytes"] == 2 * 2 * (128 * (4 + 2 + 2) + 128 + 128 * (4 + 2 + 2 + 2))
