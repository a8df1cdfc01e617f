"""Whole models on the GPU against transformers, with one rank and with two real NCCL ranks.

The truth is transformers in f32. The yardstick is the error that transformers itself makes in the same 16-bit
type.
"""

import concurrent.futures
import functools
import json
import random
import re

import pytest
import safetensors.torch
import torch
import transformers

import make_checkpoint
import parity
import tiny
from harness import ROOT, Daemon


@functools.lru_cache(maxsize=2)
def reference_models(folder):
    is_half = json.loads((folder / "config.json").read_text()).get("torch_dtype") == "float16"
    narrow = torch.float16 if is_half else torch.bfloat16
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [
        load(folder, dtype=dtype, attn_implementation="eager").cuda() for dtype in (torch.float32, narrow)
    ]


@torch.no_grad()
def reference_logprobs(model, tokens):
    ids = torch.tensor([tokens], device="cuda")
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()


def generate(daemon, prompt, count, echo=True):
    """The prompt with its continuation, and the log-probability of each token but the first.

    Without `echo` the prompt goes in whole chunks, which is the usual way, and is not scored.
    """
    answer = daemon.post(
        "/v1/completions",
        prompt=prompt,
        max_tokens=count,
        seed=len(prompt),
        top_p=0.9,
        ignore_eos=True,
        echo=echo,
        logprobs=0,
        return_tokens_as_token_ids=True,
    )["choices"][0]["logprobs"]
    tokens = [int(token.removeprefix("token_id:")) for token in answer["tokens"]]
    tokens = tokens if echo else prompt + tokens
    assert tokens[: len(prompt)] == prompt and len(tokens) == len(prompt) + count
    return tokens, torch.tensor(answer["token_logprobs"][1 if echo else 0 :])


def errors(folder, sequences):
    exact, narrow = (
        torch.cat([reference_logprobs(model, tokens)[-len(scored) :] for tokens, scored in sequences])
        for model in reference_models(folder)
    )
    ours, theirs = (torch.cat([logprobs for _, logprobs in sequences]) - exact).abs(), (narrow - exact).abs()
    return ours.tolist(), theirs.tolist()


def prompts(lengths):
    return [random.Random(length).choices(range(256), k=length) for length in lengths]


