"""One client can neither hold up the others' reading nor take the memory that they need."""

import contextlib
import itertools
import socket

import pytest

import harness
from harness import DEAF, Wire, request_bytes

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MIB = 1 << 20
BUDGET_MIB = 8
# Its answer has 0.8 MB, which is more than the socket of a DEAF client takes, and needs no step.
ECHO = {"prompt": "\x01" * 1000, "n": 128, "echo": True, "max_tokens": 0}


def constrained(schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return {
        "messages": [{"role": "user", "content": "x"}],
        "max_tokens": 1,
        "response_format": response_format,
    }


def slow_schema(count):
    """A short one, whose automata have thousands of states."""
    patterns = {f"p{i}": {"type": "string", "pattern": f"^[ab]*a[ab]{{12}}{i}$"} for i in range(count)}
    return {"type": "object", "properties": patterns}


def serve(folder, model, **settings):
    return harness.Daemon(folder, model, cpu_threads=1, kv_cache_tokens=16384, **settings)


def held(daemon):
    return daemon.load()["request_memory_bytes"]


def peek_status(wire):
    return int(wire.socket.recv(len("HTTP/1.1 200"), socket.MSG_PEEK | socket.MSG_WAITALL)[-3:])


@pytest.fixture
def stack():
    with contextlib.ExitStack() as entered:
        yield entered


@pytest.fixture
def daemon(tmp_path, tiny_model):
    with serve(tmp_path, tiny_model, request_memory_mib=BUDGET_MIB) as running:
        yield running
        harness.wait_for(lambda: held(running) < 1000, "the budget to be free again")


# ---- Workers


@pytest.mark.parametrize(
    ("path", "body"),
    [("/tokenize", {"prompt": "The quick brown fox. " * 70_000}), (CHAT, constrained(slow_schema(20)))],
    ids=["texts", "schemas"],
)
def test_cheap_requests_pass_costly_ones(tmp_path, tiny_model, path, body):
    request = request_bytes("POST", path, body)
    with serve(tmp_path, tiny_model) as daemon, contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(daemon.port)) for _ in range(32)]
        for part in request[:-1], request[-1:]:
            for wire in wires:
                wire.send(part)
        harness.wait_for(lambda: daemon.load()["waiting"] > 16, "the costly requests to arrive")
        daemon.post(COMPLETIONS, prompt="Hi", max_tokens=1)
        daemon.post("/tokenize", prompt="A prompt of an agent's size. " * 4000)
        daemon.post(CHAT, **constrained({"type": "object", "properties": {"a": {"type": "integer"}}}))
        assert daemon.load()["waiting"] > 8


def test_a_schema_that_is_slow_to_compile_is_served(daemon):
    body = constrained(slow_schema(3) | {"required": ["p0"]}) | {"max_tokens": 12}
    assert daemon.post(CHAT, **body)["choices"][0]["message"]["content"].lstrip().startswith("{")


# ---- The budget


def test_unread_answers_are_refused_in_time_for_small_requests_to_go_on(daemon, stack):
    wires = []
    while not wires or peek_status(wires[-1]) == 200:
        assert len(wires) * 750_000 < BUDGET_MIB * MIB
        wires.append(stack.enter_context(Wire(daemon.port, **DEAF)))
        wires[-1].send(request_bytes("POST", COMPLETIONS, ECHO))
    status, headers, refusal = wires.pop().read_answer()
    assert (status, headers["retry-after"]) == (503, "1") and "memory" in refusal["error"]["message"]
    assert BUDGET_MIB * MIB / 2 < held(daemon) < BUDGET_MIB * MIB
    assert daemon.metric("tpd_requests_over_budget_total") == 1
    daemon.post(COMPLETIONS, prompt="Hi", max_tokens=20, logprobs=20)

    # A body is refused by its length, before it is sent.
    with Wire(daemon.port) as wire:
        assert wire.ask("POST", "/tokenize", b"", {"Content-Length": MIB})[0] == 503

    assert len(wires[0].read_answer()[2]["choices"]) == 128
    assert len(daemon.post(COMPLETIONS, **ECHO)["choices"]) == 128


def test_one_request_at_a_time_may_be_larger_than_the_budget_allows(daemon, stack):
    first, second = (stack.enter_context(Wire(daemon.port)) for _ in range(2))
    head = {"Content-Length": 3 * MIB, "Expect": "100-continue"}
    first.send(request_bytes("POST", "/tokenize", b"", head))
    assert first.read_head()[0] == 100
    assert second.ask("POST", "/tokenize", b"", head)[0] == 503
    daemon.post(COMPLETIONS, prompt="Hi", max_tokens=1)
    first.send(b'{"prompt": "Hi"}'.ljust(3 * MIB))
    assert first.read_answer()[0] == 200


def test_an_unread_stream_that_outgrows_the_budget_ends_with_an_error(tmp_path, tiny_model):
    body = {"prompt": "a", "n": 128, "max_tokens": 4000, "logprobs": 20, "ignore_eos": True}
    with serve(tmp_path, tiny_model, request_memory_mib=1) as daemon, Wire(daemon.port, **DEAF) as wire:
        events = wire.begin_stream(COMPLETIONS, **body)
        harness.wait_for(lambda: daemon.load()["over_budget"], "the stream to be ended")
        assert "outgrown" in list(events)[-1]["error"]["message"]


def test_a_grammar_counts_while_its_request_waits(tmp_path, tiny_model):
    with serve(tmp_path, tiny_model, max_sequences=1) as daemon, Wire(daemon.port) as hog:
        hog.begin_stream(COMPLETIONS, prompt="a", n=128, max_tokens=4000, ignore_eos=True)
        before = held(daemon)
        with Wire(daemon.port) as wire:
            wire.begin_stream(CHAT, **constrained({"type": "string"}), priority=1)
            assert held(daemon) > before + MIB - 100_000  # the first stream's output comes and goes


def test_stop_strings_are_built_once_for_all_choices(daemon):
    def peak_mib():
        with open(f"/proc/{daemon.process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024

    stops = ["".join(pair) * 2048 for pair in itertools.product("abcdefgh", repeat=2)]
    before = peak_mib()
    daemon.post(COMPLETIONS, prompt=["a", "b"], n=128, max_tokens=0, stop=stops)
    assert peak_mib() - before < 200  # a copy for each choice takes 576 MiB
