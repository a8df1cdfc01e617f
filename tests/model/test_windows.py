"""Sliding windows: pages behind them are freed, and the results stay bit-identical."""

import pytest

import harness
import parity
import tiny
import tiny_kinds


def serve(tmp_path, model, **settings):
    return harness.Daemon(tmp_path / "daemon", model, devices=["cpu"], cpu_threads=1, **settings)


def converse(daemon, prompt):
    """Two turns, with their log-probabilities, and how much of the second's prompt was cached."""
    request = {"temperature": 0, "ignore_eos": True, "logprobs": 2, "return_tokens_as_token_ids": True}
    first = daemon.post("/v1/completions", prompt=prompt, max_tokens=150, **request)["choices"][0]["logprobs"]
    longer = prompt + [int(token.removeprefix("token_id:")) for token in first["tokens"]] + prompt[:9]
    second = daemon.post("/v1/completions", prompt=longer, max_tokens=20, **request)
    return first, second["choices"][0]["logprobs"], second["usage"]["prompt_tokens_details"]["cached_tokens"]


# Mistral has a window in every layer, and Qwen2 in some. Gemma's two kinds of layer have different heads.
@pytest.mark.parametrize(("name", "cache_tokens"), [("mistral", 64), ("qwen2", 256), ("gemma4_moe", 256)])
def test_a_sequence_outgrows_the_cache_and_its_next_turn_hits(tmp_path, name, cache_tokens):
    write = tiny.write if name in tiny.FAMILIES else tiny_kinds.write
    model, prompt = write(tmp_path / "model", name), parity.reference(name)["prompt"][:100]
    with serve(tmp_path, model, prefix_cache=False) as daemon:
        *expected, _ = converse(daemon, prompt)
    with serve(tmp_path, model, kv_cache_tokens=cache_tokens, max_context=280, max_step_tokens=16) as daemon:
        *found, cached = converse(daemon, prompt)
        assert daemon.load()["preemptions"] == 0
    assert found == expected
    assert cached == 240
