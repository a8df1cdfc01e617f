"""Faults, and things that only look like them, in the whole daemon without systemd."""

import concurrent.futures
import os
import re
import signal
import time

import pytest

import harness
from fault_harness import (
    DRILLS,
    EX_SOFTWARE,
    EX_UNAVAILABLE,
    PROMPT_EXIT,
    STALL_S,
    WATCHDOG,
    assert_blamed,
    complete,
    incidents,
)

SECRET = "my password is swordfish"
LONG_ANSWER = {"max_tokens": 600, "temperature": 1}


def start(folder, model, watchdog=None, environment=None, **settings):
    return harness.Daemon(
        folder,
        model,
        environment=PROMPT_EXIT | (environment or {}),
        watchdog=WATCHDOG | (watchdog or {}),
        **{"devices": ["cpu", "cpu"]} | settings,
    )


def steps_finished(daemon):
    return daemon.get("/status")["ranks"][0]["steps_finished"]


def wait_for_steps(daemon, count):
    wanted = steps_finished(daemon) + count
    harness.wait_for(lambda: steps_finished(daemon) >= wanted, "steps")


def assert_undisturbed(daemon):
    assert daemon.is_healthy()
    assert complete(daemon, "Hello", max_tokens=4).ending == "finished"
    assert incidents(daemon.folder / "state") == []


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(16) as executor:
        yield executor


@pytest.mark.parametrize("name", [name for name in DRILLS if name != "watchdog-hang"])
def test_a_drill_ends_the_process_in_time_and_explains_itself(tmp_path, tiny_model, name):
    with start(tmp_path, tiny_model) as daemon:
        daemon.drill(name, 1, phase="decode")
        began = time.monotonic()
        answer = complete(daemon, SECRET, max_tokens=2000)
        assert daemon.process.wait(30) == EX_SOFTWARE
        assert time.monotonic() - began < DRILLS[name].bound(WATCHDOG)

    # Only the loop could have told the client.
    assert answer.ending == ("cut" if name == "loop-hang" else "error")
    (incident,) = incidents(tmp_path / "state")
    assert_blamed(incident, name, 1)
    aborts = [rank["abort"] for rank in incident["ranks"]]
    assert aborts == ["returned", "hung" if name == "abort-hang" else "returned"]
    assert daemon.log().count("tpd: error:") == 1
    records = [path for path in (tmp_path / "state").rglob("*") if path.is_file()] + [tmp_path / "log"]
    assert not any(b"swordfish" in path.read_bytes() for path in records)


@pytest.mark.parametrize("name", ["wedge", "async-error", "device-fault"])
def test_what_was_streamed_before_a_fault_is_the_undisturbed_text(tmp_path, tiny_model, pool, name):
    with start(tmp_path, tiny_model) as daemon:

        def ask(seed):
            return complete(daemon, "Hello", seed=seed, **LONG_ANSWER)

        def ask_until_failure(seed):
            while (answer := ask(seed)).ending == "finished":
                assert answer.text == undisturbed[seed].text
            return answer

        undisturbed = list(pool.map(ask, range(3)))
        streams = [pool.submit(ask_until_failure, seed) for seed in range(3)]
        wait_for_steps(daemon, 20)
        daemon.drill(name, 0, phase="decode")
        answers = [stream.result() for stream in streams]
        assert daemon.process.wait(30) == EX_SOFTWARE

    assert any(answer.ending == "error" for answer in answers)
    for answer, reference in zip(answers, undisturbed, strict=True):
        assert reference.text.startswith(answer.text)


def test_a_wedge_turns_health_red_and_every_waiting_client_is_told(tmp_path, tiny_model, pool):
    with start(tmp_path, tiny_model, {"stall_timeout_s": 2}, max_sequences=1) as daemon:
        daemon.drill("wedge", phase="prefill")
        requests = [
            pool.submit(daemon.request, "POST", "/v1/completions", {"prompt": "Hi"}) for _ in range(3)
        ]
        harness.wait_for(lambda: daemon.request("GET", "/health")[0] == 503, "health to follow progress")
        assert incidents(tmp_path / "state") == []
        for request in requests:
            status, body = request.result()
            assert status in (500, 503) and body["error"]["message"]
        assert daemon.process.wait(30) == EX_SOFTWARE


@pytest.mark.parametrize(("name", "rank_count"), [("wedge", 2), ("device-fault", 2), ("wedge", 1)])
def test_an_idle_daemon_finds_a_fault_by_itself(tmp_path, tiny_model, name, rank_count):
    with start(tmp_path, tiny_model, {"probe_interval_s": 0.1}, devices=["cpu"] * rank_count) as daemon:
        daemon.drill(name, rank_count - 1)
        assert daemon.process.wait(30) == EX_SOFTWARE
    assert_blamed(incidents(tmp_path / "state")[0], name, rank_count - 1)


