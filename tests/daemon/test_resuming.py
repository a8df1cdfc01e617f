"""What a restart may change for the requests that go on, and the order in which they do."""

import contextlib
import os
import select
import shutil
import signal
import socket

import pytest

import harness
import tiny
from harness import Wire, request_bytes
from streams import receive
from systemd_harness import NO_START_LIMIT, Service

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("models") / "changing", max_position_embeddings=131072)


@pytest.fixture(scope="module")
def service(tmp_path_factory, model):
    settings = {"served_name": "old", "max_sequences": 1, "cpu_threads": 1}
    with Service(tmp_path_factory.mktemp("unit"), model, unit=NO_START_LIMIT, **settings) as running:
        yield running


def assert_goes_on(service):
    harness.wait_for(lambda: service.metric("vllm:generation_tokens_total") > 0, "new tokens")
    assert service.metric("tpd_requests_failed_total") == 0


def with_tokens(wires):
    readable = select.select([wire.socket for wire in wires], [], [], 0)[0]
    return [w for w in wires if w.socket in readable and b"data:" in w.socket.recv(4096, socket.MSG_PEEK)]


def test_the_running_stream_goes_first_and_the_rest_keep_their_order(service):
    with contextlib.ExitStack() as stack:
        # A pool of connections: their age says nothing about their requests'.
        wires = [stack.enter_context(Wire(service.port)) for _ in range(7)]
        running, *queued = [wires[index] for index in (3, 6, 0, 5, 1, 4, 2)]
        next(running.begin_stream(COMPLETIONS, **ENDLESS))
        for wire in queued:  # the first is the slowest to read again
            wire.begin_stream(COMPLETIONS, **ENDLESS, padding=" " * (256 << 10) * (wire is queued[0]))
        service.restart()
        assert_goes_on(service)
        assert not with_tokens(queued)
        while queued:
            running.close()  # it had the only place
            assert harness.wait_for(lambda: with_tokens(queued), "the next stream") == queued[:1]
            running = queued.pop(0)


def test_a_chmod_a_copy_and_a_new_name_end_nothing(service, model):
    weights = model / "model.safetensors"
    with Wire(service.port) as wire:
        next(wire.begin_stream(COMPLETIONS, model="old", **ENDLESS))
        for path in model.iterdir():
            path.chmod(0o444)
        harness.change_config(service.config, served_name="new")
        service.restart()
        assert_goes_on(service)
        assert "kept and verified" in service.log().rpartition("handing over")[2]

        os.replace(shutil.copy(weights, model / "copy"), weights)
        service.restart()
        assert_goes_on(service)


def test_other_weights_end_it_even_with_the_old_size_and_time(service, model):
    weights = model / "model.safetensors"
    status, contents = weights.stat(), bytearray(weights.read_bytes())
    start = 8 + int.from_bytes(contents[:8], "little")
    contents[start::4] = bytes(byte ^ 1 for byte in contents[start::4])
    with Wire(service.port) as wire:
        events = wire.begin_stream(COMPLETIONS, **ENDLESS)
        next(events)
        weights.write_bytes(contents)
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        service.restart()
        assert "model has changed" in list(events)[-1]["error"]["message"]
        assert "kept and verified" not in service.log().rpartition("handing over")[2]


def test_a_shorter_context_ends_only_what_outgrows_it_and_says_so(service):
    with Wire(service.port) as hog, Wire(service.port) as long, Wire(service.port) as short:
        next(hog.begin_stream(COMPLETIONS, **ENDLESS))
        outgrowing = long.begin_stream(COMPLETIONS, **ENDLESS)
        ending_in_time = ENDLESS | {"logit_bias": {ord("x"): 100}, "stop": "xxx"}
        short.send(request_bytes("POST", COMPLETIONS, ending_in_time))
        harness.wait_for(lambda: service.load()["waiting"] == 2, "both to queue")
        harness.change_config(service.config, max_context=64)
        before = len(service.exits())
        service.kill(signal.SIGKILL)
        service.wait_for_exit(before)
        *tokens, last = outgrowing
        assert tokens and "context is now too short" in last["error"]["message"]
        assert not any(event["choices"][0]["finish_reason"] for event in tokens)
        assert receive(short).choices[0]["finish_reason"] == "stop"
    service.wait_until_ready()
