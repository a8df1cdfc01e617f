"""Eight streams of a Llama-3.1-8B shape go on across a restart, under the shipped unit and default timeouts.

Their tokens and log-probabilities are those of undisturbed streams, bit for bit. The pauses are printed, not
asserted; scripts/bench_restart.py measures them.
"""

import os
import pathlib

import pytest

import harness
import make_checkpoint
from bench_restart import STREAMS, Streams
from systemd_harness import Service

PROMPT = 1000
# What a stream may compute again: a hybrid that speculates leaves a snapshot only every 256 tokens.
LOST = 256 + 64


@pytest.fixture(scope="module")
def model():
    folder = pathlib.Path(os.environ.get("TPD_TEST_CHECKPOINTS", harness.BUILD / "checkpoints"))
    return make_checkpoint.write(folder / "llama-3.1-8b", "llama-3.1-8b")


def check_restarts(folder, model, ranks, tokens, **settings):
    devices = os.environ["TPD_TEST_DEVICES"].split(",")[:ranks]
    with Service(folder, model, devices=devices, **settings) as service:
        eight = Streams(service, PROMPT, tokens)
        for name, pause in ("SIGKILL", eight.pause_after_kill), ("wedge", eight.pause_after_wedge):
            print(f"{name}, {ranks} ranks: the longest gap was {pause():.2f} s")
            assert eight.computed_again() <= STREAMS * LOST

        def next_turn(**fields):
            answer = [int(token.removeprefix("token_id:")) for token, _ in eight.undisturbed[0]]
            prompt = eight.prompts[0] + answer + [1, 2, 3]
            return service.post("/v1/completions", prompt=prompt, max_tokens=20, seed=1, logprobs=1, **fields)

        service.kill()
        service.wait_for_exit(2)
        service.wait_until_ready()
        kept = next_turn()
        assert kept["usage"]["prompt_tokens_details"]["cached_tokens"] >= PROMPT + tokens - LOST
        assert kept["choices"] == next_turn(cache_salt="nothing cached")["choices"]
        assert service.log().count("(kept and verified)") == 3 * ranks
        assert "kept KV cache" not in service.log()  # only warnings say that


@pytest.mark.whole_gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_streams_go_on_with_the_kept_weights_and_cache(ranks, model, tmp_path):
    check_restarts(tmp_path, model, ranks, tokens=600)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["fp8", "4-bit", "experts", "hybrid"])
def test_so_do_those_of_each_other_kind_of_model(kind, ranks, wide_models, tmp_path):
    """With so few layers, only long answers are sure to be still running when the fault comes."""
    check_restarts(
        tmp_path,
        wide_models(kind),
        ranks,
        tokens=2500,
        kv_cache_tokens=131072,  # so that a hybrid's snapshots have room too
        max_context=4096,
        max_sequences=8,
    )
