"""Harmony, Gemma's channel and Mistral's brackets through the daemon, whole and streamed."""

import json

import openai
import pytest

import harness
import scripted
import tiny
from answer_driver import MARKERS, SOURCES, STRING, function

TOOLS = [function("weather", ["city"], city=STRING)]
HEADER = ["<|channel|>", "commentary to=functions.weather ", "<|constrain|>", "json", "<|message|>"]
# A token has one successor, so only a marker's first use is its special token.
ANALYSIS = ["<|channel|>analysis<|message|>Look it up.", "<|end|>", "<|start|>"]
MODELS = {
    "harmony": (
        SOURCES["harmony"],
        "<|start|>assistant",
        [*ANALYSIS, "assistant", *HEADER, '{"city": "Oslo"}', "<|call|>", "Too far."],
        "<|channel|>analysis<|message|>Say it.<|end|><|start|>assistant"
        "<|channel|>final<|message|>Rain. Say no more.",
    ),
    "gemma": (
        SOURCES["gemma"],
        "model\n",
        ["<|channel>", "thought\nLook it up.\n", "<channel|>", "<|tool_call>", "call:weather{city:", '<|"|>']
        + ['Oslo<|"|>}', "<tool_call|>", "<|tool_response>", "Too far."],
        "<|channel>thought\nSay it.\n<channel|>Rain. Say no more.",
    ),
    "mistral": (
        SOURCES["mistral-named"] + " [THINK]",
        "[/INST]",
        ["[THINK]", "Look it up.", "[/THINK]", "[TOOL_CALLS]", "weather", "[ARGS]", '{"city": "Oslo"}'],
        "[THINK]Say it.[/THINK]Rain. Say no more.",
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def client(request, tmp_path_factory):
    signs, opening, calling, answering = MODELS[request.param]
    folder, tokenizer = tmp_path_factory.mktemp("format"), tiny.tokenizer()
    added = tokenizer["added_tokens"]
    for index, text in enumerate(marker for marker in MARKERS if "think" not in marker):
        added.append(added[0] | {"id": tiny.VOCABULARY + index, "content": text, "special": True})
    template = f"{{# {signs} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}{opening}"
    scripts = {"": calling, "RESULT": answering}
    model = scripted.write(folder / "model", scripts, template=template, tokenizer=tokenizer)
    with (
        harness.Daemon(folder, model, max_context=512, cpu_threads=1) as daemon,
        openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as connected,
    ):
        yield connected


def ask(client, text, **request):
    """The reasoning, the content, the calls and the reason to finish, which a stream must repeat."""
    request |= {"model": "", "messages": [{"role": "user", "content": text}], "temperature": 0}
    whole = client.chat.completions.create(**request).choices[0]
    calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls or []]
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    pieces = [call.function for choice in choices for call in choice.delta.tool_calls or []]
    assert "".join((piece.name or "") + (piece.arguments or "") for piece in pieces) == "".join(
        sum(calls, ())
    )
    for key in ["content", "reasoning_content"]:
        streamed = "".join(getattr(choice.delta, key, None) or "" for choice in choices)
        assert streamed == (getattr(whole.message, key) or "")
    assert choices[-1].finish_reason == whole.finish_reason
    parsed = [(name, json.loads(arguments)) for name, arguments in calls]
    return whole.message.reasoning_content, whole.message.content or "", parsed, whole.finish_reason


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_follows_its_reasoning_and_ends_the_turn(client, choice):
    answer = ask(client, "Go.", tools=TOOLS, tool_choice=choice)
    assert answer == ("Look it up.", "", [("weather", {"city": "Oslo"})], "tool_calls")


def test_a_stop_string_passes_over_the_reasoning_and_its_markers(client):
    assert ask(client, "RESULT") == ("Say it.", "Rain. Say no more.", [], "stop")
    assert ask(client, "RESULT", stop=["Say", "final", "thought"]) == ("Say it.", "Rain. ", [], "stop")
