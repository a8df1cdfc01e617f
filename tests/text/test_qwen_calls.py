"""Calls as Qwen models really write them. The tool checks that every cut of each text gives one answer."""

import random

import pytest

from answer_driver import NOW, STRING, TUNE, calls_of, function, spell

pytestmark = pytest.mark.one_thread

CALL = ("write", {"path": "a.txt", "text": "one\ntwo"})
XML = spell("qwen-xml", [CALL])
OPEN = "<think>\n"
both_formats = pytest.mark.parametrize("form", ["qwen-xml", "hermes"])


def unopened(form, calls):
    return spell(form, calls).replace("<tool_call>\n", "")


# ---- Where a call stands


@both_formats
@pytest.mark.parametrize("end", ["", "\n", "\n</think>", "</think>\n\n"])
def test_calls_that_end_the_reasoning_and_the_answer_count(tool, form, end):
    text = f"I need it.\n\n{spell(form, [CALL, NOW])}{end}"
    assert tool.parse(form, text, prompt=OPEN) == ("I need it.", "", [CALL, NOW])
    assert tool.parse(form, text, prompt=OPEN, single=True) == ("I need it.", "", [CALL])


@both_formats
@pytest.mark.parametrize(
    "thought",
    [
        "I could write\n{call}\nbut there is no need.",
        "Perhaps:\n```\n{call}\n```",
        "A call begins with <tool_call>, then <function=write>.",
        "<tool_call>\n<function=write>\n<parameter=path>\nand so on",
        '<tool_call>\n{{"name": "write", "arguments": {{"path": "and so on',
    ],
)
def test_a_call_that_is_only_considered_stays_reasoning(tool, form, thought):
    thought = thought.format(call=spell(form, [CALL]))
    now = spell(form, [NOW])
    assert tool.parse(form, thought, prompt=OPEN) == (thought, "", [])
    assert tool.parse(form, f"{thought}\n</think>\n\nNo.", prompt=OPEN) == (thought, "No.", [])
    assert tool.parse(form, f"{thought}\n{now}", prompt=OPEN) == (thought, "", [NOW])


@both_formats
def test_a_draft_before_the_answer_stays_reasoning(tool, form):
    call = spell(form, [CALL])
    assert tool.parse(form, f"{call}\n</think>\n\n{call}", prompt=OPEN) == (call, "", [CALL])
    assert tool.parse(form, f"{call}\n</think>\n\nNo.", prompt=OPEN) == (call, "No.", [])
    assert tool.parse(form, call, prompt=OPEN, cut=True) == (call, "", [])
    assert tool.parse(form, call, prompt=OPEN, choice="none")[2] == []
    other = spell(form, [("other", {})])
    assert tool.parse(form, other, prompt=OPEN) == (other, "", [])


@both_formats
def test_a_call_needs_no_opening_tag(tool, form):
    assert tool.parse(form, f"Let me look.\n\n{unopened(form, [CALL, TUNE])}") == (
        "",
        "Let me look.",
        [CALL, TUNE],
    )
    assert tool.parse(form, f"{unopened(form, [CALL])}\nDone.") == ("", "Done.", [CALL])


def test_a_function_alone_is_a_call_at_the_end(tool):
    bare = unopened("qwen-xml", [CALL]).removesuffix("\n</tool_call>")
    assert tool.parse("qwen-xml", f"{bare}\n{bare}\n") == ("", "", [CALL, CALL])
    assert tool.parse("qwen-xml", f"A\n{bare}", prompt=OPEN) == ("A", "", [CALL])
    assert tool.parse("qwen-xml", f"{bare}\nis the form.") == ("", f"{bare}\nis the form.", [])


@both_formats
@pytest.mark.parametrize(
    "text",
    [
        "Like this:\n```xml\n{call}\n```\n",
        "```\n{unopened}\n```",
        "Write `{call}` to call it.",
        "In a sentence, {unopened}",
        "<function=write> is its tag, and <tool_call><function=write> the start.",
        "<function=other>\n</function>\n</tool_call>",
        '{{"name": "now", "arguments": {{}}}}',
        '{{"name": "Ada", "age": 36}}\n',
    ],
)
def test_quoted_tags_stay_content(tool, form, text):
    text = text.format(call=spell(form, [CALL]), unopened=unopened(form, [CALL]))
    answer = tool.ask(form, text=text)
    assert (answer["content"], answer["calls"]) == (text, [])
    assert tool.parse(form, f"{text}\n{spell(form, [NOW])}")[2] == [NOW]


@both_formats
@pytest.mark.parametrize("code", ["```sh\nls\n```", "```\nnever closed", "Run `ls`"])
def test_a_call_may_follow_code(tool, form, code):
    assert tool.parse(form, code + spell(form, [CALL])) == ("", code, [CALL])


# ---- Slips inside a call

