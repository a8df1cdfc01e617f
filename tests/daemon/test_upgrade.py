"""This build takes over from the released one, whose request journal is of version 1."""

import contextlib
import json
import os
import signal

import pytest

import harness
import tiny
from fault_harness import WATCHDOG
from harness import Wire, request_bytes
from systemd_harness import NO_START_LIMIT, Service

RELEASED = harness.ROOT / "build/released/build/tpd"
TOKENS = 500
MESSAGES = [{"role": "user", "content": "Go on"}]
SEEDED = {"max_tokens": TOKENS, "seed": 1, "ignore_eos": True, "logit_bias": {tiny.END_OF_TEXT: -100}}
STREAMS = [
    ("/v1/chat/completions", SEEDED | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3}),
    ("/v1/completions", SEEDED | {"prompt": ["one", "two"], "echo": True, "logprobs": 2, "stop": ["never"]}),
    ("/v1/responses", {"input": "Go on", "max_output_tokens": TOKENS, "temperature": 0}),
    ("/v1/messages", {"model": "tiny", "messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0}),
]
WHOLE = request_bytes("POST", "/v1/completions", SEEDED | {"prompt": "whole"})
POISON = {"prompt": [1, tiny.END_OF_TEXT]}

pytestmark = pytest.mark.skipif(
    not RELEASED.exists(), reason="the released tpd is not built; `make test` does that from the git history"
)


def read_events(wire):
    """Of any dialect, up to the last chunk."""
    assert wire.read_head()[0] == 200
    while size := int(wire.file.readline(), 16):
        lines = wire.file.read(size + 2).split(b"\n")
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def begin_streams(stack, service):
    """Each stream's first event, and its later ones."""
    wires = [stack.enter_context(Wire(service.port)) for _ in STREAMS]
    for wire, (path, body) in zip(wires, STREAMS, strict=True):
        wire.send(request_bytes("POST", path, body | {"stream": True}))
    return [(next(events), events) for events in map(read_events, wires)]


def meaning(first, rest):
    """What a stream says, without what differs from one request to the next, or a later version adds."""
    events = [first, *rest]
    assert not any("error" in event for event in events), events[-1]
    if "choices" in first:
        assert len({(event["id"], event["created"]) for event in events}) == 1
        choices = sorted(
            (choice for event in events for choice in event["choices"]), key=lambda c: c["index"]
        )
        return [(c["index"], c.get("text"), c.get("delta"), c["finish_reason"]) for c in choices]
    if "response" in first:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["response"]["id"] == first["response"]["id"]
    return [(event["type"], event.get("delta")) for event in events]


def test_every_dialect_goes_on_and_the_incidents_and_the_quarantine_are_kept(tmp_path, tiny_model):
    settings = {"served_name": "tiny", "cpu_threads": 1, "watchdog": WATCHDOG}
    service = Service(tmp_path, tiny_model, **settings)
    command = f"{service.manager.share(RELEASED)} serve --config /etc/tpd/tpd.json"
    service.override(ExecStart=["", command], **NO_START_LIMIT)
    with service, contextlib.ExitStack() as stack:
        whole, half = (stack.enter_context(Wire(service.port)) for _ in range(2))
        whole.send(WHOLE)
        expected = [meaning(*stream) for stream in begin_streams(stack, service)]
        expected_whole = whole.read_answer()[2]["choices"]
        service.drill("poison", token=tiny.END_OF_TEXT)
        assert service.request("POST", "/v1/completions", POISON)[0] == 422
        incidents = service.get("/status")["incidents"]
        assert len(incidents) == 3

        service.override(**NO_START_LIMIT)
        pid = service.host_pid()
        half.send(WHOLE[:-5])
        whole.send(WHOLE)
        streams = begin_streams(stack, service)
        os.kill(pid, signal.SIGSTOP)  # until systemd asks it to hand over
        service.restart()
        assert service.wait_for_exit(3).status == 0
        assert service.metric("tpd_requests_resumed_total") == len(STREAMS) + 1
        service.kill()  # what was migrated must resume again
        service.wait_for_exit(4)
        half.send(WHOLE[-5:])

        assert [meaning(*stream) for stream in streams] == expected
        assert [wire.read_answer()[2]["choices"] for wire in (whole, half)] == [expected_whole] * 2
        status = service.get("/status")
        assert status["incidents"][1:] == incidents and status["faults"]["stall"] == 3
        assert service.request("POST", "/v1/completions", POISON)[0] == 422
        assert len(service.exits()) == 5
