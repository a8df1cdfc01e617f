"""Requests of the shapes that Codex and Claude Code send. `make test-agents` runs the programs themselves."""

import json
import re
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request

import openai
import pytest

import harness
import scripted
from scripted import after, call

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CONTEXT = 6000
INSTRUCTIONS = "Work with care. " * 330
PATCH = '*** Begin\n+say("é\\n\U0001f600")\t\x01\n*** End'
NOTE = "[An image was left out: this model reads only text.]"
SCRIPTS = {
    "": after("Nothing to do.", "Hello."),
    "@ticket": after("A ticket.", call("ticket", number=7)),
    "@qualified": after("One of two.", call("mcp__notes__ticket", number=8)),
    "@patch": ["A patch.\n</think>\n\n", *re.findall(".{1,5}", call("apply_patch", input=PATCH), re.DOTALL)],
    "@result": after("It came back.", "It is open."),
}
NUMBERED = {"type": "object", "properties": {"number": {"type": "integer"}}}
PICTURES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = scripted.write(folder / "model", SCRIPTS, sliding_window=1024)
    with harness.Daemon(folder, model, served_name="qwen", max_context=CONTEXT, cpu_threads=1) as running:
        yield running


def said(role, *content):
    return {
        "role": role,
        "content": [{"type": "text", "text": c} if isinstance(c, str) else c for c in content],
    }


def conversation(path, turns):
    return {"input" if path == RESPONSES else "messages": turns}


# ---- Codex


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


