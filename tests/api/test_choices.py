"""Penalties, biases, several choices and the prefix cache."""

import collections
import json

import pytest

import harness
import tiny

COMPLETIONS = "/v1/completions"
PLAIN = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1}


def steered(logprobs, generated, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    """OpenAI's rule. A shift moves a log-probability as it moves a logit."""
    counts = collections.Counter(generated)
    return {
        token: logprob
        + (logit_bias or {}).get(token, 0)
        - frequency_penalty * counts[token]
        - presence_penalty * (counts[token] > 0)
        for token, logprob in logprobs.items()
    }


def greedy(daemon, prompt=(1, 2, 3), **options):
    """The generated ids, and the likeliest ones with their log-probabilities at each step."""
    body = {"max_tokens": 60, "ignore_eos": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    answer = daemon.post(COMPLETIONS, prompt=prompt, temperature=0, **body | options)["choices"][0][
        "logprobs"
    ]

    def number(name):
        return int(name.removeprefix("token_id:"))

    tops = [{number(name): value for name, value in top.items()} for top in answer["top_logprobs"]]
    return [number(name) for name in answer["tokens"]], tops


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.4},
        {"presence_penalty": -0.3, "frequency_penalty": 2},
        {"logit_bias": {token: -1.5 for token in range(0, tiny.VOCABULARY, 2)}, "frequency_penalty": 0.2},
    ],
)
def test_penalties_and_biases_follow_openais_rule(daemon, options):
    tokens, tops = greedy(daemon, **options)
    for step, top in enumerate(tops):
        scores = steered(top, tokens[:step], **options)
        assert scores[tokens[step]] > max(scores.values()) - 1e-4
    assert tokens != greedy(daemon)[0]


def test_the_largest_biases_force_and_ban_a_token(daemon):
    first = greedy(daemon)[0][0]
    assert first not in greedy(daemon, logit_bias={first: -100})[0]
    assert set(greedy(daemon, logit_bias={tiny.VOCABULARY - 1: 100})[0]) == {tiny.VOCABULARY - 1}


def test_a_strong_repetition_penalty_skips_every_token_so_far_the_prompts_too(daemon):
    prompt = list(range(0, tiny.VOCABULARY, 3))
    tokens, tops = greedy(daemon, prompt, repetition_penalty=100, max_tokens=40)
    for step, top in enumerate(tops):
        assert tokens[step] == max(top.keys() - {*prompt, *tokens[:step]}, key=top.get)
    assert set(greedy(daemon, prompt, max_tokens=40)[0]) & set(prompt)


def test_each_choice_has_its_own_seed_and_a_prompt_is_counted_once(daemon):
    answer = daemon.post(COMPLETIONS, prompt=[1, 2, 3], n=4, seed=7, **PLAIN)
    choices = answer["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    assert len({choice["text"] for choice in choices}) == 4
    assert choices[:1] == daemon.post(COMPLETIONS, prompt=[1, 2, 3], seed=7, **PLAIN)["choices"]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 48)


@pytest.mark.parametrize("prompts", [["a", "the other one"], [[5], [6, 7, 8]]])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_list_of_prompts_is_answered_like_each_alone(daemon, prompts, max_tokens):
    body = PLAIN | {"temperature": 0, "echo": True, "max_tokens": max_tokens}
    alone = [daemon.post(COMPLETIONS, prompt=prompt, **body)["choices"][0] for prompt in prompts]
    body |= {"prompt": prompts, "n": 2, "stream_options": {"include_usage": True}}
    whole = daemon.post(COMPLETIONS, **body)
    assert whole["choices"] == [alone[index // 2] | {"index": index} for index in range(4)]

    *events, last = daemon.stream(COMPLETIONS, **body)
    assert last["usage"] == whole["usage"]
    for choice in whole["choices"]:
        chunks = [event["choices"][0] for event in events if event["choices"][0]["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
        assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The same weights, with other defaults, no prefix cache and a short queue."""
    folder = tmp_path_factory.mktemp("other")
    model = tiny.write(folder / "model", max_position_embeddings=131072)
    defaults = {"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.5}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    with harness.Daemon(
        folder, model, prefix_cache=False, max_sequences=2, max_queue=2, cpu_threads=1
    ) as running:
        yield running


def test_the_models_repetition_penalty_and_do_sample_are_defaults(daemon, other):
    body = PLAIN | {"prompt": list(range(100)), "max_tokens": 30}
    expected = daemon.post(COMPLETIONS, temperature=0, repetition_penalty=1.5, **body)["choices"]
    assert other.post(COMPLETIONS, **body)["choices"] == expected
    assert other.post(COMPLETIONS, repetition_penalty=1, **body)["choices"] != expected


def test_the_prefix_cache_is_counted_and_changes_no_text(daemon, other):
    body = PLAIN | {"prompt": list(range(200, 130, -1)), "seed": 1, "temperature": 1, "repetition_penalty": 1}
    names = ["vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"]
    before = [daemon.metric(name) for name in names]
    answers = [server.post(COMPLETIONS, **body) for server in [daemon, daemon, other, other]]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 64, 0, 0]
    assert all(answer["choices"] == answers[0]["choices"] for answer in answers)
    assert [daemon.metric(name) - old for name, old in zip(names, before, strict=True)] == [140, 64]


def test_each_choice_takes_a_place_in_the_queue_until_its_client_leaves(other):
    endless = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True}
    status, answer = other.request("POST", COMPLETIONS, endless | {"n": 5})
    assert (status, answer["error"]["param"]) == (400, "n")
    with harness.Wire(other.port) as wire:
        next(wire.begin_stream(COMPLETIONS, n=3, **endless))
        assert other.request("POST", COMPLETIONS, endless | {"n": 2})[0] == 429
    idle = {"running": 0, "waiting": 0, "pages_used": 0}
    harness.wait_for(lambda: idle.items() <= other.load().items(), "every choice to be freed")
    assert len(other.post(COMPLETIONS, prompt="a", n=4)["choices"]) == 4
