"""Experts, recurrent layers, YaRN and quantised weights give the log-probabilities of transformers."""

import functools

import numpy as np
import pytest

import checkpoint_layout
import harness
import parity
import tiny
import tiny_kinds
import tiny_quantised


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    return functools.cache(lambda name: tiny_kinds.write(root / name, name))


def serve(folder, model, ranks=1, **settings):
    settings = {"cpu_threads": ranks, "max_sequences": 2} | settings
    return harness.Daemon(folder, model, devices=["cpu"] * ranks, **settings)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", tiny_kinds.KINDS)
def test_each_kind_agrees_with_transformers(tmp_path, folders, name, ranks):
    with serve(tmp_path, folders(name), ranks) as daemon:
        error, same_text = parity.compare(daemon, name)
    print(f"largest error: {error:.1e}")
    assert error < parity.TOLERANCE
    assert same_text


def early_error(folder, model, name, **settings):
    """The largest over the start of the prompt, which is quick also under a sanitizer."""
    expected = parity.reference(name)
    with serve(folder, model, **settings) as daemon:
        tokens, scores = parity.complete(daemon, expected["prompt"][:40], 0)
    error = max(parity.errors({"scores": expected["scores"][: len(scores)]}, tokens, scores))
    print(f"largest error: {error:.1e}")
    return error


@pytest.mark.parametrize("name", ["fp8_hybrid", "awq_experts"])
def test_the_portable_kernels_agree_with_transformers(tmp_path, folders, name):
    portable = {"TPD_CPU_KERNELS": "portable"}
    assert early_error(tmp_path, folders(name), name, environment=portable, cpu_threads=3) < parity.TOLERANCE


@pytest.mark.parametrize("name", tiny_kinds.QUANTISED)
def test_quantised_tensors_are_the_bytes_that_the_formats_library_packed(name):
    digest = tiny_quantised.digest(tiny_kinds.weights(name), tiny_kinds.float_type(name))
    assert digest == parity.reference(name)["digest"]


def changed_rope(name, **changes):
    text = checkpoint_layout.text_config(tiny_kinds.KINDS[name])
    key = "rope_scaling" if "rope_scaling" in text else "rope_parameters"
    return name, {key: text[key] | changes}


WRONG_SETTINGS = {
    "one expert more": ("qwen3_moe", {"num_experts_per_tok": 4}),
    "not renormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "renormalised": ("qwen3_moe_fused", {"norm_topk_prob": True}),
    "RoPE's share": changed_rope("qwen3_5", partial_rotary_factor=0.5),
    "YaRN's amplitude": changed_rope("yarn", attention_factor=1.0),
    "YaRN's ramp": changed_rope("yarn", beta_fast=16.0),
    "YaRN's rounding": changed_rope("yarn_partial", truncate=True),
}


@pytest.mark.parametrize(("name", "changes"), WRONG_SETTINGS.values(), ids=WRONG_SETTINGS)
def test_a_wrong_setting_is_far_outside_the_tolerance(tmp_path, name, changes):
    error = early_error(tmp_path, tiny_kinds.write(tmp_path / "model", name, **changes), name)
    assert error > 100 * parity.TOLERANCE


def gates_apart(weight):
    """All the queries and then all the gates, where each head's query belongs beside its gate."""
    return weight.reshape(4, 2, 256, -1).swapaxes(0, 1).reshape(weight.shape)


# Each misreads the first tensor whose name has this ending, and no other.
MISREADINGS = {
    "gate for up": ("qwen3_moe_fused", "gate_up_proj", lambda weight: np.roll(weight, 192, axis=1)),
    "taps reversed": ("qwen3_5", "conv1d.weight", lambda weight: weight[:, :, ::-1]),
    "no decay bias": ("qwen3_5", "dt_bias", np.zeros_like),
    "gates apart": ("qwen3_5", "q_proj.weight", gates_apart),
    "one added to the gated norm": ("qwen3_5", "linear_attn.norm.weight", lambda weight: weight + 1),
    "shared expert's gate": ("qwen3_5_moe", "shared_expert_gate.weight", np.zeros_like),
    "blocks transposed": ("fp8_blocks", "o_proj.weight_scale_inv", np.transpose),
    "groups swapped": ("awq", "v_proj.scales", np.flipud),
    "zero points off by one": ("gptq", "down_proj.qzeros", lambda words: words + 0x11111111),
    "order reversed": ("gptq_ordered", "o_proj.g_idx", np.flip),
    "multiplied by what divides": ("compressed_mixture", "up_proj.weight_global_scale", np.reciprocal),
    "divided by what multiplies": ("modelopt_hybrid", "up_proj.weight_scale_2", np.reciprocal),
    "nibbles swapped": ("modelopt_experts", "o_proj.weight", lambda pairs: pairs >> 4 | pairs << 4),
    "exponents off by one": ("compressed_mixture", "1.mlp.up_proj.weight_scale", lambda powers: powers + 1),
    "gates before ups": (
        "gpt_oss_mxfp4",
        "gate_up_proj_blocks",
        lambda rows: np.hstack([rows[:, ::2], rows[:, 1::2]]),
    ),
    "bytes swapped": ("compressed_asymmetric_hybrid", "o_proj.weight_zero_point", np.ndarray.byteswap),
}


@pytest.mark.parametrize(("name", "ending", "misread"), MISREADINGS.values(), ids=MISREADINGS)
def test_one_misread_tensor_is_far_outside_the_tolerance(tmp_path, name, ending, misread):
    tensors = tiny_kinds.weights(name)
    key = next(key for key in tensors if key.endswith(ending))
    if isinstance(tensors[key], tiny.Typed):
        tensors[key].values = misread(tensors[key].values)
    else:
        tensors[key] = misread(tensors[key])
    error = early_error(tmp_path, tiny_kinds.write(tmp_path / "model", name, tensors), name)
    assert error > 100 * parity.TOLERANCE
