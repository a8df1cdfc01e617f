"""Stop strings in chats, vLLM's parameters, and the operator's names, template and defaults."""

import json
import re
import subprocess

import pytest

import harness
import scripted
import tiny

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
REASONING, ANSWER = "Count: one, two.", "First one, then two.\nAnd three."
TOKENS = ["Count: one", ", two.", "\n</thi", "nk>\n\nFirst", " one, then", " two.\nAnd", " three."]
SCRIPTS = {
    "": TOKENS,
    "@opens": ["\n<thi", "nk>Mind: one</think>", "Say one thing"],
    "@resembles": ["<thin one"],
    "@special": ["Well.</think>Done\n", "<|im_start|>", "user again"],
    "@inside": ["Hm, so", "<|endoftext|>", "more.</think>Fine"],
}
# With `opening`, a request chooses how the prompt ends.
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{{ opening | default('<think>') }}"


def asking(text="Go"):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    model = scripted.write(folder / "model", SCRIPTS, template=TEMPLATE)
    with harness.Daemon(folder, model, cpu_threads=1) as running:
        yield running


def parts(daemon, body):
    """The reasoning, the content and the finish reason, on which a stream and a whole answer agree."""
    [choice] = daemon.post(CHAT, **body)["choices"]
    whole = choice["message"].get("reasoning", ""), choice["message"]["content"], choice["finish_reason"]
    chunks = [event["choices"][0] for event in daemon.stream(CHAT, **body)]
    texts = ("".join(chunk["delta"].get(key, "") for chunk in chunks) for key in ["reasoning", "content"])
    assert (*texts, chunks[-1]["finish_reason"]) == whole
    return whole


# ---- Stopping


@pytest.mark.parametrize(
    ("cue", "options", "reasoning", "content"),
    [
        ("Go", {"stop": "one"}, REASONING, "First "),
        ("Go", {"stop": "Count"}, REASONING, ANSWER),
        ("Go", {"stop": "\n"}, REASONING, "First one, then two."),
        ("Go", {"stop": "First"}, REASONING, ""),
        ("Go", {"stop": "</think>"}, REASONING, ""),
        ("Go", {"stop": "then two", "include_stop_str_in_output": True}, REASONING, "First one, then two"),
        ("Go", {"stop": ["one", "three"], "min_tokens": 5}, REASONING, "First one, then two.\nAnd "),
        (
            "@opens",
            {"stop": ["one", "\n", "<"], "chat_template_kwargs": {"opening": ""}},
            "Mind: one",
            "Say ",
        ),
        ("@resembles", {"stop": "hin", "chat_template_kwargs": {"opening": ""}}, "", "<t"),
        ("@special", {"stop": "never"}, "Well.", "Done\nuser again"),
        ("@special", {"stop": "<|im_start|>", "min_tokens": 2}, "Well.", "Done\nuser again"),
        ("@special", {"stop": "<|im_start|>"}, "Well.", "Done\n"),
        ("@special", {"stop": "\n<|im_start|>user"}, "Well.", "Done"),
        ("@special", {"stop_token_ids": [tiny.START_OF_TURN], "ignore_eos": True}, "Well.", "Done\n"),
        ("@inside", {"stop": "<|endoftext|>"}, "Hm, so", ""),
        ("@inside", {"stop": "<|endoftext|>more"}, "Hm, somore.", "Fine"),
    ],
)
def test_a_stop_applies_to_the_answer(thinker, cue, options, reasoning, content):
    assert parts(thinker, asking(cue) | options) == (reasoning, content, "stop")


