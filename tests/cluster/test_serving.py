"""A group without systemd: what it computes, and how every host ends when one of them does."""

import concurrent.futures
import contextlib
import json
import os
import re
import socket
import subprocess
import threading

import pytest

import harness
import parity
import tiny_kinds
from cluster_harness import CONTROL_PORT, HASTY, PATIENT, Network, address_of
from fault_harness import DRILLS, EX_SOFTWARE, EX_UNAVAILABLE, FAKE_NCCL, assert_blamed
from streams import Caller

# The engine takes no request while it waits for a probe.
NO_PROBES = PATIENT | {"probe_interval_s": 3600}
REQUESTS = [
    {"prompt": list(range(1, 280)) * 2, "temperature": 0, "echo": True, "logprobs": 3},
    {"prompt": "Once", "seed": 1, "n": 2, "logprobs": 2},
    {"prompt": "Twice", "seed": 2, "frequency_penalty": 1.5, "logit_bias": {"65": 4}},
    {"messages": [{"role": "user", "content": "So"}], "seed": 3, "response_format": {"type": "json_object"}},
]


def answers(client):
    def ask(body):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return client.post(path, max_tokens=24, **body)["choices"]

    with concurrent.futures.ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(ask, REQUESTS))


@pytest.fixture(scope="module")
def answers_of_four_ranks(tmp_path_factory, tiny_model):
    with harness.Daemon(tmp_path_factory.mktemp("alone"), tiny_model, devices=["cpu"] * 4) as daemon:
        return answers(daemon)


def blame(host):
    (incident,) = host.incidents()
    return incident["cause"], incident["host"], incident["rank"]


