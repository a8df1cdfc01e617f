"""One prompt cannot use up the shipped start limit, however it is sent."""

import contextlib
import signal

import harness
import tiny
from fault_harness import WATCHDOG
from harness import Wire, request_bytes
from systemd_harness import Service

COMPLETIONS = "/v1/completions"
POISON = [ord("a"), tiny.END_OF_TEXT]
SETTINGS = {"watchdog": WATCHDOG, "cpu_threads": 1}


def send(service, body):
    wire = Wire(service.port)
    wire.send(request_bytes("POST", COMPLETIONS, body))
    return wire


def test_an_impatient_client_is_convicted_without_a_disk_and_copies_cost_no_more(tmp_path, tiny_model):
    unwritable = "/usr/no-state"
    with Service(tmp_path, tiny_model, state_dir=unwritable, **SETTINGS) as service:
        assert "incidents will be only in the log" in service.log()
        service.drill("poison", token=tiny.END_OF_TEXT)
        for attempt in range(3):
            forms = [POISON, "a<|endoftext|>", [[attempt + 1], POISON]]
            with contextlib.ExitStack() as stack:
                for prompt in forms:
                    stack.enter_context(send(service, {"prompt": prompt, "seed": attempt, "n": attempt + 1}))
                harness.wait_for(
                    lambda: len(service.exits()) > attempt or not service.is_healthy(),  # noqa: B023
                    "the ranks to stall",
                )
            service.wait_for_exit(attempt)
            service.wait_until_ready()
        for prompt in forms:
            assert service.request("POST", COMPLETIONS, {"prompt": prompt})[0] == 422
        assert service.post(COMPLETIONS, prompt=[3], max_tokens=1)
        assert [ending.status for ending in service.exits()] == [70] * 3


def test_a_fault_in_every_decode_step_is_convicted_though_each_process_draws_a_token(tmp_path, endless_model):
    endless = {"max_tokens": 100000, "ignore_eos": True, "logit_bias": {tiny.END_OF_TEXT: -100}}
    with Service(tmp_path, endless_model, **SETTINGS) as service, Wire(service.port) as wire:
        service.drill("poison", token=tiny.END_OF_TEXT, phase="decode")
        next(wire.begin_stream(COMPLETIONS, prompt="bystander", **endless))
        *tokens, last = service.stream(COMPLETIONS, prompt=POISON, **endless)
        assert tokens and last["error"]["code"] == "request_causes_fault"
        harness.wait_for(lambda: service.metric("vllm:generation_tokens_total") > 2, "the bystander to go on")
        assert len(service.exits()) == 3


def test_a_client_that_retries_is_convicted_where_no_request_is_kept(tmp_path, tiny_model):
    with Service(tmp_path, tiny_model, restart={"keep_requests": False}, **SETTINGS) as service:
        service.drill("poison", token=tiny.END_OF_TEXT)
        for attempt in range(3):
            assert service.request("POST", COMPLETIONS, {"prompt": POISON})[0] == 503
            service.wait_for_exit(attempt)
        assert service.request("POST", COMPLETIONS, {"prompt": POISON})[0] == 422


def test_repeated_kills_convict_what_makes_no_progress(tmp_path, endless_model):
    """SIGKILL stands in for the out-of-memory killer. The long prompt's first token is far away."""
    with Service(tmp_path, endless_model, cpu_threads=1) as service, Wire(service.port) as wire:
        events = wire.begin_stream(COMPLETIONS, prompt=[7] * 130000)
        for kills in range(5):
            harness.wait_for(lambda: service.load()["steps"] > 1, "the request to run")
            service.kill(signal.SIGKILL)
            service.wait_for_exit(kills)
        assert [event["error"]["code"] for event in events] == ["request_causes_fault"]
        service.wait_until_ready()
