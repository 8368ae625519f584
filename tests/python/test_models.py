"""--model, on configurations in the forms that Hugging Face has written."""

import json
import math
import os
import subprocess
from pathlib import Path

import lanecheck
import numpy as np
import pytest

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
GEMMA2 = {
    "model_type": "gemma2",
    "hidden_size": 4608,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "attn_logit_softcapping": 50.0,
    "query_pre_attn_scalar": 144,
    "sliding_window": 4096,
}


def write_config(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    return tmp_path / "config.json"


def make_config(path, op="rope_cache"):
    return lanecheck.cases(op, model=path, seed=0)[0].config


@pytest.mark.parametrize(
    ("config", "geometry"),
    [
        (LLAMA, (32, 8, 128, 128, "bf16")),
        (LLAMA | {"head_dim": None, "num_key_value_heads": None}, (32, 32, 128, 128, "bf16")),
        (LLAMA | {"head_dim": 80, "partial_rotary_factor": 0.4}, (32, 8, 80, 32, "bf16")),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.25}}, (32, 8, 128, 32, "bf16")),
        (LLAMA | {"rotary_pct": 0.5, "torch_dtype": "torch.float16"}, (32, 8, 128, 64, "f16")),
        (LLAMA | {"torch_dtype": None, "dtype": "float16"}, (32, 8, 128, 128, "f16")),
        (LLAMA | {"torch_dtype": "float32"}, (32, 8, 128, 128, "bf16")),
        (LLAMA | {"time_step_limit": [0.0, float("inf")]}, (32, 8, 128, 128, "bf16")),
        (LLAMA | {"multi_query": True}, (32, 1, 128, 128, "bf16")),
        ({"n_head": 16, "n_embd": 4096, "rotary_dim": 64}, (16, 16, 256, 64, "bf16")),
        ({"dtype": "float16", "hidden_size": 7, "text_config": GEMMA2}, (32, 16, 128, 128, "f16")),
    ],
)
def test_geometry(tmp_path, config, geometry):
    actual = make_config(write_config(tmp_path, config))
    assert (
        tuple(actual[key] for key in ("q_heads", "kv_heads", "head_dim", "rotary_dim", "dtype")) == geometry
    )


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("BF16", "bf16"), ("bfloat16", "bf16"), ("torch.bfloat16", "bf16"), ("fp16", "f16")],
)
def test_a_directory_with_a_file_from_windows(tmp_path, spelling, dtype):
    directory = tmp_path / "my model"
    directory.mkdir()
    text = json.dumps(LLAMA | {"torch_dtype": spelling}, indent=2).replace("\n", "\r\n")
    (directory / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert make_config(directory) == make_config(write_config(tmp_path, LLAMA | {"torch_dtype": dtype}))


def test_a_provided_setting_overrides_the_model(tmp_path):
    (case,) = lanecheck.cases(
        "qk_norm_cache", model=write_config(tmp_path, LLAMA | {"rms_norm_eps": 1e-5}), q_heads=8
    )
    assert [case.config[key] for key in ("q_heads", "kv_heads", "index_heads", "eps")] == [8, 8, 0, 1e-5]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "JSON object"),
        ({"text_config": {"hidden_size": 2560}}, "num_attention_heads is missing"),
        (GEMMA2 | {"head_dim": None}, "head_dim is missing"),
        (LLAMA | {"hidden_size": 4097}, "no multiple"),
        (LLAMA | {"num_key_value_heads": "8"}, "without quotes"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        (LLAMA | {"num_attention_heads": 0}, "positive integer"),
        (LLAMA | {"torch_dtype": "int4"}, "torch_dtype"),
        (LLAMA | {"kv_lora_rank": 512}, "latent attention"),
        (LLAMA | {"rope_theta": 1}, "rope_theta is 1"),
        (LLAMA | {"rope_scaling": "yarn"}, "must be an object"),
        (LLAMA | {"rope_parameters": {"rope_theta": "1e4"}}, "rope_parameters.rope_theta"),
        (LLAMA | {"rope_theta": 1e4, "rope_scaling": {"type": "yarn"}}, "original_max_position_embeddings"),
        (LLAMA | {"layer_types": [1]}, "layer_types"),
    ],
)
def test_a_bad_configuration(tmp_path, config, cause):
    with pytest.raises(ValueError, match=f"config.json: .*{cause}"):
        make_config(write_config(tmp_path, config))


