"""`tpd check --gpu-memory` on the config.json files of published models."""

import copy
import dataclasses
import json
import re
import shutil
import subprocess

import pytest

import harness
import make_checkpoint

CONFIGS = harness.REFERENCE_DATA / "configs"
GIB = 1 << 30
EX_USAGE, EX_UNAVAILABLE, EX_CONFIG = 64, 69, 78


@dataclasses.dataclass
class Needs:
    """Worked out from each model's published description, not by tpd or its scripts."""

    weights: float  # bytes, of the language model alone
    token: int  # bytes of KV cache: layers that attend x KV heads x head size x (key, value) x 16 bits
    state: int = 0  # bytes: recurrent layers x (value heads x 128 x 128 + 3 x channels) x 32 bits


def fp8(parameters, unquantised):
    """A byte for each weight and four for each 128 of them; the embedding and the head stay 16 bits."""
    return (parameters - unquantised) * (1 + 4 / 128) + 2 * unquantised


SUPPORTED = {
    "Qwen--Qwen3-0.6B": Needs(2 * 0.596e9, 28 * 8 * 128 * 4),
    "Qwen--Qwen3-8B": Needs(2 * 8.191e9, 36 * 8 * 128 * 4),
    "Qwen--Qwen3-32B-FP8": Needs(fp8(32.762e9, 2 * 151936 * 5120), 64 * 8 * 128 * 4),
    "Qwen--Qwen3-30B-A3B": Needs(2 * 30.532e9, 48 * 4 * 128 * 4),
    "Qwen--Qwen3-30B-A3B-FP8": Needs(fp8(30.532e9, 2 * 151936 * 2048), 48 * 4 * 128 * 4),
    "Qwen--Qwen3.5-27B": Needs(2 * 26.896e9, 16 * 4 * 256 * 4, 48 * (48 * 128 * 128 + 3 * 10240) * 4),
    "Qwen--Qwen3.5-35B-A3B": Needs(2 * 34.661e9, 10 * 2 * 256 * 4, 30 * (32 * 128 * 128 + 3 * 8192) * 4),
    "meta-llama--Meta-Llama-3.1-8B": Needs(2 * 8.030e9, 32 * 8 * 128 * 4),
    "meta-llama--Meta-Llama-3.1-70B": Needs(2 * 70.554e9, 80 * 8 * 128 * 4),
    "google--gemma-4-26B-A4B": Needs(2 * 25.233e9, 25 * 8 * 256 * 4 + 5 * 2 * 512 * 4),
    # Its experts' biases are f32, and each of the two ranks has all of those that follow the sum.
    "openai--gpt-oss-20b": Needs(19.110e9 * 4.25 / 8 + 2 * 1.798e9 + 4 * 24 * 32 * 4 * 2880, 24 * 8 * 64 * 4),
}

NO_HEAD = "--set=speculation.method=lookup"
published = pytest.mark.skipif(not CONFIGS.is_dir(), reason=f"{CONFIGS} is absent")


