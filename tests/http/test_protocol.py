"""HTTP/1.1 as clients and proxies really speak it, against the daemon."""

import contextlib
import json
import os
import pathlib
import resource
import socket
import subprocess

import pytest

import harness
from harness import Wire, request_bytes

BODY = json.dumps({"prompt": "xyz"}).encode()
TOKENS = list(b"xyz")
CHUNKED = {"Content-Length": None, "Transfer-Encoding": "chunked"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    with harness.Daemon(tmp_path_factory.mktemp("daemon"), tiny_model, cpu_threads=1) as running:
        yield running


@pytest.fixture
def wire(daemon):
    with Wire(daemon.port) as connection:
        yield connection


def chunked(body, size):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    return b"".join(b"%x;note=1\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\nA: b\r\n\r\n"


def test_one_connection_serves_answers_streams_and_errors(wire):
    assert wire.ask("POST", "/tokenize?query=ignored", BODY)[2]["tokens"] == TOKENS
    events = list(wire.begin_stream("/v1/completions", prompt="a", max_tokens=3, ignore_eos=True))
    assert len(events) == 4 and events[-1] == "[DONE]"
    assert wire.ask("POST", "/tokenize", b"{")[0] == 400
    assert wire.ask("GET", "/nowhere")[0] == 404
    assert wire.ask("GET", "http://tpd/health")[0] == 200


def test_pipelined_requests_are_answered_in_order(wire):
    slow = request_bytes("POST", "/v1/completions", {"prompt": "a", "max_tokens": 50, "ignore_eos": True})
    chunks = request_bytes("POST", "/tokenize", chunked(BODY, 5), CHUNKED)
    wire.send(slow + b"\r\n" + chunks + request_bytes("GET", "/health") + slow)
    assert wire.read_answer()[2]["usage"]["completion_tokens"] == 50
    assert wire.read_answer()[2]["tokens"] == TOKENS
    assert wire.read_answer()[2] == {"state": "ready"}
    assert wire.read_answer()[2]["usage"]["completion_tokens"] == 50


def test_a_request_may_arrive_a_byte_at_a_time(daemon, wire):
    wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in request_bytes("POST", "/tokenize", chunked(BODY, 7), CHUNKED):
        wire.send(bytes([byte]))
        assert daemon.is_healthy()  # so the loop has had a turn
    assert wire.read_answer()[2]["tokens"] == TOKENS


def test_an_upgrade_to_h2c_is_ignored_and_its_body_is_kept(wire):
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert wire.ask("POST", "/tokenize", chunked(BODY, 4), upgrade | CHUNKED)[2]["tokens"] == TOKENS
    assert wire.ask("GET", "/health", headers=upgrade)[0] == 200


def test_expect_continue_is_answered_before_the_body_is_sent(wire):
    wire.send(
        request_bytes("POST", "/tokenize", b"", {"Content-Length": len(BODY), "Expect": "100-continue"})
    )
    assert wire.read_head() == (100, {})
    wire.send(BODY)
    assert wire.read_answer()[2]["tokens"] == TOKENS


def test_head_has_no_body(wire):
    wire.send(request_bytes("HEAD", "/health"))
    assert wire.read_head()[0] == 200
    assert wire.ask("GET", "/health")[0] == 200


def test_a_wrong_method_is_told_the_right_one(wire):
    status, headers, _ = wire.ask("GET", "/v1/completions")
    assert (status, headers["allow"]) == (405, "POST")


def test_connection_close_is_honoured(wire):
    assert wire.ask("GET", "/health", headers={"Connection": "close"})[1]["connection"] == "close"
    assert wire.has_ended()


def test_http_1_0_gets_a_stream_without_chunks(wire):
    body = {"prompt": "a", "max_tokens": 2, "ignore_eos": True, "stream": True}
    wire.send(request_bytes("POST", "/v1/completions", body).replace(b"HTTP/1.1", b"HTTP/1.0"))
    assert "transfer-encoding" not in wire.read_head()[1]
    text = wire.file.read()
    assert text.startswith(b"data: {") and text.endswith(b"}\n\ndata: [DONE]\n\n")


BROKEN = {
    "not HTTP": (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", 400),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    "no version": (b"GET /health\r\n\r\n", 400),
    "two framings": (request_bytes("POST", "/tokenize", BODY, {"Transfer-Encoding": "chunked"}), 400),
    "two lengths": (request_bytes("POST", "/tokenize", BODY, {"content-length": 3}), 400),
    "negative length": (request_bytes("POST", "/tokenize", b"", {"Content-Length": -1}), 400),
    "other coding": (request_bytes("POST", "/tokenize", b"", CHUNKED | {"Transfer-Encoding": "gzip"}), 400),
    "empty coding": (request_bytes("POST", "/tokenize", b"", CHUNKED | {"Transfer-Encoding": ""}), 400),
    "bad chunk": (request_bytes("POST", "/tokenize", b"zz\r\n", CHUNKED), 400),
    "huge head": (request_bytes("GET", "/health", b"", {"Cookie": "c" * 40000}), 431),
    "huge length": (request_bytes("POST", "/tokenize", b"", {"Content-Length": 1 << 40}), 413),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_request_gets_an_error_and_the_connection_ends(daemon, wire, name):
    sent, expected = BROKEN[name]
    wire.send(sent)
    status, headers, answer = wire.read_answer()
    assert (status, headers["connection"]) == (expected, "close")
    assert answer["error"]["type"] == "invalid_request_error"
    assert wire.has_ended() and daemon.is_healthy()


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_client_that_sends_all_of_an_oversized_body_still_reads_the_refusal(wire, is_chunked):
    body = b" " * (33 << 20)
    arguments = (chunked(body, 1 << 20), CHUNKED) if is_chunked else (body,)
    status, _, answer = wire.ask("POST", "/tokenize", *arguments)
    assert status == 413 and "33554432" in answer["error"]["message"]


def test_a_thousand_connections_are_served_and_leave_no_descriptor_behind(daemon):
    def descriptors():
        return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    before = descriptors()
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(daemon.port)) for _ in range(1000)]
        for wire in wires:
            wire.send(request_bytes("POST", "/tokenize", BODY))
        assert all(wire.read_answer()[2]["tokens"] == TOKENS for wire in wires)
    harness.wait_for(lambda: descriptors() <= before, "the descriptors to be closed")


def test_connections_beyond_the_limit_are_told_so(tmp_path, tiny_model):
    with harness.Daemon(tmp_path, tiny_model, wrapper=["prlimit", "--nofile=128:128"]) as daemon:
        assert "allows only 64 connections" in daemon.log()
        with contextlib.ExitStack() as stack:
            wires = [stack.enter_context(Wire(daemon.port)) for _ in range(70)]
            status, headers, answer = wires[-1].read_answer()
            assert (status, headers["retry-after"]) == (503, "1")
            assert "64 connections" in answer["error"]["message"]
            assert wires[0].ask("GET", "/health")[0] == 200
        daemon.wait_until_ready()


def test_running_out_of_descriptors_only_delays_new_clients(tmp_path, tiny_model):
    with harness.Daemon(tmp_path, tiny_model) as daemon, Wire(daemon.port) as old:
        assert old.ask("GET", "/health")[0] == 200
        _, hard = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, hard))
        with Wire(daemon.port) as new:
            new.send(request_bytes("GET", "/health"))
            assert all(old.ask("GET", "/health")[0] == 200 for _ in range(3))
            resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (hard, hard))
            assert new.read_answer()[0] == 200


