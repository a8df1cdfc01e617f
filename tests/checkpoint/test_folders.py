"""Model folders as people have them: found, read as transformers reads them, or clearly refused."""

import json
import math
import os
import random
import shutil
import subprocess

import numpy as np
import pytest

import harness
import tiny
import tiny_kinds
import tiny_quantised
from tiny_families import GEMMA, GPT_OSS

DESCRIBE = harness.BUILD / "tests" / "checkpoint" / "tool_describe"
CACHE_VARIABLES = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"]
ABSENT = object()


def run(model, **variables):
    environment = {k: v for k, v in os.environ.items() if k not in CACHE_VARIABLES} | variables
    return subprocess.run(
        [DESCRIBE, model], capture_output=True, errors="replace", env=environment, timeout=60
    )


def describe(model, **variables):
    result = run(model, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(model, **variables):
    result = run(model, **variables)
    assert result.returncode == os.EX_CONFIG, result
    return result.stderr


def configure(folder, base, **changes):
    """Writes a config.json beside one token tensor, which is all that a description needs."""
    config = {key: value for key, value in (base | changes).items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_weights(folder, {"only": np.zeros((2, 2))}, "bfloat16")
    return folder


def config_of(name):
    return tiny.FAMILIES[name].config


def published(name):
    path = harness.REFERENCE_DATA / "configs" / f"{name}.json"
    if not path.exists():
        pytest.skip(f"{path} is not there")
    return json.loads(path.read_text())


# ---- Finding


def cache_snapshot(cache, source, commit):
    """Lays a model out as huggingface_hub does: a folder of relative links to blobs."""
    repository = cache / "models--some-org--tiny_1.0"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    shutil.copytree(source, repository / "blobs", dirs_exist_ok=True)
    for file in source.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    return snapshot


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", "."),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_the_first_cache_variable_that_is_set_wins(tmp_path, tiny_model, variable, below):
    snapshot = cache_snapshot(tmp_path / below, tiny_model, "abc123")
    later = CACHE_VARIABLES[CACHE_VARIABLES.index(variable) + 1 :]
    variables = {name: str(tmp_path / "elsewhere") for name in later} | {variable: str(tmp_path)}
    assert describe("some-org/tiny_1.0", **variables)["folder"] == str(snapshot)


def test_the_main_reference_chooses_among_snapshots(tmp_path, tiny_model):
    _, wanted, _ = (cache_snapshot(tmp_path, tiny_model, commit) for commit in ["aaa", "bbb", "ccc"])
    repository = wanted.parent.parent
    assert "tpd pull some-org/tiny_1.0" in refusal("some-org/tiny_1.0", HF_HUB_CACHE=str(tmp_path))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("bbb\n")
    assert describe("some-org/tiny_1.0", HF_HUB_CACHE=str(tmp_path))["folder"] == str(wanted)
    assert describe(repository)["folder"] == str(wanted)


def test_a_model_that_is_not_there_says_what_to_do(tmp_path, tiny_model):
    assert 'run "tpd pull org/absent"' in refusal("org/absent", HF_HOME=str(tmp_path))
    assert f"{tmp_path}/absent: No such file" in refusal(tmp_path / "absent")
    assert "give the folder" in refusal(tiny_model / "model.safetensors")
    assert "config.json: No such file" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"])
def test_the_fingerprint_follows_each_file(tmp_path, name):
    before = describe(tiny.write(tmp_path, "qwen2"))["fingerprint"]
    (tmp_path / "README.md").write_text("unrelated")
    assert describe(tmp_path)["fingerprint"] == before
    os.utime(tmp_path / name, (1, 1))
    assert describe(tmp_path)["fingerprint"] != before


@pytest.mark.parametrize(
    "name", ["preprocessor_config.json", "processor_config.json", "hf_quant_config.json"]
)
def test_the_fingerprint_follows_the_settings_of_images_and_quantisation(tmp_path, name):
    before = describe(tiny.write(tmp_path, "qwen2"))
    (tmp_path / name).write_text("{}")
    after = describe(tmp_path)
    assert after.pop("fingerprint") != before.pop("fingerprint")
    assert after == before


def test_the_digest_follows_the_tensors_and_not_their_files(tmp_path):
    def digest(name, tensors, shards):
        folder = tiny.write_folder(tmp_path / name, config_of("qwen3"), tensors, "bfloat16", shards)
        return describe(folder)["digest"]

    tensors = tiny.weights(config_of("qwen3"))
    assert digest("whole", tensors, 1) == digest("shards", tensors, 3)
    assert digest("whole", tensors, 1) != digest("other", tensors | {"model.norm.weight": np.ones(128)}, 1)


# ---- config.json


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("meta-llama--Meta-Llama-3.1-8B", (32, 8, 128, 131072, False)),
        ("meta-llama--Meta-Llama-3.1-70B", (64, 8, 128, 131072, False)),
        ("Qwen--Qwen3-0.6B", (16, 8, 128, 40960, True)),
        ("Qwen--Qwen3-8B", (32, 8, 128, 40960, False)),
        ("Qwen--Qwen3-32B-FP8", (64, 8, 128, 40960, False)),
        ("Qwen--Qwen3-30B-A3B-FP8", (32, 4, 128, 40960, False)),
        ("Qwen--Qwen3.5-27B", (24, 4, 256, 262144, False)),
        ("Qwen--Qwen3.5-35B-A3B", (16, 2, 256, 262144, False)),
        ("google--gemma-4-26B-A4B", (16, 2, 512, 262144, True)),
    ],
)
def test_published_configurations_are_read(tmp_path, name, sizes):
    model = describe(configure(tmp_path, published(name)))
    assert tuple(model[key] for key in ["heads", "kv_heads", "head_size", "max_positions", "tied"]) == sizes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "llama, mistral, ministral3, mistral3, qwen2"),
        ({"model_type": ABSENT}, "model_type is missing"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"model_type": "qwen3_next"}, "model_type qwen3_next"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type dynamic"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "lacks factor"),
        ({"rope_parameters": {"rope_type": 3}}, "RoPE type"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "each layer type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "lacks low_freq_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer type linear_attention"),
        ({"layer_types": ["full_attention"]}, "must list 2 layers"),
        ({"num_attention_heads": 0}, "num_attention_heads must be an integer"),
        ({"hidden_size": "128"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 10**30}, "num_hidden_layers must be an integer"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"head_dim": 33}, "must be even"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
    ],
)
def test_a_wrong_or_unsupported_setting_is_named(tmp_path, changes, cause):
    message = refusal(configure(tmp_path, config_of("qwen3"), **changes))
    assert "config.json" in message and cause in message


