"""Drafters with weights compute what PyTorch does, and those that do not fit are refused."""

import os
import subprocess

import numpy as np
import pytest

import drafting
import harness
import tiny_drafters
from drafting import CASES, LOGIT_STRIDE

TOLERANCE = 5e-4  # of a logit; the references have four decimals
ASSISTED = ("gemma", "untied_assistant")


def largest_error(expected, logits):
    errors = [
        abs(value - expected["rounds"][length]["logits"][place][token // LOGIT_STRIDE])
        for (length, place, token), value in logits.items()
        if length in expected["rounds"]
    ]
    assert len(errors) > 100
    return max(errors)


@pytest.mark.parametrize(
    ("target", "drafter", "ranks"), [(*case, ranks) for case in CASES for ranks in (1, 2)] + [(*ASSISTED, 4)]
)
def test_logits_and_drafts_are_pytorchs(tmp_path, target, drafter, ranks):
    expected, model = (
        drafting.reference(target, drafter),
        tiny_drafters.write_target(tmp_path / "model", target),
    )
    continuation, drafts, logits = drafting.observe(
        tmp_path,
        model,
        speculation=drafting.settings_for(tmp_path, drafter),
        devices=["cpu"] * ranks,
        cpu_threads=1,
    )
    assert continuation == expected["continuation"]
    assert largest_error(expected, logits) < TOLERANCE
    compared = [
        (drafts[length], want["drafts"]) for length, want in expected["rounds"].items() if drafts.get(length)
    ]
    assert len(compared) >= 5 and all(found == wanted[: len(found)] for found, wanted in compared)


def test_swapped_inputs_of_the_head_are_noticed(tmp_path):
    tensors = tiny_drafters.target_weights("hybrid")
    tensors["mtp.fc.weight"] = np.roll(tensors["mtp.fc.weight"], 128, axis=1)
    expected = drafting.reference("hybrid", "mtp")
    continuation, _, logits = drafting.observe(
        tmp_path, tiny_drafters.write_target(tmp_path / "model", "hybrid", tensors)
    )
    assert continuation == expected["continuation"] and largest_error(expected, logits) > 1


@pytest.mark.parametrize(
    "mistake", [{"dflash_config": {"mask_token_id": 300, "target_layer_ids": [1, 2]}}, {"is_causal": True}]
)
def test_a_wrong_tap_or_mask_is_noticed(tmp_path, mistake):
    model = tiny_drafters.write_target(tmp_path / "model", "dense")
    drafter = tiny_drafters.write_drafter(tmp_path / "drafter", "dflash", **mistake)
    expected = drafting.reference("dense", "dflash")
    continuation, _, logits = drafting.observe(tmp_path, model, speculation={"model": str(drafter)})
    assert continuation == expected["continuation"] and largest_error(expected, logits) > 0.1


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("pre_projection.weight", lambda matrix: np.roll(matrix, 128, axis=1)),  # the hidden row first
        ("post_projection.weight", np.zeros_like),  # nothing for the next draft
    ],
)
def test_a_mistake_in_an_assistant_is_noticed(tmp_path, name, spoil):
    tensors = tiny_drafters.drafter_weights(ASSISTED[1])
    model = tiny_drafters.write_target(tmp_path / "model", ASSISTED[0])
    drafter = tiny_drafters.write_drafter(
        tmp_path / "drafter", ASSISTED[1], tensors | {name: spoil(tensors[name])}
    )
    expected = drafting.reference(*ASSISTED)
    continuation, _, logits = drafting.observe(tmp_path, model, speculation={"model": str(drafter)})
    assert continuation == expected["continuation"] and largest_error(expected, logits) > 0.1


def test_a_large_head_drafts_in_8_bits(tmp_path):
    """One rank's head is large enough for that, and the halves of two ranks are not."""
    model = tiny_drafters.write_target(tmp_path / "model", "large_head")
    (tokens, _, coarse), (same_tokens, _, exact) = (
        drafting.observe(tmp_path / str(ranks), model, devices=["cpu"] * ranks, cpu_threads=1)
        for ranks in (1, 2)
    )
    firsts = [key for key in coarse.keys() & exact.keys() if key[1] == 0]  # later ones follow other drafts
    errors = np.array([coarse[key] - exact[key] for key in firsts])
    assert tokens == same_tokens and len(errors) > 100
    # Rounding to steps of 1/127 of the largest weight, which is 1.7 to 3 deviations, errs by 0.4 to 0.7%.
    assert 0.002 < errors.std() / np.std([exact[key] for key in firsts]) < 0.01


def check(folder, model, /, **speculation):
    config = harness.write_config(folder, model, harness.free_port(), speculation=speculation)
    return subprocess.run(
        [harness.TPD, "check", "--config", config], capture_output=True, text=True, timeout=120
    )