@pytest.mark.parametrize("hosts", [2, 4])
def test_a_group_answers_exactly_as_one_daemon_does(hosts, tmp_path, tiny_model, answers_of_four_ranks):
    with (
        Network(hosts) as network,
        network.group(tmp_path, tiny_model, devices=["cpu"] * (4 // hosts)) as group,
    ):
        assert answers(group[0]) == answers_of_four_ranks


def test_a_trained_model_on_three_hosts_agrees_with_transformers(tmp_path, trained_model):
    with Network(hosts=3) as network, network.group(tmp_path, trained_model, max_context=512) as group:
        expected = parity.reference(parity.TRAINED)
        tokens, scores = parity.complete(group[0], expected["prompt"][:12], 0)
        expected["scores"] = expected["scores"][: len(scores)]
        assert max(parity.errors(expected, tokens, scores)) < parity.TOLERANCE


def test_a_quantised_model_with_recurrent_states_spans_hosts_too(pair, tmp_path):
    model = tiny_kinds.write(tmp_path / "model", "fp8_hybrid")
    with pair.group(tmp_path, model, max_sequences=2) as (leader, _):
        error, same_text = parity.compare(leader, "fp8_hybrid")
    assert error < parity.TOLERANCE and same_text


def test_every_host_shows_the_group_and_followers_show_nothing_else(pair, tmp_path, tiny_model):
    with pair.group(tmp_path, tiny_model, devices=["cpu", "cpu"]) as (leader, follower):
        for host in leader, follower:
            status = host.status()
            assert [(rank["rank"], rank["host"]) for rank in status["ranks"]] == [
                (i, i // 2) for i in range(4)
            ]
            assert status["cluster"] == leader.status()["cluster"] | {"host": host.host}
            assert host.metric("tpd_cluster_hosts_joined") == host.metric("tpd_cluster_hosts") == 2
        harness.wait_for(lambda: leader.metric("tpd_rank_collectives_left_total", rank=3, host=1), "a pulse")
        shown = subprocess.check_output([harness.TPD, "status", "--url", leader.url], text=True)
        assert "2 of 2 hosts have joined" in shown and ", from rank 2" in shown

        for path in "/v1/completions", "/tokenize", "/admin/drill":
            status, answer = follower.request("POST", path, {"prompt": "Once"})
            assert status == 404 and "ask host 0" in answer["error"]["message"]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_host_ends_every_other(victim, quartet, tmp_path, tiny_model):
    with quartet.group(tmp_path, tiny_model) as group:
        group[victim].process.kill()
        group.pop(victim).exit_code()
        for host in group:
            assert host.exit_code() == EX_SOFTWARE
            assert blame(host) == ("host_lost", victim, victim)
            assert f"host_lost on host {victim} (rank {victim}, cpu)" in host.log()


def test_a_partition_ends_both_sides(pair, tmp_path, tiny_model):
    with pair.group(tmp_path, tiny_model, watchdog=HASTY) as group:
        pair.cut(1)
        for host in group:
            assert host.exit_code() == EX_SOFTWARE
            assert blame(host) == ("host_lost", 1 - host.host, 1 - host.host)
            assert "nothing has come from it" in host.log()


@contextlib.contextmanager
def go_between(port):
    """Passes one follower's connection on to the leader. The follower is heard while the event is set."""
    is_heard = threading.Event()
    is_heard.set()

    def copy(source, destination, wait):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and wait():
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)

    def serve():
        with (
            listener.accept()[0] as follower,
            socket.create_connection((address_of(0), CONTROL_PORT)) as leader,
        ):
            upward = threading.Thread(target=copy, args=(follower, leader, is_heard.wait), daemon=True)
            upward.start()
            copy(leader, follower, lambda: True)
            upward.join()

    with socket.create_server((address_of(0), port)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield is_heard


def test_a_token_waits_until_the_follower_has_confirmed_its_step(pair, tmp_path, tiny_model):
    detour = {"leader": f"{address_of(0)}:{CONTROL_PORT + 1}"}
    with (
        pair.daemon(0, tmp_path, tiny_model, watchdog=NO_PROBES) as leader,
        go_between(CONTROL_PORT + 1) as is_heard,
    ):
        leader.wait_for_status("Waiting for host 1")
        with pair.daemon(1, tmp_path, tiny_model, watchdog=NO_PROBES, cluster=detour):
            leader.wait_until_ready()
            before = leader.status()["ranks"][0]["steps_finished"]
            is_heard.clear()
            with Caller(leader.port, "/v1/completions", {"prompt": "Once", "max_tokens": 1}) as caller:
                harness.wait_for(lambda: leader.status()["ranks"][0]["steps_finished"] > before, "the step")
                # The leader's own rank has the token. These looks give the engine time to publish it wrongly.
                steps_published = [leader.load()["steps"] for _ in range(20)]
                was_answered = caller.has_heard()
                is_heard.set()
    assert not any(steps_published) and not was_answered
    assert caller.answers[0].usage["completion_tokens"] == 1


@pytest.mark.parametrize(("name", "rank"), [("abort-hang", 1), ("async-error", 2), ("device-fault", 3)])
def test_every_host_records_a_drill_alike(name, rank, pair, tmp_path, tiny_model):
    watchdog = (HASTY if DRILLS[name].waits_for_stall else PATIENT) | {"probe_interval_s": 0.05}
    with pair.group(tmp_path, tiny_model, devices=["cpu", "cpu"], watchdog=watchdog) as group:
        group[0].drill(name, rank)  # no request is running, so an idle probe meets it
        for host in group:
            assert host.exit_code() == EX_SOFTWARE
            (incident,) = host.incidents()
            assert_blamed(incident, name, rank)
            assert incident["host"] == rank // 2
            assert [each["abort"] == "remote" for each in incident["ranks"]] == [
                i // 2 != host.host for i in range(4)
            ]


def test_a_host_that_draws_other_tokens_is_found(pair, tmp_path, tiny_model):
    trigger = tmp_path / "trigger"
    faulty = {
        "program": harness.BUILD / "tests/engine/tool_faulty",
        "environment": {"FAULTY_DEFECT": "other-token", "FAULTY_TRIGGER": str(trigger)},
    }
    with pair.group(tmp_path, tiny_model, **faulty) as group:
        trigger.touch()
        assert group[0].request("POST", "/v1/completions", {"prompt": "Once"})[0] == 503
        for host in group:
            assert host.exit_code() == EX_SOFTWARE
            assert blame(host) == ("bad_result", 1, 1)


@pytest.mark.parametrize(("stopped", "codes"), [([0], [0, 69]), ([1], [69, 0]), ([1, 0], [0, 0])])
def test_stopping_any_host_lets_the_requests_finish(stopped, codes, pair, tmp_path, tiny_model):
    body = json.dumps({"prompt": "Once", "max_tokens": 50, "ignore_eos": True}).encode()
    with (
        pair.group(tmp_path, tiny_model, drain_timeout_s=60, watchdog=NO_PROBES) as group,
        harness.Wire(group[0].port) as wire,
    ):
        pair.cut(1)  # holds the request up until the hosts have been told to stop
        wire.send(harness.request_bytes("POST", "/v1/completions", body))
        harness.wait_for(lambda: group[0].load()["running"] + group[0].load()["waiting"], "the request")
        for host in stopped:
            group[host].process.terminate()
            group[host].wait_for_status("draining")
        pair.mend(1)

        status, _, answer = wire.read_answer()
        assert status == 200 and answer["usage"]["completion_tokens"] == 50
        assert [host.exit_code() for host in group] == codes
        assert not any(host.incidents() for host in group)


@pytest.mark.skipif(not FAKE_NCCL.exists(), reason="the build found no nccl.h")
def test_each_group_meets_at_a_fresh_nccl_id_from_its_leader(
    pair, tmp_path, tiny_model, answers_of_four_ranks
):
    over_nccl = {
        "devices": ["cpu", "cpu"],
        "program": harness.BUILD / "tests/cluster/tool_nccl_host",
        "environment": {
            "NCCL_TRANSPORT": str(FAKE_NCCL.with_name("libnccl-transport.so")),
            "NCCL_LIBRARY": str(FAKE_NCCL),
            "FAKE_NCCL_FOLDER": str(tmp_path),
            "NCCL_COMM_BLOCKING": "0",
            "NCCL_RUNTIME_CONNECT": "0",
        },
    }

    def meeting_of(group):
        (given,) = re.findall(r"gave out (\S+)", group[0].log())
        assert "gave out" not in group[1].log()
        for host in group:
            arrivals = sorted(re.findall(r"rank (\d) of 4 came to (\S+)", host.log()))
            assert arrivals == [(str(2 * host.host + i), given) for i in range(2)]
        return given

    with pair.group(tmp_path, tiny_model, **over_nccl) as group:
        first = meeting_of(group)
        group[0].drill("async-error", 3)
        for host in group:
            assert host.exit_code() == EX_SOFTWARE and host.log().count("ncclCommAbort of rank") == 2
    with pair.group(tmp_path, tiny_model, **over_nccl) as group:
        assert meeting_of(group) != first
        assert answers(group[0]) == answers_of_four_ranks
        group[0].process.terminate()
        assert [host.exit_code() for host in group] == [os.EX_OK, EX_UNAVAILABLE]