def test_messages_names_a_special_token_that_stopped_it(thinker):
    message = thinker.post(MESSAGES, **asking("@special"), stop_sequences=["never", "<|im_start|>"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "<|im_start|>")


def test_a_stop_token_ends_a_completion(daemon):
    body = {"prompt": "a", "logit_bias": {ord("z"): 100}, "stop_token_ids": [ord("z")]}
    for options, text in [({}, ""), ({"include_stop_str_in_output": True}, "z")]:
        answer = daemon.post(COMPLETIONS, **body | options)
        assert [(c["text"], c["finish_reason"]) for c in answer["choices"]] == [(text, "stop")]
        assert answer["usage"]["completion_tokens"] == 1


def test_no_end_token_comes_before_min_tokens(daemon):
    for end, options in [(tiny.END_OF_TURN, {}), (ord("z"), {"stop_token_ids": [ord("z")]})]:
        answer = daemon.post(COMPLETIONS, prompt="a", logit_bias={end: 100}, min_tokens=5, seed=1, **options)
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (6, "stop")
    short = daemon.post(COMPLETIONS, prompt="a", regex="no", min_tokens=5)["choices"][0]
    assert (short["text"], short["finish_reason"]) == ("no", "stop")


# ---- Usage and log-probabilities


def test_usage_counts_the_reasoning_in_every_dialect(thinker):
    usage = thinker.post(CHAT, **asking(), n=2)["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (16, {"reasoning_tokens": 4})
    assert thinker.post(MESSAGES, **asking())["usage"]["output_tokens_details"] == {"thinking_tokens": 2}
    assert thinker.post("/v1/responses", input="Go")["usage"]["output_tokens_details"] == {
        "reasoning_tokens": 2
    }


def test_each_chunk_can_carry_the_usage_so_far(thinker):
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [event["usage"] for event in thinker.stream(CHAT, **asking(), stream_options=options)]
    assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 4, 5, 6, 7, 8, 8]
    assert [usage["completion_tokens_details"]["reasoning_tokens"] for usage in usages] == [1] + [2] * 8
    assert usages[-2] == usages[-1]


def test_prompt_logprobs_are_those_of_an_echo(daemon):
    tokens = daemon.post("/tokenize", **asking("What is the time?"))["tokens"]
    named = {"prompt": tokens, "return_tokens_as_token_ids": True, "max_tokens": 2, "seed": 1}
    echoed = daemon.post(COMPLETIONS, **named, echo=True, logprobs=3)["choices"][0]["logprobs"]
    [plain] = daemon.post(COMPLETIONS, **named, logprobs=1)["choices"]
    [scored] = daemon.post(COMPLETIONS, **named, logprobs=1, prompt_logprobs=3)["choices"]
    first, *rows = scored.pop("prompt_logprobs")
    assert scored == plain and first is None
    for token, row, top in zip(tokens[1:], rows, echoed["top_logprobs"][1:-2], strict=True):
        assert {entry["decoded_token"]: entry["logprob"] for entry in row.values()} == top
        ranked = sorted(row.values(), key=lambda entry: -entry["logprob"])
        assert [entry["rank"] for entry in ranked] == [1, 2, 3, None][: len(row)] and next(iter(row)) == str(
            token
        )

    chat = daemon.post(CHAT, **asking("What is the time?"), max_tokens=1, prompt_logprobs=0)
    only = daemon.post(COMPLETIONS, prompt=tokens, max_tokens=0, prompt_logprobs=0)["choices"][0]
    assert chat["prompt_logprobs"] == only["prompt_logprobs"] and only["text"] == ""
    assert [
        row[str(t)]["logprob"] for t, row in zip(tokens[1:], chat["prompt_logprobs"][1:], strict=True)
    ] == echoed["token_logprobs"][1:-2]


# ---- Constraints

CHOICES = ["yes (1.0)", "no|é", "[x]\n"]
PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
PAIR_TEXT = r"\s*\[\s*(true|false)\s*,\s*(true|false)\s*\]"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"structured_outputs": {"choice": CHOICES}}, "|".join(map(re.escape, CHOICES))),
        ({"structured_outputs": {"regex": r"\d{3}-[a-c]"}}, r"\d{3}-[a-c]"),
        ({"regex": "ab?c", "grammar": ""}, "ab?c"),
        ({"structured_outputs": {"json": PAIR}}, PAIR_TEXT),
        ({"structured_outputs": {"json": json.dumps(PAIR)}}, PAIR_TEXT),
        ({"json_schema": PAIR}, PAIR_TEXT),
        ({"response_format": {"type": "json_object", "schema": PAIR}}, PAIR_TEXT),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": PAIR}}}, PAIR_TEXT),
        ({"structured_outputs": {"json_object": True}, "logit_bias": {ord("}"): 20}}, r"\s*\{\s*\}"),
    ],
)
def test_each_spelling_of_a_constraint_is_enforced(daemon, thinker, options, pattern):
    options = options | {"n": 4, "seed": 1, "max_tokens": 200}
    texts = [choice["text"] for choice in daemon.post(COMPLETIONS, prompt="a", **options)["choices"]]
    texts += [choice["message"]["content"] for choice in daemon.post(CHAT, **asking(), **options)["choices"]]
    thought = thinker.post(CHAT, **asking("@opens"), **options, chat_template_kwargs={"opening": "<think>"})
    texts += [choice["message"]["content"] for choice in thought["choices"]]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


# ---- Scheduling


def test_only_requests_with_one_salt_share_the_cache(daemon):
    def cached(**salt):
        usage = daemon.post(COMPLETIONS, prompt=[7] * 40, max_tokens=1, **salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]
    assert [cached(**salt) for salt in salts * 2] == [0, 0, 0, 32, 32, 32]
    for expected in [0, 16]:
        message = daemon.post(MESSAGES, **asking("z" * 10), max_tokens=1, cache_salt="c")
        assert message["usage"]["cache_read_input_tokens"] == expected


