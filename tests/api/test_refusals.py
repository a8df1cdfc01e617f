"""Bad input gets an error that names what is wrong, in OpenAI's shape, and the daemon goes on."""

import pytest

import harness
import tiny

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "Hello"}
VALID = {CHAT: {"messages": [HELLO]}, COMPLETIONS: {"prompt": "a"}, "/tokenize": {}, "/detokenize": {}}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}

INVALID = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hello"}, "messages"),
    (CHAT, {"messages": ["Hello"]}, "messages[0].role"),
    (CHAT, {"messages": [HELLO, {"role": "wizard", "content": ""}]}, "messages[1].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 1.5}, "max_completion_tokens"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"chat_template_kwargs": []}, "chat_template_kwargs"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [1, tiny.VOCABULARY]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"max_tokens": 10**30}, "max_tokens"),
    (COMPLETIONS, {"temperature": -1}, "temperature"),
    (COMPLETIONS, {"temperature": float("inf")}, "temperature"),
    (COMPLETIONS, {"temperature": "hot"}, "temperature"),
    (COMPLETIONS, {"top_p": 1.1}, "top_p"),
    (COMPLETIONS, {"top_k": -2}, "top_k"),
    (COMPLETIONS, {"min_p": 2}, "min_p"),
    (COMPLETIONS, {"seed": "7"}, "seed"),
    (COMPLETIONS, {"stop": [1]}, "stop"),
    (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"stream": "yes"}, "stream"),
    (COMPLETIONS, {"stream_options": True}, "stream_options"),
    (COMPLETIONS, {"model": 1}, "model"),
    (COMPLETIONS, {"n": 0}, "n"),
    (COMPLETIONS, {"n": 129}, "n"),
    (COMPLETIONS, {"n": 128, "prompt": ["a"] * 3}, "n"),
    (COMPLETIONS, {"prompt": ["a"] * 257}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", [1]]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
    (COMPLETIONS, {"presence_penalty": 2.5}, "presence_penalty"),
    (COMPLETIONS, {"frequency_penalty": -2.5}, "frequency_penalty"),
    (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
    *(
        (COMPLETIONS, {"logit_bias": {key: 1}}, "logit_bias")
        for key in [tiny.VOCABULARY, 10**30, -1, "", "1a"]
    ),
    (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": [1]}, "logit_bias"),
    (CHAT, {"tools": "f"}, "tools"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),  # the template has none
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": "any"}, "tool_choice"),
    (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
    (CHAT, {"parallel_tool_calls": 1}, "parallel_tool_calls"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (
        CHAT,
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
        "response_format",
    ),
    (CHAT, {"enable_thinking": "no"}, "enable_thinking"),
    (CHAT, {"cache_salt": ""}, "cache_salt"),
    (CHAT, {"priority": "high"}, "priority"),
    (CHAT, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    (CHAT, {"stop_token_ids": [tiny.VOCABULARY]}, "stop_token_ids"),
    (CHAT, {"stop_token_ids": [1] * 257}, "stop_token_ids"),
    (CHAT, {"prompt_logprobs": 21}, "prompt_logprobs"),
    (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    (CHAT, {"structured_outputs": {"choices": ["a"]}}, "structured_outputs"),
    (CHAT, {"structured_outputs": {"choice": ["a", 1]}}, "structured_outputs.choice"),
    (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (CHAT, {"json_schema": {"type": "nothing"}}, "json_schema"),
    (CHAT, {"json_schema": {}, "regex": "a"}, "regex"),
    ("/tokenize", {"prompt": ["a", "b"]}, "prompt"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {}, "tokens"),
    ("/detokenize", {"tokens": [2**31]}, "tokens"),
]

UNSUPPORTED = [
    (CHAT, {"best_of": 2}, "best_of"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"messages": [IMAGE]}, "messages[0].content"),
    (CHAT, {"grammar": 'root ::= "no"'}, "grammar"),
    (CHAT, {"structured_outputs": {"grammar": 'root ::= "no"'}}, "structured_outputs.grammar"),
    (COMPLETIONS, {"suffix": "z"}, "suffix"),
]


def refusal(daemon, path, body, status=400, headers=None):
    got, answer = daemon.request("POST", path, body, headers)
    assert got == status, answer
    assert list(answer["error"]) == ["message", "type", "param", "code"]
    assert daemon.is_healthy()
    return answer["error"]


@pytest.mark.parametrize(
    "code, cases", [("invalid_request", INVALID), ("unsupported_parameter", UNSUPPORTED)]
)
def test_the_error_names_the_parameter(daemon, code, cases):
    for path, change, parameter in cases:
        error = refusal(daemon, path, VALID[path] | change)
        assert (error["code"], error["param"]) == (code, parameter), change
        assert parameter in error["message"]


@pytest.mark.parametrize(
    "body, reason",
    [
        (b"", "JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"prompt": "a",}', "trailing comma"),
        (b'{"prompt": "\xff"}', "invalid JSON"),
        (b"[" * 100000, "nested more than 64 deep"),
        (b'{"a": [' + b"{}," * 600000 + b"{}]}", "more than 1048576 values"),
    ],
    ids=["empty", "list", "comma", "not UTF-8", "deep", "wide"],
)
def test_a_body_that_is_no_json_object_is_refused(daemon, body, reason):
    assert reason in refusal(daemon, COMPLETIONS, body)["message"]


def test_metadata_is_repeated_up_to_a_limit(daemon):
    body = {"input": "a", "max_output_tokens": 1, "metadata": {str(i): "é" * 512 for i in range(16)}}
    assert daemon.post("/v1/responses", **body)["metadata"] == body["metadata"]
    body |= {"stream": True, "metadata": {"a": [0.1] * 30000}}
    assert refusal(daemon, "/v1/responses", body)["param"] == "metadata"


@pytest.mark.parametrize("method, expected", [("GET", 400), ("OPTIONS", 405)])
def test_an_open_route_does_not_wait_for_a_body(daemon, method, expected):
    for headers in [{"Content-Length": 32 << 20}, {"Content-Length": None, "Transfer-Encoding": "chunked"}]:
        with harness.Wire(daemon.port) as wire:
            assert wire.ask(method, "/health", headers=headers)[0] == expected


def test_tools_and_schemas_which_are_kept_have_a_limit(daemon):
    schema = {"type": "object", "examples": [{}] * 65536}
    for key, value in [
        ("tools", [{"type": "function", "function": {"name": "f", "parameters": schema}}]),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": schema}}),
    ]:
        error = refusal(daemon, CHAT, VALID[CHAT] | {key: value})
        assert error["param"] == key and "65536 JSON values" in error["message"]


def test_an_unknown_model_is_404_and_the_error_names_the_served_one(daemon):
    error = refusal(daemon, CHAT, VALID[CHAT] | {"model": "x" + "😀" * 99}, 404)
    assert error["code"] == "model_not_found" and "org/tiny" in error["message"]


@pytest.mark.parametrize("length, max_tokens", [(1025, 0), (1024, 1), (1, 1024), (1, 2**31 - 1)])
def test_too_long_a_request_is_refused_before_its_stream_begins(daemon, length, max_tokens):
    body = {"prompt": [1] * length, "max_tokens": max_tokens, "stream": True}
    assert refusal(daemon, COMPLETIONS, body)["code"] == "context_length_exceeded"


def test_a_huge_prompt_is_refused_from_its_start_but_can_still_be_counted(daemon):
    text = "a b " * 50000
    for path, body in [(COMPLETIONS, {"prompt": text}), (CHAT, {"messages": [HELLO | {"content": text}]})]:
        error = refusal(daemon, path, body)
        assert error["code"] == "context_length_exceeded" and "more than twice" in error["message"]
    assert daemon.post("/tokenize", prompt=text)["count"] > 2048


def test_a_request_that_just_fits_is_served(daemon):
    assert daemon.post(COMPLETIONS, prompt=[1] * 1023, max_tokens=1)["usage"]["total_tokens"] == 1024
    scored = daemon.post(COMPLETIONS, prompt=[1] * 1024, max_tokens=0, echo=True, logprobs=1)
    assert len(scored["choices"][0]["logprobs"]["tokens"]) == 1024


def test_an_answer_too_large_to_hold_must_be_streamed(tmp_path, endless_model):
    body = {"prompt": [1] * 8000, "echo": True, "logprobs": 20, "n": 128}
    with harness.Daemon(tmp_path, endless_model, cpu_threads=1) as daemon:
        assert refusal(daemon, COMPLETIONS, body)["param"] == "stream"
        with harness.Wire(daemon.port) as wire:
            assert next(wire.begin_stream(COMPLETIONS, **body, stream=True))["choices"]


def test_a_drill_needs_the_admin_key_and_sensible_values(daemon):
    admin = {"Authorization": f"Bearer {harness.ADMIN_KEY}"}
    refusal(daemon, "/admin/drill", {"fault": "wedge"}, 401)
    for body, parameter in [
        ({}, "fault"),
        ({"fault": "fire"}, "fault"),
        ({"fault": "wedge", "rank": 1}, "rank"),
        ({"fault": "wedge", "phase": "lunch"}, "phase"),
        ({"fault": "poison"}, "token"),
        ({"fault": "poison", "token": tiny.VOCABULARY}, "token"),
    ]:
        assert refusal(daemon, "/admin/drill", body, 400, admin)["param"] == parameter


def test_keys_guard_everything_but_health_and_metrics(tmp_path, tiny_model):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst\r\n\r\n# a comment\r\n  second \r\n")
    with harness.Daemon(
        tmp_path, tiny_model, api_key_file=str(tmp_path / "keys"), admin_key_file=None
    ) as daemon:
        assert daemon.get("/metrics")
        for path in VALID:
            assert refusal(daemon, path, VALID[path], 401)["code"] == "invalid_api_key"
        for key in ["", "firs", "first1", "first" + "x" * 600, "# a comment"]:
            for path in ["/status", "/v1/models", "/v1/models/x"]:
                assert daemon.request("GET", path, headers={"Authorization": f"Bearer {key}"})[0] == 401
        for right in [
            {"Authorization": "Bearer first"},
            {"authorization": "bearer second"},
            {"X-Api-Key": "first"},
        ]:
            assert daemon.request("POST", COMPLETIONS, VALID[COMPLETIONS], right)[0] == 200
        # Without an admin key there are no drills at all.
        refusal(daemon, "/admin/drill", {"fault": "wedge"}, 404, {"Authorization": "Bearer first"})


@pytest.mark.parametrize(
    "contents, reason", [(b"# none yet\n", "has no key"), ("secret\r\n".encode("utf-16"), "save it as UTF-8")]
)
def test_a_key_file_without_a_usable_key_does_not_open_the_daemon(tmp_path, tiny_model, contents, reason):
    (tmp_path / "keys").write_bytes(contents)
    with harness.Daemon(tmp_path, tiny_model, api_key_file=str(tmp_path / "keys"), wait=False) as daemon:
        assert daemon.process.wait(60) == 78 and reason in daemon.log()


def test_listening_on_a_network_without_keys_is_warned_of(tmp_path, tiny_model):
    alone = ["unshare", "--user", "--map-root-user", "--net"]  # so that nothing is really exposed
    with harness.Daemon(tmp_path, tiny_model, listen="0.0.0.0:8000", wrapper=alone, wait=False) as daemon:
        harness.wait_for(lambda: "serving" in daemon.log() or daemon.process.poll(), "the daemon to start")
        if daemon.log().startswith("unshare:"):
            pytest.skip("this process may not make namespaces")
        assert "warning: http://0.0.0.0:8000 is open to the network without a key" in daemon.log()
