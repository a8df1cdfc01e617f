"""What a published template writes for an answer is read back as that answer."""

import re

import pytest

import harness
from answer_driver import NOW, QUESTION, TOOLS, TUNE, WRITE, calling, function, plain, render, result

FOLDER = harness.ROOT.parent / "shared" / "cases" / "templates"
pytestmark = [
    pytest.mark.one_thread,
    pytest.mark.skipif(not FOLDER.exists(), reason="the published templates in ../shared are absent"),
]

GEMMA, HARMONY, MISTRAL = (
    "google--gemma-4-31B-it",
    "openai--gpt-oss-120b",
    "mistralai--Mistral-Medium-3.5-128B",
)
FORMATS = {
    "Qwen--Qwen3-Coder-Next": "qwen-xml",
    "Qwen--Qwen3.8-27B": "qwen-xml",
    GEMMA: "gemma",
    MISTRAL: "mistral-named",
    HARMONY: "harmony",
}
END = re.compile(r"<\|im_end\|>|<turn\|>|<\|tool_response>|<\|call\|>|<\|return\|>")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def written(tool, template, message):
    """The prompt, and what the model would write after it for this message."""
    variables = {"enable_thinking": True}
    prompt = tool.ask(template, messages=[QUESTION], variables=variables)["prompt"]
    whole = tool.ask(template, messages=[QUESTION, message], variables=variables)["prompt"]
    assert whole.startswith(prompt)
    return {"prompt": prompt, "text": END.split(whole.removeprefix(prompt))[0]}


@pytest.mark.parametrize("name", FORMATS)
def test_calls_and_reasoning_round_trip(tool, name):
    template, thought = source(name), "" if "Coder" in name else "Hm.\n\nWell."
    assert tool.ask(template, messages=[QUESTION])["format"] == FORMATS[name]
    answer = {"role": "assistant", "content": "Done.", "reasoning_content": thought}
    assert tool.parse(template, **written(tool, template, answer)) == (thought, "Done.", [])

    calls = [plain(WRITE)] if name == HARMONY else [plain(WRITE), TUNE, NOW]
    content = "" if name == HARMONY else "Calling."
    message = calling(calls, reasoning_content=thought, content=content)
    assert tool.parse(template, **written(tool, template, message)) == (thought, content, calls)

    forced = written(tool, template, calling([TUNE], reasoning_content=thought))
    forced["text"] = forced["text"].replace("True", "true").replace("None", "null")  # as Python prints them
    assert tool.parse(template, **forced, choice="required") == (thought, "", [TUNE])


@pytest.mark.parametrize("name", FORMATS)
def test_the_next_prompt_begins_with_what_the_model_wrote(tool, name):
    template, message = source(name), calling([TUNE], reasoning_content="Hm.", content="Calling.")
    turn = written(tool, template, message)
    conversation = [QUESTION, message, result(0)]
    following = tool.ask(template, messages=conversation, variables={"enable_thinking": True})["prompt"]
    assert following.startswith(turn["prompt"] + turn["text"]) and "Calling." in turn["text"]
    assert "Calling." not in following.partition("result 0")[2]


@pytest.mark.parametrize("name", [GEMMA, HARMONY, MISTRAL])
def test_awkward_tools_and_broken_calls_render(tmp_path, name):
    odd = function(
        "odd", a={"enum": [1, 2], "default": 1}, b={"oneOf": [{"type": "null"}], "default": None}, c=True
    )
    broken = {"role": "assistant", "content": "<|channel|>analysis<|message|>{"}
    messages = [QUESTION, broken, QUESTION, calling([TUNE, NOW]), result(1), result(0)]
    (answer,) = render(tmp_path, source(name), [{"messages": messages, "tools": [*TOOLS, odd]}])
    assert "result 0" in answer["prompt"] and "result 1" in answer["prompt"]


def test_gemma_gets_a_result_for_a_call_that_the_user_interrupted(tmp_path):
    (answer,) = render(tmp_path, source(GEMMA), [{"messages": [QUESTION, calling([NOW]), QUESTION]}])
    assert answer["prompt"].count("<|tool_response>") == answer["prompt"].count("<tool_response|>") == 1


@pytest.mark.parametrize(
    ("name", "variables", "sign", "is_there"),
    [
        (GEMMA, {}, "<|think|>", False),
        (GEMMA, {"reasoning_effort": "low"}, "<|think|>", True),
        (GEMMA, {"reasoning_effort": "none"}, "<|think|>", False),
        (HARMONY, {"reasoning_effort": "none"}, "Reasoning: low", True),
        (HARMONY, {"reasoning_effort": "xhigh"}, "Reasoning: high", True),
        (MISTRAL, {}, '"none"}', True),
        (MISTRAL, {"enable_thinking": True}, '"high"}', True),
        (MISTRAL, {"reasoning_effort": "medium"}, '"high"}', True),
    ],
)
def test_an_effort_reaches_the_template_in_its_own_terms(tmp_path, name, variables, sign, is_there):
    (answer,) = render(tmp_path, source(name), [{"messages": [QUESTION], "variables": variables}])
    assert (sign in answer["prompt"]) == is_there
