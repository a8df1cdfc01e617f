"""Reasoning, content and tool calls. The tool itself checks every way to cut each text, and every delta."""

import json
import lzma
import re
import shutil

import jsonschema
import pytest

import harness
from answer_driver import (
    FORMATS,
    NOW,
    QUESTION,
    STRING,
    TOOLS,
    TUNE,
    WRITE,
    Tool,
    calling,
    calls_of,
    function,
    plain,
    result,
    spell,
    validate,
)

pytestmark = pytest.mark.one_thread


# ---- Parsing


@pytest.mark.parametrize("form", FORMATS)
def test_parallel_calls(tool, form):
    calls = [WRITE if "mistral" in form else plain(WRITE), TUNE, NOW]
    answer = tool.ask(form, text=spell(form, calls))
    assert (answer["content"], calls_of(answer)) == ("", calls)
    ids = {call["id"] for call in answer["calls"]}
    assert len(ids) == 3 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)


@pytest.mark.parametrize("form", FORMATS)
def test_a_call_cut_off_anywhere_is_complete_or_content(tool, form):
    call = ("write", {"path": "a", "text": "é\n"})
    text = ("<|python_tag|>" if form == "llama3" else "") + spell(form, [call])
    for end in range(len(text)):
        answer = tool.ask(form, text=text[:end], cut=True)
        assert calls_of(answer) == [call] or answer["content"] == text[:end]
        for broken in (each for each in answer["calls"] if not each["complete"]):
            with pytest.raises(json.JSONDecodeError):
                json.loads(broken["arguments"])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("call", [("write", "text"), ("tune", "note")])
def test_long_strings_stream(tool, form, call):
    text = spell(form, [(call[0], {call[1]: "x" * 200_000})])
    answer = tool.ask(form, text=text[:-100])
    assert answer["early_deltas"] > 199_000


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "<think>\nA\n\nB\n</think>\n\nC\n", "A\n\nB", "C\n"),
        ("", "\n<think></think>C", "", "C"),
        ("", "<think>cut off </thi", "cut off </thi", ""),
        ("", " <thin", "", " <thin"),
        ("", "A <think>B</think>", "", "A <think>B</think>"),
        ("", "<think>use <tool_call></think>", "use <tool_call>", ""),
        ("assistant\n<think>\n", "A\n</think>\n\nB", "A", "B"),
        ("assistant\n<think>\n\n</think>\n\n", "<think>A", "", "<think>A"),
        ("<think><|im_end|>assistant\n", "A", "", "A"),
    ],
)
def test_reasoning(tool, prompt, text, reasoning, content):
    assert tool.parse("hermes", text, prompt=prompt) == (reasoning, content, [])


def test_text_around_calls(tool):
    call = spell("hermes", [NOW])
    assert tool.parse("hermes", f"<think>A</think>\nB\n\n{call}\n") == ("A", "B", [NOW])
    assert tool.parse("hermes", f"B{call} C") == ("", "B C", [NOW])
    assert tool.parse("hermes", f"\n{call}\nC") == ("", "C", [NOW])


def test_without_tools_everything_is_content(tool):
    text = ' <think>A {"name": "now", "parameters": {}}\n'
    assert tool.parse("llama3", text, tools=None) == ("", text, [])
    assert tool.parse("llama3", text[9:], choice="none") == ("", text[9:], [])
    assert tool.parse("mistral-list", "A[TOOL_CALLS]B", tools=None) == ("", "AB", [])


def test_a_single_call_ends_the_answer(tool):
    assert tool.parse("hermes", spell("hermes", [NOW, TUNE]) + "A", single=True) == ("", "", [NOW])


