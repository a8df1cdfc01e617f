"""The request log, X-Request-Id and the names of keys."""

import fcntl
import json
import os
import re
import subprocess

import pytest

import harness
from harness import Wire, request_bytes
from kept_memory import killed_after
from systemd_harness import Service

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True, "stream": True}
KEYS = "first-secret  # Ann Lee\nsecond-secret\n"


def logged_request(daemon, request_id):
    """The fields of the request's line in the log, once it is there. It must have only one."""

    def find():
        found = []
        for line in re.findall(r"request (id=.*)\n", daemon.log()):
            pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', line)
            fields = {name: json.loads(value) if value[0] == '"' else value for name, value in pairs}
            found += [fields] if fields["id"] == request_id else []
        return found

    (fields,) = harness.wait_for(find, f"the line of {request_id}")
    return fields


def named(request_id, key="first-secret"):
    return {"X-Request-Id": request_id, "Authorization": f"Bearer {key}"}


def begin_endless(wire, request_id):
    wire.send(request_bytes("POST", COMPLETIONS, ENDLESS, named(request_id)))
    status, headers = wire.read_head()
    assert (status, headers["x-request-id"]) == (200, request_id)
    return wire.read_events()


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text(KEYS)
    return str(path)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, endless_model, key_file):
    settings = {"api_key_file": key_file, "max_sequences": 1, "cpu_threads": 1}
    with harness.Daemon(tmp_path_factory.mktemp("daemon"), endless_model, **settings) as running:
        yield running


def test_a_line_has_the_counts_of_the_answer_and_none_of_its_text(daemon):
    body = {"prompt": "confidential words " * 8, "max_tokens": 5, "ignore_eos": True}
    daemon.request("POST", COMPLETIONS, body, named("cold"))
    usage = daemon.request("POST", COMPLETIONS + "?private=1", body | {"n": 2}, named("warm"))[1]["usage"]
    line = logged_request(daemon, "warm")
    times = [float(line.pop(name)) for name in ["queue_s", "first_token_s", "total_s"]]
    assert times == sorted(times) and int(line.pop("accepted_tokens")) <= int(line.pop("drafted_tokens"))
    assert line == {
        "id": "warm",
        "key": "Ann Lee",
        "method": "POST",
        "route": COMPLETIONS,
        "status": "200",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": str(usage["prompt_tokens_details"]["cached_tokens"]),
        "output_tokens": "10",
        "restarts": "0",
    }
    assert int(line["cached_tokens"]) > 0 and logged_request(daemon, "cold")["cached_tokens"] == "0"
    assert not re.search("confidential|private|-secret", daemon.log())


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "code", "name"),
    [
        (COMPLETIONS, {"prompt": "a"}, "wrong", 401, "invalid_api_key", None),
        (COMPLETIONS, b"{", "second-secret", 400, "invalid_request", "line-2"),
        (COMPLETIONS, {"model": "other"}, "first-secret", 404, "model_not_found", "Ann Lee"),
        ('/no"route=', b"", "first-secret", 404, "unknown_url", None),
    ],
)
def test_a_refusal_is_logged_and_counted_by_its_code(daemon, path, body, key, status, code, name):
    before = daemon.metric("tpd_request_errors_total", code=code)
    assert daemon.request("POST", path, body, named(code, key))[0] == status
    line = logged_request(daemon, code)
    assert (line["route"], line["status"], line["error"], line.get("key")) == (path, str(status), code, name)
    assert daemon.metric("tpd_request_errors_total", code=code) == before + 1


def test_every_answer_has_an_id_and_polls_have_no_line(daemon):
    with Wire(daemon.port) as wire:
        ids = [wire.ask("GET", path)[1]["x-request-id"] for path in ["/health", "/version", "/version"]]
        wire.send(b"not HTTP\r\n\r\n")
        ids.append(wire.read_answer()[1]["x-request-id"])
    assert len(set(ids)) == 4 and all(re.fullmatch("req_[0-9a-f]{16}", each) for each in ids)
    assert [logged_request(daemon, each)["status"] for each in ids[1:]] == ["200", "200", "400"]
    assert ids[0] not in daemon.log()