@pytest.mark.parametrize(
    ("base", "changes", "cause"),
    [
        (tiny_kinds.EXPERTS, {"num_experts": 2}, "num_experts_per_tok (3) is more than num_experts (2)"),
        (tiny_kinds.EXPERTS, {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        (tiny_kinds.EXPERTS, {"mlp_only_layers": ["0"]}, "mlp_only_layers must be"),
        (tiny_kinds.HYBRID, {"linear_num_value_heads": 6}, "not a multiple of linear_num_key_heads"),
        (tiny_kinds.HYBRID, {"layer_types": ["linear_attention"] * 3}, "without a full_attention layer"),
        (tiny_kinds.HYBRID, {"layer_types": ["sliding_attention"] * 3}, "layer type sliding_attention"),
        (tiny_kinds.HYBRID, {"attn_output_gate": False}, "attn_output_gate"),
        (tiny_kinds.HYBRID, {"head_dim": 12}, "an even number of a head's 12 elements"),
    ],
)
def test_a_wrong_setting_of_experts_or_of_a_hybrid_is_named(tmp_path, base, changes, cause):
    assert cause in refusal(configure(tmp_path, base, **changes))


AWQ, GPTQ, INT4 = tiny_quantised.AWQ, tiny_quantised.GPTQ, tiny_quantised.compressed_int4(128)
ORDERED_SCHEME = tiny_quantised.compressed_int4(128, actorder="group")["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "quark"}, "quantisation (quark)"),
        (tiny_quantised.modelopt("NVFP4_AWQ"), "quant_algo NVFP4_AWQ"),
        (tiny_quantised.modelopt("NVFP4", group_size=32), "group_size other than 16"),
        (
            tiny_quantised.modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "MXFP8"}}),
            "lm_head: the quant_algo MXFP8",
        ),
        (tiny_quantised.AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing auto_round:mlx"),
        (tiny_quantised.AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 2}}}, "lm_head: 2-bit integers"),
        (tiny_quantised.AUTO_ROUND | {"data_type": "mx_fp"}, "data_type mx_fp"),
        ({"load_in_4bit": True}, "quantisation (bitsandbytes)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "format e5m2"),
        (AWQ | {"version": "GEMV"}, "packing GEMV"),
        (AWQ | {"bits": 8}, "8-bit integers"),
        (AWQ | {"group_size": 16}, "group_size of 16"),
        (GPTQ | {"desc_act": True, "dynamic": {"+:.*mlp.*": {"group_size": 64}}}, "both 64 and 128"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 3}}}, "3-bit integers"),
        (GPTQ | {"checkpoint_format": "marlin"}, "packing marlin"),
        (INT4 | {"config_groups": INT4["config_groups"] | {"ordered": ORDERED_SCHEME}}, "or actorder"),
        (tiny_quantised.compressed(type="float", num_bits=4), "weights other than"),
        (
            INT4 | {"config_groups": {"all": {"format": "mxfp8-quantized", "weights": {}}}},
            "format mxfp8-quantized",
        ),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (INT4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_quantisation_is_refused_by_name(tmp_path, settings, cause):
    message = refusal(configure(tmp_path, config_of("qwen3"), quantization_config=settings))
    assert cause in message and "not supported" in message


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3, 99]}, "aAaaaA"),
        ({"model_type": "qwen3_5_text"}, "rrrarr"),
        ({"model_type": "qwen3_5_moe_text", "full_attention_interval": 3, "mlp_only_layers": [0]}, "RRARRA"),
    ],
)
def test_each_layer_gets_its_kind(tmp_path, config, layers):
    assert describe(configure(tmp_path, config, num_hidden_layers=6))["layers"] == layers


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}, [512] * 5 + [0, 512, 0]),
        ({"model_type": "gemma4_unified_text"}, [1024] * 5 + [0, 1024, 0]),
        ({"model_type": "gpt_oss"}, [128, 0] * 4),
        ({"model_type": "ministral3"}, [0] * 8),
    ],
)
def test_absent_keys_give_the_familys_windows(tmp_path, config, windows):
    assert describe(configure(tmp_path, config, num_hidden_layers=8))["windows"] == windows