@pytest.mark.parametrize(
    ("form", "text", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "new"}</tool_call>', [("new", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', [("now", {"a": 1})]),
        ("hermes", '<tool_call>{"name": "now"}{"name": "now", "arguments": null}</tool_call>', [NOW, NOW]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}\n</tool_call>', [NOW]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}}}\n</tool_call>', [NOW]),
        ("hermes", '<tool_call>{"name":"now","arguments":{"a":"\n\\d\\\'"}}', [("now", {"a": "\n\\d'"})]),
        ("llama3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', [NOW]),
        ("mistral-list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "abcdefghi"}]', [NOW]),
        ("mistral-named", "[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}", [NOW]),
        ("qwen-xml", "<tool_call><function=f><parameter=a>1</parameter></tool_call>", [("f", {"a": 1})]),
    ],
)
def test_variations_and_slips_are_understood(tool, form, text, calls):
    assert tool.parse(form, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Use <tool_call> tags.\n"),
        ("hermes", "<tool_call>{name: now}</tool_call>"),
        ("hermes", '<tool_call>{"name": "", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "path": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        *[
            ("hermes", f'A\n<tool_call>{{"name": "now", "arguments": {{"a": {value}}}}}</tool_call>')
            for value in ["01", "1.", "-", "1e", "tru", "[1,]", "[1}", '"\\u12g4"', "1,", "1 2", "{1: 2}"]
        ],
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"answer": 1}'),
        ("llama3", 'Send {"name": "now", "parameters": {}}'),
        ("llama3", "<|python_tag|>print(1)"),
        ("mistral-list", "[TOOL_CALLS][]"),
        ("mistral-named", "[TOOL_CALLS]now[ARGS]none"),
        ("qwen-xml", "<tool_call>\n<function=write>\npath\n</function>\n</tool_call>"),
        ("qwen-xml", "<tool_call>\n<function=write>\n<parameter=path>\na\n"),
    ],
)
def test_what_is_no_call_is_content(tool, form, text):
    assert tool.parse(form, text) == ("", text, [])


def test_a_call_may_follow_a_broken_one(tool):
    broken = '<tool_call>{"name": "now", "arguments": {"a" '
    answer = tool.ask("hermes", text=broken + spell("hermes", [NOW]))
    assert (answer["content"], [call["complete"] for call in answer["calls"]]) == (broken, [False, True])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "null", "null"),
        (STRING, '"a"', '"a"'),
        (STRING, "", ""),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"oneOf": [{"const": 1}, {"type": "array"}]}, "[1]", [1]),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({}, "[1] and more", "[1] and more"),
        ({"type": "array"}, """['a"', "b'", '\\'\\n\\x41', None]""", ['a"', "b'", "'\nA", None]),
        ({"type": "object"}, "{'k': True, 'l': [False, 1.5]}", {"k": True, "l": [False, 1.5]}),
        ({"type": "object"}, "{'k': Truth}", "{'k': Truth}"),
        (STRING, "['a']", "['a']"),
        ({"type": ["string", "array"]}, "'a'", "'a'"),
        ({"type": ["integer", "null"]}, "", None),
        ({"type": ["string", "null"]}, "", ""),
        ({"type": "array"}, "", []),
        ({"type": "object"}, " ", {}),
        ({"allOf": [{"description": "a"}, STRING]}, "1", "1"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "1", "1"),
        ({"anyOf": [{"oneOf": [STRING, {"enum": ["a"]}]}, {"type": "null"}]}, "[1]", "[1]"),
    ],
)
def test_xml_values_take_their_type_from_the_schema(tool, schema, text, value):
    answer = tool.parse("qwen-xml", spell("qwen-xml", [("f", {"a": text})]), tools=[function("f", a=schema)])
    assert answer == ("", "", [("f", {"a": value})])


def having(**properties):
    return {"properties": properties}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [having(text=STRING), having(count={"type": "integer"})]},
        {"anyOf": [{"$ref": "#/$defs/A"}, having(count={"$ref": "#/$defs/Count"})]},
        {"allOf": [{"$ref": "#/$defs/A"}, {"$ref": "#"}], "properties": {"count": {"minimum": 0}}},
        {"$ref": "#/$defs/A", "type": "object", "anyOf": [having(text={"description": "a"})]},
        having(count={"type": "integer"}) | {"additionalProperties": STRING},
    ],
)
def test_xml_parameters_are_found_in_every_branch(tool, parameters):
    definitions = {
        "$defs": {"A": having(text={"$ref": "#/$defs/Text"}), "Text": STRING, "Count": {"type": "integer"}}
    }
    tools = [{"function": {"name": "f", "parameters": parameters | definitions}}]
    call = ("f", {"text": "12", "count": 12})
    assert tool.parse("qwen-xml", spell("qwen-xml", [call]), tools=tools) == ("", "", [call])


