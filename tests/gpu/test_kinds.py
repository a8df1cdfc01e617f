"""Experts, recurrent layers, YaRN and quantised weights on the GPU, with one rank and with two. No PyTorch.

The truth is what transformers recorded in f32, and for other texts the CPU backend, once it has matched that
record. The yardstick is the recorded error of transformers itself in the same 16-bit type.
TPD_TEST_DEVICES=cpu,cpu rehearses this file without a GPU.
"""

import concurrent.futures
import random

import pytest

import parity
import tiny_kinds
from harness import Daemon

SMALL = {"max_sequences": 8, "kv_cache_tokens": 768, "max_context": 512, "max_step_tokens": 256}
SMALL["quantised_activations"] = False  # as for the yardstick
CROWD = [1, 2, 17, 64, 66, 131, 151, 200, 261, 300]  # prompts' lengths; together they outgrow the cache


def errors_on_the_record(daemon, name):
    expected = parity.reference(name)
    tokens, scores = parity.complete(daemon, expected["prompt"], len(expected["continuation"]))
    return list(parity.errors(expected, tokens, scores))


def errors_in_a_crowd(daemon, exact):
    def compare(length):
        prompt = random.Random(length).choices(range(256), k=length)
        # Scoring cuts a prompt into short chunks, so those of even length go in the usual way, unscored.
        tokens, scores = parity.complete(daemon, prompt, 60, temperature=1, seed=length, echo=length % 2 == 1)
        rows = parity.complete(exact, tokens, 0, logprobs=3)[1][-len(scores) :]
        tokens = tokens[-len(scores) - 1 :]
        pairs = [
            sorted(row.items(), key=lambda pair, token=token: pair[0] != token)
            for token, row in zip(tokens[1:], rows, strict=True)
        ]
        return list(parity.errors({"scores": pairs}, tokens, scores))

    with concurrent.futures.ThreadPoolExecutor(len(CROWD)) as pool:
        return [error for errors in pool.map(compare, CROWD) for error in errors]


def measure(folder, name, settings, **mistake):
    """The ratios of the mean and of the largest error to the yardstick's."""
    tensors = tiny_kinds.weights(name)
    right = tiny_kinds.write(folder / "right", name, tensors)
    served = tiny_kinds.write(folder / "wrong", name, tensors, **mistake) if mistake else right
    with Daemon(folder / "cpu", right, cpu_threads=4, **SMALL) as exact:
        assert parity.largest_error(exact, name) < parity.TOLERANCE
        with Daemon(folder / "gpu", served, **SMALL, **settings) as daemon:
            errors = errors_on_the_record(daemon, name) + errors_in_a_crowd(daemon, exact)
    ours, theirs = parity.summary(errors, tiny_kinds.has_experts(name)), parity.reference(name)["yardstick"]
    print(f"error of tpd: {ours}; of the yardstick: {theirs}")
    return ours["mean"] / theirs["mean"], ours["largest"] / theirs["largest"]


def is_within_tolerance(mean, largest):
    """As for the other families: see conftest.py."""
    return mean <= 1.25 and largest <= 2


@pytest.mark.parametrize("gpu_settings", ["one-rank", "two-ranks"], indirect=True)
@pytest.mark.parametrize("name", tiny_kinds.KINDS)
def test_each_kind_agrees_alone_and_in_a_crowd(tmp_path, name, gpu_settings):
    assert is_within_tolerance(*measure(tmp_path, name, gpu_settings))


@pytest.mark.parametrize("gpu_settings", ["one-rank"], indirect=True)
def test_one_expert_too_many_is_outside_the_tolerance(tmp_path, gpu_settings):
    assert not is_within_tolerance(*measure(tmp_path, "qwen3_moe", gpu_settings, num_experts_per_tok=4))


@pytest.mark.parametrize("gpu_settings", ["one-rank"], indirect=True)
@pytest.mark.parametrize("part", ["cache", "activations"])
def test_fp8_costs_no_more_than_on_the_cpu(tmp_path, request, part, gpu_settings, assert_within_tolerance):
    """The CPU backend rounds to FP8 at the same places, and is the yardstick."""
    if part == "cache":  # the tiny models' heads are too small for it
        model, rounding = request.getfixturevalue("trained_model"), SMALL | {"kv_cache_type": "fp8"}
    else:
        model, rounding = (
            tiny_kinds.write(tmp_path / "model", "fp8_blocks"),
            SMALL | {"quantised_activations": True},
        )
    with (
        Daemon(tmp_path / "exact", model, **SMALL) as exact,
        Daemon(tmp_path / "cpu", model, **rounding) as cpu,
        Daemon(tmp_path / "gpu", model, **rounding, **gpu_settings) as gpu,
    ):
        assert_within_tolerance(errors_in_a_crowd(gpu, exact), errors_in_a_crowd(cpu, exact))
