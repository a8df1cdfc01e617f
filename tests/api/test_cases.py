"""Requests that once failed, from reports about this and other servers, with published templates.

Each file in cases/requests has a request and says in words what is right; here that is a function of the same
name. The folder is not part of the project, so every kind also has a test elsewhere.
"""

import contextlib
import json
import re

import jsonschema
import pytest

import harness
import scripted
from scripted import after, call

CASES = harness.REFERENCE_DATA.parent / "cases"
FILES = {path.stem: json.loads(path.read_text()) for path in sorted(CASES.glob("requests/*.json"))}
CHAT = "/v1/chat/completions"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
NOTE = "[An image was left out: this model reads only text.]"

pytestmark = pytest.mark.skipif(not FILES, reason=f"{CASES} is not there")

TEMPLATES = {
    "Qwen3.6": [
        harness.REFERENCE_DATA / "templates/qwen3.6.jinja",
        CASES / "templates/Qwen--Qwen3.8-27B.jinja",
    ],
    "Qwen3-Coder": [CASES / "templates/Qwen--Qwen3-Coder-Next.jinja"],
    "Ministral": [
        CASES / "templates/mistralai--Mistral-Medium-3.5-128B.jinja",
        harness.REFERENCE_DATA / "templates/mistral-nemo.jinja",
    ],
}
SCRIPTS = {f"@{name}": case["model_writes"] for name, case in FILES.items() if "model_writes" in case}
if "@strict-with-auto" in SCRIPTS:
    # Only the token with the wrong value is forbidden.
    SCRIPTS["@strict-with-auto"] = re.split("(?=ajar)", SCRIPTS["@strict-with-auto"])