TICKET = {"type": "function", "name": "ticket", "strict": False, "parameters": NUMBERED}
APPLY_PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: patch"},
}
CODEX = {
    "model": "qwen",
    "tools": [namespace("mcp__tickets", TICKET), APPLY_PATCH, {"type": "web_search"}],
    "tool_choice": "auto",
    "reasoning": {"summary": "auto", "effort": "high"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-session",
}


def test_codex_holds_a_conversation_whose_prefix_stays_cached(daemon):
    history = [said("developer", INSTRUCTIONS), said("developer", "Ask first."), said("user", "Somewhere.")]
    usages = []

    def go_on(*items):
        history.extend(items)
        response = list(daemon.stream(RESPONSES, input=history, **CODEX))[-1]["response"]
        history.extend(response["output"])
        usages.append(response["usage"])
        return response["output"][-1]

    used = go_on(said("user", "@ticket"))
    assert (used["type"], used["namespace"], used["name"]) == ("function_call", "mcp__tickets", "ticket")
    assert json.loads(used["arguments"]) == {"number": 7}
    picture = {"type": "function_call_output", "call_id": used["call_id"], "output": [PICTURES[RESPONSES]]}
    used = go_on(picture, said("developer", "Writing is allowed."), said("user", "@patch"))
    assert (used["type"], used["name"], used["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    last = go_on({"type": "custom_tool_call_output", "call_id": used["call_id"], "output": "@result"})
    assert last["content"][0]["text"] == "It is open."
    assert all(use["input_tokens_details"]["cached_tokens"] > 0.9 * use["input_tokens"] for use in usages[1:])


def test_a_custom_tools_input_is_streamed_as_text(daemon):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0) as client:
        events = list(client.responses.create(input="@patch", stream=True, **CODEX))
        whole = client.responses.create(input="@patch", **CODEX)
        cut = client.responses.create(
            input="@patch", max_output_tokens=whole.usage.output_tokens - 9, **CODEX
        )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    [done] = [event.input for event in events if event.type == "response.custom_tool_call_input.done"]
    assert "".join(deltas) == done == whole.output[-1].input == PATCH and sum(map(bool, deltas)) > 3
    assert (cut.output[1].type, cut.output[1].status, cut.output[1].input) == (
        "custom_tool_call",
        "incomplete",
        "",
    )


def test_tools_of_one_name_are_told_apart_by_their_namespaces(daemon):
    tools = [namespace("mcp__tickets", TICKET), namespace("mcp__notes", TICKET), TICKET]
    used = daemon.post(RESPONSES, input="@qualified", tools=tools)["output"][-1]
    assert (used["namespace"], used["name"], json.loads(used["arguments"])) == (
        "mcp__notes",
        "ticket",
        {"number": 8},
    )
    assert "namespace" not in daemon.post(RESPONSES, input="@ticket", tools=tools)["output"][-1]
    brought = [{"type": "additional_tools", "role": "developer", "tools": tools}, said("user", "@qualified")]
    assert daemon.post(RESPONSES, input=brought, tools=tools[:1])["output"][-1]["namespace"] == "mcp__notes"


def test_a_custom_tool_can_be_forced(daemon):
    body = CODEX | {"tool_choice": {"type": "custom", "name": "apply_patch"}}
    assert daemon.post(RESPONSES, input="@patch", **body)["output"][-1]["input"] == PATCH


# ---- Claude Code

SEARCH = {"name": "ToolSearch", "input_schema": {"type": "object"}}
DEFERRED = {
    "name": "ticket",
    "description": "Reads a ticket",
    "input_schema": NUMBERED,
    "defer_loading": True,
}


def claude_code(nonce, tools):
    system = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", INSTRUCTIONS]
    return {
        "model": "qwen",
        "system": said("system", *system)["content"],
        "tools": [*tools, {"type": "web_search_20250305", "name": "web_search"}],
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def result(*content):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": said("tool", *content)["content"]}


def test_claude_code_holds_a_conversation_whose_prefix_stays_cached(daemon):
    history, usages = [], []

    def go_on(tools, *turns):
        history.extend(turns)
        message = daemon.post(f"{MESSAGES}?beta=true", messages=history, **claude_code(len(history), tools))
        history.append({"role": "assistant", "content": message["content"]})
        usages.append(message["usage"])
        return message["content"][-1]

    assert go_on([SEARCH], said("user", "Hi"), said("system", "# Environment"))["text"] == "Hello."
    search = said("assistant", {"type": "tool_use", "id": "toolu_1", "name": "ToolSearch", "input": {}})
    found = said("user", result({"type": "tool_reference", "tool_name": "ticket"}))
    used = go_on([SEARCH, DEFERRED], said("user", "@ticket"), search, found)
    assert (used["name"], used["input"]) == ("ticket", {"number": 7})
    opened = said("user", result(PICTURES[MESSAGES], "@result"), "<system-reminder>Go on.</system-reminder>")
    assert go_on([SEARCH, DEFERRED], opened)["text"] == "It is open."
    assert all(use["cache_read_input_tokens"] > 9 * use["input_tokens"] for use in usages[1:])


def test_a_deferred_tool_is_shown_once_where_it_is_first_named(daemon):
    def count(tools, *turns):
        body = {"messages": [said("user", "Hi"), *turns], "tools": tools}
        return daemon.post(f"{MESSAGES}/count_tokens", **body)["input_tokens"]

    function = {"name": "ticket", "description": "Reads a ticket", "parameters": NUMBERED}
    named = "[The tool ticket is available.]"
    shown = said("system", f"{named}\n{json.dumps(function, separators=(',', ':'))}")
    reference = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "ticket"}}
    inline = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": DEFERRED}}
    assert count([SEARCH, DEFERRED]) == count([SEARCH])
    assert count([SEARCH, DEFERRED], said("system", reference, reference)) == count(
        [SEARCH], shown, said("system", named)
    )
    assert count([SEARCH], said("system", inline)) == count([SEARCH], shown)
    listed = DEFERRED | {"defer_loading": False}
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert count([SEARCH, DEFERRED, hosted]) == count([SEARCH, listed])
    assert count([DEFERRED]) == count([listed])


# ---- Every dialect


def prompt_and_cached(daemon, path, body):
    """The prompt's tokens, and how many were cached."""
    usage = daemon.post(path, **body)["usage"]
    if path == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    kind = "prompt" if path == CHAT else "input"
    return usage[f"{kind}_tokens"], usage[f"{kind}_tokens_details"]["cached_tokens"]


def assert_same_prompt(daemon, path, body, other):
    """All of the second prompt's whole pages are the first one's."""
    count, _ = prompt_and_cached(daemon, path, body)
    assert prompt_and_cached(daemon, path, other) == (count, (count - 1) // 16 * 16)


@pytest.mark.parametrize("path", PICTURES)
def test_a_picture_is_refused_only_where_the_user_has_just_attached_it(daemon, path):
    attached = said("user", "Look:", PICTURES[path])
    for turns in [
        [attached],
        [said("user", "Hi"), said("assistant", "Yes?"), attached, said("system", "Note")],
    ]:
        status, answer = daemon.request("POST", path, conversation(path, turns))
        assert status == 400 and f"[{turns.index(attached)}]" in answer["error"]["message"]
    for later in [[said("assistant", "No."), said("user", "Then go on.")], [said("user", "Never mind.")]]:
        noted = [said("user", "Look:", NOTE), *later]
        assert_same_prompt(daemon, path, conversation(path, [attached, *later]), conversation(path, noted))


def test_a_picture_that_follows_a_tools_result_becomes_a_note(daemon):
    for path, before, beside in [
        (CHAT, [{"role": "tool", "tool_call_id": "c", "content": "Opened"}], []),
        (RESPONSES, [{"type": "function_call_output", "call_id": "c", "output": "Opened"}], []),
        (MESSAGES, [], [result("Opened")]),
    ]:
        turns = (
            [said("user", "Hi"), *before, said("user", *beside, last)] for last in [PICTURES[path], NOTE]
        )
        assert_same_prompt(daemon, path, *(conversation(path, each) for each in turns))


def test_text_in_a_document_is_read_and_other_items_are_noted(daemon):
    document = {"type": "document", "source": {"type": "text", "data": "The report, in full."}}
    found = {"type": "search_result", "content": [{"type": "text", "text": "What was found."}]}
    plain = said("user", "The report, in full.", "What was found.")
    assert_same_prompt(daemon, MESSAGES, {"messages": [said("user", document, found)]}, {"messages": [plain]})
    note = "[A part of type compaction was left out: this model reads only text.]"
    assert_same_prompt(
        daemon, RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, {"input": note}
    )


def test_the_billing_line_is_dropped_behind_a_translating_proxy_too(daemon):
    bodies = [
        {"messages": [said("system", text), said("user", "Hi")]}
        for text in ["x-anthropic-billing-header: cch=1;\nBe brief.", "Be brief."]
    ]
    assert daemon.post("/tokenize", **bodies[0]) == daemon.post("/tokenize", **bodies[1])


def test_a_conversation_without_a_user_is_answered(daemon):
    turns = [said("system", "Be brief."), said("assistant", "A summary."), said("system", "Go on.")]
    assert daemon.post(CHAT, messages=turns[:2])["choices"][0]["message"]["content"] == "Hello."
    assert daemon.post(RESPONSES, input=turns[:2])["status"] == "completed"
    assert daemon.post(MESSAGES, messages=turns)["stop_reason"] == "end_turn"


def test_each_dialect_can_switch_thinking_off(daemon):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for path, switch in [
        (CHAT, {"reasoning_effort": "none"}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}),
        *((path, {"enable_thinking": False}) for path in PICTURES),
    ]:
        ask = conversation(path, [said("user", "Think, or do not.")])
        assert_same_prompt(daemon, path, ask | off, ask | switch)
        on = {"chat_template_kwargs": {"enable_thinking": True}}
        assert (
            prompt_and_cached(daemon, path, ask | switch | on)[0]
            != prompt_and_cached(daemon, path, ask | off)[0]
        )


def test_max_tokens_is_cut_to_what_the_context_has_left(tmp_path, tiny_model):
    ask, endless = [said("user", "Hi")], {"ignore_eos": True, "max_tokens": 32000, "max_output_tokens": 32000}
    with harness.Daemon(tmp_path, tiny_model, max_context=48, cpu_threads=1) as daemon:
        message = daemon.post(MESSAGES, messages=ask, **endless)
        response = daemon.post(RESPONSES, input=ask, **endless)
        assert daemon.request("POST", CHAT, {"messages": ask} | endless)[0] == 400
    assert (message["stop_reason"], response["status"]) == ("max_tokens", "incomplete")
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 48
    assert response["usage"]["total_tokens"] == 48


# ---- nginx


@pytest.fixture
def nginx(tmp_path, daemon):
    """Runs the manual's recipe. Returns a function that posts a body through it, over TLS."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program or not shutil.which("openssl"):
        harness.lack("nginx or openssl is not installed")
    making = "openssl req -x509 -newkey ed25519 -nodes -keyout tpd.key -out tpd.crt -subj /CN=localhost"
    subprocess.run(making.split(), cwd=tmp_path, capture_output=True, check=True)
    port = harness.free_port()
    recipe = re.search("```nginx\n(.*?)```", (harness.ROOT / "docs/agents.md").read_text(), re.DOTALL)[1]
    recipe = recipe.replace("443", f"127.0.0.1:{port}").replace("/etc/nginx", str(tmp_path))
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    local = "access_log off; ssl_protocols TLSv1.3;" + "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}"
        f"http {{ {local} {recipe.replace('http://127.0.0.1:8000', daemon.url)} }}"
    )

    def send(path, body=None):
        trust = ssl.create_default_context(cafile=tmp_path / "tpd.crt")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        return opener.open(f"https://localhost:{port}{path}", body and json.dumps(body).encode(), timeout=120)

    with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            harness.wait_for(
                lambda: (tmp_path / "pid").exists() or process.poll() is not None, "nginx to listen"
            )
            yield send
        finally:
            process.terminate()


def test_the_nginx_recipe_passes_a_large_request_and_its_stream(nginx):
    picture = PICTURES[RESPONSES] | {"image_url": "data:image/png;base64," + "A" * 3_000_000}
    body = {"input": [said("user", picture), said("user", "Hi")], "stream": True}
    with nginx(RESPONSES, body) as response:
        last = json.loads(response.read().rpartition(b"data: ")[2])
    assert last["response"]["output"][-1]["content"][0]["text"] == "Hello."
    with pytest.raises(urllib.error.HTTPError, match="404"):
        nginx("/metrics")