def test_a_quarter_of_the_pairs_of_gemmas_global_heads_turn(tmp_path):
    model = describe(configure(tmp_path, {"model_type": "gemma4_unified_text"}))
    assert model["head_size"] == 512 and model["tied"]
    assert model["frequencies"] == pytest.approx([1e6 ** (-i / 256) for i in range(64)] + [0] * 192)


def test_gpt_oss_has_yarn_unless_it_says_otherwise(tmp_path):
    model = describe(configure(tmp_path, {"model_type": "gpt_oss"}))
    assert model["amplitude"] == pytest.approx(1 + 0.1 * math.log(32))
    assert model["frequencies"][-1] == pytest.approx(150000 ** (-31 / 32) / 32)


@pytest.mark.parametrize(
    ("base", "changes", "cause"),
    [
        (GEMMA, {"hidden_size_per_layer_input": ABSENT}, "hidden_size_per_layer_input, as in Gemma 4 E2B"),
        (GEMMA, {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA, {"hidden_activation": "gelu"}, "activation gelu"),
        (GEMMA, {"sliding_window": None}, "sliding_window"),
        (GEMMA, {"global_head_dim": 1024}, "global_head_dim"),
        (GEMMA, {"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "not a multiple"),
        (GEMMA, {"enable_moe_block": True}, "top_k_experts"),
        (GEMMA, {"rope_parameters": {"rope_theta": 10}}, "lacks an object sliding_attention"),
        (GEMMA, {"per_layer_config": {"0": {"head_dim": 128}}}, "per_layer_config"),
        (GEMMA, {"per_layer_config": {"1": {"intermediate_size": 128}}}, "per_layer_config"),
        (GEMMA, {"model_type": "gemma4_assistant"}, "is a drafter; name it in speculation.model"),
        (GPT_OSS, {"swiglu_limit": 0}, "swiglu_limit"),
        (tiny_kinds.KINDS["mistral3"], {"text_config": {"model_type": "mistral4"}}, "model_type is mistral4"),
        (
            {"model_type": "ministral3"},
            {"rope_parameters": {"llama_4_scaling_beta": 1}},
            "needs original_max",
        ),
    ],
)
def test_a_wrong_setting_of_gemma_gpt_oss_or_mistral3_is_named(tmp_path, base, changes, cause):
    assert cause in refusal(configure(tmp_path, base, **changes))


def test_the_end_tokens_of_a_nested_model_are_read(tmp_path):
    assert describe(configure(tmp_path, tiny_kinds.KINDS["qwen3_5"]))["end_tokens"] == [tiny.END_OF_TURN]


@pytest.mark.parametrize(
    ("settings", "positions", "amplitude"),
    [
        ({"factor": 4}, 8192, 1 + 0.1 * math.log(4)),
        ({"factor": None}, 4096, 1 + 0.1 * math.log(2)),
        ({"factor": 4, "mscale": 2, "mscale_all_dim": 2}, 8192, 1),
    ],
)
def test_yarn_lengthens_the_context_and_sets_the_amplitude(tmp_path, settings, positions, amplitude):
    rope = {"type": "yarn", "original_max_position_embeddings": 2048} | settings
    model = describe(configure(tmp_path, config_of("qwen3"), rope_scaling=rope))
    assert (model["max_positions"], model["amplitude"]) == (positions, pytest.approx(amplitude))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", (64, 64, 2048, 0)),
        ("mistral", (8, 64, 131072, 4096)),
        ("qwen2", (32, 64, 32768, 0)),
        ("qwen3", (32, 128, 32768, 0)),
        ("qwen3_moe", (4, 32, 32768, 0)),
        ("qwen3_5", (4, 256, 32768, 0)),
        ("qwen3_5_moe", (2, 256, 32768, 0)),
    ],
)
def test_absent_keys_take_the_defaults_of_transformers(tmp_path, family, expected):
    model = describe(configure(tmp_path, {"model_type": family, "num_attention_heads": 64}))
    assert (model["kv_heads"], model["head_size"], model["max_positions"], model["windows"][-1]) == expected


def test_both_spellings_of_rope_give_the_same_frequencies(tmp_path):
    old = config_of("llama3")
    parameters = old["rope_scaling"] | {"rope_theta": old["rope_theta"]}
    new = {"rope_parameters": parameters, "rope_scaling": ABSENT, "rope_theta": ABSENT}
    new |= {"dtype": "bfloat16", "torch_dtype": ABSENT}
    frequencies = describe(configure(tmp_path, old))["frequencies"]
    assert describe(configure(tmp_path, old, **new))["frequencies"] == frequencies
    assert describe(configure(tmp_path, old, rope_scaling=None))["frequencies"] != frequencies


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("mistral", {}, [24, 24]),
        ("mistral", {"sliding_window": None}, [0, 0]),
        ("llama3", {"sliding_window": 8}, [0, 0]),
        ("qwen2", {}, [0, 0, 40]),
        ("qwen2", {"use_sliding_window": False}, [0, 0, 0]),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}, [40, 0, 0]),
    ],
)
def test_each_layer_gets_its_window(tmp_path, name, changes, windows):
    assert describe(configure(tmp_path, config_of(name), **changes))["windows"] == windows