def test_a_lower_priority_goes_first(tmp_path, endless_model):
    """Whichever runs first fills the cache for the other."""
    endless = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True}
    with (
        harness.Daemon(tmp_path, endless_model, max_sequences=1, cpu_threads=1) as daemon,
        harness.Wire(daemon.port) as running,
        harness.Wire(daemon.port) as earlier,
        harness.Wire(daemon.port) as urgent,
    ):
        next(running.begin_stream(COMPLETIONS, **endless, priority=-9))
        body = {"prompt": [7] * 40, "max_tokens": 1, "stream_options": {"include_usage": True}}
        streams = [
            earlier.begin_stream(COMPLETIONS, **body),
            urgent.begin_stream(COMPLETIONS, **body, priority=-1),
        ]
        harness.wait_for(lambda: daemon.load()["waiting"] == 2, "both to be queued")
        running.close()
        assert [
            list(stream)[-2]["usage"]["prompt_tokens_details"]["cached_tokens"] for stream in streams
        ] == [32, 0]


# ---- The operator's settings


def test_the_version_is_the_programs(daemon):
    printed = subprocess.run([harness.TPD, "--version"], capture_output=True, text=True, check=True).stdout
    assert daemon.get("/version") == {"version": printed.split()[1]}


def test_names_a_template_and_defaults_come_from_the_configuration(tmp_path, tiny_model, daemon):
    template = "{{ mood }}\r\n{{ tone }} {{ enable_thinking }}:{{ messages[0].content }}\r\n"
    (tmp_path / "own.jinja").write_text(template, encoding="utf-8-sig")
    sampling = {"temperature": 0.5, "top_k": 5, "frequency_penalty": 2, "max_tokens": 30}
    variables = {"mood": "calm", "tone": "dry", "reasoning_effort": "none"}
    settings = {"served_name": ["own", "other", "claude-*"], "chat_template": str(tmp_path / "own.jinja")}
    settings |= {"defaults": sampling | {"chat_template_kwargs": variables}, "cpu_threads": 1}
    with harness.Daemon(tmp_path, tiny_model, **settings) as own:
        for name in ["own", "other", "claude-haiku-4-5"]:
            assert (
                own.post(CHAT, **asking(), model=name)["model"]
                == own.get(f"/v1/models/{name}")["id"]
                == "own"
            )
        assert [model["id"] for model in own.get("/v1/models")["data"]] == ["own"]
        for name in ["othe", "others", "claude"]:
            status, answer = own.request("POST", CHAT, asking() | {"model": name})
            assert status == 404 and "served_name" in answer["error"]["message"]

        for given, prompt in [
            ({}, "calm\ndry False:Go"),
            ({"tone": "warm", "reasoning_effort": "low"}, "calm\nwarm :Go"),
        ]:
            tokens = own.post("/tokenize", **asking(), chat_template_kwargs=given)["tokens"]
            assert own.post("/detokenize", tokens=tokens)["prompt"] == prompt

        body = {"prompt": "a", "seed": 1, "ignore_eos": True}
        for given in [{}, {"temperature": 3, "max_tokens": 20}]:
            assert (
                own.post(COMPLETIONS, **body | given)["choices"]
                == daemon.post(COMPLETIONS, **body | sampling | given)["choices"]
            )


def test_a_reload_notices_an_edited_template_and_new_defaults(tmp_path, tiny_model):
    def reload():
        command = [harness.TPD, "reload", "--pid", str(own.process.pid)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout

    (tmp_path / "own.jinja").write_text(TEMPLATE)
    settings = {"chat_template": str(tmp_path / "own.jinja"), "defaults": {"top_k": 5}, "cpu_threads": 1}
    with harness.Daemon(tmp_path, tiny_model, **settings) as own:
        assert reload().strip() == "reloaded"
        (tmp_path / "own.jinja").write_text(TEMPLATE + "!")
        assert "the chat template has changed" in reload()
        harness.change_config(own.config, defaults={"top_k": 6})
        assert "defaults has changed" in reload()


@pytest.mark.parametrize(
    ("setting", "template", "words"),
    [
        ("defaults.temprature=1", None, 'unknown key "temprature"'),
        ("defaults.top_p=2", None, '"defaults": top_p must be a number from 0 to 1'),
        ('defaults={"chat_template_kwargs": 1}', None, "chat_template_kwargs must be an object"),
        ("defaults.chat_template_kwargs.reasoning_effort=odd", scripted.TEMPLATE.encode(), "bad effort"),
        ("chat_template=absent.jinja", None, '"chat_template": cannot open absent.jinja'),
        ("prefix_cache=true", "{{ messages }}".encode("utf-16"), "save it as UTF-8"),
        ("prefix_cache=true", b"", "is no chat template"),
        ("prefix_cache=true", b"{% for m in messages %}", "line 1"),
    ],
)
def test_a_wrong_setting_stops_a_start_and_a_check(tmp_path, tiny_model, setting, template, words):
    own = {} if template is None else {"chat_template": "own.jinja"}
    (tmp_path / "own.jinja").write_bytes(template or b"")
    config = harness.write_config(tmp_path, tiny_model, harness.free_port(), cpu_threads=1, **own)
    for command in ["check", "serve"]:
        arguments = [harness.TPD, command, "--config", config, "--set", setting]
        result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == 78 and words in result.stderr, result.stderr
