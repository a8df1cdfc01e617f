"""Gemma's thought channel and its notation for arguments. test_answer.py has what all formats share."""

import pytest

from answer_driver import NOW, STRING, calls_of, function, spell, validate

pytestmark = pytest.mark.one_thread

OPEN, CLOSE, QUOTE = "<|channel>thought\n", "<channel|>", '<|"|>'


@pytest.mark.parametrize("tools", [None, [function("now")]])
@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", f"{OPEN}A\n{CLOSE}B", "A", "B"),
        (OPEN, f"A\n{CLOSE}B", "A", "B"),
        (OPEN + CLOSE, "B <think>", "", "B <think>"),
        (OPEN + CLOSE, f"{OPEN}{CLOSE}B", "", "B"),
        ("", f"B{OPEN}A{CLOSE}C", "A", "BC"),
    ],
)
def test_the_thought_channel_is_reasoning(tool, tools, prompt, text, reasoning, content):
    assert tool.parse("gemma", text, prompt=prompt, tools=tools) == (reasoning, content, [])


def test_a_call_may_end_a_thought_or_lack_its_opener(tool):
    call = spell("gemma", [NOW])
    assert tool.parse("gemma", f"A\n{call}", prompt=OPEN) == ("A", "", [NOW])
    assert tool.parse("gemma", call.removeprefix("<|tool_call>")) == ("", "", [NOW])
    assert tool.parse("gemma", "call: me maybe") == ("", "call: me maybe", [])


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ('{a:~\\n " } , <| ~,b:~~}', {"a": '\\n " } , <| ', "b": ""}),
        ("{ a b : [ {c:-1.5e3} , [] , ~é~ ] , -n:null }", {"a b": [{"c": -1500}, [], "é"], "-n": None}),
        ('{~a:b~:1,"c":"\\n",d:\'e\',f:None}', {"a:b": 1, "c": "\n", "d": "e", "f": None}),
        ("{a:Oslo, <b> }~,b:[12~,true ],c:truly~}", {"a": "Oslo, <b> }", "b": ["12", True], "c": "truly"}),
    ],
)
def test_arguments_become_json(tool, arguments, value):
    text = f"<|tool_call>call:mcp:f{arguments.replace('~', QUOTE)}<tool_call|>"
    assert tool.parse("gemma", text) == ("", "", [("mcp:f", value)])


@pytest.mark.parametrize(
    "body", ["f{a:word}", "f{a:word,b:~}~}", "f{a}", "f{a:1,}", "f{a:~open}", "f{a:1~~}", "f(a=1)", "{a:1}"]
)
def test_what_is_no_call_is_content(tool, body):
    text = f"<|tool_call>call:{body.replace('~', QUOTE)}<tool_call|>"
    assert tool.parse("gemma", text) == ("", text, [])


def test_every_kind_of_schema_is_enforced_in_this_notation(tool):
    properties = {
        "a:b": {"type": "string", "pattern": '^["<|>\\\\]+$', "minLength": 2, "maxLength": 6},
        "choice": {"enum": ['q"', f"no{QUOTE}", 1.1, {"k": ["v", None]}]},
        "different": {"type": "array", "uniqueItems": True, "minItems": 2, "items": {"enum": ["x", "y", 3]}},
        "words": {
            "type": "array",
            "uniqueItems": True,
            "minItems": 2,
            "items": STRING | {"pattern": "^[ab]$"},
        },
        "table": {"type": "object", "minProperties": 1, "additionalProperties": {"type": "boolean"}},
        "any": {},
    }
    tools, choices = [function("f", list(properties), **properties)], set()
    for seed in range(16):
        answer = tool.ask("gemma", walk=seed, tools=tools, choice="f", single=True, prompt=CLOSE)
        assert len(calls_of(answer)) == 1, answer["text"]
        validate(calls_of(answer), tools)
        choices.add(str(calls_of(answer)[0][1]["choice"]))
    assert len(choices) == 3
