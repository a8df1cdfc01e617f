"""Streams that wait: their keep-alives, and what they need to go on in another process."""

import contextlib
import itertools
import json
import time

import anthropic
import openai
import pytest

import harness
import scripted
from harness import Wire, request_bytes
from systemd_harness import NO_START_LIMIT, Service

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
ASK = [{"role": "user", "content": "Go"}]
RELEASED = harness.ROOT / "build/released/build/tpd"
# Nothing but the test's kill ends a wedge.
SETTINGS = {"cpu_threads": 1, "watchdog": {"stall_timeout_s": 600}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    script = ["Count: one", " and two.", "</think>", "Then one", " more."]
    return scripted.write(tmp_path_factory.mktemp("waiting") / "model", {"": script})


def begin(wire, path, **body):
    """Yields the stream's events and comments as they are written."""
    wire.send(request_bytes("POST", path, body | {"stream": True}))
    assert wire.read_head()[0] == 200

    def events():
        while size := int(wire.file.readline(), 16):
            yield from wire.file.read(size + 2).decode().split("\n\n")[:-1]

    return events()


def data_of(events):
    return [json.loads(event.partition("data: ")[2]) for event in events if "data: {" in event]


@pytest.mark.timed
def test_a_silent_stream_gets_keep_alives_that_its_client_and_a_restart_can_follow(tmp_path, model):
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        service = enter(Service(tmp_path, model, unit=NO_START_LIMIT, **SETTINGS))
        service.drill("wedge", phase="prefill")
        gpt = enter(openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused", max_retries=0))
        claude = enter(anthropic.Anthropic(base_url=service.url, api_key="unused", max_retries=0))
        official_chat = enter(gpt.chat.completions.stream(model="", messages=ASK))
        official_message = enter(claude.messages.stream(model="", messages=ASK, max_tokens=99))
        official_response = enter(gpt.responses.stream(model="", input=ASK))
        chat, message, response = (
            begin(enter(Wire(service.port)), path, messages=ASK, input=ASK)
            for path in [CHAT, MESSAGES, RESPONSES]
        )

        started = time.monotonic()
        assert next(chat) == ": keep-alive"
        assert next(message) == 'event: ping\ndata: {"type":"ping"}'
        opening = data_of(itertools.islice(response, 3))
        assert time.monotonic() - started < 15
        service.kill()

        events = opening + data_of(response)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        kinds = [kind for kind, _ in itertools.groupby(event["type"] for event in events)]
        assert kinds[:3] == ["response.created", "response.in_progress", "response.output_item.added"]
        assert official_response.get_final_response().output_text == "Then one more."
        assert official_message.get_final_text() == "Then one more."
        assert official_chat.get_final_completion().choices[0].message.content == "Then one more."


@pytest.mark.skipif(not RELEASED.exists(), reason="the released tpd is not built; `make test` does that")
def test_a_stream_of_the_released_version_goes_on_by_its_rules(tmp_path, model):
    """That version ignored these parameters, and looked for stop strings in the reasoning too."""
    service = Service(tmp_path, model, **SETTINGS)
    command = f"{service.manager.share(RELEASED)} serve --config /etc/tpd/tpd.json"
    service.override(ExecStart=["", command], **NO_START_LIMIT)
    with service, Wire(service.port) as wire:
        service.drill("wedge", phase="decode")
        stream = begin(wire, CHAT, messages=ASK, stop="one more", priority="high", grammar="root ::= x")
        first = next(stream)
        service.override(**NO_START_LIMIT)
        service.kill()
        deltas = [event["choices"][0]["delta"] for event in data_of([first, *stream])]
    assert deltas[0]["reasoning"] == "Count:"
    texts = ["".join(delta.get(key, "") for delta in deltas) for key in ["reasoning", "content"]]
    assert texts == ["Count: one and two.", "Then "]


def test_a_stream_does_not_go_on_under_another_template(tmp_path, model):
    with Service(tmp_path, model, unit=NO_START_LIMIT, **SETTINGS) as service, Wire(service.port) as wire:
        service.drill("wedge", phase="decode")
        stream = begin(wire, CHAT, messages=ASK)
        next(stream)
        service.manager.write("/etc/tpd/own.jinja", "{{ messages[0].content }}")
        changed = json.loads(service.config.read_text()) | {"chat_template": "/etc/tpd/own.jinja"}
        service.config.write_text(json.dumps(changed))
        service.kill()
        assert "its chat template has changed" in data_of(stream)[-1]["error"]["message"]