# ---- Constraints


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("choice", "single"), [("required", False), ("tune", False), ("write", True)])
def test_forced_calls_parse_and_validate(tool, form, choice, single):
    counts, names = set(), set()
    for seed in range(16):
        prompt = ["", "<think>\n", "</think>\n\n"][seed % 3]
        answer = tool.ask(form, walk=seed, choice=choice, single=single, prompt=prompt)
        calls = calls_of(answer)
        assert answer["content"] == "" and len(calls) == len(answer["calls"]) > 0, answer["text"]
        validate(calls)
        counts.add(min(len(calls), 2))
        names |= {name for name, _ in calls}
    assert counts == ({1} if single else {1, 2})
    assert names == ({"write", "tune", "now"} if choice == "required" else {choice})


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("choice", ["none", None])
def test_content_follows_the_schema_unless_a_tool_is_called(tool, form, choice):
    schema = function("", ["name"], name={"const": "<tool_call>[TOOL_CALLS]"}, more=STRING)["function"]
    schema = schema["parameters"] | {"additionalProperties": False}
    outcomes = set()
    for seed in range(16):
        answer = tool.ask(form, walk=seed, choice=choice, schema=schema, prompt=["", "<think>"][seed % 2])
        outcomes.add(bool(answer["calls"]))
        if answer["calls"]:
            assert answer["content"] == "" and all(call["complete"] for call in answer["calls"])
            validate(calls_of(answer))
        else:
            jsonschema.validate(json.loads(answer["content"]), schema)
    assert outcomes == ({False} if choice else {False, True})


@pytest.mark.parametrize("form", FORMATS)
def test_forcing_allows_what_the_model_would_write_anyway(tool, form):
    calls = [("write", {"path": "12", "text": 'é "q"\n'}), TUNE, NOW]
    start = {"hermes": "<think>\nA\n</think>\n\n", "llama3": "<|python_tag|>"}.get(form, "")
    assert tool.parse(form, start + spell(form, calls), choice="required")[1:] == ("", calls)
    for text, choice in [("Hello", "required"), (spell(form, [NOW]), "tune")]:
        assert "is not allowed" in tool.ask(form, text=text, choice=choice)["error"]


@pytest.mark.parametrize(
    ("prompt", "start", "reasoning"),
    [("</think>", "", ""), ("", "", ""), ("<think>", "A\n</think>\n\n", "A")],
)
def test_all_the_content_matches_a_pattern(tool, prompt, start, reasoning):
    request = {"pattern": "a|( é)+", "prompt": prompt, "tools": None}
    for text in ["a", " é é"]:
        assert tool.parse("hermes", start + text, **request) == (reasoning, text, [])
    for text in ["", " a", "aa", "a é"]:
        assert "is not allowed" in tool.ask("hermes", text=start + text, **request)["error"]


def with_parameters(**parameters):
    return {"tools": [{"function": {"name": "f", "parameters": parameters}}], "choice": "f", "walk": 0}


@pytest.mark.parametrize(
    ("form", "request_", "message"),
    [
        ("unknown", {}, "tools are not supported with this model"),
        ("hermes", {"tools": {}}, "tools must be a list"),
        ("hermes", {"tools": [{"type": "web_search"}]}, 'tools[0]: only tools of type "function"'),
        ("hermes", {"tools": [function("a b")]}, "tools[0]: function.name"),
        ("hermes", {"tools": TOOLS * 2}, 'tools[3]: an earlier tool is also named "write"'),
        ("hermes", {"pattern": "a)(b", "walk": 0}, "response_format: a parenthesis closes no group"),
        ("hermes", {"choice": "other"}, 'tool_choice names "other"'),
        ("hermes", {"tools": [], "choice": "required"}, "there are no tools"),
        ("hermes", with_parameters(type="array"), 'tools[0].function.parameters: type must be "object"'),
        ("hermes", with_parameters(properties={"a": {"contains": STRING}}), "contains"),
        ("qwen-xml", with_parameters(minProperties=1), "minProperties cannot be enforced"),
        ("qwen-xml", with_parameters(required=["a"]), 'required names "a"'),
        ("qwen-xml", with_parameters(properties={"a>": {}}), 'cannot name the property "a>"'),
        ("hermes", {"messages": [{"tool_calls": [{}]}]}, "messages[0]: tool_calls[0]: function.name"),
        ("hermes", {"messages": [{"tool_calls": 1}]}, "messages[0]: tool_calls must be a list"),
    ],
)
def test_refusals(tool, form, request_, message):
    assert message in tool.ask(form, **request_)["error"]


# ---- Conversations


def test_messages_become_what_templates_expect(tool):
    sent = calling([TUNE, NOW, NOW], reasoning="A")
    sent["tool_calls"][1]["function"]["arguments"] = ""
    sent["tool_calls"][2]["function"]["arguments"] = '{"cut'
    first, second = tool.ask("hermes", messages=[sent, calling([])])["messages"]
    arguments = [call["function"]["arguments"] for call in first["tool_calls"]]
    assert arguments == [TUNE[1], {}, {"invalid_arguments": '{"cut'}]
    assert (first["content"], first["reasoning_content"], first["tool_calls"][0]["id"]) == ("", "A", "call_0")
    assert second == {"role": "assistant", "content": ""}