def test_generation_defaults_and_every_end_token_are_read(tmp_path):
    keys = ["temperature", "top_p", "min_p", "top_k", "end_tokens"]
    model = describe(configure(tmp_path, config_of("llama3"), eos_token_id=7))
    assert [model[key] for key in keys] == [1, 1, 0, 0, [7]]
    generation = {
        "temperature": 0.5,
        "top_p": 0.75,
        "min_p": 0.125,
        "top_k": 20,
        "eos_token_id": [9, 8, 9, -1],
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    model = describe(tmp_path)
    assert [model[key] for key in keys] == [0.5, 0.75, 0.125, 20, [9, 8, 7]]
    (tmp_path / "generation_config.json").write_text('{"top_p": 2}')
    assert "generation_config.json: top_p must be" in refusal(tmp_path)


# ---- Weight files


@pytest.mark.parametrize(("name", "stored"), [("llama3", "bf16"), ("llama2", "f16"), ("mistral", "f32")])
def test_the_tensors_decide_the_type_and_other_files_are_left_alone(tmp_path, name, stored):
    tiny.write(tmp_path, name)
    (tmp_path / "config.json").write_text(json.dumps(config_of(name) | {"torch_dtype": "float64"}))
    (tmp_path / "consolidated.safetensors").write_text("never opened")
    assert describe(tmp_path)["type"] == stored


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(LFS_POINTER), 'run "git lfs pull"'),
        (lambda path: path.write_bytes(b"<!DOCTYPE html><html>"), "not a safetensors file"),
        (lambda path: os.truncate(path, 0), "cut off"),
        (lambda path: os.truncate(path, 100), "cut off"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut off"),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "too long"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
def test_a_bad_shard_is_named_with_the_cause(tmp_path, damage, cause):
    shard = tiny.write(tmp_path, "llama2") / "model-00002-of-00003.safetensors"
    damage(shard)
    message = refusal(tmp_path)
    assert shard.name in message and cause in message


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("notes.txt", "", "tpd pull"),
        ("pytorch_model.bin", "", "pickles are not supported"),
        ("model-q4.gguf", "", "GGUF is not supported"),
        ("consolidated.safetensors", "", "transformers layout"),
        ("model-00001-of-00002.safetensors", "", "without the index"),
        ("model.safetensors.index.json", "{}", "no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "a file of that folder"),
    ],
)
def test_a_folder_without_usable_weights_says_why(tmp_path, name, text, cause):
    (configure(tmp_path, config_of("llama3")) / "model.safetensors").unlink()
    (tmp_path / name).write_text(text)
    assert cause in refusal(tmp_path)


