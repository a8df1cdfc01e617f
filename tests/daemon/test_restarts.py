"""Requests and connections outlive the process, under a real systemd and the shipped unit.

TPD_TEST_KILLS=500 makes the first test the long run.
"""

import contextlib
import json
import os
import pathlib
import random
import select
import signal
import time

import openai
import pytest

import harness
import tiny
import tiny_tools
from harness import Wire, request_bytes
from streams import Caller, ask, receive
from systemd_harness import NO_START_LIMIT, Service

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KILLS = int(os.environ.get("TPD_TEST_KILLS", 12))
QUICK = {"watchdog": {"stall_timeout_s": 1}, "kv_cache_tokens": 16384, "cpu_threads": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
ENDLESS = {"prompt": "a", "max_tokens": 100000, "ignore_eos": True, "stream": True}


class OfficialCaller(Caller):
    def connect(self):
        # It makes new connections, and a kill in the microseconds between accepting one and storing it resets
        # it. That is all that a retry can hide: the client never retries once an answer has begun.
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.address}/v1", api_key="-", max_retries=1)

    def ask(self, client):
        options = {"model": "", "messages": self.body["messages"], "stream": True, "extra_body": self.body}
        for chunk in client.chat.completions.create(**options):
            self.current.add(chunk.to_dict())


def eight_callers(port, tokens=300, **options):
    """The first is the official client."""

    def chat(text, **more):
        return {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": tokens,
            "ignore_eos": True,
        } | more

    def completion(text, **more):
        return {"prompt": text, "max_tokens": tokens, "ignore_eos": True} | more

    detailed = {"logprobs": True, "top_logprobs": 20}
    return [
        OfficialCaller(port, CHAT, chat("official", seed=1, **STREAM), **options),
        Caller(port, CHAT, chat("greedy", temperature=0, **STREAM), **options),
        Caller(port, CHAT, chat("slow", seed=2, **detailed, **STREAM), pause=0.002, **options),
        Caller(port, CHAT, chat("whole", seed=3, top_p=0.9), **options),
        Caller(port, CHAT, chat("large", seed=4, **detailed), **options),
        Caller(
            port, COMPLETIONS, completion("scored " * 60, seed=5, echo=True, logprobs=2, **STREAM), **options
        ),
        Caller(port, COMPLETIONS, completion("held", seed=6, stop=["\ufffd\ufffd!!"], **STREAM), **options),
        Caller(
            port, COMPLETIONS, completion("dribbled" * 20, temperature=0, **STREAM), dribble=16, **options
        ),
    ]


@contextlib.contextmanager
def calling(callers):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(caller) for caller in callers]


def undisturbed(callers):
    with calling(callers):
        pass
    assert not any(caller.answers[0].error for caller in callers)
    return [caller.answers[0] for caller in callers]


def restart_by(service, cause, wait=True):
    """Returns how the process ended."""
    before = len(service.exits())
    cause()
    ending = service.wait_for_exit(before)
    if wait:
        service.wait_until_ready()
    return ending


def wait_for_empty_store(service):
    """Until it holds only the listener, the journal, the page log and each rank's weights and cache."""
    status = service.get("/status")
    count = 3 + 2 * len(status["ranks"])
    harness.wait_for(lambda: int(service.show("NFileDescriptorStore")) == count, "the store to empty")


def wait_for_acquittals(service, requests):
    """Until the resumed requests have lost their strikes. Suspects run first, for two tokens each."""
    service.wait_until_ready()
    harness.wait_for(lambda: service.load()["waiting"] == 0, "every request to reach the engine")
    wait_for_new_tokens(service, 4 * requests)  # two steps may have been planned before the last one came


def wait_for_new_tokens(service, count=1):
    goal = service.metric("vllm:generation_tokens_total") + count
    harness.wait_for(lambda: service.metric("vllm:generation_tokens_total") >= goal, "new tokens")