def test_syntax_error_reports_line_number(command, tmp_path):
    (tmp_path / "config.json").write_text('{\n"a": 1,\n}')
    run = command("list", "--model", tmp_path / "config.json")
    assert (run.returncode, len(run.stderr.splitlines())) == (2, 1)
    assert "line 3" in run.stderr


def test_verify_runs_the_model_and_reports_omissions(command, tmp_path):
    model = write_config(tmp_path, {"hidden_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1})
    run = command("verify", "--model", model, "--backend", "emu")
    assert run.returncode == 0, run.stdout + run.stderr
    assert {(case["verdict"], case["config"]["head_dim"]) for case in run.cases} == {("exact", 96)}
    assert "qk_norm_cache cases is left out" in run.stderr


def test_attention_settings(tmp_path):
    actual = make_config(write_config(tmp_path, GEMMA2), "paged_attention")
    assert (actual["window"], actual["softcap"], actual["scale"]) == (4096, 50, 1 / 12)
    assert actual["context"] > 4096
    windows = {case.config["window"] for case in lanecheck.cases("paged_attention", model=tmp_path)}
    assert windows == {0, 4096}


@pytest.mark.parametrize(
    "disabled_options",
    [{"use_sliding_window": False}, {"sliding_window": None}, {"layer_types": ["full_attention"]}],
)
def test_a_window_that_is_off(tmp_path, disabled_options):
    assert make_config(write_config(tmp_path, GEMMA2 | disabled_options), "paged_attention")["window"] == 0


@pytest.mark.parametrize(
    ("config", "op", "expected"),
    [
        ({"rms_norm_eps": 1e-5}, "paged_attention", {"eps": 1e-5}),
        ({"attention_multiplier": 0.25}, "paged_attention", {"scale": 0.25}),
        ({"scale_attn_weights": False}, "paged_attention", {"scale": 1}),
        ({"use_bidirectional_attention": True}, "paged_attention", {"causal": 0}),
        ({"is_causal": False}, "paged_attention", {"causal": 0}),
        ({"model_type": "gpt_oss"}, "paged_attention", {"sinks": 1}),
        ({"model_type": "qwen3", "sliding_window": 64}, "paged_attention", {"qk_norm": 1, "window": 0}),
        ({"model_type": "qwen3"}, "qk_norm_cache", {"weight_offset": 0}),
        ({"model_type": "qwen3_next"}, "qk_norm_cache", {"weight_offset": 1, "rotary_dim": 32}),
        ({"model_type": "minimax_m3_vl_text", "index_n_heads": 8}, "qk_norm_cache", {"index_heads": 8}),
        ({"model_type": "glm4_moe", "use_qk_norm": True}, "paged_attention", {"qk_norm": 1}),
        ({"model_type": "glm4"}, "rope_cache", {"pairing": "interleaved", "rotary_dim": 64}),
        ({"rope_interleave": True}, "rope_cache", {"pairing": "interleaved"}),
        ({"num_key_value_heads": None, "attn_config": {"kv_n_heads": 4}}, "rope_cache", {"kv_heads": 4}),
        (
            {"model_type": "gemma3_text", "head_dim": 128},
            "paged_attention",
            {"scale": 1 / 16, "window": 4096, "rope_theta": 1e6, "qk_norm": 1},
        ),
        ({"model_type": "gemma4_text", "head_dim": 128}, "paged_attention", {"scale": 1}),
    ],
)
def test_settings_from_keys_and_model_type(tmp_path, config, op, expected):
    actual = make_config(write_config(tmp_path, {"text_config": LLAMA | config}), op)
    assert {key: actual[key] for key in expected} == expected


PAIR_INDICES = np.arange(64)
FREQUENCIES = 5e5 ** -(PAIR_INDICES / 64)
ROTATION_COUNTS = FREQUENCIES * 4096 / (2 * math.pi)
YARN_RANGE = 64 * np.log(4096 / (2 * math.pi) / np.array([32, 1])) / math.log(5e5)
YARN_GAIN = 1 + 0.1 * math.log(8)


@pytest.mark.parametrize(
    ("scaling", "multipliers", "gain"),
    [
        ({"rope_type": "default"}, 1, 1),
        ({"type": "dynamic"}, 1, 1),
        ({"type": "linear"}, 1 / 8, 1),
        (
            {"rope_type": "llama3", "low_freq_factor": 2, "high_freq_factor": 5},
            np.interp(ROTATION_COUNTS, [2, 5], [1 / 8, 1]),
            1,
        ),
        (
            {"rope_type": "yarn"},
            np.interp(PAIR_INDICES, [math.floor(YARN_RANGE[0]), math.ceil(YARN_RANGE[1])], [1, 1 / 8]),
            YARN_GAIN,
        ),
        (
            {"rope_type": "yarn", "truncate": False, "attention_factor": 1.5},
            np.interp(PAIR_INDICES, YARN_RANGE, [1, 1 / 8]),
            1.5,
        ),
    ],
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_tables_have_the_models_angles(tmp_path, key, scaling, multipliers, gain):
    parameters = {"factor": 8, "original_max_position_embeddings": 4096} | scaling
    config = LLAMA | {"rope_theta": 5e5, "max_position_embeddings": 5000, key: parameters}
    recorded = {}

    def record_inputs(inputs, outputs, params):
        recorded.update({name: tensor.copy() for name, tensor in inputs.items()})
        raise lanecheck.Unsupported

    model = write_config(tmp_path, config)
    lanecheck.cases("rope_cache", model=model, positions="large", table_dtype="f32")[0].verify(record_inputs)
    angles = np.outer(np.arange(5000), FREQUENCIES * multipliers)
    assert recorded["positions"].max() == 4999
    np.testing.assert_allclose(recorded["cos"], gain * np.cos(angles), rtol=0, atol=1e-7)
    np.testing.assert_allclose(recorded["sin"], gain * np.sin(angles), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"alibi": True}, "alibi"),
        ({"attention_chunk_size": 8192}, "attention_chunk_size"),
        ({"v_head_dim": 64}, "v_head_dim"),
        ({"model_type": "olmo2"}, "model_type olmo2"),
        ({"model_type": "llama4_text", "use_qk_norm": True}, "use_qk_norm"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, 'layer_types "chunked_attention"'),
        ({"is_causal": False, "sliding_window": 64}, "sliding_window"),
        ({"max_position_embeddings": 10**7}, "max_position_embeddings"),
        ({"rope_theta": 1e4, "rope_scaling": {"type": "xpos"}}, 'rope_type "xpos"'),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.factor"),
        (
            {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [16, 48]}},
            "rope_parameters.mrope_section",
        ),
        (
            {
                "rope_parameters": {
                    "full_attention": {"rope_theta": 1e6},
                    "sliding_attention": {"rope_theta": 1e4},
                }
            },
            "rope_parameters.sliding_attention",
        ),
    ],
)
def test_an_unapplied_key_is_named(command, tmp_path, config, name):
    run = command("list", "rope_cache", "--model", write_config(tmp_path, LLAMA | config))
    assert run.returncode == 0
    (line,) = run.stderr.splitlines()
    assert f"the model's {name} is not applied" in line


