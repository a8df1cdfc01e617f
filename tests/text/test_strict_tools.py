"""Tools with `strict: true`, which the model is free to call or not."""

import pytest

from answer_driver import FORMATS, NOW, TOOLS, TUNE, calls_of, function, spell, validate

pytestmark = pytest.mark.one_thread

every_format = pytest.mark.parametrize("form", FORMATS)


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


MIXED = [TOOLS[0], strict(TOOLS[1]), strict(TOOLS[2])]
INVALID = ("tune", {"count": 1, "unit": "miles"})


@every_format
def test_text_and_valid_calls_are_allowed(tool, form):
    for text in ["", "Hello, é.\n", "Call tune with <function=tune> or a </tool_call> tag."]:
        assert tool.parse(form, text, tools=MIXED) == ("", text, [])
    calls = [("write", {"other": 1}), TUNE, NOW]
    assert tool.parse(form, spell(form, calls), tools=MIXED) == ("", "", calls)


@every_format
@pytest.mark.parametrize("call", [INVALID, ("tune", {"unit": "km"}), ("now", {"a": 1})])
def test_invalid_arguments_are_not_allowed(tool, form, call):
    text = spell(form, [call])
    assert tool.parse(form, text)[2] == [call]
    assert "is not allowed" in tool.ask(form, text=text, tools=MIXED)["error"]
    assert tool.parse(form, text, tools=MIXED, choice="none")[2] == []


@pytest.mark.parametrize("form", ["qwen-xml", "hermes"])
def test_misplaced_calls_are_held_to_the_schema_too(tool, form):
    for call in (TUNE, INVALID):
        text = spell(form, [call])
        for request in [{"text": text, "prompt": "<think>"}, {"text": text.removeprefix("<tool_call>")}]:
            answer = tool.ask(form, tools=MIXED, **request)
            assert calls_of(answer) == [TUNE] if call == TUNE else "is not allowed" in answer["error"]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "tune"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tune"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tun\\u0065", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "tune", "id": 1, "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call>{'name': 'tune', 'arguments': {}}</tool_call>"),
        ("mistral-named", "[TOOL_CALLS]tune{}"),
        ("qwen-xml", "<tool_call><function=tune></function></tool_call>"),
    ],
)
def test_a_spelling_that_passes_the_grammar_by_is_no_call(tool, form, text):
    assert tool.parse(form, text)[2][0][0] == "tune"
    assert tool.parse(form, text, tools=MIXED) == ("", text, [])


@pytest.mark.parametrize("choice", [None, "required"])
def test_a_forgotten_closing_tag_ends_a_constrained_value(tool, choice):
    call = ("write", {"path": "a.txt", "text": "use <parameter=path>\n"})
    text = spell("qwen-xml", [call]).replace("\n</parameter>", "")
    assert tool.parse("qwen-xml", text, tools=[strict(TOOLS[0])], choice=choice) == ("", "", [call])


@every_format
def test_walks_deliver_only_valid_calls(tool, form):
    tools = [strict(each) for each in TOOLS]
    starts = {
        "qwen-xml": ["\n<tool_call>\n<function={}>\n", "\n<function={}>\n", "`<function={}>\n"],
        "gemma": ["<|tool_call>call:{}{{", "\ncall:{}{{"],
        "mistral-named": ["[TOOL_CALLS]{}[ARGS]", "[TOOL_CALLS] {}[CALL_ID]a[ARGS]"],
    }.get(form, ['<tool_call>{{"name": "{}", "arguments":', '[TOOL_CALLS]{{"name":"{}" ,"parameters":'])
    starts += ['<|python_tag|>{{"name": "{}", "arguments":'] if form == "llama3" else []
    wishes = [start.format(name) for start in starts for name in ("write", "tune")] + ["\n</tool_call>"]
    names = set()
    for seed in range(12):
        answer = tool.ask(form, walk=seed, tools=tools, wishes=wishes, prompt=["", "<think>"][seed % 2])
        calls = [call for call in calls_of(answer) if call[0] in ("write", "tune")]
        validate(calls)
        names |= {name for name, _ in calls}
    assert names == {"write", "tune"}


def test_names_are_not_taken_for_patterns(tool):
    tools = [strict(function("a.é(*", ["n"], n={"type": "integer"}))]
    assert tool.parse("hermes", spell("hermes", [("axé(*", {})]), tools=tools)[2] == [("axé(*", {})]
    assert "is not allowed" in tool.ask("hermes", text=spell("hermes", [("a.é(*", {})]), tools=tools)["error"]


def test_limits_are_refused_by_name(tool):
    tools = [TOOLS[0], strict(function("f", a={"pattern": r"(a)\1"}))]
    assert 'tools[1].function.parameters: "pattern"' in tool.ask("hermes", text="", tools=tools)["error"]
    tools = [strict(function(f"function_{i}", a={"type": "string"})) for i in range(1001)]
    assert "at most 1000 tools" in tool.ask("hermes", text="", tools=tools)["error"]
    call = ("function_999", {"a": "b"})
    for form in ["hermes", "gemma", "harmony"]:
        assert tool.parse(form, spell(form, [call]), tools=tools[:1000])[2] == [call]