def test_eight_clients_get_exactly_the_undisturbed_text(tmp_path, tiny_model):
    chance = random.Random(1)
    with Service(tmp_path, tiny_model, devices=["cpu", "cpu"], unit=NO_START_LIMIT, **QUICK) as service:
        expected = undisturbed(eight_callers(service.port))
        with calling(eight_callers(service.port, repeat=True)) as callers:
            harness.wait_for(lambda: all(caller.has_heard() for caller in callers), "every client to connect")
            assert restart_by(service, lambda: service.drill("wedge", 1, phase="decode")).status == 70
            assert service.metric("tpd_requests_resumed_total") > 0
            assert restart_by(service, service.restart).status == 0
            assert restart_by(service, lambda: service.drill("wedge", 0, phase="prefill")).status == 70
            for kills in range(KILLS):
                # Four kills that leave a request no time to advance convict it by design.
                if kills % 3 == 0:
                    wait_for_acquittals(service, len(callers))
                # Some kills land while the process is still taking over from the last one.
                if chance.random() < 0.75:
                    service.wait_until_ready()
                    time.sleep(chance.uniform(0, 0.3))
                restart_by(service, service.kill, wait=False)
                assert all(caller.has_heard() for caller in callers)

        assert "has ended the process" not in service.log()
        for caller, answer in zip(callers, expected, strict=True):
            assert all(heard == answer for heard in caller.answers), caller.body
        assert "damaged" not in service.log()
        wait_for_empty_store(service)
        assert service.load()["journal_bytes"] <= 2 * 16384  # the request that asks
    answers = [answer for caller in callers for answer in caller.answers]
    print(
        f"{KILLS} kills: {len(answers)} answers, {sum(a.usage['completion_tokens'] for a in answers)} tokens"
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory, endless_model):
    settings = {"unit": NO_START_LIMIT, "max_sequences": 2, "cpu_threads": 1}
    with Service(tmp_path_factory.mktemp("service"), endless_model, **settings) as running:
        yield running


def connect(service):
    """A connection that the daemon has accepted."""
    wire = Wire(service.port)
    wire.ask("GET", "/health")
    return wire


def test_connections_survive_in_every_state(service):
    body = {"prompt": "b", "max_tokens": 20, "seed": 1}
    request = request_bytes("POST", COMPLETIONS, body)
    text = json.dumps(body).encode()
    chunks = b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (text[:5], len(text) - 5, text[5:])
    chunked = request_bytes(
        "POST", COMPLETIONS, chunks, {"Content-Length": None, "Transfer-Encoding": "chunked"}
    )
    # Idle, inside the head, inside the body, inside a chunk, queued, and queued with another behind it.
    splits = [
        (request, 0),
        (request, 30),
        (request, -9),
        (chunked, -20),
        (request, 9999),
        (request * 2, 9999),
    ]
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(connect(service)) for _ in splits]
        expected = ask(wires[0], COMPLETIONS, body)
        hogs = [stack.enter_context(connect(service)) for _ in range(2)]
        for hog in hogs:
            next(hog.begin_stream(COMPLETIONS, **ENDLESS))
        for wire, (sent, cut) in zip(wires, splits, strict=True):
            wire.send(sent[:cut])
        harness.wait_for(lambda: service.load()["waiting"] == 2, "two requests to queue")

        service.kill(signal.SIGSTOP)
        newcomer = stack.enter_context(Wire(service.port))
        newcomer.send(request)
        for hog in hogs:
            hog.close()  # clients that leave while there is no process
        restart_by(service, service.kill)
        for wire, (sent, cut) in zip(wires, splits, strict=True):
            wire.send(sent[cut:])
        assert [receive(wire) for wire in [*wires, wires[-1], newcomer]] == [expected] * 8
    wait_for_empty_store(service)


def journal_path(service):
    descriptors = pathlib.Path(f"/proc/{service.host_pid()}/fd")
    for link in descriptors.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "tpd-journal" in os.readlink(link):
                return link
    raise AssertionError("the daemon has no journal")


