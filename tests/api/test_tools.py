"""Tool calls, reasoning and constrained output, through the daemon."""

import json
import random

import jsonschema
import openai
import pytest

import harness
import tiny
from tiny_tools import NO_THINKING, PARAMETERS, THINKING, TOOLS, record

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Is it warm?"}]
FORCED = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "max_tokens": 600} | NO_THINKING
TREE = record(label={"enum": ["a", "é"]}, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})


@pytest.fixture(scope="module")
def daemon(tool_daemon):
    return tool_daemon


@pytest.fixture(scope="module")
def client(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as official:
        yield official


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def rendered(daemon, **body):
    return daemon.post("/detokenize", tokens=daemon.post("/tokenize", **body)["tokens"])["prompt"]


def functions(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_the_official_client_holds_a_conversation_with_tools(daemon, client):
    messages, ids, most_calls = list(ASK), [], 0
    for seed in range(3):
        options = {"model": "", "messages": messages, "tools": TOOLS, "tool_choice": "required", "seed": seed}
        options["extra_body"] = NO_THINKING | {"logit_bias": {ord("\n"): 1}}
        whole = client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as stream:
            streamed = stream.get_final_completion().choices[0]
        assert whole.finish_reason == streamed.finish_reason == "tool_calls" and whole.message.content is None
        assert functions(whole.message) == functions(streamed.message)

        messages.append(whole.message.to_dict())
        for call in whole.message.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "done"})
            ids.append(call.id)
        most_calls = max(most_calls, len(whole.message.tool_calls))

    assert len(set(ids)) == len(ids) and most_calls > 1
    last = whole.message.tool_calls[-1].function
    shown = json.dumps({"name": last.name, "arguments": json.loads(last.arguments)}, ensure_ascii=False)
    prompt = rendered(daemon, messages=messages, tools=TOOLS)
    assert f"<tool_call>{shown}</tool_call>" in prompt and json.dumps(TOOLS) in prompt
    assert client.chat.completions.create(model="", messages=messages, tools=TOOLS, max_tokens=4).choices


def test_a_named_function_is_called_once_if_calls_may_not_be_parallel(daemon):
    named = {"tool_choice": {"type": "function", "function": {"name": "add"}}, "parallel_tool_calls": False}
    for choice in daemon.post(CHAT, **FORCED | named, n=6, seed=1)["choices"]:
        assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["add"]
        assert choice["finish_reason"] == "tool_calls"
    harness.wait_for(lambda: daemon.load()["running"] == 0, "the engine to let the choices go")


def test_a_call_that_is_cut_off_is_content(daemon):
    choice = daemon.post(CHAT, **FORCED | {"max_tokens": 45}, seed=1)["choices"][0]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert '<tool_call>\n{"name": "' in choice["message"]["content"]


def test_reasoning_is_split_from_the_answer_and_can_be_sent_back(daemon):
    body = {"messages": ASK, "max_tokens": 20, "seed": 1, "ignore_eos": True}
    message = daemon.post(CHAT, **body | THINKING)["choices"][0]["message"]
    assert message["reasoning_content"] == message["reasoning"] != "" and message["content"] == ""
    assert "reasoning" not in daemon.post(CHAT, **body | NO_THINKING)["choices"][0]["message"]
    del message["reasoning_content"]
    assert f"<think>{message['reasoning']}</think>" in rendered(daemon, messages=[*ASK, message, *ASK])


def test_constrained_answers_parse_and_validate(daemon):
    body = {"messages": ASK, "max_tokens": 600, "n": 8, "seed": 1} | NO_THINKING
    closing = {"logit_bias": {ord(byte): 4 for byte in '"]}'}}
    for schema, options in [
        (TREE, with_schema(TREE) | {"ignore_eos": True}),
        (PARAMETERS["weather"], with_schema(PARAMETERS["weather"])),
        ({"type": "object"}, {"response_format": {"type": "json_object"}} | closing),
    ]:
        choices = daemon.post(CHAT, **body | options)["choices"]
        assert len({choice["message"]["content"] for choice in choices}) > 1
        for choice in choices:
            assert choice["finish_reason"] == "stop"
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_a_keyword_that_cannot_be_enforced_is_refused_before_the_stream(daemon):
    schema = record(tags={"type": "array", "contains": {"const": 1}})
    tools = [{"type": "function", "function": {"name": "tag", "parameters": schema}}]
    for body, parameter in [
        ({"messages": ASK} | with_schema(schema), "response_format"),
        (FORCED | {"tools": tools}, "tools[0].function.parameters"),
    ]:
        status, answer = daemon.request("POST", CHAT, body | {"stream": True})
        assert (status, answer["error"]["param"]) == (400, parameter)
        assert "#/properties/tags/contains" in answer["error"]["message"]
    assert daemon.post(CHAT, messages=ASK, tools=tools, max_tokens=1)  # a free call is not enforced