def write_header(folder, text):
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(32))


def header_with(**changes):
    first = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    second = {"dtype": "I64", "shape": [2], "data_offsets": [16, 32]}
    return json.dumps({"first": first, "second": second | changes}).encode()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"[]", "no JSON object"),
        (b'{"first": ', "damaged header"),
        (b'{"first": 1}', "dtype (none)"),
        (header_with(dtype="F4"), "dtype F4"),
        (header_with(shape=None), "no shape"),
        (header_with(shape=[-2]), "shape is impossible"),
        (header_with(shape=[2**32, 2**32]), "shape is impossible"),
        (header_with(shape=[3]), "needs 24 bytes"),
        (header_with(data_offsets=[32, 16]), "data_offsets are impossible"),
        (header_with(data_offsets=[2**63 - 17, 2**63 - 1]), "data_offsets are impossible"),
        (header_with(data_offsets=[8, 24]), "overlaps another"),
        (header_with(data_offsets=[24, 40]), "follows a gap"),
    ],
)
def test_a_header_is_checked_against_its_file(tmp_path, header, cause):
    write_header(configure(tmp_path, config_of("llama3")), header)
    message = refusal(tmp_path)
    assert "model.safetensors" in message and cause in message


def test_a_header_with_any_byte_changed_is_read_or_refused(tmp_path):
    configure(tmp_path, config_of("llama3"))
    generator, outcomes = random.Random(1), set()
    for _ in range(60):
        header = bytearray(header_with())
        header[generator.randrange(len(header))] = generator.choice(b'09-e"[]{},: \0\xff')
        write_header(tmp_path, header)
        outcomes.add(run(tmp_path).returncode)
    assert outcomes == {0, os.EX_CONFIG}
