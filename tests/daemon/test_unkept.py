"""The budget leaves room in the request journal, and a request that cannot be kept is reported."""

import contextlib
import socket

import harness
import streams
from harness import DEAF, Wire, request_bytes
from systemd_harness import Service

COMPLETIONS = "/v1/completions"
ECHO = {"prompt": "\x01" * 1000, "n": 128, "echo": True, "max_tokens": 0}  # an answer of 0.8 MB
SMALL = {"prompt": "Hi", "max_tokens": 30, "ignore_eos": True, "seed": 1, "stream": True}
WARNING = "a request will not survive a restart"


def test_unread_answers_count_twice_and_cost_no_other_request_its_record(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, request_memory_mib=12) as service, contextlib.ExitStack() as stack:
        *greedy, polite = (stack.enter_context(Wire(service.port, **DEAF)) for _ in range(10))
        for wire in greedy:
            wire.send(request_bytes("POST", COMPLETIONS, ECHO))
            wire.socket.recv(1, socket.MSG_PEEK)
        expected = streams.ask(polite, COMPLETIONS, SMALL)
        request = request_bytes("POST", COMPLETIONS, SMALL)
        polite.send(request[:-1])

        before = service.load()
        assert before["over_budget"] > 0 and 4e6 < before["journal_bytes"] < 6 << 20
        service.restart()
        assert abs(service.load()["request_memory_bytes"] - before["request_memory_bytes"]) < 10_000
        polite.send(request[-1:])
        assert streams.receive(polite) == expected
        assert WARNING not in service.log()


def test_a_request_that_is_not_kept_shows_in_the_log_the_status_and_the_metrics(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, request_memory_mib=1) as service:
        with Wire(service.port, **DEAF) as wire:
            wire.send(request_bytes("POST", COMPLETIONS, ECHO))
            assert wire.read_head()[0] == 200
            assert service.load()["unkept_requests"] == service.metric("tpd_requests_unkept") == 1
            assert f"{WARNING}: it is too large for request_memory_mib" in service.log()
        harness.wait_for(lambda: service.load()["unkept_requests"] == 0, "the request to be over")
        assert service.metric("tpd_requests_unkept_total") == 1
