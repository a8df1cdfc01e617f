"""Daemons in network namespaces find each other, or say why they cannot."""

import contextlib
import json
import os
import random
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

import harness
import tiny
import tiny_drafters
from cluster_harness import CONTROL_PORT, SECRET, Network, address_of

LEADER_PORT = (address_of(0), CONTROL_PORT)
QUESTION = {"prompt": "Once", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def assert_serves(*hosts):
    for host in hosts:
        host.wait_until_ready()
    assert hosts[0].post("/v1/completions", **QUESTION)["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize(("early", "status"), [(0, "Waiting for host 1"), (1, "Connection refused")])
def test_either_host_may_start_late(early, status, pair, tmp_path, tiny_model):
    hosts = [pair.daemon(host, tmp_path, tiny_model) for host in range(2)]
    with hosts[early]:
        assert hosts[early].wait_for_status(status)["cluster"]["joined"] == 1
        assert hosts[early].request("GET", "/health") == (503, {"state": "waiting"})
        assert hosts[early].metric("tpd_cluster_hosts_joined") == 1
        with hosts[1 - early]:
            assert_serves(*hosts)


@pytest.mark.parametrize("host", [0, 1])
def test_waiting_keeps_extending_systemds_timeout(host, pair, tmp_path, tiny_model):
    """The watchdog extends it only while start-up advances, so this wait is no stall either."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0notify")
        systemd.settimeout(60)
        with pair.daemon(
            0, tmp_path, tiny_model, cluster={"host": host}, environment={"NOTIFY_SOCKET": "@notify"}
        ):
            messages = iter(lambda: systemd.recv(4096), None)
            for wanted in b"STATUS=Waiting for", b"EXTEND_TIMEOUT_USEC=", b"EXTEND_TIMEOUT_USEC=":
                assert any(message.startswith(wanted) for message in messages)


def test_a_host_that_leaves_or_is_cut_off_before_the_group_has_formed_costs_nothing(
    quartet, tmp_path, tiny_model
):
    hosts = [quartet.daemon(host, tmp_path, tiny_model) for host in range(4)]
    with hosts[0], hosts[1]:
        with hosts[2]:
            hosts[1].wait_for_status("Waiting for host 3")
            assert hosts[1].status()["cluster"]["joined"] == 3
        assert hosts[2].exit_code() == 0
        hosts[1].wait_for_status("Waiting for hosts 2, 3")
        quartet.cut(1)
        hosts[0].wait_for_status("Waiting for hosts 1, 2, 3")
        quartet.mend(1)
        with hosts[2], hosts[3]:
            assert_serves(*hosts)


def test_a_host_that_cannot_start_does_not_use_up_the_others_starts(pair, tmp_path, tiny_model):
    too_large = {
        "kv_cache_tokens": 1 << 30,
        "environment": {"NOTIFY_SOCKET": "@systemd"},
        "device_wait_s": 600,
    }
    with (
        pair.daemon(0, tmp_path, tiny_model) as leader,
        pair.daemon(1, tmp_path, tiny_model, **too_large) as follower,
    ):
        assert "lower max_context" in follower.wait_for_status("Cannot start: ")["status"]
        leader.wait_for_status("Waiting for the other hosts")
        leader.process.terminate()
        assert (leader.exit_code(), follower.exit_code()) == (0, os.EX_UNAVAILABLE)


def test_a_wrong_secret_is_named_on_both_sides(pair, tmp_path, tiny_model):
    with pair.daemon(0, tmp_path, tiny_model) as leader:
        with pair.daemon(1, tmp_path, tiny_model, secret=SECRET.upper()) as follower:
            follower.wait_for_status("the secrets differ")
            status = leader.wait_for_status(f"{address_of(1)} is refused: the secrets differ")
            assert status["cluster"]["joined"] == 1
        with pair.daemon(1, tmp_path, tiny_model, secret=SECRET.strip()) as follower:
            assert_serves(leader, follower)


def with_other_weights(folder):
    config = json.loads((tiny.write(folder) / "config.json").read_text())
    tensors = tiny.weights(config)
    tensors["model.layers.1.mlp.up_proj.weight"] = -tensors["model.layers.1.mlp.up_proj.weight"]
    tiny.write_weights(folder, tensors, config["torch_dtype"], tiny.FAMILIES[tiny.DEFAULT].shards)
    return folder


def test_each_difference_is_named_until_a_copy_of_the_model_joins(pair, tmp_path, tiny_model):
    other_epsilon = tiny.write(tmp_path / "epsilon", rms_norm_eps=0.001)
    differences = [
        (other_epsilon, {}, "config.json: rms_norm_eps is 0.001 on host 1 and 1e-5 on the leader"),
        (with_other_weights(tmp_path / "weights"), {}, "the digest of the weights is"),
        (tiny_model, {"devices": ["cpu", "cpu"]}, "the number of devices is 2 on host 1 and 1 on the leader"),
        (tiny_model, {"max_context": 99}, "max_context is 99 on host 1 and "),
        (tiny_model, {"cluster": {"hosts": 4}}, "cluster.hosts is 4 on host 1 and 2 on the leader"),
    ]
    with pair.daemon(0, tmp_path, tiny_model) as leader:
        for model, settings, words in differences:
            with pair.daemon(1, tmp_path, model, **settings) as follower:
                assert leader.wait_for_status(words)["state"] == "waiting"
                assert follower.wait_for_status(words)["state"] == "waiting"
        copy = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copyfile)
        with pair.daemon(1, tmp_path, copy) as follower:
            assert_serves(leader, follower)


def test_a_follower_that_is_refused_joins_once_the_leader_is_put_right(pair, tmp_path, tiny_model):
    with pair.daemon(1, tmp_path, tiny_model, max_sequences=7) as follower:
        with pair.daemon(0, tmp_path, tiny_model):
            follower.wait_for_status("max_sequences is 7 on host 1 and 256 on the leader")
        with pair.daemon(0, tmp_path, tiny_model, max_sequences=7) as leader:
            assert_serves(leader, follower)


def test_the_smallest_cache_is_the_groups(pair, tmp_path, tiny_model):
    with (
        pair.daemon(0, tmp_path, tiny_model, kv_cache_tokens=1024) as leader,
        pair.daemon(1, tmp_path, tiny_model, kv_cache_tokens=256) as follower,
    ):
        assert_serves(leader, follower)
        assert (leader.load()["page_count"], leader.load()["context"]) == (16, 256)
        assert (
            leader.post("/v1/completions", **QUESTION | {"prompt": [7] * 248})["usage"]["total_tokens"] == 256
        )


def speak_tls(connection):
    """As a scanner would: a proper handshake, without the secret."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.wrap_socket(connection).close()
    pytest.fail("a stranger finished the handshake")


PESTS = [
    lambda connection: None,
    lambda connection: connection.sendall(random.randbytes(5000)),
    lambda connection: connection.sendall(b"GET / HTTP/1.1\r\n\r\n"),
    lambda connection: connection.sendall(b"\x16\x03\x01\x3f\xff\x01"),  # a handshake that never goes on
    speak_tls,
]


@contextlib.contextmanager
def strangers():
    """Call the leader's port for as long as the block lasts, and keep many connections open."""
    calls, is_over = [], threading.Event()

    def pester():
        with contextlib.ExitStack() as stack:
            while not is_over.wait(0.001):
                if len(calls) % 500 == 0:
                    stack.close()
                with contextlib.suppress(OSError):
                    connection = stack.enter_context(socket.create_connection(LEADER_PORT, timeout=10))
                    calls.append(PESTS[len(calls) % len(PESTS)])
                    calls[-1](connection)

    thread = threading.Thread(target=pester)
    thread.start()
    try:
        yield calls
    finally:
        is_over.set()
        thread.join()


def test_strangers_disturb_neither_forming_nor_serving(pair, tmp_path, tiny_model):
    with pair.daemon(0, tmp_path, tiny_model) as leader, strangers() as calls:
        # Enough of them stall to take every place that the leader has for callers.
        harness.wait_for(lambda: len(calls) > 400, "the strangers to call")
        assert leader.status()["status"] == "Waiting for host 1"
        with pair.daemon(1, tmp_path, tiny_model) as follower:
            assert_serves(leader, follower)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(LEADER_PORT)
            assert len(leader.log().splitlines()) < 20


def test_a_follower_is_not_fooled_by_a_stranger_at_the_leaders_address(pair, tmp_path, tiny_model):
    with pair.daemon(1, tmp_path, tiny_model) as follower:
        with socket.create_server(LEADER_PORT) as impostor:
            impostor.settimeout(60)
            for _ in range(2):
                with impostor.accept()[0] as connection:
                    assert b"tpd" in connection.recv(4096)
                    connection.sendall(random.randbytes(5000))
        assert follower.status()["state"] == "waiting"
        with pair.daemon(0, tmp_path, tiny_model) as leader:
            assert_serves(leader, follower)


def test_a_leader_waits_for_its_address(pair, tmp_path, tiny_model):
    late = {"leader": f"192.0.2.77:{CONTROL_PORT}"}
    with pair.daemon(0, tmp_path, tiny_model, cluster=late) as leader:
        leader.wait_for_status(f"cannot listen on {late['leader']}")
        subprocess.run(["ip", "address", "add", "192.0.2.77/24", "dev", "net0"], check=True)
        with pair.daemon(1, tmp_path, tiny_model, cluster=late) as follower:
            assert_serves(leader, follower)


def test_a_name_will_do_for_the_leader(tmp_path, tiny_model):
    with Network(hosts=1) as network:
        sections = [{"leader": f"localhost:{CONTROL_PORT}", "hosts": 2, "host": host} for host in range(2)]
        with (
            network.daemon(0, tmp_path / "a", tiny_model, cluster=sections[0]) as leader,
            network.daemon(0, tmp_path / "b", tiny_model, cluster=sections[1]) as follower,
        ):
            assert_serves(leader, follower)


def test_cpu_ranks_on_different_machines_are_refused(pair, tmp_path, tiny_model):
    apart = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this process may not make mount namespaces")
    with (
        pair.daemon(0, tmp_path, tiny_model, wrapper=apart) as leader,
        pair.daemon(1, tmp_path, tiny_model) as follower,
    ):
        assert (leader.exit_code(), follower.exit_code()) == (os.EX_UNAVAILABLE, os.EX_CONFIG)
        assert "real hosts need GPUs" in follower.log() and "real hosts need GPUs" in leader.log()


def run(command, folder, model, cluster, **settings):
    (folder / "secret").write_text(settings.pop("secret", SECRET))
    section = {"leader": "127.0.0.1:1", "hosts": 2, "host": 1, "secret_file": str(folder / "secret")}
    config = harness.write_config(folder, model, harness.free_port(), cluster=section | cluster, **settings)
    return subprocess.run(
        [harness.TPD, command, "--config", config], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize(
    ("cluster", "settings", "words"),
    [
        ({"hosts": None}, {}, 'set "cluster.hosts"'),
        ({"host": 2}, {}, "numbered from 0 to 1"),
        ({"leader": None}, {}, 'set "cluster.leader"'),
        ({"leader": "nowhere"}, {}, "must be HOST:PORT"),
        ({"leader": "nowhere:70000"}, {}, "must be HOST:PORT"),
        ({"secret_file": None}, {}, "need a shared secret"),
        ({}, {"secret": "short\n"}, "openssl rand"),
        ({}, {"peer_all_reduce": True}, "only within one host"),
        ({"hosts": 4}, {"devices": ["cpu"] * 8}, "at most 16"),
        ({"hosts": 3}, {}, "3 hosts with 1 device"),
    ],
)
def test_a_wrong_configuration_is_not_retried(cluster, settings, words, tmp_path, tiny_model):
    result = run("serve", tmp_path, tiny_model, cluster, **settings)
    assert result.returncode == os.EX_CONFIG and words in result.stderr, result.stderr


def test_hosts_give_room_to_a_models_head_only_when_asked(tmp_path):
    model = tiny_drafters.write_target(tmp_path / "model", "hybrid", tiny_drafters.target_weights("hybrid"))
    assert "drafts by lookup" in run("check", tmp_path, model, {}).stdout
    assert "drafts by mtp" in run("check", tmp_path, model, {}, speculation={"method": "mtp"}).stdout


def test_check_plans_one_hosts_share_without_the_others(tmp_path, tiny_model):
    result = run("check", tmp_path, tiny_model, {})
    assert result.returncode == 0 and "rank 1 on cpu" in result.stdout, result.stderr
    assert "all-reduce" not in result.stdout
    assert run("check", tmp_path, tiny_model, {}, secret="short").returncode == os.EX_CONFIG
