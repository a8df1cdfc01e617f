"""Loading, overload, clients that leave or stall, stopping and faults, all without systemd."""

import contextlib
import os
import pathlib
import re
import resource
import signal

import numpy as np
import pytest

import harness
import tiny
from harness import Wire, request_bytes

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True}
# Each event repeats the model's name, so this makes a short stream larger than any socket's buffers.
BULKY = {"served_name": "n" * 100000, "kv_cache_tokens": 1024}


def wait_for_load(daemon, **expected):
    harness.wait_for(lambda: expected.items() <= daemon.load().items(), f"a load of {expected}")


def send(stack, daemon, body):
    wire = stack.enter_context(Wire(daemon.port))
    wire.send(request_bytes("POST", COMPLETIONS, body))
    return wire


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def loading(tmp_path, stack):
    """A daemon whose template is a pipe, so that it loads until the test writes one; and a waiting client."""
    template = tiny.write(tmp_path / "model") / "chat_template.jinja"
    os.mkfifo(template)
    daemon = stack.enter_context(harness.Daemon(tmp_path, template.parent, wait=False))

    def is_listening():
        with contextlib.suppress(ConnectionError):
            return daemon.request("GET", "/health") == (503, {"state": "loading"})

    harness.wait_for(is_listening, "the daemon to listen")
    wire = send(stack, daemon, {"prompt": "a"})
    wait_for_load(daemon, waiting=1)
    return daemon, template, wire


def test_a_request_that_arrives_while_loading_waits(loading):
    daemon, template, wire = loading
    assert daemon.metric("tpd_healthy") == 0 and daemon.get("/v1/models")["data"]
    template.write_text(tiny.CHAT_TEMPLATE)
    assert wire.read_answer()[0] == 200


def test_a_failure_to_load_answers_those_who_waited(loading):
    daemon, template, wire = loading
    template.write_text("{% if %}")
    assert wire.read_answer()[0] == 503
    assert daemon.process.wait(60) == 78 and "chat_template.jinja" in daemon.log()


def test_a_stop_while_loading_answers_those_who_waited(loading):
    daemon, template, wire = loading
    daemon.process.terminate()
    assert wire.read_answer()[0] == 503
    template.write_text(tiny.CHAT_TEMPLATE)
    assert daemon.process.wait(60) == 0


def test_a_full_queue_is_429_and_a_client_that_leaves_frees_its_place(tmp_path, endless_model, stack):
    with harness.Daemon(tmp_path, endless_model, max_sequences=1, max_queue=2) as daemon:
        decoding, prefilling, queued = (stack.enter_context(Wire(daemon.port)) for _ in range(3))
        next(decoding.begin_stream(COMPLETIONS, **ENDLESS))
        prefilling.begin_stream(COMPLETIONS, prompt=[1] * 130000)
        queued.begin_stream(COMPLETIONS, **ENDLESS)
        queued.send(request_bytes("GET", "/health"))  # unread bytes must not hide that it leaves
        wait_for_load(daemon, running=1, waiting=2)
        status, headers, answer = send(stack, daemon, ENDLESS).read_answer()
        assert (status, headers["retry-after"], answer["error"]["code"]) == (429, "1", "queue_full")
        assert daemon.request("POST", "/tokenize", {"prompt": "a"})[0] == 429

        queued.close()
        wait_for_load(daemon, running=1, waiting=1)
        decoding.close()
        wait_for_load(daemon, running=1, waiting=0)
        prefilling.close()
        wait_for_load(daemon, running=0, waiting=0, pages_used=0)
        assert daemon.metric("vllm:request_success_total", finished_reason="abort") == 3
        assert daemon.metric("tpd_requests_rejected_total") == 2


def resident_bytes(daemon):
    status = pathlib.Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) << 10