def test_a_process_that_was_stopped_and_continued_goes_on(tmp_path, tiny_model, pool):
    with start(tmp_path, tiny_model) as daemon:
        undisturbed = complete(daemon, "Hello", seed=1, **LONG_ANSWER)
        stream = pool.submit(complete, daemon, "Hello", seed=1, **LONG_ANSWER)
        wait_for_steps(daemon, 2)
        daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(3 * STALL_S)
        daemon.process.send_signal(signal.SIGCONT)
        assert stream.result() == undisturbed
        assert_undisturbed(daemon)


def test_a_slow_disk_at_start_is_no_fault(tmp_path, tiny_model):
    environment = {
        "LD_PRELOAD": str(harness.BUILD / "tests/supervise/libslow-disk.so"),
        "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + " verify_asan_link_order=0",
    }
    with start(tmp_path, tiny_model, {"start_timeout_s": 0.6}, environment, devices=["cpu"]) as daemon:
        assert float(re.search(r"weights ([\d.]+) s", daemon.log())[1]) > 0.6
        assert_undisturbed(daemon)


def test_a_step_that_outlasts_the_stall_timeout_is_no_fault(tmp_path, tiny_model):
    with start(tmp_path, tiny_model, max_step_tokens=4096) as daemon:
        # The machine's speed is unknown, so the one step that holds the prompt grows until it is long enough.
        for token, length in enumerate([500, 1000, 2000, 4000]):
            began = time.monotonic()
            assert complete(daemon, [token] * length, max_tokens=1).ending == "finished"
            if time.monotonic() - began > 1.5 * STALL_S:
                assert_undisturbed(daemon)
                return
    pytest.skip("this machine takes the longest prompt too quickly")


def test_clients_that_leave_at_any_moment_never_stall_the_ranks(tmp_path, tiny_model, pool):
    with start(tmp_path, tiny_model, max_sequences=2, max_queue=4, kv_cache_tokens=1024) as daemon:

        def leave_early(number):
            body = {"prompt": [1] * (1 + 10 * number), "max_tokens": 300, "ignore_eos": True, "stream": True}
            with daemon.open("POST", "/v1/completions", body) as response:
                response.read(40 * number)
                return response.status

        assert {200} <= set(pool.map(leave_early, range(48))) <= {200, 429}
        harness.wait_for(
            lambda: complete(daemon, "Hi", max_tokens=1).ending == "finished", "room in the queue"
        )
        assert_undisturbed(daemon)


def test_sigterm_lets_a_running_request_finish(tmp_path, tiny_model):
    with start(tmp_path, tiny_model) as daemon:
        events = daemon.stream("/v1/completions", prompt="Hello", ignore_eos=True, **LONG_ANSWER)
        next(events)
        daemon.process.terminate()
        assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        assert daemon.process.wait(30) == 0
    assert incidents(tmp_path / "state") == []


def test_a_drain_is_bounded_and_tells_the_clients_that_it_cuts_off(tmp_path, tiny_model):
    with start(tmp_path, tiny_model, drain_timeout_s=0.05, max_sequences=1) as daemon:
        body = {"prompt": "Hello", "ignore_eos": True, "max_tokens": 4000}
        events = daemon.stream("/v1/completions", **body)
        next(events)
        daemon.process.terminate()
        assert "error" in list(events)[-1]
        assert daemon.process.wait(30) == 0


def test_a_wedge_during_a_drain_is_still_a_fault(tmp_path, tiny_model):
    with start(tmp_path, tiny_model) as daemon:
        events = daemon.stream("/v1/completions", prompt="Hello", ignore_eos=True, max_tokens=4000)
        next(events)
        daemon.drill("wedge", 1)
        daemon.process.terminate()
        assert "error" in list(events)[-1]
        assert daemon.process.wait(30) == EX_SOFTWARE


def test_a_gpu_that_is_not_there_is_unavailable_and_no_incident(tmp_path, tiny_model):
    with start(tmp_path, tiny_model, devices=["cuda:15"], wait=False) as daemon:
        assert daemon.process.wait(60) == EX_UNAVAILABLE
    assert "cuda" in daemon.log().lower()
    with start(tmp_path, tiny_model) as daemon:
        assert daemon.get("/status")["incidents"] == []


def test_the_largest_requests_fit_at_full_batch_and_a_larger_one_is_refused(tmp_path, tiny_model, pool):
    with start(tmp_path, tiny_model, max_sequences=4, kv_cache_tokens=256) as daemon:

        def score(token, length=255):
            body = {"prompt": [token] * length, "max_tokens": 1, "echo": True, "logprobs": 5}
            return daemon.request("POST", "/v1/completions", body)

        for status, answer in pool.map(score, range(8)):
            assert status == 200 and len(answer["choices"][0]["logprobs"]["token_logprobs"]) == 256
        status, answer = score(0, 257)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert_undisturbed(daemon)
