"""Eight streams of a Llama-3.1-8B shape go on across a restart, under the shipped unit and default timeouts.

The pauses are printed, not asserted. A GPU does not repeat a run bit for bit once it is batched differently,
so the answers are scored again afterwards. The yardstick is how far the tokens before the pause are from
those scores.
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

BEFORE, TOKENS = 100, 260
SCORES = {"logprobs": 0, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def model():
    folder = pathlib.Path(os.environ.get("TPD_TEST_CHECKPOINTS", harness.BUILD / "checkpoints"))
    return make_checkpoint.write(folder / "llama-3.1-8b", "llama-3.1-8b")


def disturbed_streams(service, disturb):
    options = SCORES | {"max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    bodies = [options | {"prompt": random.choices(range(100000), k=1000), "seed": seed} for seed in range(8)]
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(Caller(service.port, "/v1/completions", body)) for body in bodies]
        pid, exits = service.host_pid(), len(service.exits())
        harness.wait_for(lambda: all(caller.has_heard(BEFORE) for caller in callers), "every stream to begin")
        disturb(pid)
    assert len(service.exits()) == exits + 1
    return callers


def errors_around_the_pause(service, caller):
    answer = caller.answers[0]
    assert not answer.error
    parts = [choice["logprobs"] for choice in answer.choices if choice["logprobs"]]
    tokens = [int(token.removeprefix("token_id:")) for part in parts for token in part["tokens"]]
    assert len(tokens) == TOKENS
    again = service.post(
        "/v1/completions", prompt=caller.body["prompt"] + tokens, max_tokens=0, echo=True, **SCORES
    )
    streamed = [logprob for part in parts for logprob in part["token_logprobs"]]
    scored = again["choices"][0]["logprobs"]["token_logprobs"][-TOKENS:]
    errors = [abs(first - second) for first, second in zip(streamed, scored, strict=True)]
    pause = max(range(1, TOKENS), key=lambda at: answer.times[at] - answer.times[at - 1])
    return errors[:pause], errors[pause:]


def errors_across(service, name, disturb):
    callers = disturbed_streams(service, disturb)
    halves = [errors_around_the_pause(service, caller) for caller in callers]
    before, after = ([error for half in side for error in half] for side in zip(*halves, strict=True))
    print(f"{name}: the longest gap was {max(caller.answers[0].longest_gap for caller in callers):.2f} s")
    return after, before


@pytest.mark.parametrize("ranks", [1, 2])
def test_streams_go_on_with_the_kept_weights(ranks, model, tmp_path, assert_within_tolerance):
    devices = os.environ["TPD_TEST_DEVICES"].split(",")[:ranks]
    with Service(tmp_path, model, devices=devices) as service:
        for name, disturb in {
            "SIGKILL": lambda pid: os.kill(pid, signal.SIGKILL),
            "wedge": lambda _: service.drill("wedge", ranks - 1, phase="decode"),
        }.items():
            assert_within_tolerance(*errors_across(service, f"{name}, {ranks} ranks", disturb))
        assert service.log().count("(kept and verified)") == 2 * ranks