def generate_together(daemon, lengths, count):
    with concurrent.futures.ThreadPoolExecutor(len(lengths)) as pool:
        return list(pool.map(lambda prompt: generate(daemon, prompt, count), prompts(lengths)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda family: tiny.write(root / family, family))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_agrees_alone_and_in_a_crowd(
    family, folders, gpu_settings, tmp_path, assert_within_tolerance
):
    # The crowd outgrows the cache, so it is chunked and preempted.
    with Daemon(tmp_path, folders(family), max_sequences=32, kv_cache_tokens=2048, **gpu_settings) as daemon:
        sequences = generate_together(daemon, [700], 40) + generate_together(daemon, range(1, 120, 5), 90)
    assert "peer_all_reduce is not used" not in daemon.log()
    assert_within_tolerance(*errors(folders(family), sequences))


@pytest.mark.whole_gpu
def test_a_wrong_rope_base_is_outside_the_tolerance(folders, tmp_path, assert_within_tolerance):
    wrong = tiny.write(tmp_path / "wrong", "llama3", rope_theta=400000.0)
    with Daemon(tmp_path, wrong, devices=["cuda:0"], max_sequences=1) as daemon:
        found = errors(folders("llama3"), generate_together(daemon, [300], 20))
    with pytest.raises(AssertionError):
        assert_within_tolerance(*found)


def test_trained_weights_agree(trained_model, tmp_path, assert_within_tolerance):
    """Unlike seeded ones, they have outliers."""
    text = (ROOT / "docs/architecture.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(trained_model)(text).input_ids
    with Daemon(tmp_path, trained_model, devices=["cuda:0"], kv_cache_tokens=8192) as daemon:
        sequences = [generate(daemon, tokens[:length], 100) for length in (20, 300, 2200)]
    assert_within_tolerance(*errors(trained_model, sequences))


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return make_checkpoint.write(tmp_path_factory.mktemp("wide"), "llama-3.1-8b", num_hidden_layers=2)


def test_layers_of_a_real_width_agree_and_repeat_exactly(
    wide_model, gpu_settings, tmp_path, assert_within_tolerance
):
    with Daemon(tmp_path, wide_model, kv_cache_tokens=16384, prefix_cache=False, **gpu_settings) as daemon:
        sequences = generate_together(daemon, [3000, 500, 33], 60)
        (first,), (second,) = (generate_together(daemon, [10], 200) for _ in range(2))
        after_chunks = generate(daemon, sequences[0][0], 60, echo=False)
    assert first[0] == second[0] and first[1].equal(second[1])
    assert_within_tolerance(*errors(wide_model, [*sequences, first, after_chunks]))


@pytest.mark.parametrize("kind", ["dense", "experts", "hybrid"])
def test_each_size_of_group_agrees_with_equal_bits_on_both_paths(kind, group_settings, wide_models, tmp_path):
    settings = group_settings | {"kv_cache_tokens": 16384, "max_sequences": 32}
    found = {}
    for peers in True, False:
        with Daemon(tmp_path / str(peers), wide_models(kind), peer_all_reduce=peers, **settings) as daemon:
            found[peers] = generate_together(daemon, range(1, 120, 5), 30)
            found[peers].append(generate(daemon, *prompts([1500]), 60, echo=False))
        assert ("go through peer memory" in daemon.log()) == peers
    for (tokens, logprobs), (same_tokens, same_logprobs) in zip(*found.values(), strict=True):
        assert tokens == same_tokens and logprobs.equal(same_logprobs)
    ours, theirs = (
        parity.summary(part, kind == "experts") for part in errors(wide_models(kind), found[True])
    )
    print(f"error of tpd: {ours}; of the yardstick: {theirs}")
    assert ours["mean"] <= 1.25 * theirs["mean"] and ours["largest"] <= 2 * theirs["largest"]


@pytest.mark.whole_gpu
def test_two_daemons_share_a_gpu_by_their_fractions(wide_model, tmp_path):
    settings = {"devices": ["cuda:0"], "gpu_memory_fraction": 0.25}
    (tmp_path / "second").mkdir()
    with (
        Daemon(tmp_path, wide_model, **settings) as first,
        Daemon(tmp_path / "second", wide_model, **settings) as second,
    ):
        answers = [generate(daemon, [1, 2, 3], 8)[0] for daemon in (first, second)]
    caches = [float(re.search(r"KV cache ([\d.]+) GiB", daemon.log())[1]) for daemon in (first, second)]
    assert answers[0] == answers[1]
    assert abs(caches[0] - caches[1]) < 2.1
    assert max(caches) < 0.25 * torch.cuda.mem_get_info()[1] / 2**30


@pytest.fixture(scope="module")
def wide_fp8_models(tmp_path_factory):
    """A quantised checkpoint, and its exact values for transformers."""
    stored = make_checkpoint.write(tmp_path_factory.mktemp("fp8"), "llama-3.1-8b-fp8", num_hidden_layers=2)
    tensors = {}
    for shard in stored.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(shard)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = name.removesuffix("_scale_inv")
        tensors[weight] = tensors[weight].float() * tensors.pop(name).float().kron(torch.ones(128, 128))
    exact = tmp_path_factory.mktemp("exact")
    safetensors.torch.save_file(tensors, exact / "model.safetensors", {"format": "pt"})
    (exact / "config.json").write_text(json.dumps(make_checkpoint.LLAMA3_8B | {"num_hidden_layers": 2}))
    return stored, exact


@pytest.mark.parametrize("gpu_settings", ["one-rank", "portable"], indirect=True)
def test_quantised_layers_of_a_real_width_agree(
    wide_fp8_models, gpu_settings, tmp_path, assert_within_tolerance
):
    stored, exact = wide_fp8_models
    with Daemon(
        tmp_path, stored, kv_cache_tokens=16384, quantised_activations=False, **gpu_settings
    ) as daemon:
        crowd = generate_together(daemon, range(1, 100, 5), 40) + generate_together(daemon, [10], 100)
        after_chunks = generate(daemon, *prompts([2500]), 1000, echo=False)
    assert_within_tolerance(*errors(exact, crowd))
    assert_within_tolerance(*errors(exact, [after_chunks]))
