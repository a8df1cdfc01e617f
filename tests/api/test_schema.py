"""Answers against OpenAI's published description of its API."""

import json
import lzma

import pytest

import harness
from tiny_tools import NO_THINKING, THINKING, TOOLS

TYPES = {
    "object": dict,
    "array": list,
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "null": type(None),
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}


@pytest.fixture(scope="module")
def schemas():
    path = harness.REFERENCE_DATA / "openai-openapi.json.xz"
    if not path.exists():
        pytest.skip(f"{path} is not there")
    return json.loads(lzma.decompress(path.read_bytes()))["components"]["schemas"]


def mistakes(value, schema, schemas, where=""):
    """Yields each way in which the value breaks the schema. Knows the keywords that answers use."""
    if value is None and schema.get("nullable"):
        return
    if "$ref" in schema:
        yield from mistakes(value, schemas[schema["$ref"].rpartition("/")[2]], schemas, where)
    for part in schema.get("allOf", []):
        yield from mistakes(value, part, schemas, where)
    choices = [
        list(mistakes(value, part, schemas, where)) for part in schema.get("anyOf", schema.get("oneOf", []))
    ]
    yield from min(choices, key=len, default=[])
    if not isinstance(value, TYPES.get(schema.get("type"), object)) or value not in schema.get(
        "enum", [value]
    ):
        yield f"{where} is {value!r}"
    elif isinstance(value, dict):
        yield from (f"{where} lacks {key}" for key in schema.get("required", []) if key not in value)
        for key, member in value.items():
            yield from mistakes(member, schema.get("properties", {}).get(key, {}), schemas, f"{where}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from mistakes(item, schema.get("items", {}), schemas, f"{where}[]")


def test_answers_follow_the_schema(daemon, schemas):
    detailed = CHAT | {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    answers = {
        "CreateChatCompletionResponse": [
            daemon.post("/v1/chat/completions", **body) for body in [CHAT, detailed]
        ],
        "CreateChatCompletionStreamResponse": [
            event for body in [CHAT, detailed] for event in daemon.stream("/v1/chat/completions", **body)
        ],
        "CreateCompletionResponse": [
            daemon.post("/v1/completions", prompt="a", logprobs=n) for n in [None, 2]
        ],
        "ListModelsResponse": [daemon.get("/v1/models")],
        "ErrorResponse": [daemon.request("POST", "/v1/completions", body)[1] for body in [b"", {"n": 0}]],
    }
    for name, examples in answers.items():
        for answer in examples:
            assert list(mistakes(answer, schemas[name], schemas)) == [], name
        assert list(mistakes({"object": 1}, schemas[name], schemas))


def test_calls_and_reasoning_follow_the_schema(tool_daemon, schemas):
    for options in [{"tools": TOOLS, "tool_choice": "required", "max_tokens": 600} | NO_THINKING, THINKING]:
        body = CHAT | options | {"n": 2, "seed": 1, "stream_options": {"include_usage": True}}
        whole = tool_daemon.post("/v1/chat/completions", **body)
        assert {"tool_calls", "reasoning"} & whole["choices"][0]["message"].keys()
        assert list(mistakes(whole, schemas["CreateChatCompletionResponse"], schemas)) == []
        for event in tool_daemon.stream("/v1/chat/completions", **body):
            assert list(mistakes(event, schemas["CreateChatCompletionStreamResponse"], schemas)) == []


def test_responses_and_their_events_follow_the_schema(tool_daemon, schemas):
    events = [
        schemas[choice["$ref"].rpartition("/")[2]] for choice in schemas["ResponseStreamEvent"]["anyOf"]
    ]
    by_type = {schema["properties"]["type"]["enum"][0]: schema for schema in events}
    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    forced = {"tools": tools, "tool_choice": "required", "instructions": "Go", "max_output_tokens": 600}
    kinds = set()
    for options in [THINKING, NO_THINKING, NO_THINKING | forced]:
        body = {"input": "Hi", "max_output_tokens": 8, "seed": 1} | options
        whole = tool_daemon.post("/v1/responses", **body)
        assert list(mistakes(whole, schemas["Response"], schemas)) == []
        for event in tool_daemon.stream("/v1/responses", **body):
            assert list(mistakes(event, by_type[event["type"]], schemas)) == []
        kinds |= {item["type"] for item in whole["output"]}
    assert kinds == {"reasoning", "message", "function_call"}