SCRIPTS |= {
    "": ["Zorp.", "</think>", "\n\n", "Zorp, all done."],
    "@chance": "",
    "@ticket": after("A ticket.", call("ticket")),
    "@shell": after("A shell.", call("shell", cmd="ls")),
    "@patch": after("A patch.", call("patch", input="add b.txt")),
}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Returns the daemon for a template, which it starts once. A real tokenizer is slow to load."""
    folder, daemons = tmp_path_factory.mktemp("cases"), {}
    settings = {"served_name": ["qwen", "claude-*"], "cpu_threads": 1, "max_step_tokens": 64}
    with contextlib.ExitStack() as stack:

        def daemon_for(template):
            if template not in daemons:
                is_real = "Qwen3.8" in template.name and not harness.is_sanitized()
                tokenizer = scripted.qwen3_tokenizer() if is_real else None
                model = scripted.write(
                    folder / template.stem, SCRIPTS, tokenizer=tokenizer, sliding_window=256
                )
                daemon = harness.Daemon(
                    folder / template.name, model, chat_template=str(template), **settings
                )
                daemons[template] = stack.enter_context(daemon)
            return daemons[template]

        yield daemon_for


class Case:
    def __init__(self, name, daemon):
        self.name, self.daemon, self.file = name, daemon, FILES[name]
        self.path = self.file.get("route") or self.file["path"]
        self.bodies = self.file.get("requests") or [self.file["body"]]
        self.body = self.bodies[0]

    def changed(self, old, new):
        text = json.dumps(self.body)
        assert old in text
        return json.loads(text.replace(old, new))

    def post(self, body=None, **changes):
        return self.daemon.post(self.path, **(body or self.body) | changes)

    def message(self, body=None, **changes):
        return self.post(body, **changes)["choices"][0]["message"]

    def prompt(self, body):
        return self.daemon.post("/detokenize", tokens=self.daemon.post("/tokenize", **body)["tokens"])[
            "prompt"
        ]

    def use(self, body):
        """The prompt's tokens, and how many were cached."""
        usage = self.post(body)["usage"]
        if "cache_read_input_tokens" in usage:
            return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]

    def reads_as(self, other):
        count, _ = self.use(self.body)
        assert self.use(other) == (count, (count - 1) // 16 * 16)


# ---- Conversations


def billing_header(case):
    first, second = (case.changed("NONCE", nonce) for nonce in ["1", "2"])
    for body in first, second:
        body["system"][1]["text"] = " the" * 2000
    case.body = first
    case.reads_as(second)


def effort_high(case):
    is_picky = "xhigh" in case.prompt({"messages": case.body["messages"]})
    case.reads_as(case.changed('"high"', '"xhigh"' if is_picky else '"high"'))


def effort_none(case):
    assert case.prompt(case.body).endswith("<think>\n\n</think>\n\n") and "reasoning" not in case.message()
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    assert case.prompt(case.body | thinking).endswith("assistant\n<think>\n")


def messages_late_system(case):
    user, system = case.body["messages"]
    prompt = case.prompt({"messages": [{"role": "system", "content": case.body["system"]}, user, system]})
    assert "List the files.<|im_end|>\n<|im_start|>user\nHelpers: none." in prompt
    assert case.post()["stop_reason"] == "max_tokens"


def responses_late_developer(case):
    assert "Two.<|im_end|>\n<|im_start|>user\nWriting is now allowed." in case.prompt(
        {"messages": case.body["input"]}
    )
    assert case.post()["status"] == "incomplete"


def mistral_user_after_result(case):
    assert case.prompt(case.body).endswith("Stop there.[/INST]") and case.post()["choices"]


def image_in_tool_result(case):
    picture = case.body["messages"][2]["content"][0]["content"][0]
    case.reads_as(case.changed(json.dumps(picture), json.dumps({"type": "text", "text": NOTE})))


def codex_image_in_tool_output(case):
    case.reads_as(case.changed(json.dumps(case.body["input"][2]["output"]), json.dumps(NOTE)))


def tool_reference(case):
    block = case.body["messages"][2]["content"][0]["content"][0]
    case.reads_as(
        case.changed(json.dumps(block), json.dumps({"type": "text", "text": "[The tool read is available.]"}))
    )


def filter_in_untaken_branch(case):
    assert case.prompt(case.body) == "List the files." and case.post()["choices"]


# ---- Tools


def model_writes(case):
    body = case.changed("List the files.", f"@{case.name}")
    [(heading, arguments)] = case.file["right"].items()
    assert heading == "one call of act, with"
    [used] = case.message(body)["tool_calls"]
    assert (used["function"]["name"], json.loads(used["function"]["arguments"])) == ("act", arguments)
    deltas = [event["choices"][0]["delta"] for event in case.daemon.stream(CHAT, **body)]
    streamed = "".join(
        part["function"]["arguments"] for delta in deltas for part in delta.get("tool_calls", [])
    )
    assert streamed == used["function"]["arguments"]


def strict_with_auto(case):
    body = case.changed("List the files.", f"@{case.name}") | {
        "parallel_tool_calls": False,
        "max_tokens": 200,
    }
    [used] = case.message(body)["tool_calls"]
    assert json.loads(used["function"]["arguments"]) in [{"state": "open"}, {"state": "shut"}]


def namespace_tool(case):
    group = case.body["tools"][0]
    name = group["tools"][0]["name"]
    assert case.post()["output"]
    used = case.post(input=f"@{name}", max_output_tokens=None)["output"][-1]
    assert (used["type"], used["namespace"], used["name"]) == ("function_call", group["name"], name)


def responses_custom_tool(case):
    assert case.post()["output"]
    used = case.post(case.changed('"ok"', '"@patch"'), max_output_tokens=None)["output"][-1]
    assert (used["type"], used["name"], used["input"]) == ("custom_tool_call", "patch", "add b.txt")


def responses_web_search_tool(case):
    case.reads_as(case.body | {"tools": case.body["tools"][:1]})


# ---- Schemas


def answers_validate(case, schema):
    """The model has no script and picks at random, so it is pushed to close what it opens."""
    closers = [case.daemon.post("/tokenize", prompt=text)["tokens"][0] for text in '"]},']
    body = {
        "messages": [{"role": "user", "content": "@chance"}],
        "n": 3,
        "seed": 1,
        "max_tokens": 300,
    } | NO_THINKING
    body |= {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    body |= {"logit_bias": dict(zip(closers, [12, 3, 3, 3], strict=True))}
    for choice in case.post(body)["choices"]:
        assert choice["finish_reason"] == "stop", choice
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def response_schema(case):
    assert case.post()["choices"]
    answers_validate(case, case.body["response_format"]["json_schema"]["schema"])


def tool_schema(case):
    assert case.post()["choices"] and case.post(tool_choice="auto")["choices"]
    answers_validate(case, case.body["tools"][0]["function"]["parameters"])


# ---- Parameters


def cache_salt(case):
    answers = [case.post(body) for body in [*case.bodies, case.bodies[1]]]
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached[:2] == [0, 0] and cached[2] > 0


def claude_max_tokens(case):
    message = case.post(case.changed("<REPEAT 12000> cat", " the" * 12000))
    assert message["usage"]["input_tokens"] > 40960 - 32000 and message["stop_reason"] == "end_turn"


def max_tokens_over_context(case):
    assert case.post(max_tokens=64000)["stop_reason"] == "stop_sequence"


def llamacpp_constraints(case):
    grammar, schema, pattern = case.bodies
    status, answer = case.daemon.request("POST", CHAT, grammar)
    assert (status, answer["error"]["param"]) == (400, "grammar")
    assert case.message(schema)["content"].lstrip().startswith("{")
    assert case.message(pattern)["content"] == "no"


def structured_outputs_choice(case):
    assert case.message()["content"] in ["yes", "no"]


def min_tokens(case):
    assert case.post()["usage"]["completion_tokens"] == 8
    assert case.message() == case.message(min_tokens=None)


def other_model_name(case):
    assert case.post()["model"] == "qwen"
    status, answer = case.daemon.request("POST", case.path, case.body | {"model": "gpt-5"})
    assert status == 404 and "served_name" in answer["error"]["message"]


def stop_inside_reasoning(case):
    [letter] = case.daemon.post("/tokenize", prompt="a")["tokens"]
    [choice] = case.post(logit_bias={letter: 100})["choices"]
    assert (choice["message"]["reasoning"], choice["finish_reason"]) == ("a" * 8, "length")


SHARED_CHECKS = {
    "top-level-enable-thinking": effort_none,
    **dict.fromkeys(["codex-namespace-tool", "responses-namespace-tool"], namespace_tool),
    **dict.fromkeys(["extended-object", "not", "oneof-overlap", "unique-items"], response_schema),
    **dict.fromkeys(["pattern-properties", "pydantic-decimal"], tool_schema),
}


@pytest.mark.parametrize("name", FILES)
def test_a_case_has_its_right_result(serve, tmp_path, name):
    model = FILES[name].get("model", "")
    templates = next((paths for key, paths in TEMPLATES.items() if key in model), TEMPLATES["Qwen3.6"][1:])
    if "{%" in model:
        templates = [tmp_path / "given.jinja"]
        templates[0].write_text(model[model.index("{%") :])
    check = SHARED_CHECKS.get(name) or globals().get(name.replace("-", "_"), model_writes)
    for template in templates:
        check(Case(name, serve(template)))