OWN = tiny_drafters.DRAFTERS["dflash2"]["dflash_config"]
MISFITS = {
    "its hidden_size is 256, and this model's is 128": {"hidden_size": 256},
    "its vocab_size is 400, and this model's is 320": {"vocab_size": 400},
    "its num_target_layers is 64, and this model's is 4": {"num_target_layers": 64},
    "target_layer_ids have 9": {"dflash_config": OWN | {"target_layer_ids": [0, 1, 9]}},
    "target_layer_ids must list": {"dflash_config": OWN | {"target_layer_ids": [0, -1]}},
    "tensor fc.weight is 128 by 384": {"dflash_config": OWN | {"target_layer_ids": [0, 1]}},
    "dflash_config has markov_rank": {"dflash_config": OWN | {"markov_rank": 256}},
    "block_size": {"dflash_config": OWN | {"block_size": 64}},
    "mask_token_id": {"dflash_config": OWN | {"mask_token_id": 320}},
    "conv_group_size must divide": {"dflash_config": OWN | {"conv_group_size": 48}},
    "it has no dflash_config": {"dflash_config": None},
}


def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "dense")
    for index, (message, change) in enumerate(MISFITS.items()):
        drafter = tiny_drafters.write_drafter(tmp_path / f"drafter-{index}", "dflash2", **change)
        result = check(tmp_path, model, model=str(drafter))
        assert (
            result.returncode == os.EX_CONFIG and message in result.stderr and str(drafter) in result.stderr
        )
    assert "is a drafter; name it in speculation.model" in check(tmp_path, tmp_path / "drafter-0").stderr
    for method, message in (
        ("mtp", "has no head for multi-token prediction"),
        ("draft", "needs speculation.model"),
    ):
        result = check(tmp_path, model, method=method)
        assert result.returncode == os.EX_CONFIG and message in result.stderr


def with_text(**changes):
    return {"text_config": tiny_drafters.ASSISTANT["text_config"] | changes}


ASSISTANT_MISFITS = {
    "its backbone_hidden_size is 256, and this model's is 128": {"backbone_hidden_size": 256},
    "its vocab_size is 400, and this model's is 320": with_text(vocab_size=400),
    "its sliding_window is 64, and this model's is 28": with_text(sliding_window=64),
    "its head size is 256, and this model's is 128": with_text(global_head_dim=256),
    "its number of KV heads is 4, and this model's is 2": with_text(num_key_value_heads=4),
    "hidden_size (160) must be": with_text(hidden_size=160),
    "num_kv_shared_layers is 2": with_text(num_kv_shared_layers=2),
    "use_ordered_embeddings": {"use_ordered_embeddings": True},
    "needs a text_config": {"text_config": None},
    "lm_head.weight": {"tie_word_embeddings": False},
}


def test_an_assistant_that_does_not_fit_is_refused_by_name(tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "gemma")
    tensors = tiny_drafters.drafter_weights("assistant")
    for index, (message, change) in enumerate(ASSISTANT_MISFITS.items()):
        drafter = tiny_drafters.write_drafter(tmp_path / f"drafter-{index}", "assistant", tensors, **change)
        result = check(tmp_path, model, model=str(drafter))
        assert result.returncode == os.EX_CONFIG, message
        assert message in result.stderr and str(drafter) in result.stderr

    fitting = tiny_drafters.write_drafter(tmp_path / "fitting", "assistant", tensors)
    assert "speculation: up to 4 drafts by assistant" in check(tmp_path, model, model=str(fitting)).stdout
    assert "is a drafter; name it in speculation.model" in check(tmp_path, fitting).stderr
    other = check(tmp_path, tiny_drafters.write_target(tmp_path / "other", "dense"), model=str(fitting))
    assert "an assistant for Gemma 4, and this model's type is qwen3" in other.stderr


def test_auto_takes_a_folder_then_a_whole_head_then_lookup(tmp_path):
    tensors = tiny_drafters.target_weights("hybrid")
    whole = tiny_drafters.write_target(tmp_path / "whole", "hybrid", tensors)
    assert "speculation: up to 3 drafts by mtp" in check(tmp_path, whole).stdout
    drafter = str(tiny_drafters.write_drafter(tmp_path / "drafter", "dflash2"))
    assert (
        "speculation: up to 7 drafts by dflash" in check(tmp_path, whole, model=drafter, max_tokens=12).stdout
    )

    del tensors["mtp.norm.weight"]
    broken = tiny_drafters.write_target(tmp_path / "broken", "hybrid", tensors)
    result = check(tmp_path, broken)
    assert "drafts by lookup" in result.stdout and "mtp.norm.weight" in result.stderr
    assert check(tmp_path, broken, method="mtp").returncode == os.EX_CONFIG