def journal_start(service):
    """The blocks that a few small requests use come first."""
    with open(journal_path(service), "rb") as journal:
        return journal.read(16 << 20)


def damage_journal(service, offset):
    with open(journal_path(service), "r+b") as journal:
        journal.seek(offset)
        journal.write(b"?")


def test_the_journal_holds_no_credential_and_no_admin_request(service):
    secret = {"Authorization": "Bearer sesame", "Cookie": "sesame"}
    with connect(service) as whole, connect(service) as half, connect(service) as admin:
        half.send(request_bytes("POST", COMPLETIONS, b"", secret)[:-2])
        key = {"Authorization": f"Bearer {harness.ADMIN_KEY}"}
        admin.send(request_bytes("POST", "/admin/drill", {"fault": "wedge"}, key)[:-1])
        whole.send(request_bytes("POST", f"{COMPLETIONS}?key=sesame", ENDLESS | {"prompt": "kept"}, secret))
        assert whole.read_head()[0] == 200
        contents = journal_start(service)
        assert b'"kept"' in contents
        assert not any(
            word in contents for word in [b"sesame", harness.ADMIN_KEY.encode(), b"/admin", b"wedge"]
        )


def test_a_damaged_entry_ends_only_its_request(service):
    with connect(service) as hurt, connect(service) as spared:
        lost = hurt.begin_stream(COMPLETIONS, **ENDLESS | {"prompt": "the unlucky one"})
        spared.begin_stream(COMPLETIONS, **ENDLESS)
        damage_journal(service, journal_start(service).index(b"the unlucky one"))
        restart_by(service, service.kill)
        with pytest.raises(EOFError):
            list(lost)
        wait_for_new_tokens(service)
        assert (
            service.load()["running"] == 1 and "1 entries of the request journal are damaged" in service.log()
        )
    wait_for_empty_store(service)


def test_a_journal_of_another_version_ends_its_requests_and_is_replaced(service):
    with connect(service) as wire:
        events = wire.begin_stream(COMPLETIONS, **ENDLESS)
        damage_journal(service, offset=16)
        restart_by(service, service.kill)
        with pytest.raises(EOFError):
            list(events)
    assert "not of version" in service.log() and service.get("/status")["keeps_requests"]
    wait_for_empty_store(service)


def test_only_three_faults_without_progress_convict_a_request(service):
    def fault():
        assert restart_by(service, lambda: service.drill("device-fault")).status == 70

    def wait_for_steps():
        harness.wait_for(lambda: service.load()["steps"] > 1, "the request to run")

    with connect(service) as wire:
        wire.begin_stream(COMPLETIONS, **ENDLESS)
        for _ in range(4):
            wait_for_new_tokens(service)
            fault()
        wait_for_new_tokens(service)

    with connect(service) as wire:
        events = wire.begin_stream(COMPLETIONS, prompt=[7] * 130000)  # its first token is far away
        for disturbance in [
            service.kill,
            service.restart,
            lambda: service.kill(signal.SIGABRT),
            service.kill,
        ]:
            restart_by(service, disturbance)
            wait_for_steps()
        fault()
        wait_for_steps()
        fault()
        assert [event["error"]["code"] for event in events] == ["request_causes_fault"]


