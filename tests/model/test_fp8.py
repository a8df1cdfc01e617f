"""An FP8 cache and FP8 activations change results a little, and keep the promise of the same bits."""

import statistics

import pytest

import harness
import parity
import tiny_kinds

NAME = "fp8_blocks"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_kinds.write(tmp_path_factory.mktemp("fp8"), NAME)


@pytest.mark.parametrize("setting", [{"kv_cache_type": "fp8"}, {"quantised_activations": True}], ids=str)
def test_fp8_stays_near_transformers_and_does_not_depend_on_scheduling(tmp_path, model, setting):
    expected = parity.reference(NAME)
    prompt = expected["prompt"][:60]
    with harness.Daemon(tmp_path / "whole", model, cpu_threads=1, **setting) as daemon:
        tokens, scores = parity.complete(daemon, prompt, 8)
    recorded = {"scores": expected["scores"][: len(prompt) - 1]}
    error = statistics.fmean(parity.errors(recorded, prompt, scores[: len(prompt) - 1]))
    # FP8 has four bits fewer than bf16, in which transformers made the yardstick.
    assert parity.TOLERANCE < error < 16 * expected["yardstick"]["mean"]

    with harness.Daemon(tmp_path / "cut", model, cpu_threads=2, max_step_tokens=16, **setting) as daemon:
        assert parity.complete(daemon, tokens, 0) == (tokens, scores)
        for _ in range(2):  # the second time from the cache
            assert parity.complete(daemon, prompt, 8, echo=False) == (tokens, scores[-8:])
        assert daemon.metric("vllm:prefix_cache_hits_total") > 0