def logged_url(daemon):
    harness.wait_for(lambda: "serving" in daemon.log() or daemon.process.poll(), "the daemon to start")
    return daemon.log().partition("serving")[2].split(" on ")[1].split()[0]


def test_a_unix_socket_replaces_a_stale_file_and_is_removed_at_the_end(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("unix")
    path = folder / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with harness.Daemon(folder, tiny_model, listen=f"unix:{path}", wait=False) as daemon:
        assert logged_url(daemon) == f"unix:{path}"
        with Wire(path) as wire:
            wire.send(request_bytes("POST", "/tokenize", BODY) * 3)
            assert [wire.read_answer()[2]["tokens"] for _ in range(3)] == [TOKENS] * 3
    assert not path.exists()


def test_ipv6_and_a_port_chosen_by_the_kernel(tmp_path, tiny_model):
    addresses = pathlib.Path("/proc/net/if_inet6")
    if not addresses.exists() or " lo" not in addresses.read_text():
        pytest.skip("this machine has no IPv6 loopback address")
    with harness.Daemon(tmp_path, tiny_model, listen="[::1]:0", wait=False) as daemon:
        host, _, port = logged_url(daemon).rpartition(":")
        assert host == "http://[::1]" and "without a key" not in daemon.log()
        with socket.create_connection(("::1", int(port))) as client:
            client.sendall(request_bytes("GET", "/health"))
            assert client.recv(12) == b"HTTP/1.1 200"


def test_an_address_in_use_is_exit_69(tmp_path, daemon, tiny_model):
    command = [harness.TPD, "serve", "--config", harness.write_config(tmp_path, tiny_model, daemon.port)]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 69 and f"cannot listen on 127.0.0.1:{daemon.port}" in second.stderr