def test_a_final_message_is_continued(daemon):
    begun = {"messages": [*ASK, {"role": "assistant", "content": "It is "}], "continue_final_message": True}
    prompt = rendered(daemon, **begun)
    assert prompt.endswith("<|im_start|>assistant\nIt is ")
    options = {"max_tokens": 12, "n": 8, "seed": 1, "logit_bias": {ord(" "): 5}}
    texts = [choice["text"] for choice in daemon.post("/v1/completions", prompt=prompt, **options)["choices"]]
    assert [
        choice["message"]["content"] for choice in daemon.post(CHAT, **begun, **options)["choices"]
    ] == texts
    assert any(text.startswith(" ") for text in texts)


def test_special_tokens_end_reasoning_and_open_mistrals_calls(tmp_path):
    model = tiny.write(tmp_path / "model")
    for path in [model / "tokenizer.json", model / "tokenizer_config.json"]:
        path.write_text(
            path.read_text().replace("<|endoftext|>", "</think>").replace("<|im_start|>", "[TOOL_CALLS]")
        )
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END_OF_TURN}))
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"eos_token_id": None})
    )
    (model / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}"
        "{% if call.id | length != 9 %}{{ raise_exception('wrong id') }}{% endif %}"
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}<think>"
    )
    body = FORCED | {"seed": 1, "logit_bias": {tiny.END_OF_TEXT: 3, tiny.START_OF_TURN: 100}}
    body |= {"parallel_tool_calls": False}
    with harness.Daemon(tmp_path, model, cpu_threads=1) as daemon:
        message = daemon.post(CHAT, **body)["choices"][0]["message"]
        assert message["reasoning"] and message["content"] is None
        [call] = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS[call["function"]["name"]])
        for identity in [call["id"], "call_from_another_server"]:
            call["id"] = identity
            result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
            assert "[ARGS]{" in rendered(daemon, messages=[*ASK, message, result])


def join(events, count):
    """Each choice of a stream: its reasoning, content, whole calls, finish reason and log-probabilities."""
    for index in range(count):
        chunks = [choice for event in events for choice in event["choices"] if choice["index"] == index]
        deltas = [chunk["delta"] for chunk in chunks]
        assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
        assert not any(chunk["finish_reason"] for chunk in chunks[:-1])
        calls = []
        for part in (part for delta in deltas for part in delta.get("tool_calls", [])):
            if "id" in part:
                calls.append(part["function"])
            else:
                calls[-1]["arguments"] += part["function"]["arguments"]
            assert part["index"] == len(calls) - 1
        yield (
            "".join(delta.get("reasoning", "") for delta in deltas),
            "".join(delta.get("content", "") for delta in deltas),
            [call for call in calls if parses(call["arguments"])],
            chunks[-1]["finish_reason"],
            [entry for chunk in chunks for entry in chunk["logprobs"]["content"]],
        )


def parses(text):
    try:
        return json.loads(text) is not None
    except ValueError:
        return False


def random_request(chance):
    kinds = [{}, {"tools": TOOLS}, FORCED, FORCED, FORCED | {"parallel_tool_calls": False}, with_schema(TREE)]
    return (
        chance.choice(kinds)
        | chance.choice([{}, THINKING, NO_THINKING, NO_THINKING])
        | {
            "messages": ASK,
            "seed": chance.getrandbits(32),
            "n": chance.randint(1, 3),
            "max_tokens": chance.randint(1, 160),
            "stop": chance.sample(
                ["e", "}\n", '": 1', "\ufffd\ufffd\ufffd", "</", "never"], chance.randint(0, 1)
            ),
            "frequency_penalty": chance.choice([0, 0.5]),
            "logit_bias": {tiny.START_OF_TURN: 2},
            "skip_special_tokens": chance.random() < 0.5,
            "logprobs": True,
        }
    )


def test_a_stream_adds_up_to_the_whole_answer(daemon):
    chance, endings = random.Random(1), set()
    for _ in range(40):
        body = random_request(chance)
        expected = [
            (
                choice["message"].get("reasoning", ""),
                choice["message"]["content"] or "",
                [call["function"] for call in choice["message"].get("tool_calls", [])],
                choice["finish_reason"],
                choice["logprobs"]["content"],
            )
            for choice in daemon.post(CHAT, **body)["choices"]
        ]
        assert list(join(list(daemon.stream(CHAT, **body)), body["n"])) == expected, body
        endings |= {choice[3] for choice in expected}
    assert endings == {"stop", "length", "tool_calls"}
