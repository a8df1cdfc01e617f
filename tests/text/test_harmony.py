"""Harmony's messages. The tool itself checks every way to cut each text, and every delta."""

import json

import jsonschema
import pytest

from answer_driver import NOW, STRING, TOOLS, TUNE, calls_of, function, spell, validate

pytestmark = pytest.mark.one_thread

TURN = "<|start|>assistant"
OPEN = "<|channel|>analysis<|message|>"
THOUGHT = f"{OPEN}Hm.<|end|>{TURN}"
FINAL = "<|channel|>final<|message|>"
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        (TURN, f"{THOUGHT}{FINAL} A <| é\n", "Hm.", " A <| é\n"),
        (TURN, f"{FINAL}A<|return|>", "", "A"),
        (
            TURN,
            f"{THOUGHT}{THOUGHT}<|channel|>commentary<|message|>A<|end|>{TURN}{FINAL}B",
            "Hm.\n\nHm.",
            "A\n\nB",
        ),
        (TURN, f"{OPEN}Hm.{FINAL}A", "Hm.", "A"),
        (TURN, f"{OPEN}Hm.{TURN}<|channel|>final <|constrain|>json<|message|>{{}}", "Hm.", "{}"),
        (TURN, f"{THOUGHT}<|channel|>fin", "Hm.", ""),
        (TURN, " total: 3", "", " total: 3"),
        (TURN + OPEN, f"m.<|end|>{TURN}{FINAL}A", "m.", "A"),
        (f"{TURN}{FINAL}The start", " to=be continued", "", " to=be continued"),
    ],
)
def test_channels_become_reasoning_and_content(tool, tools, prompt, text, reasoning, content):
    assert tool.parse("harmony", text, prompt=prompt, tools=tools) == (reasoning, content, [])


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tune <|constrain|>json",
        "<|channel|>commentary to=functions.tune",
        " to=functions.tune<|channel|>commentary json",
        "<|channel|>analysis to=functions.tune code",
        "<|channel|>commentary to=functions.tune<|channel|>commentary<|constrain|>json",
    ],
)
def test_a_message_to_a_function_is_a_call(tool, tools, header):
    text = f"{THOUGHT}{header}<|message|>{json.dumps(TUNE[1])}"
    assert tool.parse("harmony", text, tools=tools) == ("Hm.", "", [TUNE])


def test_a_preamble_and_further_calls_are_read(tool):
    text = f"<|channel|>commentary<|message|>Looking.<|end|>{TURN}{spell('harmony', [TUNE, NOW])}"
    assert tool.parse("harmony", text) == ("", "Looking.", [TUNE, NOW])


def test_arguments_stream(tool):
    text = spell("harmony", [("write", {"text": "x" * 20_000})])
    assert tool.ask("harmony", text=text[:-100])["early_deltas"] > 19_000


def test_a_call_that_is_cut_off_or_malformed_is_content(tool):
    text = spell("harmony", [("write", {"path": "é"})])
    for end in range(text.index("write") + 1, len(text)):
        assert tool.parse("harmony", text[:end], cut=True) == ("", text[:end], [])
    code = "<|channel|>analysis to=python code<|message|>print(1)"
    assert tool.parse("harmony", code) == ("", code, [])
    assert tool.parse("harmony", spell("harmony", [NOW]), choice="none") == ("", "{}", [])


def test_a_strict_tool_gets_only_valid_arguments(tool):
    invalid = ("tune", {"count": 1, "unit": "miles"})
    text = spell("harmony", [invalid])
    assert "is not allowed" in tool.ask("harmony", text=text, tools=STRICT)["error"]
    for unnoticed in [text.replace("functions.", ""), text.replace("json", "JSON")]:
        assert tool.parse("harmony", unnoticed)[2] == [invalid]
        assert tool.parse("harmony", unnoticed, tools=STRICT) == ("", unnoticed, [])
    mention = f"{OPEN}Try to=functions.tune later<|end|>{TURN}{FINAL}No."
    assert tool.parse("harmony", mention, tools=STRICT)[1] == "No."


PROMPTS = [TURN, TURN + OPEN, f"{TURN}{FINAL}"]


@pytest.mark.parametrize("choice", ["required", "tune"])
def test_forced_calls_parse_and_validate(tool, choice):
    names = set()
    for seed in range(15):
        answer = tool.ask("harmony", walk=seed, choice=choice, prompt=PROMPTS[seed % 3])
        assert (answer["content"], len(calls_of(answer))) == ("", 1), answer["text"]
        validate(calls_of(answer))
        names.add(calls_of(answer)[0][0])
    assert names == ({"write", "tune", "now"} if choice == "required" else {choice})
    assert tool.parse("harmony", THOUGHT + spell("harmony", [TUNE]), choice=choice) == ("Hm.", "", [TUNE])


def test_content_follows_the_schema_unless_a_tool_is_called(tool):
    schema = function("", ["name"], name={"const": "<|end|><|channel|>"}, more=STRING)["function"][
        "parameters"
    ]
    outcomes = set()
    for seed in range(15):
        answer = tool.ask("harmony", walk=seed, schema=schema, prompt=PROMPTS[seed % 3])
        outcomes.add(bool(answer["calls"]))
        if answer["calls"]:
            assert (answer["content"], len(calls_of(answer))) == ("", 1)
        else:
            jsonschema.validate(json.loads(answer["content"]), schema)
    assert outcomes == {False, True}


def test_all_the_content_matches_a_pattern(tool):
    request = {"pattern": "( é)+", "tools": None}
    assert tool.parse("harmony", f"{THOUGHT}{FINAL} é é", **request) == ("Hm.", " é é", [])
    assert "is not allowed" in tool.ask("harmony", text=f"{FINAL}é", **request)["error"]
