"""Serving a hybrid: whatever the daemon does to a sequence and its states, the results are bit-identical."""

import concurrent.futures
import contextlib

import pytest

import harness
import parity
import tiny_kinds
from streams import Caller
from systemd_harness import NO_START_LIMIT, Service

PROMPT = parity.reference("qwen3_5_moe")["prompt"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny_kinds.write(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe")


def serve(folder, model, **settings):
    defaults = {"devices": ["cpu", "cpu"], "cpu_threads": 2, "max_sequences": 4}
    return harness.Daemon(folder, model, **defaults | settings)


def generate(daemon, prompt, count=8, **sampling):
    """The tokens with their log-probabilities, and how much of the prompt was cached."""
    request = {"temperature": 0, "ignore_eos": True, "logprobs": 2, "return_tokens_as_token_ids": True}
    answer = daemon.post("/v1/completions", prompt=prompt, max_tokens=count, **request | sampling)
    return answer["choices"][0]["logprobs"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def answers(daemon, clients):
    """Four requests, greedy and seeded, from that many clients at once."""

    def ask(index):
        sampling = {"temperature": 0.9, "seed": index} if index % 2 else {}
        return generate(daemon, PROMPT[index:][: [2, 17, 46, 70][index]], 36, **sampling)[0]

    with concurrent.futures.ThreadPoolExecutor(clients) as executor:
        return list(executor.map(ask, range(4)))


def test_batching_chunking_and_preemption_change_nothing(tmp_path, hybrid):
    with serve(tmp_path, hybrid, prefix_cache=False) as daemon:
        alone = answers(daemon, clients=1)
        assert answers(daemon, clients=4) == alone
    # Alone, prompts of 2 and 17 tokens end in a chunk that is shorter than the convolution.
    with serve(tmp_path, hybrid, cpu_threads=6, max_step_tokens=16) as daemon:
        assert answers(daemon, clients=1) == alone
        assert answers(daemon, clients=4) == alone
    with serve(tmp_path, hybrid, kv_cache_tokens=112, max_context=112, max_sequences=3) as daemon:
        # On a busy machine the requests may miss each other, so they are repeated until they have collided.
        def collide():
            assert answers(daemon, clients=4) == alone
            return daemon.load()["preemptions"] > 0

        harness.wait_for(collide, "a preemption")


def test_a_cached_prefix_changes_nothing(tmp_path, hybrid):
    # The same again, twice, in case a hit spoils the snapshot; a longer one; then ones that part inside it.
    prompts = [PROMPT[:100]] * 3 + [PROMPT[:150], PROMPT[:70] + PROMPT[:20], PROMPT[:40]]
    with serve(tmp_path, hybrid, prefix_cache=False) as daemon:
        expected = [generate(daemon, prompt)[0] for prompt in prompts]
    with serve(tmp_path, hybrid) as daemon:
        found, cached = zip(*(generate(daemon, prompt) for prompt in prompts), strict=True)
    assert list(found) == expected
    assert cached[0] == 0 and min(cached[1:4]) > 0 and cached[4] <= 70


def converse(daemon):
    messages = [{"role": "system", "content": "Keep the lighthouse's log, hour by hour. " * 2}]
    for question in ["How is the wind tonight?", "And how high are the waves?", "How far can you see?"]:
        messages.append({"role": "user", "content": question})
        answer = daemon.post("/v1/chat/completions", messages=messages, max_tokens=12, seed=1, logprobs=True)
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        yield answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_conversations_next_turn_starts_from_the_cache(tmp_path, hybrid):
    with serve(tmp_path, hybrid, prefix_cache=False) as daemon:
        expected = [choices for choices, _ in converse(daemon)]
    with serve(tmp_path, hybrid) as daemon:
        found, cached = zip(*converse(daemon), strict=True)
    assert list(found) == expected
    assert 0 == cached[0] < cached[1] < cached[2]


@contextlib.contextmanager
def two_streams(service, **options):
    request = {"max_tokens": 32, "ignore_eos": True, "logprobs": 2, "stream": True}
    greedy, seeded = {"prompt": PROMPT[:40], "temperature": 0}, {"prompt": PROMPT[5:9], "seed": 1}
    with (
        Caller(service.port, "/v1/completions", request | greedy, **options) as first,
        Caller(service.port, "/v1/completions", request | seeded, **options) as second,
    ):
        yield first, second


@pytest.mark.parametrize("name", ["qwen3_5", "compressed_asymmetric_hybrid"])
def test_a_restart_changes_nothing(tmp_path, name):
    model = tiny_kinds.write(tmp_path / "model", name)
    settings = {"devices": ["cpu", "cpu"], "cpu_threads": 2, "max_sequences": 4, "kv_cache_tokens": 4096}
    with Service(tmp_path, model, unit=NO_START_LIMIT, **settings) as service:
        with two_streams(service) as undisturbed:
            pass
        with two_streams(service, repeat=True) as callers:
            # A kill may fall between two answers, so it is repeated until one has been cut.
            def cut_an_answer():
                harness.wait_for(lambda: all(caller.has_heard(5) for caller in callers), "both streams")
                before = len(service.exits())
                service.kill()
                service.wait_for_exit(before)
                service.wait_until_ready()
                return service.metric("tpd_requests_resumed_total") > 0

            harness.wait_for(cut_an_answer, "a resumed request", timeout=240)
        assert "(kept and verified)" in service.log()
    for caller, expected in zip(callers, undisturbed, strict=True):
        assert not expected.answers[0].error
        assert all(answer == expected.answers[0] for answer in caller.answers)


def test_each_api_refuses_an_image_where_the_checkpoint_has_no_tower(tmp_path, hybrid):
    url, source = "data:image/png;base64,AA==", {"type": "base64", "media_type": "image/png", "data": "AA=="}
    requests = [
        ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}),
        ("/v1/responses", "input", {"type": "input_image", "image_url": url}),
        ("/v1/messages", "messages", {"type": "image", "source": source}),
    ]
    with serve(tmp_path, hybrid) as daemon:
        for path, key, image in requests:
            body = {key: [{"role": "user", "content": [image]}], "max_tokens": 1, "stream": True}
            status, answer = daemon.request("POST", path, body)
            assert status == 400
            assert f'"{image["type"]}" is not supported' in answer["error"]["message"]
            assert "images are off, since the checkpoint has no tensor" in answer["error"]["message"]
