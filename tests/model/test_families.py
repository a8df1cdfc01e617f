"""Gemma 4, gpt-oss and Mistral 3: mistakes that must show, names that must load, and equal bits.

test_kinds.py has their agreement with transformers.
"""

import concurrent.futures
import functools
import os
import subprocess

import numpy as np
import pytest

import harness
import parity
import tiny_families
import tiny_kinds
from drafting import ALWAYS, DRAFTED
from systemd_harness import NO_START_LIMIT, Service

weights = functools.cache(tiny_kinds.weights)


def early_error(tmp_path, name, tensors=None, **changes):
    """The largest over the start of the prompt, which is longer than any window here."""
    expected = parity.reference(name)
    model = tiny_kinds.write(tmp_path / "model", name, tensors or weights(name), **changes)
    with harness.Daemon(tmp_path, model, devices=["cpu"], cpu_threads=1, max_sequences=2) as daemon:
        tokens, scores = parity.complete(daemon, expected["prompt"][:40], 0)
    error = max(parity.errors({"scores": expected["scores"][: len(scores)]}, tokens, scores))
    print(f"largest error: {error:.1e}")
    return error


GEMMA_ROPES = tiny_families.GEMMA["rope_parameters"]
MINISTRAL_ROPE = tiny_families.KINDS["ministral3"]["text_config"]["rope_parameters"]
WRONG_SETTINGS = {
    "Gemma's window": ("gemma4_unified", {"sliding_window": 29}),
    "no soft cap": ("gemma4_unified", {"final_logit_softcapping": None}),
    "SiLU": ("gemma4_unified", {"hidden_activation": "silu"}),
    "all pairs turn": (
        "gemma4_unified",
        {"rope_parameters": GEMMA_ROPES | {"full_attention": {"rope_theta": 1000.0}}},
    ),
    "keys for values": ("gemma4_unified", {"attention_k_eq_v": True}),
    "gpt-oss's window": ("gpt_oss", {"sliding_window": 25}),
    "no clamp": ("gpt_oss", {"swiglu_limit": 1000}),
    "SiLU's slope": ("gpt_oss", {"swiglu_alpha": 1}),
    "queries do not grow": ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0}}),
}


@pytest.mark.parametrize(("name", "changes"), WRONG_SETTINGS.values(), ids=WRONG_SETTINGS)
def test_a_wrong_setting_is_far_outside_the_tolerance(tmp_path, name, changes):
    assert early_error(tmp_path, name, **changes) > 100 * parity.TOLERANCE


def halves_apart(weight):
    return np.concatenate([weight[..., ::2], weight[..., 1::2]], axis=-1)


# Each misreads the first tensor whose name has this ending, and no other.
MISREADINGS = {
    "one added to a norm": ("gemma4_moe", "post_attention_layernorm.weight", lambda weight: weight + 1),
    "layer's scale divides": ("gemma4_moe", "layer_scalar", np.reciprocal),
    "experts' scales divide": ("gemma4_moe", "per_expert_scale", np.reciprocal),
    "router's norm": ("gemma4_moe", "router.scale", np.ones_like),
    "no sinks": ("gpt_oss", "sinks", lambda sinks: sinks - 1000),
    "sinks counted twice": ("gpt_oss", "sinks", lambda sinks: sinks + np.log(2)),
    "not interleaved": ("gpt_oss", "gate_up_proj_bias", halves_apart),
    "bias added by two ranks": ("gpt_oss", "down_proj_bias", lambda bias: 2 * bias),
    "no router bias": ("gpt_oss", "router.bias", np.zeros_like),
}


@pytest.mark.parametrize(("name", "ending", "misread"), MISREADINGS.values(), ids=MISREADINGS)
def test_one_misread_tensor_is_far_outside_the_tolerance(tmp_path, name, ending, misread):
    key = next(key for key in weights(name) if key.endswith(ending))
    tensors = weights(name) | {key: misread(weights(name)[key])}
    assert early_error(tmp_path, name, tensors) > 100 * parity.TOLERANCE