@pytest.mark.parametrize("own", ['a" status=500 \\', "%s%n<b>", "x" * 128])
def test_a_clients_id_stays_text(daemon, own):
    with Wire(daemon.port) as wire:
        assert wire.ask("GET", "/version", headers=named(own))[1]["x-request-id"] == own
    assert logged_request(daemon, own)["status"] == "200"


@pytest.mark.parametrize("own", ["", "x" * 129, "a\tb", "a\u2028b"])
def test_an_id_that_is_too_long_or_not_plain_is_replaced(daemon, own):
    with Wire(daemon.port) as wire:
        assert wire.ask("GET", "/version", headers=named(own))[1]["x-request-id"].startswith("req_")


def test_waiting_and_leaving_show(daemon):
    with Wire(daemon.port) as first, Wire(daemon.port) as second, Wire(daemon.port) as third:
        next(begin_endless(first, "first"))
        events = begin_endless(second, "second")
        third.send(request_bytes("POST", COMPLETIONS, ENDLESS | {"stream": False}, named("third")))
        harness.wait_for(lambda: daemon.metric("vllm:num_requests_waiting") == 2, "the queue")
        third.close()
        gave_up = logged_request(daemon, "third")
        first.close()
        next(events)
    assert (gave_up["status"], gave_up["error"]) == ("499", "disconnected") and "queue_s" not in gave_up
    waited = logged_request(daemon, "second")
    assert (waited["status"], waited["error"]) == ("200", "disconnected") and int(waited["output_tokens"]) > 0
    assert float(waited["queue_s"]) >= float(gave_up["total_s"]) - 0.002  # both are rounded


@pytest.mark.timed
def test_a_request_has_one_line_whatever_restarts_it_survives(tmp_path, endless_model, key_file):
    with Service(tmp_path, endless_model, api_key_file=key_file, cpu_threads=1) as service:
        with Wire(service.port) as wire:
            next(begin_endless(wire, "survivor"))
            for _ in range(2):
                service.restart()
        line = logged_request(service, "survivor")
    assert (line["key"], line["restarts"]) == ("Ann Lee", "2") and int(line["output_tokens"]) > 0
    assert float(line["queue_s"]) <= float(line["first_token_s"]) < float(line["total_s"])


def test_a_client_that_leaves_during_a_restart_has_its_counts(tmp_path, endless_model):
    prompts = [[7] * 40, [8] * 20]
    with Service(tmp_path, endless_model, cpu_threads=1) as service, Wire(service.port) as wire:
        service.post(COMPLETIONS, prompt=prompts, max_tokens=1)
        wire.send(request_bytes("POST", COMPLETIONS, ENDLESS | {"prompt": prompts, "n": 2}, named("leaver")))
        assert wire.read_head()[0] == 200
        choices, received = set(), 0
        for event in wire.read_events():
            choices.add(event["choices"][0]["index"])
            received += 1
            if len(choices) == 4:
                break
        with killed_after(service):
            wire.close()
        line = logged_request(service, "leaver")
    assert (line["error"], line["prompt_tokens"], line["cached_tokens"]) == ("disconnected", "60", "48")
    assert int(line["output_tokens"]) >= received and float(line["first_token_s"]) < float(line["total_s"])


def test_the_log_can_be_switched_off(tmp_path, tiny_model):
    with harness.Daemon(tmp_path, tiny_model, request_log=False, cpu_threads=1) as quiet:
        assert quiet.request("GET", "/nowhere")[0] == 404
        assert quiet.metric("tpd_request_errors_total", code="unknown_url") == 1
    assert "request id=" not in quiet.log()


def test_a_log_that_nobody_reads_holds_up_nothing(tmp_path, tiny_model):
    client = harness.Client(harness.free_port())
    config = harness.write_config(tmp_path, tiny_model, client.port, cpu_threads=1)
    unread, log = os.pipe()
    capacity = fcntl.fcntl(log, fcntl.F_GETPIPE_SZ)
    process = subprocess.Popen([harness.TPD, "serve", "--config", config], stderr=log)
    try:
        harness.wait_for(client.is_healthy, "the daemon to start", 240)
        with Wire(client.port) as wire:
            for _ in range(capacity // 400):
                assert wire.ask("GET", "/" + "x" * 250, headers=named("y" * 128))[0] == 404
        assert client.metric("tpd_request_log_dropped_total") > 0
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(unread)
        os.close(log)
