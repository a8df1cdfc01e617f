"""Two units as two hosts over real NCCL, which NCCL_HOSTID makes talk through sockets even on one GPU.

The truth is the CPU backend, whose activations are f32. The yardstick is the error that one daemon makes with
the same two ranks. TPD_TEST_DEVICES=cpu,cpu rehearses this without a GPU.
"""

import os
import random
import signal
import time

import pytest

import harness
from cluster_harness import Loopback, form_again, services, start

DEVICES = os.environ["TPD_TEST_DEVICES"].split(",")[:2]
ON_CPU = DEVICES[0] == "cpu"
SMALL = {"max_sequences": 2, "max_step_tokens": 64, "kv_cache_tokens": 4096, "gpu_memory_fraction": 1}
# Processes that share a GPU take turns on it, so every collective waits for a time slice.
SETTINGS = SMALL | {"watchdog": {"stall_timeout_s": 20, "start_timeout_s": 60}}
SCORES = {"logprobs": 0, "return_tokens_as_token_ids": True, "ignore_eos": True, "seed": 1}
PROMPT = random.Random(1).choices(range(256), k=400)


def tokens_and_scores(logprobs):
    return [int(token.removeprefix("token_id:")) for token in logprobs["tokens"]], logprobs["token_logprobs"]


def score(client, prompt, max_tokens=0):
    """The prompt with its continuation, and the log-probability of each token but the first."""
    answer = client.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, echo=True, **SCORES)
    tokens, scores = tokens_and_scores(answer["choices"][0]["logprobs"])
    return tokens, scores[1:]


@pytest.fixture(scope="module")
def errors_of(tmp_path_factory, tiny_model):
    """For scores of all but the first of some tokens: their errors, and one daemon's."""
    nccl = {"library": os.environ.get("TPD_TEST_NCCL", "libnccl.so.2")}
    with (
        harness.Daemon(tmp_path_factory.mktemp("exact"), tiny_model, cpu_threads=1, **SETTINGS) as exact,
        harness.Daemon(
            tmp_path_factory.mktemp("one"), tiny_model, devices=DEVICES, nccl=nccl, **SETTINGS
        ) as one,
    ):

        def measure(tokens, scores):
            truth = score(exact, tokens)[1]
            return [
                [abs(found - true) for found, true in zip(side, truth, strict=True)]
                for side in (scores, score(one, tokens)[1])
            ]

        yield measure


@pytest.fixture(scope="module")
def group(tmp_path_factory, tiny_model):
    def options_of(host):
        network = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
        return {"devices": [DEVICES[host]], "environment": network | {"NCCL_HOSTID": f"host-{host}"}}

    folder = tmp_path_factory.mktemp("group")
    with services(Loopback(2), folder, tiny_model, on_cpu=ON_CPU, options_of=options_of, **SETTINGS) as hosts:
        start(hosts)
        yield hosts


@pytest.fixture
def hosts(group):
    yield group
    for host in group:
        print(f"---- host {host.host}\n{host.log()}")


def test_two_hosts_agree_with_one_daemon(hosts, errors_of, assert_within_tolerance):
    assert ON_CPU or hosts[0].status()["versions"]["transport"].startswith("NCCL")
    assert_within_tolerance(*errors_of(*score(hosts[0], PROMPT, max_tokens=16)))


def tokens_in_a_second(leader):
    began = time.monotonic()
    leader.post("/v1/completions", prompt=[1], max_tokens=8, ignore_eos=True)
    return int(8 / (time.monotonic() - began))


@pytest.mark.parametrize("victim", [1, 0], ids=["follower", "leader"])
def test_a_stream_survives_sigkill(victim, hosts, errors_of, assert_within_tolerance):
    leader = hosts[0]
    tokens, scores = score(leader, PROMPT)
    # Long enough to be under way at the kill, however fast the ranks are.
    count = min(max(tokens_in_a_second(leader), 24), 3000)
    pid = hosts[victim].host_pid()
    with harness.Wire(leader.port) as wire:
        events = wire.begin_stream("/v1/completions", prompt=PROMPT, max_tokens=count, **SCORES)
        heard = [next(events) for _ in range(4)]
        began = time.monotonic()
        endings = form_again(hosts, lambda: os.kill(pid, signal.SIGKILL))
        print(f"the group was ready again after {time.monotonic() - began:.2f} s")
        print("the survivor recorded:", hosts[1 - victim].incidents()[-1]["message"])
        *heard, last = heard + list(events)

    assert endings == ["SIGKILL" if host.host == victim else os.EX_SOFTWARE for host in hosts]
    assert leader.metric("tpd_requests_resumed_total") == 1
    assert last == "[DONE]" and len({event["id"] for event in heard}) == 1
    for logprobs in filter(None, (event["choices"][0]["logprobs"] for event in heard)):
        more_tokens, more_scores = tokens_and_scores(logprobs)
        tokens, scores = tokens + more_tokens, scores + more_scores
    assert len(tokens) == len(PROMPT) + count
    assert_within_tolerance(*errors_of(tokens, scores))