def test_a_reader_that_stalls_costs_little_memory_and_then_gets_everything(tmp_path, tiny_model, stack):
    body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "seed": 1}
    with harness.Daemon(tmp_path, tiny_model, **BULKY) as daemon:
        expected = daemon.post(COMPLETIONS, **body)["choices"][0]["text"]
        before = resident_bytes(daemon)
        events = stack.enter_context(Wire(daemon.port)).begin_stream(COMPLETIONS, **body)
        assert daemon.post(COMPLETIONS, **body)["choices"][0]["text"] == expected
        wait_for_load(daemon, running=0)
        assert resident_bytes(daemon) - before < 50 << 20  # of a stream of 100 MB
        assert "".join(event["choices"][0]["text"] for event in events if event != "[DONE]") == expected


def test_a_thousand_open_streams_leave_health_answering_and_memory_bounded(tmp_path, endless_model, stack):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with harness.Daemon(tmp_path, endless_model, max_sequences=16, cpu_threads=1) as daemon:
        before = resident_bytes(daemon)
        streams = [
            stack.enter_context(Wire(daemon.port)).begin_stream(COMPLETIONS, **ENDLESS) for _ in range(1000)
        ]
        for _ in range(20):
            assert next(streams[0])["choices"] and daemon.is_healthy()
        assert daemon.load()["connections"] > 1000
        assert resident_bytes(daemon) - before < 1000 * (256 << 10)
        stack.close()
        wait_for_load(daemon, running=0, waiting=0, pages_used=0)


def test_sigterm_lets_requests_finish_and_takes_no_new_ones(tmp_path, tiny_model, stack):
    with harness.Daemon(tmp_path, tiny_model, drain_timeout_s=600, **BULKY) as daemon:
        events = stack.enter_context(Wire(daemon.port)).begin_stream(
            COMPLETIONS, **ENDLESS | {"max_tokens": 200}
        )
        stack.enter_context(Wire(daemon.port))  # an idle connection does not hold up the stop
        daemon.process.terminate()
        harness.wait_for(
            lambda: daemon.request("GET", "/health") == (503, {"state": "draining"}), "the drain"
        )
        assert daemon.request("POST", COMPLETIONS, {"prompt": "a"})[0] == 503
        assert len(list(events)) == 201
        assert daemon.process.wait(60) == 0


ENDINGS = {
    "drain runs out": (lambda daemon: daemon.process.terminate(), 0),
    "hand-over": (lambda daemon: daemon.process.send_signal(signal.SIGUSR2), 0),
    "fault": (lambda daemon: daemon.drill("async-error"), 70),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_every_unfinished_request_gets_an_error(tmp_path, endless_model, stack, name):
    cause, exit_code = ENDINGS[name]
    with harness.Daemon(tmp_path, endless_model, drain_timeout_s=0.1, max_sequences=2) as daemon:
        events = stack.enter_context(Wire(daemon.port)).begin_stream(COMPLETIONS, **ENDLESS)
        half = stack.enter_context(Wire(daemon.port))
        half.send(request_bytes("POST", COMPLETIONS, ENDLESS)[:-5])
        others = [half, send(stack, daemon, ENDLESS), send(stack, daemon, ENDLESS)]
        wait_for_load(daemon, running=2, waiting=1)
        cause(daemon)
        assert list(events)[-1]["error"]["code"] == "service_unavailable"
        assert [wire.read_answer()[0] for wire in others] == [503] * 3
        assert daemon.process.wait(60) == exit_code


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    model = tiny.write(tmp_path / "model", tie_word_embeddings=False)
    tensors = tiny.weights(tiny.FAMILIES[tiny.DEFAULT].config | {"tie_word_embeddings": False})
    tensors["model.embed_tokens.weight"][ord("#")] = np.nan
    tiny.write_weights(model, tensors, "bfloat16", tiny.FAMILIES[tiny.DEFAULT].shards)
    with harness.Daemon(tmp_path, model) as daemon:
        status, answer = daemon.request("POST", COMPLETIONS, {"prompt": "a#"})
        assert (status, answer["error"]["code"]) == (500, "logits_not_finite")
        assert [event["error"] for event in daemon.stream(COMPLETIONS, prompt="a#")] == [answer["error"]]
        assert daemon.post(COMPLETIONS, prompt="a", max_tokens=1) and daemon.is_healthy()