@pytest.mark.parametrize(
    ("name", "usual", "saved"),
    [
        ("qwen3_5", "model.language_model.", "model.language_model.language_model.language_model."),
        ("gemma4_moe", "model.language_model.", "language_model.model."),
        ("gemma4_unified", "model.", ""),
        ("mistral3", "language_model.", "_orig_mod.base_model.model."),
        ("awq", "model.", "model.model."),
    ],
)
def test_tensors_load_under_the_prefixes_that_fine_tuning_tools_give_them(tmp_path, name, usual, saved):
    renamed = {key.replace(usual, saved, 1): tensor for key, tensor in weights(name).items()}
    assert renamed.keys() != weights(name).keys()
    assert early_error(tmp_path, name, renamed) < parity.TOLERANCE


def test_gemmas_experts_load_from_a_tensor_each_as_quantisers_save_them(tmp_path):
    tensors = dict(weights("gemma4_moe"))
    for stack in [key.removesuffix("down_proj") for key in tensors if key.endswith("experts.down_proj")]:
        gates, ups = np.split(tensors.pop(f"{stack}gate_up_proj"), 2, axis=1)
        for word, matrices in {"gate": gates, "up": ups, "down": tensors.pop(f"{stack}down_proj")}.items():
            tensors |= {f"{stack}{index}.{word}_proj.weight": matrix for index, matrix in enumerate(matrices)}
    assert tensors.keys() != weights("gemma4_moe").keys()
    assert early_error(tmp_path, "gemma4_moe", tensors) < parity.TOLERANCE


def test_a_tensor_under_two_unusual_prefixes_is_refused(tmp_path):
    tensors = dict(weights("mistral3"))
    tensors["module.norm.weight"] = tensors["language_model.model.norm.weight"]
    model = tiny_kinds.write(tmp_path, "mistral3", tensors)
    result = subprocess.run(
        [harness.TPD, "check", "--model", model, "--devices=cpu"], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == os.EX_CONFIG
    assert "module.norm.weight" in result.stderr and "either could be model.norm.weight" in result.stderr


def answers(daemon, name, clients):
    """Three requests that go past the window: their log-probabilities, and their cached tokens."""

    def ask(length):
        sampling = {"temperature": 0.9 if length % 2 else 0, "seed": 1, "ignore_eos": True, "logprobs": 2}
        sampling["logit_bias"] = dict.fromkeys(map(str, range(97, 100)), 15)  # so that lookup finds drafts
        prompt = parity.reference(name)["prompt"][length:][:length]
        answer = daemon.post("/v1/completions", prompt=prompt, max_tokens=20, **sampling)
        return answer["choices"][0]["logprobs"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    with concurrent.futures.ThreadPoolExecutor(clients) as executor:
        return tuple(zip(*executor.map(ask, [12, 41, 70]), strict=True))


@pytest.mark.parametrize("name", ["gemma4_moe", "gpt_oss"])
def test_batching_chunking_drafts_and_a_restart_change_no_bit(tmp_path, name):
    model = tiny_kinds.write(tmp_path / "model", name, weights(name))
    settings = {"devices": ["cpu", "cpu"], "cpu_threads": 2, "max_sequences": 4, "kv_cache_tokens": 1024}
    with harness.Daemon(tmp_path / "alone", model, speculation={"method": "off"}, **settings) as daemon:
        alone, _ = answers(daemon, name, clients=1)
    with Service(
        tmp_path, model, unit=NO_START_LIMIT, environment=ALWAYS, max_step_tokens=16, **settings
    ) as service:
        assert answers(service, name, clients=3) == (alone, (0, 0, 0))
        assert service.metric(DRAFTED) > 0
        service.kill()
        service.wait_for_exit(0)
        service.wait_until_ready()
        assert answers(service, name, clients=3) == (alone, (0, 32, 64))
