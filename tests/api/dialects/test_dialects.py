"""Anthropic's Messages and OpenAI's Responses, through their official clients."""

import contextlib
import itertools
import json
import re

import anthropic
import jsonschema
import openai
import pytest

import harness
import tiny
import tiny_tools
from systemd_harness import NO_START_LIMIT, Service
from tiny_tools import NO_THINKING, PARAMETERS, THINKING, TOOLS

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
ASK = [{"role": "user", "content": "Is it warm?"}]
ANTHROPIC_TOOLS = [{"name": name, "input_schema": schema} for name, schema in PARAMETERS.items()]
RESPONSES_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
RAMBLING = THINKING | {"ignore_eos": True, "temperature": 5, "seed": 1}
ASKS = {
    MESSAGES: {"messages": ASK, "tools": ANTHROPIC_TOOLS, "max_tokens": 200},
    RESPONSES: {"input": ASK, "tools": RESPONSES_TOOLS, "max_output_tokens": 200},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Some of its tokens end the reasoning or are a whole call, so chance writes every kind of block."""
    phrases = [f"{i}</think>" for i in range(8)]
    phrases += [f'<tool_call>{{"name":"add","arguments":{{"a":{i}}}}}</tool_call>' for i in range(24)]
    size = {"vocab_size": tiny.VOCABULARY + len(phrases), "max_position_embeddings": 131072}
    folder = tiny_tools.write_model(tmp_path_factory.mktemp("dialects") / "model", **size)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [
        added[0] | {"id": i, "content": text, "special": False}
        for i, text in enumerate(phrases, tiny.VOCABULARY)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def daemon(model):
    with harness.Daemon(model.parent, model, cpu_threads=1, max_context=4096) as running:
        yield running


def anthropic_client(daemon, key="unused"):
    return anthropic.Anthropic(base_url=daemon.url, api_key=key, max_retries=0)


def openai_client(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def messages(daemon):
    with anthropic_client(daemon) as client:
        yield client.messages


@pytest.fixture(scope="module")
def responses(daemon):
    with openai_client(daemon) as client:
        yield client.responses


def lasting(value):
    """Without what differs between two requests, or what a client adds while it reads a stream."""
    if isinstance(value, list):
        return [lasting(item) for item in value]
    if not isinstance(value, dict):
        return value
    passing = ("id", "call_id", "item_id", "created_at", "usage")
    return {
        k: lasting(v)
        for k, v in value.items()
        if k not in passing and not k.startswith("parsed") and v is not None
    }


# ---- Conversations


def test_a_conversation_with_tools_in_messages(messages):
    history = list(ASK)
    for seed, choice in enumerate(
        [{"type": "any"}, {"type": "tool", "name": "add", "disable_parallel_tool_use": True}]
    ):
        options = {"model": "", "messages": history, "tools": ANTHROPIC_TOOLS, "tool_choice": choice}
        options["extra_body"] = NO_THINKING | {"seed": seed}
        whole = messages.create(**options, max_tokens=900)
        with messages.stream(**options, max_tokens=900) as stream:
            streamed = stream.get_final_message()
        assert lasting(whole.to_dict()) == lasting(streamed.to_dict()) and whole.stop_reason == "tool_use"
        for block in whole.content:
            jsonschema.validate(block.input, PARAMETERS[block.name])

        usage = streamed.usage
        assert usage.cache_read_input_tokens > 0 and usage.output_tokens == whole.usage.output_tokens
        assert (
            usage.input_tokens + usage.cache_read_input_tokens
            == messages.count_tokens(**options).input_tokens
        )
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": "done"} for block in whole.content
        ]
        history += [{"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    assert [block.name for block in whole.content] == ["add"]
    assert (
        messages.create(model="", messages=history, max_tokens=3, extra_body=RAMBLING).stop_reason
        == "max_tokens"
    )


def test_a_conversation_with_tools_in_responses(responses):
    history = list(ASK)
    named = {"tool_choice": {"type": "function", "name": "add"}, "parallel_tool_calls": False}
    for seed, choice in enumerate([{"tool_choice": "required"}, named]):
        options = {"model": "", "input": history, "tools": RESPONSES_TOOLS, **choice}
        options["extra_body"] = NO_THINKING | {"seed": seed}
        whole = responses.create(**options)
        with responses.stream(**options) as stream:
            streamed = stream.get_final_response()
        assert lasting(whole.to_dict()) == lasting(streamed.to_dict()) and whole.status == "completed"
        assert streamed.usage.input_tokens_details.cached_tokens > 0
        history += whole.output
        for item in whole.output:
            jsonschema.validate(json.loads(item.arguments), PARAMETERS[item.name])
            history.append({"type": "function_call_output", "call_id": item.call_id, "output": "done"})
    assert [item.name for item in whole.output] == ["add"]
    last = responses.create(model="", input=history, max_output_tokens=3, extra_body=RAMBLING)
    assert (last.status, last.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_one_conversation_gets_one_answer_in_every_dialect(daemon):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    chat = [
        {"role": "system", "content": "Be\nbrief"},
        *ASK,
        {"role": "assistant", "reasoning_content": "hm", "content": "Wait", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
        {"role": "user", "content": "So?"},
    ]

    def text(words, kind="text"):
        return {"type": kind, "text": words, "cache_control": {"type": "ephemeral"}}

    turn = [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        text("Wait"),
    ]
    turn.append({"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}})
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [text("2")]}
    blocks = [
        *ASK,
        {"role": "assistant", "content": turn},
        {"role": "user", "content": [result, text("So?")]},
    ]
    items = [
        {"role": "developer", "content": [text("brief", "input_text")]},
        *ASK,
        {"type": "reasoning", "summary": [], "content": [text("hm", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text("Wait", "output_text")]},
        {"type": "function_call", "call_id": "c1"} | call["function"],
        {"type": "function_call_output", "call_id": "c1", "output": "2"},
        chat[-1],
    ]
    common = RAMBLING | {"max_tokens": 6, "max_output_tokens": 6, "metadata": {"user_id": "u"}}
    expected = daemon.post("/v1/chat/completions", messages=chat, tools=TOOLS, **common)
    reasoning, count = expected["choices"][0]["message"]["reasoning"], expected["usage"]["prompt_tokens"]
    cached = (count - 1) // 16 * 16  # every whole page: the prompts are the same, not just as long

    message = daemon.post(
        f"{MESSAGES}?beta=true",
        system=[text("Be"), text("brief")],
        messages=blocks,
        tools=ANTHROPIC_TOOLS,
        **common,
    )
    assert message["content"][0]["thinking"] == reasoning
    assert (message["usage"]["input_tokens"], message["usage"]["cache_read_input_tokens"]) == (
        count - cached,
        cached,
    )
    response = daemon.post(
        RESPONSES, instructions="Be", input=items, tools=RESPONSES_TOOLS, store=True, **common
    )
    assert response["output"][0]["content"][0]["text"] == reasoning
    assert (
        response["usage"]["input_tokens"],
        response["usage"]["input_tokens_details"]["cached_tokens"],
    ) == (count, cached)


def test_output_follows_a_schema(messages, responses):
    schema, extra = PARAMETERS["weather"], NO_THINKING | {"seed": 1}
    form = {"type": "json_schema", "schema": schema}
    message = messages.create(
        model="", messages=ASK, max_tokens=900, output_config={"format": form}, extra_body=extra
    )
    response = responses.create(
        model="", input="Is it warm?", text={"format": form | {"name": "x"}}, extra_body=extra
    )
    assert message.stop_reason == "end_turn" and message.content[0].text == response.output_text
    jsonschema.validate(json.loads(response.output_text), schema)


def test_the_stop_sequence_is_named_and_an_assistant_can_be_continued(daemon, messages):
    options = {"model": "", "messages": ASK, "max_tokens": 60, "extra_body": RAMBLING | NO_THINKING}
    text = messages.create(**options).content[0].text
    stop = re.findall("[a-z]", text)[-1]
    stopped = messages.create(**options, stop_sequences=["never said", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert "".join(block.text for block in stopped.content).strip() == text.partition(stop)[0].strip()

    begun = [*ASK, {"role": "assistant", "content": "Y"}]
    assert (
        messages.count_tokens(model="", messages=begun).input_tokens
        == 1 + messages.count_tokens(model="", messages=ASK).input_tokens
    )


# ---- Streams


def test_the_events_of_a_message_build_its_blocks(daemon, messages):
    options = ASKS[MESSAGES] | {"model": "", "extra_body": RAMBLING}
    whole = messages.create(**options)
    with messages.stream(**options) as stream:
        assert lasting(stream.get_final_message().to_dict()) == lasting(whole.to_dict())
    assert re.search("^thinking.*text tool_use text", " ".join(block.type for block in whole.content))

    events = daemon.stream(MESSAGES, **ASKS[MESSAGES], **RAMBLING)
    steps = [step for step, _ in itertools.groupby((event["type"], event.get("index")) for event in events)]
    inner = [
        (f"content_block_{step}", i) for i in range(len(whole.content)) for step in ["start", "delta", "stop"]
    ]
    assert steps == [("message_start", None), *inner, ("message_delta", None), ("message_stop", None)]


def check_response_events(daemon, options):
    """Returns the response that they end with."""
    events = list(daemon.stream(RESPONSES, **ASKS[RESPONSES] | options))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert lasting(final) == lasting(daemon.post(RESPONSES, **ASKS[RESPONSES] | options))

    names = {
        "reasoning": "reasoning_text",
        "message": "output_text",
        "function_call": "function_call_arguments",
    }
    expected = ["created", "in_progress"]
    for index, item in enumerate(final["output"]):
        own = [event for event in events if event.get("output_index") == index]
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == text and own[-1]["item"] == item
        steps = [f"{names[item['type']]}.delta"] * bool(text) + [f"{names[item['type']]}.done"]
        if "content" in item:
            steps = ["content_part.added", *steps, "content_part.done"]
        expected += ["output_item.added", *steps, "output_item.done"]
    types = [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(event["type"] for event in events)
    ]
    assert types == [*expected, final["status"]]
    return final


def test_the_events_of_a_response_build_its_items(daemon):
    response = check_response_events(daemon, RAMBLING)
    assert re.search(
        "^reasoning.*message function_call message", " ".join(item["type"] for item in response["output"])
    )
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < 200


def test_a_call_that_is_cut_off_is_incomplete_or_left_out(daemon):
    forced = NO_THINKING | {"tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    cut = check_response_events(daemon, forced)["usage"]["output_tokens"] - 3
    items = check_response_events(daemon, forced | {"max_output_tokens": cut})["output"]
    assert [(item["type"], item["status"]) for item in items] == [
        ("function_call", "incomplete"),
        ("message", "incomplete"),
    ]
    message = daemon.post(
        MESSAGES, **ASKS[MESSAGES] | forced | {"tool_choice": {"type": "any"}, "max_tokens": cut}
    )
    assert [block["type"] for block in message["content"]] == ["text"] and message[
        "stop_reason"
    ] == "max_tokens"


# ---- Refusals

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def said(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (MESSAGES, {"messages": said({"type": "image"})}, 'messages[0]: content of type "image"'),
        (MESSAGES, {"messages": said("See", {"type": "document"})}, "messages.0.content.1.document"),
        (MESSAGES, {"messages": said({"type": "tool_use"})}, "needs its id"),
        (MESSAGES, {"messages": [{"role": "user"}]}, "content must be"),
        (MESSAGES, {"messages": []}, "at least one"),
        (MESSAGES, {"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "web_search_20250305"),
        (
            MESSAGES,
            {"tools": [*ANTHROPIC_TOOLS, WEB_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "web_search_20250305",
        ),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        (MESSAGES, {"stop_sequences": [1]}, "stop_sequences must"),
        (MESSAGES, {"messages": said("z" * 5000)}, "prompt is too long"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        (RESPONSES, {"tools": [{"name": "add"}]}, "tools[0] needs a type"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "a"}]}, "a list of tools"),
        (RESPONSES, {"tools": [{"type": "custom"}]}, "name must be"),
        (RESPONSES, {"input": [{"type": "custom_tool_call", "call_id": "c", "name": "a"}]}, "its arguments"),
        (RESPONSES, {"input": said({"type": "input_image"})}, 'input[0]: content of type "input_image"'),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": None}, "input must"),
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens must"),
    ],
)
def test_what_cannot_be_served_is_named(daemon, path, change, words):
    status, answer = daemon.request("POST", path, ASKS[path] | change)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert words in answer["error"]["message"] and answer.get("type") == {MESSAGES: "error"}.get(path)


# ---- Restarts


def test_streams_survive_a_restart_and_end_in_an_error_if_they_cannot(tmp_path, model):
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(
            Service(
                tmp_path, model, unit=NO_START_LIMIT, cpu_threads=1, kv_cache_tokens=32768, max_context=16384
            )
        )
        messages = stack.enter_context(anthropic_client(service)).messages
        responses = stack.enter_context(openai_client(service)).responses

        def begin(tokens):
            """Returns both streams once they are under way."""
            common = {"model": "", "stream": True, "extra_body": RAMBLING}
            streams = [
                messages.create(**ASKS[MESSAGES] | common | {"max_tokens": tokens}),
                responses.create(**ASKS[RESPONSES] | common | {"max_output_tokens": tokens}),
            ]
            return [itertools.chain(list(itertools.islice(stream, 40)), stream) for stream in streams]

        def finish(streams):
            return [[lasting(event.to_dict()) for event in stream] for stream in streams]

        expected = finish(begin(1500))
        streams = begin(1500)
        service.kill()
        assert finish(streams) == expected and len(service.exits()) == 1
        assert service.metric("tpd_requests_resumed_total") == 2

        streams = begin(15000)
        service.config.write_text(json.dumps(json.loads(service.config.read_text()) | {"max_context": 256}))
        service.kill()
        for stream, error in zip(streams, [anthropic.APIStatusError, openai.APIError], strict=True):
            with pytest.raises(error, match="send the request again"):
                list(stream)


def test_a_key_is_taken_from_x_api_key(tmp_path, tiny_model):
    (tmp_path / "keys").write_text("secret\n")
    with harness.Daemon(tmp_path, tiny_model, api_key_file=str(tmp_path / "keys")) as daemon:
        with anthropic_client(daemon, "secret") as client:
            assert client.messages.count_tokens(model="", messages=ASK).input_tokens > 0
        with (
            anthropic_client(daemon, "wrong") as client,
            pytest.raises(anthropic.AuthenticationError) as refusal,
        ):
            client.messages.create(model="", messages=ASK, max_tokens=1)
        assert refusal.value.body["error"]["type"] == "authentication_error"


def test_the_error_that_ends_a_response_has_the_next_number(tmp_path, model):
    with harness.Daemon(tmp_path, model, cpu_threads=1, drain_timeout_s=0) as daemon:
        stream = daemon.stream(RESPONSES, **ASKS[RESPONSES] | RAMBLING | {"max_output_tokens": 100000})
        events = list(itertools.islice(stream, 100))
        daemon.process.terminate()
        events += stream
        assert daemon.process.wait(60) == 0
    assert (events[-1]["type"], events[-1]["code"]) == ("error", "service_unavailable")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