FIRST, LAST = "a.txt\n</parameter>", "two\n</parameter>"


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (FIRST, "a.txt"),
        (FIRST + "\n", "a.txt"),
        (LAST, "two"),
        (LAST + "\n</function>", "two"),
        (LAST + "\n</function>\n</tool_call>", "two\n</function>"),
        ("\n</function>", ""),
        ("\n</tool_call>", ""),
        ("\n</function>\n</tool_call>", ""),
        *[
            (end, end.replace("</parameter>", tag))
            for end in (FIRST, LAST)
            for tag in [
                "</param>",
                "</parameters>",
                "</Paramter>",
                "</parameter",
                "</parameter=a>",
                "</function>",
            ]
        ],
        (FIRST, "a.txt\n</path>"),
        *[
            ("</function>", tag)
            for tag in ["</func>", "</function=write>", "</invoke>", "</write>", "</function"]
        ],
        *[("</tool_call>", tag) for tag in ["</tool_calls>", "</tool>", "</function>"]],
        ("<parameter=text>", '<parameter name="text">'),
        ("<parameter=path>\n" + FIRST + "\n<parameter=text>\n", "<parameter=path>a.txt<parameter=text>"),
    ],
)
def test_a_tag_may_be_missing_or_misspelt(tool, right, wrong):
    text = XML.replace(right, wrong)
    assert text != XML
    assert tool.parse("qwen-xml", text) == ("", "", [CALL])
    assert tool.parse("qwen-xml", f"{text}\n{XML}") == ("", "", [CALL, CALL])
    assert tool.parse("qwen-xml", f"{text}\n</think>", prompt=OPEN) == ("", "", [CALL])


QUOTING = [
    "use <parameter=text> for it",
    "a\n<parameter=path>\nb",
    "a\n<parameter=unknown>\nb",
    "<a>\n<param>1</param>\n</function>",
    '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>\n</parameters>',
    "a\n</function>\n</tool_call>\nb",
    "a\n</path>",
    XML,
    f"Calls look like this:\n{XML}\nand so on",
]


@pytest.mark.parametrize("value", QUOTING)
def test_a_value_may_quote_tags(tool, value):
    call = ("write", {"path": value, "text": "b"})
    assert tool.parse("qwen-xml", spell("qwen-xml", [call])) == ("", "", [call])
    assert tool.parse("qwen-xml", spell("qwen-xml", [call]).removeprefix("<tool_call>")) == ("", "", [call])


@pytest.mark.parametrize(
    "text",
    [
        XML.replace(FIRST, FIRST + "\nand then"),
        XML.replace(FIRST, "a.txt").replace("one", "one\n</parameter>\nmore"),
        XML.replace("<parameter=text>", "<parameter=text"),
        XML.replace(LAST + "\n</function>\n</tool_call>", "two\n") + XML,
    ],
)
def test_a_call_that_can_be_read_two_ways_is_content(tool, text):
    assert tool.parse("qwen-xml", text) == ("", text, [])


def test_an_empty_number_or_boolean_is_left_out(tool):
    text = spell("qwen-xml", [("tune", {"count": "", "unit": "km", "fast": ""})])
    for spelling in (text, text.replace("\n\n", "\n"), text.replace("\n", "")):
        assert tool.parse("qwen-xml", spelling) == ("", "", [("tune", {"unit": "km"})])


def test_json_calls_may_be_python(tool):
    values = {"a": [True, False, None], "b": "it's", "c": '"'}
    text = f"<tool_call>\n{ {'name': 'now', 'arguments': values} }\n</tool_call>"
    assert tool.parse("hermes", text) == ("", "", [("now", values)])


# ---- Properties


def test_no_slip_lets_a_parameter_swallow_another(tool):
    tools = [function("f", a=STRING, b=STRING, c=STRING)]
    closers = ["\n</parameter>"] * 3 + ["", "\n</param>", "\n</parameter", "</parameter>", "\n</parameter> x"]
    generator, delivered = random.Random(1), 0
    for _ in range(300):
        values = {key: generator.choice(["1", "x\ny", "<b>é</b>", ""]) for key in generator.sample("abc", 3)}
        body = "".join(
            f"<parameter={key}>\n{text}{generator.choice(closers)}\n" for key, text in values.items()
        )
        start = generator.choice(["<tool_call>\n", ""])
        end = generator.choice(["</function>\n</tool_call>", "</function>", "</tool_call>"])
        calls = tool.parse("qwen-xml", f"{start}<function=f>\n{body}{end}", tools=tools)[2]
        assert calls == ([] if "> x" in body else [("f", values)]), body
        delivered += len(calls)
    assert delivered > 150


@both_formats
def test_streamed_and_whole_answers_agree_on_any_mixture_of_tags(tool, form):
    pieces = ["<tool_call>", "</tool_call>", "</think>", "\n", "\n", "\n```\n", "`", " é", spell(form, [NOW])]
    pieces += [
        "<function=write>",
        "</function>",
        "<parameter=path>",
        "<parameter=text>",
        "</parameter>",
        "</par",
    ]
    pieces += ['{"name": "now"', ', "arguments": {', "}", "'"]
    generator, outcomes = random.Random(2), set()
    for _ in range(400):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 14)))
        answer = tool.ask(form, text=text, prompt=generator.choice(["", OPEN]), cut=generator.random() < 0.3)
        outcomes.add(bool(calls_of(answer)))
        if not answer["calls"]:  # nothing is lost but blanks and the end of the reasoning
            kept = answer["reasoning"] + answer["content"]
            assert "".join(kept.split()).replace("</think>", "") == "".join(text.split()).replace(
                "</think>", ""
            )
    assert outcomes == {False, True}
