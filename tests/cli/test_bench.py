"""`tpd bench` against a mock server, and against the daemon."""

import json
import os
import subprocess
import threading
import time

import pytest

import harness
import mock_server


class Server:
    def __init__(self):
        self.bodies, self.keys, self.mishaps = [], set(), []
        self.before_answer = lambda: None

    def respond(self, request):
        self.keys.add(request.headers["Authorization"])
        if request.path == "/v1/models":
            return request.answer(200, b'{"data": [{"id": "listed"}]}')
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        self.bodies.append(body)
        mishap = self.mishaps.pop() if self.mishaps else None
        if mishap == "refuse":
            return request.answer(429, b'{"error": {"message": "too busy"}}')
        self.before_answer()
        request.answer(200, b": comment\n\n", {"Content-Length": None})
        # Two tokens to an event, so that counting events would be wrong.
        events = [{"choices": [{"text": "ab"}]}] * (body["max_tokens"] // 2)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        endings = {
            None: [{"choices": [], "usage": usage}],
            "error": [{"error": {"message": "a fault"}}],
            "cut": [],
        }
        for event in events + endings[mishap]:
            line = f"data: {json.dumps(event)}\r\n\r\n".encode()
            request.wfile.write(line[:9])
            time.sleep(0.005)
            request.wfile.write(line[9:])
        request.wfile.write(b"data: [DONE]\n\n")


@pytest.fixture
def server():
    server = Server()
    with mock_server.serve(server.respond) as server.url:
        yield server


def bench(url, *flags):
    command = [harness.TPD, "bench", "--url", url, "--input-tokens", "20", "--output-tokens", "8", *flags]
    environment = os.environ | {"OPENAI_API_KEY": "from-variable", "no_proxy": "*"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def report(url, *flags):
    result = bench(url, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_streams_run_together_and_tokens_are_counted_from_usage(server):
    server.before_answer = threading.Barrier(3, timeout=60).wait
    figures = report(
        server.url + "/v1/", "--streams", "3", "--requests", "6", "--temperature", "0.7", "--top-p", "0.9"
    )
    assert [figures[key] for key in ("requests", "failed", "input_tokens", "output_tokens")] == [
        6,
        0,
        120,
        48,
    ]
    assert figures["output_tokens_per_s"] == pytest.approx(48 / figures["seconds"])
    for times in figures["first_token_s"], figures["token_gap_s"]:
        assert 0 <= times["median"] <= times["p99"] <= times["max"] < figures["seconds"]
    assert figures["first_token_s"]["median"] >= 0.005
    expected = {"model": "listed", "temperature": 0.7, "top_p": 0.9, "ignore_eos": True, "stream": True}
    assert server.bodies[0].items() >= (expected | {"stream_options": {"include_usage": True}}).items()


def test_a_streams_rate_leaves_out_its_first_token(server):
    figures = report(server.url, "--requests", "1", "--output-tokens", "4")
    gap = figures["token_gap_s"]["max"]
    assert figures["stream_tokens_per_s"] == (pytest.approx(3 / gap) if gap else None)


def test_prompts_differ_and_follow_the_seed(server):
    for seed in "1", "1", "2":
        report(server.url, "--requests", "2", "--seed", seed)
    prompts = [tuple(body["prompt"]) for body in server.bodies]
    assert prompts[:2] == prompts[2:4]
    assert len(set(prompts)) == 4


def test_the_key_comes_from_the_file_or_the_environment(server, tmp_path):
    (tmp_path / "keys").write_text("# comment\n\nfrom-file\nsecond\n")
    report(server.url, "--api-key-file", tmp_path / "keys")
    assert server.keys == {"Bearer from-file"}
    assert "output tokens/s" in bench(server.url).stdout
    assert "Bearer from-variable" in server.keys


@pytest.mark.parametrize(
    ("mishap", "message"), [("refuse", "HTTP 429: too busy"), ("error", "a fault"), ("cut", "usage")]
)
def test_failed_requests_are_counted_and_fail_the_command(server, mishap, message):
    server.mishaps = [mishap]
    result = bench(server.url, "--requests", "3", "--json")
    figures = json.loads(result.stdout)
    assert (result.returncode, figures["failed"], figures["output_tokens"]) == (69, 1, 16)
    assert message in result.stderr


@pytest.mark.parametrize("flags", [["--top-p", "2"], ["--temperature", "hot"], ["--streams", "0"]])
def test_bad_flags_are_usage_errors(server, flags):
    assert bench(server.url, *flags).returncode == 64


def test_the_daemon_takes_the_load(tiny_model, tmp_path):
    with harness.Daemon(tmp_path, tiny_model) as daemon:
        figures = report(daemon.url, "--streams", "2", "--requests", "4")
    assert (figures["input_tokens"], figures["output_tokens"]) == (80, 32)
