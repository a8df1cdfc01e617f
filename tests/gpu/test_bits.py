"""The same request gives the same bits: tokens and log-probabilities are compared with `==`.

Each kind of model runs at a real width, with few layers. No batch is left to chance: each test also shows, by
the daemon's own counts, that the steps which it wants did happen. test_bits.c has each operation by itself.
"""

import random

import pytest

from harness import Daemon

# Every graph of up to 256 rows, nearly empty or full. Prompts fill the larger ones.
STEP_SIZES = [2, 3, 5, 9, 16, 17, 33, 64, 65, 97, 129, 193, 256]
TOKENS = 48
# Answers cross the ends of pages, of blocks of keys and of segments.
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (2300, 1, 100, 1000, 13, 250)]
SHORT = [prompt for prompt in PROMPTS if len(prompt) < 300]
ROOMY = {"kv_cache_tokens": 65536, "max_context": 4096, "prefix_cache": False}
ROOMY["speculation"] = {"method": "off"}  # so a step has one row for each stream
TIGHT = {"kv_cache_tokens": 2560, "max_context": 2560, "max_sequences": 8, "max_step_tokens": 72}


def ask(daemon, prompts, max_tokens=TOKENS, **options):
    """Each prompt's answer as (token, log-probability, alternatives), and how many tokens were cached."""
    request = {
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 3,
        "return_tokens_as_token_ids": True,
    } | options
    answer = daemon.post("/v1/completions", prompt=prompts, max_tokens=max_tokens, **request)
    parts = [choice["logprobs"] for choice in sorted(answer["choices"], key=lambda choice: choice["index"])]
    rows = [
        list(zip(part["tokens"], part["token_logprobs"], part["top_logprobs"], strict=True)) for part in parts
    ]
    return rows, answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def ids(rows):
    return [int(token.removeprefix("token_id:")) for token, _, _ in rows]


def answers_alone(daemon):
    answers = {tuple(prompt): ask(daemon, [prompt])[0][0] for prompt in PROMPTS}
    assert all(len(rows) == TOKENS for rows in answers.values())
    return lambda prompts: [answers[tuple(prompt)] for prompt in prompts]


def check_every_size_of_step(daemon, alone):
    for size in STEP_SIZES:
        prompts = [SHORT[i % len(SHORT)] for i in range(size)]
        steps = daemon.load()["steps"]
        assert ask(daemon, prompts)[0] == alone(prompts), f"{size} together"
        # Each runs in TOKENS steps in a row, so within fewer than twice that, some step held them all.
        assert daemon.load()["steps"] - steps < 2 * TOKENS
    assert ask(daemon, PROMPTS)[0] == alone(PROMPTS)


def check_scoring(daemon, alone):
    for prompt, rows in zip(PROMPTS, alone(PROMPTS), strict=True):
        (scored,), _ = ask(daemon, [prompt + ids(rows)], 0, echo=True)
        assert scored[-TOKENS:] == rows


def check_chunks_and_cache(daemon, alone):
    for prompt, rows in zip(PROMPTS, alone(PROMPTS), strict=True):
        assert ask(daemon, [prompt]) == ([rows], 0)
        again, cached = ask(daemon, [prompt])
        assert again == [rows] and cached >= len(prompt) - 32
        # What was generated comes back as a prompt, as in an agent's next turn.
        assert ask(daemon, [prompt + ids(rows[:40])], TOKENS - 40)[0] == [rows[40:]]


def check_preemption(daemon, expected):
    """Together they outgrow the cache. A hybrid's has room for states too, which the scheduler may borrow."""
    assert ask(daemon, SHORT * 2, len(expected[0]))[0] == expected * 2
    assert daemon.metric("vllm:num_preemptions_total") > 0


@pytest.mark.parametrize("gpu_settings", ["one-rank", "two-ranks", "portable"], indirect=True)
@pytest.mark.parametrize("kind", ["dense", "fp8", "4-bit", "experts", "hybrid", "fp8-cache"])
def test_an_answer_does_not_depend_on_how_it_was_computed(kind, gpu_settings, wide_models, tmp_path):
    if kind == "fp8-cache":
        kind, gpu_settings["kv_cache_type"] = "dense", "fp8"
    with Daemon(tmp_path / "roomy", wide_models(kind), **ROOMY, **gpu_settings) as daemon:
        alone = answers_alone(daemon)
        check_every_size_of_step(daemon, alone)
        check_scoring(daemon, alone)
        sampled = ask(daemon, [PROMPTS[0]], temperature=1, top_p=0.9, seed=5)[0]
        long_answers = ask(daemon, SHORT, 600)[0]
    with Daemon(tmp_path / "tight", wide_models(kind), **TIGHT, **gpu_settings) as daemon:
        check_chunks_and_cache(daemon, alone)
        assert ask(daemon, [PROMPTS[0]], temperature=1, top_p=0.9, seed=5)[0] == sampled
        check_preemption(daemon, long_answers)


def test_every_way_of_summing_over_the_ranks_gives_the_same_bits(group_settings, wide_models, tmp_path):
    """The sizes of these steps take one shot and two, through peer memory and through NCCL."""
    settings = ROOMY | group_settings | {"max_sequences": 8}
    with Daemon(tmp_path / "peers", wide_models("dense"), **settings) as daemon:
        alone = answers_alone(daemon)
        check_scoring(daemon, alone)
    assert "go through peer memory" in daemon.log()
    with Daemon(tmp_path / "nccl", wide_models("dense"), peer_all_reduce=False, **settings) as daemon:
        assert ask(daemon, PROMPTS)[0] == alone(PROMPTS)
