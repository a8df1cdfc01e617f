"""This build takes over from the released one, whose request journal is of version 1."""

import contextlib
import itertools
import json
import os
import re
import signal

import pytest

import harness
import scripted
import tiny
import tiny_tools
from fault_harness import WATCHDOG
from harness import Wire, request_bytes
from systemd_harness import NO_START_LIMIT, Service

RELEASED = harness.ROOT / "build/released/build/tpd"
TOKENS = 300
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


def read_events(wire):
    """Of any dialect, up to the last chunk."""
    while size := int(wire.file.readline(), 16):
        lines = wire.file.read(size + 2).split(b"\n")
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def begin_streams(stack, service, streams):
    """Returns each one's events, once it has been accepted."""
    wires = [stack.enter_context(Wire(service.port)) for _ in streams]
    for wire, (path, body) in zip(wires, streams, strict=True):
        wire.send(request_bytes("POST", path, body | {"stream": True}))
    assert [wire.read_head()[0] for wire in wires] == [200] * len(wires)
    return [read_events(wire) for wire in wires]


def released_service(folder, model, **settings):
    """It runs the released tpd until its override is replaced."""
    if not RELEASED.exists():
        harness.lack("the released tpd is not built; `make test` does that from the git history")
    service = Service(folder, model, served_name="tiny", cpu_threads=1, **settings)
    command = f"{service.manager.share(RELEASED)} serve --config /etc/tpd/tpd.json"
    service.override(ExecStart=["", command], **NO_START_LIMIT)
    return service


def meaning(stream):
    """What a stream says, without what differs from one request to the next, or a later version adds."""
    first, *_ = events = [event for event in stream if event.get("type") != "ping"]
    assert not any("error" in event for event in events), events[-1]
    if "choices" in first:
        assert len({(event["id"], event["created"]) for event in events}) == 1
        choices = sorted(
            (choice for event in events for choice in event["choices"]), key=lambda c: c["index"]
        )
        for call in (call for c in choices for call in c.get("delta", {}).get("tool_calls", [])):
            call["id"] = "id" in call
        return [(c["index"], c.get("text"), c.get("delta"), c["finish_reason"]) for c in choices]
    if "response" in first:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[-1]["response"]["id"] == first["response"]["id"]
    return [(event["type"], event.get("delta")) for event in events]


def test_every_dialect_goes_on_and_the_incidents_and_the_quarantine_are_kept(tmp_path, tiny_model):
    service = released_service(tmp_path, tiny_model, watchdog=WATCHDOG)
    with service, contextlib.ExitStack() as stack:
        whole, half = (stack.enter_context(Wire(service.port)) for _ in range(2))
        whole.send(WHOLE)
        expected = [meaning(events) for events in begin_streams(stack, service, STREAMS)]
        expected_whole = whole.read_answer()[2]["choices"]
        service.drill("poison", token=tiny.END_OF_TEXT)
        assert service.request("POST", "/v1/completions", POISON)[0] == 422
        incidents = service.get("/status")["incidents"]
        assert len(incidents) == 3

        service.override(**NO_START_LIMIT)
        pid = service.host_pid()
        half.send(WHOLE[:-5])
        whole.send(WHOLE)
        streams = [
            itertools.chain([next(events)], events) for events in begin_streams(stack, service, STREAMS)
        ]
        os.kill(pid, signal.SIGSTOP)  # until systemd asks it to hand over
        service.restart()
        assert service.wait_for_exit(3).status == 0
        assert service.metric("tpd_requests_resumed_total") == len(STREAMS) + 1
        service.kill()  # what was migrated must resume again
        service.wait_for_exit(4)
        half.send(WHOLE[-5:])

        assert [meaning(stream) for stream in streams] == expected
        assert [wire.read_answer()[2]["choices"] for wire in (whole, half)] == [expected_whole] * 2
        status = service.get("/status")
        assert status["incidents"][1:] == incidents and status["faults"]["stall"] == 3
        assert service.request("POST", "/v1/completions", POISON)[0] == 422
        assert len(service.exits()) == 5


ARGUMENTS = {
    "path": "a/b.txt",
    "text": 'one\n<div>x</div>\n</parameter> "two" goes on',
    "count": 12,
    "tags": [1],
}
TYPES = {str: "string", int: "integer", list: "array"}
WRITE = tiny_tools.record(**{key: {"type": TYPES[type(value)]} for key, value in ARGUMENTS.items()})
JSON_CALL = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': ARGUMENTS})}\n</tool_call>"


def tool_streams():
    """Free calls in each dialect, and then what a grammar draws."""
    tool = {"name": "write", "parameters": WRITE}
    chat = {
        "messages": MESSAGES,
        "max_tokens": 150,
        "seed": 1,
        "chat_template_kwargs": {"opening": "<think>"},
    }
    calling = chat | {"tools": [{"type": "function", "function": tool | {"strict": True}}]}
    forced = {"chat_template_kwargs": {"opening": "<think></think>", "enable_thinking": False}}
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": WRITE}}
    return [
        ("/v1/chat/completions", calling | {"stop": "rains"}),
        ("/v1/chat/completions", calling),
        ("/v1/responses", STREAMS[2][1] | {"tools": [tool | {"type": "function"}]}),
        ("/v1/messages", STREAMS[3][1] | {"tools": [{"name": "write", "input_schema": WRITE}]}),
        (
            "/v1/chat/completions",
            chat | forced | {"tools": tiny_tools.TOOLS, "tool_choice": "required", "n": 3},
        ),
        ("/v1/chat/completions", chat | forced | {"response_format": schema}),
    ]


@pytest.mark.parametrize(
    ("template", "call"),
    [(scripted.TEMPLATE, scripted.call("write", **ARGUMENTS)), (tiny_tools.TEMPLATE, JSON_CALL)],
    ids=["xml", "json"],
)
def test_each_token_of_a_call_releases_what_it_did_before_the_upgrade(tmp_path, template, call):
    """An upgrade can come between any two tokens. A wedge lets the new build write every one of them."""
    script = scripted.after("I think <tool_call> that it rains.", f"Look:\n<function x\n{call}")
    pieces = [script[at : at + 5] for at in range(0, len(script), 5)]
    model = scripted.write(tmp_path / "model", {"": pieces}, template=template, max_position_embeddings=4096)
    service = released_service(tmp_path, model, watchdog={"stall_timeout_s": 15})
    with service, contextlib.ExitStack() as stack:
        expected = [meaning(events) for events in begin_streams(stack, service, tool_streams())]
        assert all(re.search("arguments|partial_json", str(stream)) for stream in expected[1:4])
        service.override(**NO_START_LIMIT)
        service.drill("wedge")
        streams = begin_streams(stack, service, tool_streams())
        service.restart()
        assert service.metric("tpd_requests_resumed_total") == len(streams)
        for stream, undisturbed in zip(streams, expected, strict=True):
            assert meaning(stream) == undisturbed
