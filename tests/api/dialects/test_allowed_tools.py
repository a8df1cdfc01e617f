"""A tool_choice of type allowed_tools, in chat completions and in Responses."""

import pytest

import harness
import scripted
from scripted import after, call

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
NUMBERED = {"type": "object", "properties": {"number": {"enum": [7]}}, "required": ["number"]}
FUNCTIONS = [{"name": name, "parameters": NUMBERED} for name in ["erase", "read"]]
WANTED = call("erase", number=7)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    model = scripted.write(folder / "model", {"": after("I will.", WANTED)})
    with harness.Daemon(folder, model, max_context=2048, cpu_threads=1) as running:
        yield running


def body_for(path, mode, names):
    common = {"parallel_tool_calls": False, "seed": 1}
    if path == CHAT:
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": n}} for n in names]}
        return common | {
            "messages": [{"role": "user", "content": "Go."}],
            "tools": [{"type": "function", "function": each} for each in FUNCTIONS],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        }
    allowed = [{"type": "web_search"}, *({"type": "function", "name": name} for name in names)]
    return common | {
        "input": "Go.",
        "tools": [{"type": "function"} | each for each in FUNCTIONS],
        "tool_choice": {"type": "allowed_tools", "mode": mode, "tools": allowed},
    }


def ask(daemon, path, body):
    """The names that were called, the text, and the prompt's length."""
    answer = daemon.post(path, **body)
    if path == CHAT:
        message = answer["choices"][0]["message"]
        names = [each["function"]["name"] for each in message.get("tool_calls") or []]
        return names, message["content"] or "", answer["usage"]["prompt_tokens"]
    assert answer["tool_choice"] == body["tool_choice"]
    names = [item["name"] for item in answer["output"] if item["type"] == "function_call"]
    text = "".join(item["content"][0]["text"] for item in answer["output"] if item["type"] == "message")
    return names, text, answer["usage"]["input_tokens"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("mode", "names", "called", "text"),
    [
        ("auto", ["erase"], ["erase"], ""),
        ("auto", ["read"], [], WANTED),
        ("auto", [], [], WANTED),
        ("required", ["read"], ["read"], ""),
    ],
)
def test_only_allowed_tools_are_called_and_the_prompt_has_all(daemon, path, mode, names, called, text):
    body = body_for(path, mode, names)
    prompt_tokens = ask(daemon, path, body | {"tool_choice": "auto"})[2]
    assert ask(daemon, path, body) == (called, text, prompt_tokens)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    ("mode", "names", "cause"),
    [
        ("auto", ["write"], '"write", which is not among'),
        ("auto", [None], "with a name"),
        ("required", [], "allows no tool"),
        ("always", ["read"], "auto or required"),
    ],
)
def test_a_list_that_cannot_be_meant_is_refused(daemon, path, mode, names, cause):
    status, answer = daemon.request("POST", path, body_for(path, mode, names))
    assert (status, answer["error"]["param"]) == (400, "tool_choice") and cause in answer["error"]["message"]