def test_mistral_gets_short_ids_that_still_agree(tool):
    sent = calling([NOW] * 3)
    sent["tool_calls"][2]["id"] = "abcDEF123"
    message, *results = tool.ask("mistral-list", messages=[sent, result(0), result(1)])["messages"]
    ids = [call["id"] for call in message["tool_calls"]]
    assert ids == [*(each["tool_call_id"] for each in results), "abcDEF123"]
    assert len(set(ids)) == 3 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)


def test_llama_gets_each_call_before_its_result(tool):
    messages = tool.ask("llama3", messages=[calling([NOW, TUNE]), result(1), result(0), QUESTION])["messages"]
    order = [each["content"] or each["tool_calls"][0]["id"] for each in messages]
    assert order == ["call_0", "result 0", "call_1", "result 1", "Go on."]


# ---- Real templates and tokenizers

REAL = {
    "qwen3.6.jinja": ("qwen-xml", "qwen3"),
    "mistral-nemo.jinja": ("mistral-list", None),
    "Qwen/Qwen2.5-3B-Instruct": ("hermes", "qwen3"),
    "Qwen/Qwen2.5-7B-Instruct-1M": ("hermes", None),
    "Qwen/Qwen2.5-Math-7B-Instruct": ("hermes", None),
    "Qwen/Qwen3-4B": ("hermes", None),
    "Qwen/Qwen3-4B-Instruct-2507": ("hermes", None),
    "Qwen/Qwen3-4B-Thinking-2507": ("hermes", None),
    "Qwen/Qwen3-VL-4B-Instruct": ("hermes", None),
    "Qwen/Qwen3-VL-4B-Thinking": ("hermes", None),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ("qwen-xml", None),
    "LLM-Research/Llama-3.2-3B-Instruct": ("llama3", "llama3_1"),
}


@pytest.fixture(scope="module")
def templates():
    folder = harness.REFERENCE_DATA / "templates"
    if not folder.is_dir():
        pytest.skip(f"real templates are not in {folder}")
    cases = json.loads((folder / "cases.json").read_text())
    files = {path.name: path.read_text() for path in folder.glob("*.jinja")}
    return {name: case["template"] for name, case in cases.items()} | files


def test_other_real_templates_have_no_format(tool, templates):
    for name in templates.keys() - REAL.keys():
        assert "not supported with this model" in tool.ask(templates[name]).get("error", name)


def check_round_trip(tool, template, form):
    calls = [plain(WRITE)] if form == "llama3" else [plain(WRITE), TUNE, NOW]
    opening = tool.ask(template, messages=[QUESTION])
    assert opening["format"] == form
    whole = tool.ask(template, messages=[QUESTION, calling(calls, reasoning_content="Hm.")])["prompt"]
    assert whole.startswith(opening["prompt"])
    text = whole.removeprefix(opening["prompt"])
    reasoning, content, parsed = tool.parse(template, text, prompt=opening["prompt"])
    assert (reasoning, content.strip(), parsed) == ("Hm." if "Hm." in text else "", "", calls)

    whole = tool.ask(template, messages=[QUESTION, calling([TUNE], reasoning_content="Hm.")])["prompt"]
    text = re.split(r"<\|(?:im_end|eot_id)\|>", whole.removeprefix(opening["prompt"]))[0]
    # Two templates print what no model is forced to: Python's True, and the call's id.
    text = re.sub(r', "id": "\w+"', "", text.replace("True", "true"))
    assert tool.parse(template, text, prompt=opening["prompt"], choice="required")[2] == [TUNE]

    conversation = [QUESTION, calling([TUNE, NOW]), result(0), result(1)]
    assert "result 1" in tool.ask(template, messages=conversation)["prompt"]


@pytest.mark.parametrize("name", REAL)
def test_real_templates(tool, templates, name, tmp_path):
    form, tokenizer = REAL[name]
    if not tokenizer:
        return check_round_trip(tool, templates[name], form)
    source = harness.REFERENCE_DATA / "tokenizers" / tokenizer
    (tmp_path / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    shutil.copy(source / "tokenizer_config.json", tmp_path)
    with Tool(tmp_path, tool.scratch) as real:
        return check_round_trip(real, templates[name], form)