def test_disabled_features_are_not_reported(command, tmp_path):
    disabled = {"alibi": False, "attention_chunk_size": None, "rope_scaling": None, "v_head_dim": 128}
    run = command("list", "--model", write_config(tmp_path, LLAMA | disabled))
    assert (run.returncode, run.stderr) == (0, "")


def test_the_report_lists_unapplied_keys(command, tmp_path):
    command(
        "verify", "rope_cache", "--backend", "emu", "--model", write_config(tmp_path, LLAMA | {"alibi": True})
    )
    (line,) = json.loads((tmp_path / "report.json").read_text())["selection"]["left_out"]
    assert "alibi" in line


def list_model_cases(model, **options):
    program = Path(lanecheck.__file__).with_name("bin") / "lanecheck"
    # Without the size limit, an endless stream would exhaust the machine's memory.
    set_limit = "ulimit -v 614400"
    if "libasan" in os.environ.get("LD_PRELOAD", ""):  # It reserves terabytes of addresses.
        set_limit = 'export ASAN_OPTIONS="$ASAN_OPTIONS:hard_rss_limit_mb=600"'
    limit_memory = ["sh", "-c", f'{set_limit} && exec "$@"', "sh"]
    arguments = [*limit_memory, program, "list", "rope_cache", "--model", model, "--threads", "1"]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=120, **options)


def test_model_size_limit_applies_to_streams():
    process = list_model_cases("/dev/zero")
    assert process.returncode == 2
    assert "limit of 16 MiB" in process.stderr


def test_a_model_is_read_from_a_pipe():
    assert "q_heads=32" in list_model_cases("/dev/stdin", input=json.dumps(LLAMA)).stdout
