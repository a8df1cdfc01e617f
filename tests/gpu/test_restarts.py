"""Eight streams of a Llama-3.1-8B shape go on across a restart, under the shipped unit and default timeouts.

Their tokens and log-probabilities are those of undisturbed streams, bit for bit. The pauses are printed, not
asserted.
"""

import contextlib
import os
import pathlib
import random
import signal

import pytest

import harness
import make_checkpoint
from streams import Caller
from systemd_harness import Service

BEFORE = 100
SCORES = {"logprobs": 0, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def model():
    folder = pathlib.Path(os.environ.get("TPD_TEST_CHECKPOINTS", harness.BUILD / "checkpoints"))
    return make_checkpoint.write(folder / "llama-3.1-8b", "llama-3.1-8b")


def streams(service, tokens, disturb=None):
    """Each one's tokens with their log-probabilities, and the longest gap."""
    options = SCORES | {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    bodies = [
        options | {"prompt": random.Random(seed).choices(range(32000), k=1000), "seed": seed}
        for seed in range(8)
    ]
    with contextlib.ExitStack() as stack:
        pid, exits = service.host_pid(), len(service.exits())
        callers = [stack.enter_context(Caller(service.port, "/v1/completions", body)) for body in bodies]
        if disturb:
            harness.wait_for(
                lambda: all(caller.has_heard(BEFORE) for caller in callers), "every stream to begin"
            )
            disturb(pid)
    assert len(service.exits()) == exits + bool(disturb)
    answers = [caller.answers[0] for caller in callers]
    return [scored_tokens(answer, tokens) for answer in answers], max(
        answer.longest_gap for answer in answers
    )


def scored_tokens(answer, count):
    assert not answer.error
    parts = [choice["logprobs"] for choice in answer.choices if choice["logprobs"]]
    pairs = [pair for part in parts for pair in zip(part["tokens"], part["token_logprobs"], strict=True)]
    assert len(pairs) == count
    return pairs


def check_restarts(folder, model, ranks, tokens, **settings):
    devices = os.environ["TPD_TEST_DEVICES"].split(",")[:ranks]
    with Service(folder, model, devices=devices, **settings) as service:
        undisturbed, _ = streams(service, tokens)
        for name, disturb in {
            "SIGKILL": lambda pid: os.kill(pid, signal.SIGKILL),
            "wedge": lambda _: service.drill("wedge", ranks - 1, phase="decode"),
        }.items():
            answers, gap = streams(service, tokens, disturb)
            print(f"{name}, {ranks} ranks: the longest gap was {gap:.2f} s")
            assert answers == undisturbed and gap > 0.2  # no restart is as quick, so they were interrupted
        assert service.log().count("(kept and verified)") == 2 * ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_streams_go_on_with_the_kept_weights(ranks, model, tmp_path):
    check_restarts(tmp_path, model, ranks, tokens=260)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["fp8", "4-bit", "experts", "hybrid"])
def test_so_do_those_of_each_other_kind_of_model(kind, ranks, wide_models, tmp_path):
    """With so few layers, only long answers are sure to be still running when the fault comes."""
    check_restarts(
        tmp_path,
        wide_models(kind),
        ranks,
        tokens=2500,
        kv_cache_tokens=32768,
        max_context=4096,
        max_sequences=8,
    )