def wait_for_busy_workers(service, count):
    """Until so many have computed for another 0.1 s, which takes them well past noting what they have."""
    threads = pathlib.Path(f"/proc/{service.host_pid()}/task").iterdir()
    workers = [thread for thread in threads if "worker" in (thread / "comm").read_text()]

    def seconds(worker):
        user, system = (worker / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    goals = {worker: seconds(worker) + 0.1 for worker in workers}
    harness.wait_for(lambda: sum(seconds(w) >= goal for w, goal in goals.items()) >= count, "busy workers")


def test_a_request_that_is_being_read_at_three_crashes_is_convicted_but_not_one_that_waits(service):
    """Both are being read at the first crash. After that one is tried alone, and the other never runs."""
    repeats = 1000000 if harness.is_sanitized() else 3000000  # seconds of tokenizing
    bodies = [{"prompt": words * repeats} for words in ["the inner ", "the outer "]]
    requests = [request_bytes("POST", "/tokenize", body) for body in bodies]
    with connect(service) as first, connect(service) as second:
        wires = [first, second]
        for part in [slice(-1), slice(-1, None)]:
            for wire, request in zip(wires, requests, strict=True):
                wire.send(request[part])
        for readers in [2, 1, 1]:
            harness.wait_for(lambda: service.is_healthy() and service.load()["waiting"] == 2, "both requests")
            wait_for_busy_workers(service, readers)
            restart_by(service, lambda: service.kill(signal.SIGABRT), wait=False)
        service.wait_until_ready()
        sockets = [wire.socket for wire in wires]
        culprit = sockets.index(select.select(sockets, [], [], 60)[0][0])
        assert wires[culprit].read_answer()[0] == 422
        assert service.metric("tpd_requests_quarantined_total") == 1
        assert wires[culprit].ask("POST", "/tokenize", bodies[culprit])[0] == 422
    restart_by(service, service.kill)  # a worker is still reading the other


def test_a_poisonous_request_fails_alone_within_the_shipped_start_limit(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, devices=["cpu", "cpu"], **QUICK) as service:

        def innocents(**options):
            return eight_callers(service.port, tokens=12, **options)[:7]

        poison = {"prompt": [ord("a"), tiny.END_OF_TEXT], "stream": True}  # none of the others draws it
        expected = undisturbed(innocents())
        with calling(innocents(repeat=True)) as callers, connect(service) as wire:
            harness.wait_for(lambda: all(caller.has_heard() for caller in callers), "every client to connect")
            service.drill("poison", 1, token=poison["prompt"][-1])
            error = ask(wire, COMPLETIONS, poison).error
            assert error["code"] == "request_causes_fault" and "3 times" in error["message"]
        for caller, answer in zip(callers, expected, strict=True):
            assert all(heard == answer for heard in caller.answers), caller.body
        assert [ending.status for ending in service.exits()] == [70] * 3

        assert service.request("POST", COMPLETIONS, poison | {"max_tokens": 3})[0] == 422
        restart_by(service, service.restart)
        assert service.request("POST", COMPLETIONS, poison)[0] == 422
        assert len(service.exits()) == 4


def test_choices_with_forced_calls_and_penalties_resume_and_a_poisonous_one_is_convicted(tmp_path):
    model = tiny_tools.write_model(tmp_path / "model", max_position_embeddings=131072)
    body = {
        "messages": [{"role": "user", "content": "Go"}],
        "tools": tiny_tools.TOOLS,
        "tool_choice": "required",
    }
    body |= {"n": 2, "seed": 1, "max_tokens": 500, "frequency_penalty": 0.1, "repetition_penalty": 1.2}
    body |= {"logit_bias": {tiny.END_OF_TEXT: -100, tiny.END_OF_TURN: -100}} | tiny_tools.NO_THINKING | STREAM

    def by_choice(answer):
        """Choices interleave as they are scheduled, and call ids differ between requests."""
        for choice in answer.choices:
            for call in choice["delta"].get("tool_calls", []):
                call.pop("id", None)
        return sorted(answer.choices, key=lambda choice: choice["index"]), answer.usage

    with Service(tmp_path, model, unit=NO_START_LIMIT, **QUICK) as service, connect(service) as wire:
        expected = by_choice(ask(wire, CHAT, body))
        assert sum("tool_calls" in choice["delta"] for choice in expected[0]) > 100
        with Caller(service.port, CHAT, body, repeat=True) as caller:
            harness.wait_for(lambda: caller.has_heard(80), "the calls to begin")
            restart_by(service, service.kill)
            assert service.metric("tpd_requests_resumed_total") > 0
        assert all(by_choice(answer) == expected for answer in caller.answers)

        # The sound prompt advances in every process, which must not excuse the other.
        service.drill("poison", token=tiny.END_OF_TEXT)
        mixed = ENDLESS | {
            "prompt": [[1], [2, tiny.END_OF_TEXT]],
            "max_tokens": 10000,
            "logit_bias": body["logit_bias"],
        }
        assert ask(wire, COMPLETIONS, mixed).error["code"] == "request_causes_fault"
        assert [ending.status for ending in service.exits()[1:]] == [70] * 3


def test_a_request_waits_through_a_start_that_lacks_memory(service):
    with connect(service) as wire:
        wire.begin_stream(COMPLETIONS, **ENDLESS)
        harness.change_config(service.config, kv_cache_tokens=1 << 30)
        before = len(service.exits())
        service.kill()
        status = service.wait_for_exit(before + 1).status
        harness.change_config(service.config, kv_cache_tokens=131072)
        assert status == 69
        service.wait_until_ready()
        wait_for_new_tokens(service)
        assert service.metric("tpd_requests_resumed_total") == 1


def test_changes_between_processes(tmp_path, endless_model):
    with Service(tmp_path, endless_model, cpu_threads=1) as service:
        with connect(service) as wire:
            wire.begin_stream(COMPLETIONS, **ENDLESS)
            old_port, service.port = service.port, harness.free_port()
            harness.change_config(service.config, listen=f"127.0.0.1:{service.port}")
            restart_by(service, service.restart)
            wait_for_new_tokens(service)
            with pytest.raises(ConnectionRefusedError):
                Wire(old_port)

            harness.change_config(service.config, restart={"keep_requests": False})
            restart_by(service, service.restart)
            wait_for_new_tokens(service)  # it was kept already

        with connect(service) as wire:
            events = wire.begin_stream(COMPLETIONS, **ENDLESS)
            wait_for_empty_store(service)
            restart_by(service, service.restart)
            assert list(events)[-1]["error"]["code"] == "service_unavailable"


def test_requests_that_do_not_fit_the_store_get_an_error_instead(tmp_path, endless_model):
    room = {"unit": {"FileDescriptorStoreMax": 7}, "environment": {"TPD_FDSTORE": "7"}}
    with Service(tmp_path, endless_model, cpu_threads=1, **room) as service, contextlib.ExitStack() as stack:
        wait_for_empty_store(service)
        streams = [
            stack.enter_context(connect(service)).begin_stream(COMPLETIONS, **ENDLESS) for _ in range(3)
        ]
        restart_by(service, lambda: service.drill("async-error"))
        assert list(streams[2])[-1]["error"]["code"] == "service_unavailable"
        harness.wait_for(lambda: service.load()["running"] == 2, "the other two to go on")
        assert "Cannot store more fds" not in service.manager.console()


def test_a_stuck_systemd_holds_up_nobody_and_nothing_is_left_in_its_store(service):
    depth = int(pathlib.Path("/proc/sys/net/unix/max_dgram_qlen").read_text())
    pid = service.get("/status")["pid"]
    wait_for_empty_store(service)
    os.kill(service.manager.pid, signal.SIGSTOP)
    try:
        for _ in range(depth + 10):  # each connection is two messages for its queue
            service.get("/v1/models")
        with Wire(service.port) as wire:
            status, headers, _ = wire.ask("POST", COMPLETIONS, {"prompt": "a", "max_tokens": 2})
        assert (status, headers["connection"], service.load()["ever_unkept"]) == (200, "close", 1)
        assert "will not survive a restart: systemd is not reading its messages" in service.log()
    finally:
        os.kill(service.manager.pid, signal.SIGCONT)
    wait_for_empty_store(service)
    assert service.main_pid() == pid