def check(folder, *flags):
    command = [harness.TPD, "check", "--model", folder, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def config_alone(folder, name):
    shutil.copy(CONFIGS / f"{name}.json", folder / "config.json")
    return folder


def plan(folder, *flags):
    """The ranks' figures in bytes, and the tokens that the KV cache holds."""
    result = check(folder, *flags)
    assert result.returncode == 0, result.stderr
    tower = sum(map(float, re.findall(r"vision tower takes ([\d.]+) GiB", result.stdout))) * GIB
    ranks = [
        {
            name.strip("0123456789 "): float(size) * GIB
            for name, size in re.findall(r"[:,] ([\w ]+) ([\d.]+) GiB", line)
        }
        | {"state": sum(map(float, re.findall(r"states of ([\d.]+) MiB", line))) * (1 << 20)}
        | {"tower": tower}  # only the first has it, but all have a cache of one size
        for line in result.stdout.splitlines()
        if line.startswith("rank ")
    ]
    return ranks, int(re.search(r"KV cache of (\d+) tokens", result.stdout)[1])


@published
def test_every_published_configuration_is_listed_here():
    assert {path.stem for path in CONFIGS.glob("*.json")} == SUPPORTED.keys()


@published
@pytest.mark.parametrize("name", SUPPORTED)
def test_the_plan_for_two_gpus_matches_the_models_description(name, tmp_path):
    ranks, tokens = plan(config_alone(tmp_path, name), "--gpu-memory=96", "--devices=cuda:0,cuda:1", NO_HEAD)
    needs = SUPPORTED[name]
    assert len(ranks) == 2
    for rank in ranks:
        assert rank["weights"] == pytest.approx(needs.weights / 2, rel=0.003, abs=0.006 * GIB)
        assert rank["KV cache"] == pytest.approx(tokens * needs.token / 2, abs=0.006 * GIB)
        assert (rank["tower"] > GIB) == ("Qwen3.5" in name or "gemma" in name)
        assert rank["state"] == pytest.approx(needs.state / 2, rel=0.01)
        used = rank["weights"] + rank["activations"] + rank["KV cache"] + rank["tower"]
        # The rest of the allowed share is left for contexts and scratch.
        assert 0.97 < 0.9 * 96 - used / GIB < 1.3


@published
@pytest.mark.parametrize("name", ["Qwen--Qwen3-32B-FP8", "Qwen--Qwen3.5-35B-A3B"])
def test_the_plan_is_the_same_once_the_weights_are_there(name, tmp_path):
    whole = make_checkpoint.write_headers(
        tmp_path / "whole", json.loads((CONFIGS / f"{name}.json").read_text())
    )
    assert plan(whole, "--gpu-memory=80", NO_HEAD) == plan(
        config_alone(tmp_path, name), "--gpu-memory=80", NO_HEAD
    )


@published
@pytest.mark.parametrize(("gibibytes", "count"), [(24, 8), (48, 4), (80, 2), (192, 1)])
def test_without_devices_it_takes_the_fewest_gpus_that_hold_the_model(gibibytes, count, tmp_path):
    ranks, _ = plan(config_alone(tmp_path, "meta-llama--Meta-Llama-3.1-70B"), f"--gpu-memory={gibibytes}")
    assert len(ranks) == count


def context_of(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    result = check(folder, *flags)
    assert result.returncode == 0, result.stderr
    return int(re.search(r"context of (\d+) tokens", result.stdout)[1])


def test_a_hybrids_states_leave_a_small_gpu_room_for_a_long_context(tmp_path):
    config = make_checkpoint.SHAPES["qwen3.5-27b"] | {"quantization_config": make_checkpoint.AWQ}
    assert context_of(tmp_path, config, "--gpu-memory=24", "--devices=cuda:0") >= 36000


def test_a_window_in_every_layer_lets_any_context_fit(tmp_path):
    flags = ["--gpu-memory=24", "--devices=cuda:0"]
    mistral = {"model_type": "mistral", "max_position_embeddings": 1 << 20}
    assert context_of(tmp_path, mistral | {"sliding_window": None}, *flags) < 60000
    assert context_of(tmp_path, mistral | {"sliding_window": 4096}, *flags) == 1 << 20


@published
def test_a_host_of_a_group_plans_for_its_own_ranks(tmp_path):
    folder = config_alone(tmp_path, "meta-llama--Meta-Llama-3.1-70B")
    cluster = {"leader": "127.0.0.1:1", "hosts": 2, "host": 1, "secret_file": "unread"}
    flags = [f"--set=cluster.{key}={value}" for key, value in cluster.items()]
    ranks, tokens = plan(folder, "--gpu-memory=48")
    assert plan(folder, "--gpu-memory=48", *flags) == (ranks[2:], tokens)


@published
@pytest.mark.parametrize("flags", [["--gpu-memory=24", "--devices=cuda:0,cuda:1"], ["--gpu-memory=4"]])
def test_a_model_that_does_not_fit_is_told_what_it_needs(flags, tmp_path):
    result = check(config_alone(tmp_path, "meta-llama--Meta-Llama-3.1-70B"), *flags)
    assert result.returncode == EX_UNAVAILABLE
    assert "for weights and activations" in result.stderr and result.stderr.endswith("or add devices\n")


def test_gemmas_whole_context_needs_room_only_in_its_global_layers(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(make_checkpoint.SHAPES["gemma-4-31b"] | {"max_position_embeddings": 100000})
    )
    report = check(tmp_path, "--gpu-memory=96", "--devices=cuda:0").stdout
    taken = float(re.search(r"only the last 1024 tokens, so the whole context takes ([\d.]+) GiB", report)[1])
    window_and_step = 1024 + 2048
    assert taken * GIB == pytest.approx(100000 * (80 << 10) + window_and_step * (800 << 10), rel=0.005)


def test_other_architectures_are_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "nemotron_h"}))
    for flags in [], ["--gpu-memory=80"]:
        result = check(tmp_path, *flags)
        assert result.returncode == EX_CONFIG and "nemotron_h" in result.stderr


def test_it_plans_for_gpus_only(tiny_model):
    assert len(plan(tiny_model, "--gpu-memory=8")[0]) == 1
    assert check(tiny_model, "--gpu-memory=8", "--devices=cpu").returncode == EX_USAGE


def with_head(folder):
    config = copy.deepcopy(make_checkpoint.SHAPES["qwen3.5-27b"])
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_head_for_drafts_is_planned_unless_the_context_needs_its_room(tmp_path):
    folder, gpu = with_head(tmp_path), "--devices=cuda:0"
    ([whole], _), ([headless], _) = (plan(folder, gpu, "--gpu-memory=96", *more) for more in ([], [NO_HEAD]))
    # The head's own weights, and its copy of the LM head: a byte for each weight, and four for each 128.
    expected = 2 * 0.425e9 + 248320 * 5120 * (1 + 4 / 128)
    assert whole["weights"] - headless["weights"] == pytest.approx(expected, abs=0.02 * GIB)
    assert plan(folder, gpu, "--gpu-memory=62") == plan(folder, gpu, "--gpu-memory=62", NO_HEAD)


@pytest.mark.parametrize(("gibibytes", "fits"), [(60, False), (62, True)])
def test_a_head_that_was_left_out_is_offered_only_where_it_fits(gibibytes, fits, tmp_path):
    flags = [with_head(tmp_path), "--devices=cuda:0", f"--gpu-memory={gibibytes}"]
    said = check(*flags).stderr
    assert "drafting by lookup" in said and ("to use it anyway" in said) == fits
    assert ("drafts by mtp" in check(*flags, "--set=speculation.method=mtp").stdout) == fits


def test_a_plan_that_just_fails_blames_the_share_and_no_other_process(tmp_path):
    flags = [with_head(tmp_path), "--devices=cuda:0", "--gpu-memory=60", "--set=speculation.method=mtp"]
    result = check(*flags)
    assert result.returncode == EX_UNAVAILABLE
    assert "raise gpu_memory_fraction" in result.stderr and "another process" not in result.stderr
    assert check(*flags, "--set=gpu_memory_fraction=0.95").returncode == 0
