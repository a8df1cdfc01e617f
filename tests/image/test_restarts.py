"""A stream about images, across the end of its process."""

import itertools

import pytest

import harness
import parity
import tiny_towers
from harness import Wire
from systemd_harness import NO_START_LIMIT, Service, run_instead

CHAT = "/v1/chat/completions"
BODY = {"messages": [tiny_towers.question()], "seed": 1, "ignore_eos": True, "logprobs": True}
PROMPT_TOKENS = len(parity.reference("qwen3_5_sees")["prompt"])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = tiny_towers.write(tmp_path_factory.mktemp("sees"), "qwen3_5", max_position_embeddings=131072)
    settings = {"cpu_threads": 1, "max_sequences": 2}
    with Service(tmp_path_factory.mktemp("unit"), model, unit=NO_START_LIMIT, **settings) as running:
        yield running


def choices(events, count):
    return [event["choices"] for event in itertools.islice(events, count)]


def kill(service):
    first = service.main_pid()
    service.kill()
    harness.wait_for(lambda: service.main_pid() not in (0, first), "another process")
    service.wait_until_ready()


@pytest.mark.parametrize("keep_cache", [True, False])
def test_the_stream_is_unchanged_across_sigkill(service, keep_cache):
    harness.change_config(service.config, restart={"keep_cache": keep_cache}, max_image_tokens=4096)
    service.restart()
    with Wire(service.port) as wire:
        events = wire.begin_stream(CHAT, **BODY, max_tokens=100000)
        heard = choices(events, 3)
        kill(service)
        assert "kept and verified" in service.log().rpartition("rank 0 on")[2]
        # The second process was given the prompt and all that the first had generated.
        known = harness.wait_for(lambda: service.load()["prefix_queries"], "the request to go on")
        assert (service.load()["prefix_hits"] > PROMPT_TOKENS // 2) == keep_cache
        heard += choices(events, known - PROMPT_TOKENS + 8)
    with Wire(service.port) as wire:
        assert (
            choices(wire.begin_stream(CHAT, **BODY, max_tokens=100000, cache_salt="new"), len(heard)) == heard
        )


def test_a_stream_ends_with_the_cause_if_its_images_would_change(service):
    with Wire(service.port) as wire:
        events = wire.begin_stream(CHAT, **BODY, max_tokens=100000)
        choices(events, 3)
        harness.change_config(service.config, max_image_tokens=20)
        service.restart()
        assert "settings for images have changed" in list(events)[-1]["error"]["message"]


def test_an_image_that_crashes_its_second_decoding_is_quarantined(tmp_path):
    model = tiny_towers.write(tmp_path / "model", "qwen3_5")
    unit = run_instead(harness.BUILD / "tests/image/tool_bad_decoder")
    with Service(tmp_path, model, unit=unit, prefix_cache=False, cpu_threads=1) as service:
        assert service.post(CHAT, max_tokens=1, **BODY)  # a worker decodes it the first time
        status, answer = service.request("POST", CHAT, BODY | {"max_tokens": 1})
        assert (status, answer["error"]["code"]) == (422, "request_causes_fault")
        assert len(service.exits()) == 3
        assert service.post("/v1/completions", prompt="a", max_tokens=1)
